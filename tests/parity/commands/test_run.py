import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jax_attn
from parity._src import bridge, runner
from parity._src.cases import suites
from parity._src.cases.case import Case
from parity._src.commands import run as run_command

SMALL = Case(name="grid/small", kv_lens=(40, 7), q_heads=2, kv_heads=1, append=True, scaled="tiny")


@pytest.fixture(autouse=True)
def small_grid(request, monkeypatch):
    if "command" in request.fixturenames:
        monkeypatch.setitem(suites.SUITES, "grid", lambda size: (SMALL,))


def replace_attention(monkeypatch, function):
    run_case, subject = runner.run_case, dataclasses.replace(runner.UNFUSED, paged_attention=function)
    monkeypatch.setattr(runner, "run_case", lambda *arguments: run_case(*arguments, subject))


def test_the_table_labels_what_was_interpreted_and_scaled(command):
    status, out, _ = command("run", "--suite=grid", "--implementation=xla", "--implementation=interpret")
    assert status == 0
    assert "interpreted on the CPU" in out and out.count("tiny") == 2
    assert [line.split()[2] for line in out.splitlines() if "tiny" in line] == ["xla", "prefill_sm90"]
    assert out.endswith("2 passed, 0 mismatched, 0 unsupported\n")


def test_json_is_alone_on_stdout_and_follows_the_seed(command):
    reports = []
    for seed in (3, 3, 4):
        status, out, err = command("run", "--suite=grid", "--implementation=xla", "--json", f"--seed={seed}")
        assert status == 0 and "grid" in err
        reports.append(json.loads(out))
    assert (reports[0]["format_version"], reports[0]["passed"]) == (1, True)
    first, again, other = (report["results"][0] for report in reports)
    assert first == again and first["max_error"] != other["max_error"]
    assert (first["status"], first["cache_matches"], first["scaled"]) == ("passed", True, "tiny")


def test_a_mismatch_exits_1_with_strict_json(command, monkeypatch):
    def nan_output(*arrays, **options):
        out, lse = jax_attn.paged_attention(*arrays, **options)
        return out * math.nan, lse

    replace_attention(monkeypatch, nan_output)
    status, out, _ = command("run", "--suite=grid", "--implementation=xla", "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (status, report["passed"], report["results"][0]["out"]["share"]) == (1, False, None)


def test_a_bad_tuning_table_is_bad_input(command, tuning_folder):
    (tuning_folder / "H100.json").write_text("{}")
    jax.clear_caches()
    status, _, err = command("run", "--suite=grid", "--implementation=interpret")
    assert status == 2 and "H100.json cannot be used" in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("gpu", "fields", "kernel"),
    [
        ("H100", {}, "decode_sm80"),
        ("H100", {"q_lens": (40, 7)}, "prefill_sm90"),
        ("H100", {"batch_invariant": True}, "prefill_sm90"),
        ("H100", {"q_lens": (40, 7), "tree_columns": 40}, "prefill_sm90"),
        ("H100", {"q_lens": (40, 7), "head_dim": 512}, "mla_sm90"),
        ("B200", {"q_lens": (40, 7)}, "prefill_sm100"),
        ("A100", {"q_lens": (40, 7)}, "prefill_sm80"),
    ],
)
def test_a_cards_kernel_is_named(gpu, fields, kernel):
    case = dataclasses.replace(SMALL, **fields)
    assert runner.kernel_of(case, case.inputs(), jax_attn.Pallas(gpu=gpu)) == kernel


