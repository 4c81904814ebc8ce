"""`qualify` with stand-in tasks in real child processes."""

import dataclasses
import os
import pickle
import re
import sys
from functools import partial
from pathlib import Path

import pytest

from bench._src import jobs, results
from bench._src.process import python
from bench._src.process.finding import Finding, Result
from bench._src.qualify import (
    code_hash,
    command,
    goals,
    hardware,
    plan,
    sanitizer,
    timed_cases,
)
from bench._src.qualify.record import Check, Record
from bench._src.qualify.task import Batch, Task
from bench._src.results import Measurement
from bench._src.suites import Suite
from bench._src.suites.suite import uniform
from bench._src.timing.partial import Partial
from jax_attn._tools import cli
from tests.bench import made_up, stand_ins

PATIENT = 600
CPU = dataclasses.replace(made_up.GPU, platform="cpu")
RECORD = Path("out/rehearsal.json")

# Runs its target as compute-sanitizer does, and finds a race if it is asked to look for one.
SANITIZER = f"""#!{sys.executable}
import subprocess, sys
print("========= COMPUTE-SANITIZER", flush=True)
subprocess.run(sys.argv[sys.argv.index({sys.executable!r}):])
if sys.argv[sys.argv.index("--tool") + 1] == "racecheck":
    print("========= Error: Race reported between Write access at paged_decode+0x1a0")
    print("========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)")
else:
    print("========= ERROR SUMMARY: 0 errors")
"""


def task(run, name=None, limit_s=PATIENT, stage="smallest", kernel=None):
    return Task(run, limit_s, name or run.__name__, kernel, stage=stage)


@pytest.fixture
def rehearse(attn_bench, monkeypatch):
    """Runs these tasks one by one. Gives the status, the output, and each task's check."""
    suite = Suite("suite", "About it.", [uniform(1, 1, 1)])
    monkeypatch.setattr(timed_cases, "suites", lambda _: [suite])
    monkeypatch.setattr(command.page, "render", lambda *_: "")  # Drawing takes a second.

    def invoke(tasks, *flags, path=RECORD, **changes):
        backends = made_up.results({"xla": 1, "peer": 1}).backends
        monkeypatch.setattr(jobs, "identify", lambda _: (dataclasses.replace(CPU, **changes), backends))
        monkeypatch.setattr(plan, "batches", lambda *_: [Batch(tasks)])
        status, out, err = attn_bench("qualify", "--rehearse", "--deadline=9999", *flags)
        found = results.load(path, Record).checks if path.exists() else []
        return status, out + err, {check.name: check for check in found}

    return invoke


def outcomes(checks):
    return {name: check.result for name, check in checks.items()}


@pytest.mark.parametrize("deadline", [0.001, 9999])
def test_a_first_task_that_hangs_fails_the_run_and_is_named_whatever_the_deadline(rehearse, deadline):
    tasks = [task(stand_ins.hangs, limit_s=0.3), task(stand_ins.passes)]
    status, printed, found = rehearse(tasks, f"--deadline={deadline}")
    assert status == 3 and "Faults:\nsmallest: hangs: hung: no answer in 0.3 s" in printed
    assert found["passes"].result == ("passed" if deadline > 1 else "left out")
    assert rehearse(tasks)[0] == 3  # Continuing forgets no fault.


@pytest.mark.full
def test_a_task_starts_only_if_its_limit_fits_and_the_next_run_takes_the_rest(rehearse):
    tasks = [
        task(stand_ins.passes, name, limit) for name, limit in (("a", 9000), ("b", 9000), ("c", PATIENT))
    ]
    status, printed, first = rehearse(tasks, "--deadline=8000")
    assert (status, outcomes(first)) == (0, {"a": "passed", "b": "left out", "c": "passed"})
    assert (
        "smallest: left out, as the deadline came first: b" in printed and "continues this record" in printed
    )
    _, printed, second = rehearse(tasks, "--deadline=1")
    assert second == first | {"b": second["b"]} and second["b"].result == "passed"
    assert "continues this record" not in printed

    whole = RECORD.read_bytes()
    _, _, third = rehearse(tasks)
    assert third["a"] != first["a"] and Path("out/earlier/rehearsal-1.json").read_bytes() == whole


