"""The command as a user runs it, with real child processes."""

import json
import os
import signal
import subprocess
import sys

import pytest

from bench._src import results
from bench._src.process import supervisor
from bench._src.results import Status
from bench._src.run import command as run
from bench._src.sources import ROOT
from bench._src.suites import NAMES, sizing
from tests.bench.suites import test_published, test_trace

TINY = "--heads=2/1", "--head_dim=64"


def python(*arguments):
    env = os.environ | {"PYTHONIOENCODING": "ascii"}  # The poorest terminal.
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)


def bench(*arguments):
    child = python("-m", "bench", *arguments)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def timed(measurement):
    return {name for name, outcome in measurement.outcomes.items() if outcome.timing}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --bud=1", "--bud=1"),
        ("", "required: command"),
        ("list", "--suite is missing"),
        ("list extra", "arguments: extra"),
        ("list --suite=trace", "needs --trace"),
        ("list --suite=custom", "needs --cases or --length"),
        ("list --suite=decode-grid --budget=1", "--budget=1; see attn-bench list --help"),
        ("run --suite=nope", "decode-grid"),
        ("run --suite=", "is unknown"),
        ("run --nope", "nope"),
        ("run --rehearse", "--rehearse"),
        ("run --budget=0", "above 0"),
        ("run --budget=nan", "above 0"),
        ("run --budget=soon", "soon"),
        ("run --trace=missing", "missing cannot be read"),
        ("run --suite=flashinfer-prefill --heads=8/1", "--heads does not go with"),
        ("run --suite=kvcache-steps --heads=32", "such as 32/8"),
        ("run --suite=kvcache-steps --heads=20/3", "not a multiple"),
        ("run --suite=kvcache-steps --batch=0", "--batch=0"),
        ("run --suite=kvcache-steps --length=999999999", "--length is at most"),
        ("run --length=5,6 --batch=3", "--length has 2 entries"),
        ("run --length=5 --queries=6", "its KV length counts its queries"),
        ("run --length=5 --dtype=int8", "'int8' is unknown"),
        ("run --out=file/folder", "--out=file/folder"),
        ("run --out=taken", "report.html"),
        ("report", "takes a results file"),
        ("report missing", "missing cannot be read"),
        ("report file", "has no key 'format'"),
        ("run --length=5 --softcap=big", "must be a number"),
        ("run --length=5 --softcap=nan", "must be a finite number"),
        ("run --length=5 --window_size=7", "such as 1023,0"),
        ("run --length=5 --kv_dtype=int4", "'int4' is unknown"),
        ("run --length=5 --token_scales", "needs a kv_dtype of int8 or fp8"),
        ("run --length=5 --dtype=fp8 --kv_dtype=int8", "FP8 queries need an FP8 pool"),
        ("run --length=5 --topk_block_size=4", "needs topk"),
        ("run --length=5 --topk=4 --window_size=3,0", "topk needs causal, and no window_size"),
        ("run --length=5 --topk=4 --tree", "topk does not go with tree"),
        ("run --length=5 --topk=99999", "--topk=99999 is too large"),
        ("run --suite=kvcache-steps --packed", "packed does not go with append"),
        ("run --length=5 --backward --kv_dtype=fp8", "packed does not go with an 8-bit dtype"),
        ("run --suite=training --page_size=16", "--page_size does not go with"),
        ("qualify --deadline=0", "above 0"),
        ("qualify --suite=decode-grid", "--suite"),
    ],
)
def test_bad_input_exits_2_with_one_line_before_any_work(refusal, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.delattr(supervisor, "Child")
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "report.html").mkdir(parents=True)
    assert cause in refusal(*arguments.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "taken"]


@pytest.mark.parametrize("command", ["run", "qualify", "tune"])
def test_a_bad_tuning_table_is_bad_input_and_stays_as_it_is(refusal, tuning_folder, command):
    (table := tuning_folder / "H100.json").write_text("{}")
    assert f"{table} cannot be used: the key format_version is missing" in refusal(command)
    assert table.read_text() == "{}"


@pytest.mark.full
@pytest.mark.parametrize("missing", ["torch", "matplotlib"])
def test_a_missing_extra_exits_2_and_is_named(missing):
    program = f"""
import runpy, sys
class Hide:
    def find_spec(name, *_):
        if name == {missing!r}:
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Hide)
runpy.run_module("bench", run_name="__main__")
"""
    child = python("-c", program, "run")
    assert (child.returncode, child.stderr.count("\n")) == (2, 1)
    assert missing in child.stderr and "[all]" in child.stderr