def test_a_crash_exits_3(command, monkeypatch):
    replace_attention(monkeypatch, lambda *arrays, **options: 1 / 0)
    status, _, err = command("run", "--suite=grid", "--implementation=xla")
    assert status == 3 and "ZeroDivisionError" in err


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a host that cannot run the kernels")
def test_running_nothing_is_not_success(command):
    status, out, err = command("run", "--suite=grid", "--implementation=pallas", "--json")
    assert (status, out) == (2, "")
    assert "no case could run" in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "required: command"),
        (("walk",), "walk"),
        (("run", "extra"), "extra"),
        (("run", "--colour"), "colour"),
        (("run", "--suite=nope"), "nope"),
        (("run", "--implementation=cudnn"), "cudnn"),
        (("run", "--seed=-1"), "seed"),
        (("run", "--seed"), "seed"),
        (("run", "--out=there"), "only with --kernel"),
        (("run", "--kernel=a:b", "--implementation=xla"), "not allowed with"),
        (("diff", "a", "b", "--seed=1"), "--seed"),
        (("model", "--steps=0"), "at least 1"),
    ],
)
def test_bad_input_exits_2_with_one_line(command, arguments, cause):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert cause in err and err.count("\n") == 1


def test_help_offers_every_suite(command):
    status, out, _ = command("run", "--help")
    assert status == 0
    assert ",".join(suites.SUITES) in out


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_it_quietly(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "parity", "--help"],
        stdout=writer,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_missing_torch_exits_2_and_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; from parity.__main__ import run; run()"
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code, "run"], capture_output=True, text=True, cwd=root)
    assert (done.returncode, done.stdout) == (2, "")
    assert ".[all]" in done.stderr and done.stderr.count("\n") == 1


def test_by_default_a_cpu_runs_xla_and_interprets_decode_and_prefill(monkeypatch):
    monkeypatch.setattr(bridge, "default_device", lambda: "cpu")
    groups = list(run_command.plan((), ()))
    kernels = {(group.implementation, case.q_lens is None) for group in groups for case in group.cases}
    assert kernels == {("xla", True), ("xla", False), ("interpret", True), ("interpret", False)}


def test_by_default_a_gpu_runs_pallas_at_full_size(monkeypatch):
    monkeypatch.setattr(bridge, "default_device", lambda: "cuda")
    cases = [
        case for group in run_command.plan((), ()) if group.implementation == "pallas" for case in group.cases
    ]
    assert [case.name for case in cases] == list(suites.all_cases("full"))
    assert not any(case.scaled for case in cases)


def stopping_at_the_third_case(monkeypatch, stop):
    monkeypatch.setitem(suites.SUITES, "grid", lambda size: (SMALL,) * 4)
    run_case, counter = runner.run_case, itertools.count()

    def stopping(*arguments):
        if next(counter) == 2:
            stop()
        return run_case(*arguments)

    monkeypatch.setattr(runner, "run_case", stopping)


def swallowed_signal():
    with contextlib.suppress(SystemExit):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("stop", "expected", "finished"),
    [
        *(
            (functools.partial(signal.raise_signal, number), 128 + number, 2)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        ),
        (swallowed_signal, 143, 3),
        (lambda: 1 / 0, 3, 2),
    ],
)
def test_a_run_that_is_stopped_prints_the_finished_cases(
    command, monkeypatch, request, stop, expected, finished
):
    for number in (signal.SIGINT, signal.SIGHUP):  # A test run in the background inherits them ignored.
        request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, signal.SIG_DFL)))
    stopping_at_the_third_case(monkeypatch, stop)
    status, out, _ = command("run", "--suite=grid", "--implementation=xla", "--json")
    report = json.loads(out)
    assert (status, report["passed"], report["complete"]) == (expected, False, False)
    assert [result["status"] for result in report["results"]] == ["passed"] * finished


def test_a_file_holds_the_finished_cases_at_every_moment(command, monkeypatch, tmp_path):
    """So they outlast SIGKILL."""
    path, meanwhile = tmp_path / "run.json", []
    stopping_at_the_third_case(monkeypatch, lambda: meanwhile.append(json.loads(path.read_text())))
    with path.open("w") as file, contextlib.redirect_stdout(file):
        assert command("run", "--suite=grid", "--implementation=xla", "--json")[0] == 0
    reports = *meanwhile, json.loads(path.read_text())
    assert [(len(x["results"]), x["complete"], x["passed"]) for x in reports] == [
        (2, False, False),
        (4, True, True),
    ]