@pytest.mark.parametrize(
    ("old", "new"), [('"rehearsal": true', '"rehearsal": "no"'), ('"passed"', '"fine"'), ('"checks"', '"x"')]
)
def test_an_edited_record_is_kept_and_not_continued(in_process, rehearse, old, new):
    tasks = [task(stand_ins.passes, name) for name in "ab"]
    rehearse(tasks, "--deadline=1")
    RECORD.write_text(edited := RECORD.read_text().replace(old, new))
    _, printed, found = rehearse(tasks, "--deadline=1")
    assert "was edited" in printed and found["b"].result == "left out"
    assert Path("out/earlier/rehearsal-1.json").read_text() == edited


@pytest.mark.parametrize(
    ("changes", "code", "first", "continued"),
    [
        ({"kernel_hash": "edited"}, "same", stand_ins.passes, True),
        ({"kernel_hash": "edited"}, "other", stand_ins.passes, False),
        ({"kernel_hash": "edited"}, "same", stand_ins.raises, False),
        ({"tuning_hash": "tuned"}, "same", stand_ins.passes, False),
        ({"versions": {"jax": "9"}}, "same", stand_ins.passes, False),
    ],
)
def test_a_record_is_continued_only_on_the_same_code(
    in_process, rehearse, monkeypatch, changes, code, first, continued
):
    hashed = partial(Finding, Result.PASSED, "", code_hash.CodeHash("H100", (), "same"))
    tasks = [task(hashed, "code-hash", stage="provenance"), task(first, "a"), task(stand_ins.passes, "b")]
    rehearse(tasks, "--deadline=1")
    monkeypatch.setattr(python, "output", lambda *_: f"code hash: {code}")
    _, _, found = rehearse(tasks, "--deadline=1", **changes)
    assert (found["b"].result == "passed") == continued != Path("out/earlier/rehearsal-1.json").exists()


def test_a_kernel_that_keeps_hanging_leaves_the_time_to_the_other_and_to_its_variants(in_process, rehearse):
    hangs = partial(Finding, Result.HUNG, "no answer")
    tasks = [task(hangs, name, kernel="paged_decode") for name in "abc"]
    tasks.append(task(stand_ins.passes, "other", kernel="paged_prefill"))
    tasks.append(task(stand_ins.passes, "plain", stage="variants", kernel="paged_decode"))
    status, printed, found = rehearse(tasks)
    assert (status, *outcomes(found).values()) == (3, "hung", "hung", "left out", "passed", "passed")
    assert "paged_decode hung in most of its tasks: c" in printed


def test_a_check_counts_for_the_kernel_that_ran_and_not_the_one_planned(in_process, rehearse):
    run = partial(Finding, Result.FAILED, "off", kernel="prefill_sm80")
    _, printed, found = rehearse([task(run, "a", kernel="paged_decode")])
    assert (found["a"].kernel, found["a"].ran) == ("paged_prefill", "prefill_sm80")
    assert "run by prefill_sm80: 1 failed" in printed and "a (prefill_sm80): failed" in printed


def test_a_peer_that_crashes_costs_only_its_own_times(in_process, rehearse, monkeypatch):
    def measure(case, *, without, **_):
        ours = {"xla": made_up.outcome(5)}
        return (
            Finding(Result.PASSED, "", ours)
            if "peer" in without
            else Finding(Result.CRASHED, "why", Partial(ours, "peer"))
        )

    monkeypatch.setattr(jobs, "outcomes", measure)
    blank = Measurement("suite", uniform(1, 1, 1), {})
    run = partial(timed_cases.outcomes, blank, on_gpu=False)
    status, printed, _ = rehearse([dataclasses.replace(task(run, name), blank=blank) for name in "ab"])
    first, second = results.load(RECORD, Record).measurements
    assert (status, first.latency_us("xla"), second.latency_us("xla")) == (0, 5, 5)
    assert "peer, error on b1-kv1-h32x8: it ended the process: crashed: why" in printed
    assert "peer" not in second.outcomes