@pytest.mark.full
def test_a_run_survives_ctrl_c_and_is_continued_and_redrawn(in_process, attn_bench, tmp_path):
    arguments = "run", "--suite=kvcache-steps", "--length=12", *TINY, f"--out={tmp_path}"
    command = [sys.executable, "-m", "bench", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as child:
        assert any("3/12" in line for line in child.stderr)
        child.send_signal(signal.SIGINT)
        assert "Traceback" not in child.stderr.read()
    kept = results.load(tmp_path / "results.json", results.Results)
    assert (child.returncode, kept.finished) == (130, False) and len(kept.measurements) >= 2

    status, out, _ = attn_bench(*arguments)
    assert status == 0 and "Measured 12 of 12 cases." in out
    found = results.load(tmp_path / "results.json", results.Results)
    assert found.measurements[: len(kept.measurements)] == kept.measurements
    assert all(timed(each) == {"xla", "sdpa", "jax-gather"} for each in found.measurements)

    without_torch = "import sys; sys.modules.update(torch=None); import bench.__main__ as m; m.run()"
    redrawn = python("-c", without_torch, "report", tmp_path / "results.json", f"--out={tmp_path}/again")
    assert redrawn.returncode == 0, redrawn.stderr
    assert (tmp_path / "again" / "results.csv").read_bytes() == (tmp_path / "results.csv").read_bytes()


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "content"),
    [
        (["--suite=decode-grid", "--published={}"], test_published.TABLE),
        (["--suite=trace", "--trace={}"], test_trace.AZURE),
        (["--suite=custom", "--length=70,9", "--queries=5,1"], ""),
    ],
    ids=["published", "trace", "custom"],
)
def test_the_suites_that_the_short_run_lacks_run_under_a_budget(
    in_process, attn_bench, tmp_path, flags, content
):
    (tmp_path / "input").write_text(content)
    status, *_ = attn_bench("run", *(flag.format("input") for flag in flags), "--budget=0.5", "--out=.")
    assert status == 0
    measurements = results.load(tmp_path / "results.json", results.Results).measurements
    assert measurements and all(timed(each) >= {"xla", "sdpa"} for each in measurements)


@pytest.mark.full
def test_the_short_run_times_xla_against_torch_and_only_checks_the_kernels(
    in_process, attn_bench, monkeypatch, tmp_path
):
    monkeypatch.setattr(run, "SHORT_STEPS", 2)
    monkeypatch.setattr(run, "SHORT_OTHERS", 2)
    monkeypatch.setattr(sizing, "CPU_FLOPS_PER_S", 1e8)
    monkeypatch.setattr(sizing, "CPU_BYTES_PER_S", 3e6)
    status, printed, _ = attn_bench("run", "--out=.", "--budget=600")
    assert status == 0
    found = results.load(tmp_path / "results.json", results.Results)
    assert {each.suite for each in found.measurements} == {*NAMES[:4], "interpreted"}
    for each in found.measurements:
        assert timed(each) == (set() if each.suite == "interpreted" else {"xla", "sdpa", "jax-gather"})
    checked = [each.case for each, backend, _ in found.having(Status.OK) if backend.name == "pallas"]
    assert {case.decode for case in checked} == {True, False}
    for text in printed, (tmp_path / "report.html").read_text("utf-8"):
        assert "checked, and not timed" in text and "ran prefill_sm90 on 2 cases" in text
        assert "It says nothing about any GPU" in text and "could not run" in text


@pytest.mark.full
def test_a_rehearsal_that_is_killed_and_run_again_takes_the_real_kernels_through_every_stage(
    tmp_path, monkeypatch
):
    for name in ("pydantic", "transformers", "tokenizers", "huggingface_hub"):  # A GPU's host may lack them.
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    arguments = "qualify", "--rehearse", "--deadline=3000", f"--out={tmp_path}"
    with subprocess.Popen(
        [sys.executable, "-m", "bench", *arguments], cwd=ROOT, stderr=subprocess.PIPE, text=True
    ) as child:
        assert any("passed" in line for line in child.stderr)
        child.kill()
    killed = json.loads((tmp_path / "rehearsal.json").read_text())
    bench(*arguments)
    record = json.loads((tmp_path / "rehearsal.json").read_text())
    assert (killed["finished"], record["finished"]) == (False, True)
    assert record["checks"][0] == killed["checks"][0] and killed["checks"][-1]["result"] == "left out"
    assert "left out" not in {check["result"] for check in record["checks"]}
    passed = {check["stage"] for check in record["checks"] if check["result"] == "passed"}
    assert {check["ran"] for check in record["checks"]} == {"", "prefill_sm90", "xla"}
    assert passed == {
        "provenance",
        "smallest",
        "features",
        "variants",
        "field",
        "workloads",
        "repeat",
        "timing",
        "costs",
        "ampere",
        "model",
    }
    assert {each["suite"] for each in record["measurements"]} == {
        *NAMES,
        "decode-goals",
        "prefill-goals",
        "mla-goals",
        "server-calls",
        "xla-path",
    }