@pytest.mark.full
def test_each_fault_is_saved_before_the_next_task_starts(rehearse, tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    check = pickle.dumps(stand_ins.passes)
    status, printed, found = rehearse(
        [
            task(stand_ins.hangs, limit_s=0.3),
            dataclasses.replace(task(stand_ins.aborts), blank=Measurement("suite", uniform(1, 1, 1), {})),
            task(partial(stand_ins.reads_record, RECORD), "saved"),
            *(task(partial(sanitizer.sanitize, tool, check), tool) for tool in sanitizer.TOOLS),
        ]
    )
    faults = {name: result for name, result in outcomes(found).items() if result != "passed"}
    assert (status, faults) == (1, {"hangs": "hung", "aborts": "crashed", "racecheck": "failed"})
    assert found["saved"].detail.startswith("hung,crashed,left out,")
    assert "Race reported" in found["racecheck"].detail
    assert results.load(RECORD, Record).measurements[0].fault.startswith("crashed: the process died")
    assert "rehearsal on the CPU" in printed and hardware.gpu_records(RECORD.parent) == []


@pytest.mark.full
def test_a_rehearsal_of_real_timings(in_process, attn_bench, monkeypatch):
    batches = plan.batches(plan.REHEARSAL, timed_cases.suites(), 2**34, "H100")
    tasks = [each for batch in batches for each in batch.tasks]
    chosen = [each for each in tasks if each.stage == "costs" or each.name.startswith(("ceilings", "custom"))]
    monkeypatch.setattr(plan, "batches", lambda *_: [Batch(chosen)])
    status, printed, _ = attn_bench("qualify", "--rehearse")
    record = results.load(RECORD, Record)
    assert status == 0 and record.ceilings.gb_per_s > 0 and record.ceilings.tflop_per_s > 0
    (measurement,) = record.measurements
    assert "pallas" not in measurement.outcomes and measurement.latency_us("sdpa") > 0
    assert (record.rehearsal, record.environment.platform) == (True, "cpu")
    assert measurement.case.name in RECORD.with_suffix(".html").read_text()
    assert re.search("flash-attn-4.* could not run", printed)
    plain, fp8 = (cost.us for cost in record.costs)
    assert f"fp8-e4m3fn (xla): {fp8:,.1f} µs, {fp8 / plain:.2f} times the plain call's" in printed
    assert [each.state for each in record.goals] == ["unmeasured"] * len(goals.GOALS)
    assert printed.count("unmeasured: this ran on a CPU") == len(goals.GOALS)


def test_without_a_gpu_only_a_rehearsal_runs(refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "identify", lambda _: (CPU, []))
    assert "needs a GPU" in refusal("qualify")
    assert list(tmp_path.iterdir()) == []


def test_chosen_stages_get_all_the_time_and_a_record_of_their_own(in_process, rehearse):
    tasks = [task(stand_ins.passes, stage, stage=stage) for stage in ("provenance", "field", "costs")]
    status, printed, _ = rehearse(tasks, "--stages=c")
    assert status == 2 and re.search("choose from: field, .*costs", printed)
    status, _, found = rehearse(tasks, "--stages=costs", path=Path("out/rehearsal-costs.json"))
    assert (status, list(found)) == (0, ["provenance", "costs"])


@pytest.mark.parametrize(
    ("found", "status"),
    [
        ([Result.PASSED, Result.NOT_RUN, Result.UNSUPPORTED, Result.LEFT_OUT], cli.Exit.SUCCESS),
        ([Result.PASSED, Result.HUNG], cli.Exit.OUR_FAULT),
        ([Result.PASSED, Result.CRASHED], cli.Exit.OUR_FAULT),
        ([Result.FAILED, Result.CRASHED], cli.Exit.MISMATCH),
    ],
)
def test_exit_status(found, status):
    assert command.exit_status(record_of(found)) == status


def test_a_card_on_which_no_kernel_ran_has_not_qualified():
    with pytest.raises(cli.BadInput, match="no kernel ran"):
        command.exit_status(record_of([Result.UNSUPPORTED, Result.LEFT_OUT]))


def record_of(found):
    done = [Check("stage", "name", "paged_decode", result) for result in found]
    return Record(made_up.GPU, [], None, [], [], True, False, done)
