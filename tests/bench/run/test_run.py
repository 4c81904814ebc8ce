"""`run` with a scripted child process, in which a case takes ten seconds of a made-up clock."""

import dataclasses
import itertools
import json
import random
import types
from pathlib import Path

import pytest

from bench._src import archive, jobs, results
from bench._src.process.finding import Finding, Result
from bench._src.process.supervisor import Supervisor
from bench._src.results import Outcome, Status
from bench._src.run import command
from bench._src.timing.partial import Partial
from tests.bench import made_up

OURS = {"pallas": made_up.outcome(1)}
STEPS = "run", "--suite=kvcache-steps", "--length=9"
SAVED = Path("out/results.json")


class Script(Supervisor):
    def __init__(self):
        self.now, self.asked, self.events = 0, [], {}
        self.environment = made_up.GPU

    def identify(self, _):
        return self.environment, made_up.results({"pallas": 1, "peer": 2}).backends

    def ask(self, job, limit_s):
        if job is jobs.ceilings:
            return Finding(Result.PASSED, value=made_up.CEILINGS)
        self.asked.append(length := max(job.args[0].kv_lens))
        self.now += min(10, limit_s)
        if limit_s < 10:
            return Finding(Result.HUNG)
        event = self.events.pop(length, {})
        if isinstance(event, Finding):
            return event
        row = {"pallas": length, "peer": 2} | (event() if callable(event) else event)
        return Finding(Result.PASSED, value={name: made_up.outcome(us) for name, us in row.items()})

    def dismiss(self):
        pass


@pytest.fixture
def script(monkeypatch):
    script = Script()
    monkeypatch.setattr(command, "Supervisor", lambda: script)
    monkeypatch.setattr(jobs, "identify", script.identify)
    monkeypatch.setattr(command, "time", types.SimpleNamespace(monotonic=lambda: script.now))
    monkeypatch.setattr(command.report.page, "render", lambda *_: "")  # Drawing takes a second.
    return script


def measured(path=SAVED):
    return sorted(max(each.case.kv_lens) for each in results.load(path, results.Results).measurements)


def interrupt():
    raise SystemExit(130)


@pytest.mark.parametrize(("budget", "lengths"), [(0.1, [1]), (30, [1, 5, 9]), (35, [1, 5, 9])])
def test_a_budget_takes_a_spanning_sample_and_counts_the_rest(attn_bench, script, budget, lengths):
    status, out, err = attn_bench(*STEPS, f"--budget={budget}")
    assert (status, measured(), script.now) == (0, lengths, max(10, budget))
    assert f"Measured {len(lengths)} of 9 cases; left out {9 - len(lengths)}." in out
    assert "1/9  kvcache-steps: b4-kv1-h32x8" in err


def test_an_interrupted_run_keeps_what_it_measured_and_the_same_command_continues(attn_bench, script):
    script.events[5] = interrupt
    status, out, _ = attn_bench(*STEPS)
    assert (status, measured()) == (130, [1, 9])
    assert "interrupted" in out and Path("out/results.csv").exists()
    status, out, _ = attn_bench(*STEPS)
    assert (status, measured()) == (0, [*range(1, 10)])
    assert sorted(script.asked) == sorted([*range(1, 10), 5])
    assert "Measured 9 of 9 cases." in out and "interrupted" not in out


def test_results_are_on_disk_before_the_next_case_starts(attn_bench, script):
    seen = []
    script.events[9] = lambda: seen.extend(measured()) or {}
    attn_bench(*STEPS, "--budget=20")
    assert seen == [1]


def test_resume_adds_to_a_finished_run_and_without_it_that_run_is_set_aside(attn_bench, script):
    attn_bench(*STEPS, "--budget=20")
    attn_bench(*STEPS, "--budget=10", "--resume")
    assert measured() == [1, 5, 9]
    attn_bench(*STEPS, "--budget=10")
    assert (measured(), measured(Path("out/previous.json"))) == ([1], [1, 5, 9])


def test_aborted_starts_leave_the_finished_run_as_the_previous_one(attn_bench, script):
    attn_bench(*STEPS)
    finished = SAVED.read_bytes()
    for dtype in "float16", "float32", "bfloat16":
        script.events[1] = interrupt
        assert attn_bench(*STEPS, f"--dtype={dtype}")[0] == 130
    assert Path("out/previous.json").read_bytes() == finished


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_runs_loses_a_measurement(attn_bench, script, seed):
    rng, times = random.Random(seed), itertools.count(100)
    for _ in range(8):
        script.events = {length: lambda: {"peer": next(times)} for length in range(1, 10)}
        script.events[rng.choice([1, 9, 5, None])] = interrupt
        attn_bench(*STEPS, f"--dtype={rng.choice(['float16', 'float32'])}", "--budget=40")
    saved = [results.load(path, results.Results) for path in Path("out").rglob("*.json")]
    kept = [each.latency_us("peer") for found in saved for each in found.measurements]
    assert sorted(kept) == list(range(100, next(times)))


def test_a_file_that_cannot_be_read_is_set_aside_too(attn_bench, script):
    SAVED.parent.mkdir()
    SAVED.write_text("the user's own")
    attn_bench(*STEPS, "--budget=1")
    attn_bench(*STEPS, "--budget=1")
    assert Path("out/earlier/results-1.json").read_text() == "the user's own"


def test_a_second_run_in_the_same_folder_is_refused_while_the_first_lasts(refusal, script):
    SAVED.parent.mkdir()
    with archive.sole_writer(SAVED):
        assert "another attn-bench is writing" in refusal(*STEPS)


@pytest.mark.parametrize(
    ("flags", "changes", "cause"),
    [
        (["--dtype=float16"], {}, "other cases"),
        ([], {"device_kind": "Another card"}, "other hardware"),
        ([], {"kernel_hash": "edited"}, "other kernel sources"),
        ([], {"versions": {"jax": "9"}}, "other library versions"),
    ],
)
def test_measurements_that_do_not_belong_together_are_never_mixed(
    attn_bench, refusal, script, flags, changes, cause
):
    script.events[9] = interrupt
    attn_bench(*STEPS)
    before = SAVED.read_bytes()
    script.environment = dataclasses.replace(made_up.GPU, **changes)
    assert cause in refusal(*STEPS, *flags, "--resume")
    assert SAVED.read_bytes() == before
    attn_bench(*STEPS, *flags, "--budget=1")
    assert (script.asked, Path("out/previous.json").read_bytes()) == ([1, 9, 1], before)


@pytest.mark.parametrize(
    ("event", "status", "phrase"),
    [
        ({"pallas": Outcome(Status.WRONG, "why")}, 1, "pallas, wrong on b4-kv5-h32x8: why"),
        ({"peer": Outcome(Status.WRONG, "why")}, 1, "broke the pass rule (peer)"),
        ({"pallas": Outcome(Status.ERROR, "why")}, 3, "pallas, error on b4-kv5-h32x8: why"),
        ({"peer": Outcome(Status.ERROR, "why")}, 0, "peer, error on b4-kv5-h32x8: why"),
        ({"pallas": Outcome(Status.UNSUPPORTED, "why")}, 0, "pallas, unsupported on b4-kv5-h32x8: why"),
        (Finding(Result.CRASHED, "why"), 3, "No result on b4-kv5-h32x8: crashed: why"),
        (Finding(Result.CRASHED, "why", Partial(OURS, "peer")), 0, "peer, error on b4-kv5-h32x8: it ended"),
        (Finding(Result.CRASHED, "why", Partial(OURS)), 3, "Only some results on b4-kv5-h32x8: crashed: why"),
        (Finding(Result.HUNG, "why"), 3, "No result on b4-kv5-h32x8: hung: why"),
    ],
)
def test_a_fault_costs_one_case_and_sets_the_exit_status(attn_bench, script, event, status, phrase):
    script.events[5] = event
    found, out, _ = attn_bench(*STEPS)
    assert (found, len(measured())) == (status, 9)
    assert phrase in out and "why" in Path("out/results.csv").read_text()


def test_skipped_cases_are_counted_by_reason(attn_bench, script):
    case = {"q_lens": [1], "kv_lens": [7], "q_heads": 8, "kv_heads": 8}
    cases = [case, case | {"kv_dtype": "float32"}, case | {"kv_lens": [2**30]}]
    Path("input").write_text(json.dumps(cases))
    status, out, _ = attn_bench("run", "--cases=input")
    assert (status, script.asked) == (0, [7])
    assert (
        "Measured 1 of 3 cases; skipped 1 (a pool must be int8, FP8 or have the queries' dtype); skipped 1"
        in out
    )


def test_only_a_cpu_scales_a_case_and_it_says_so(attn_bench, script):
    attn_bench("run", "--length=1000000", "--budget=1")
    script.environment = dataclasses.replace(made_up.GPU, platform="cpu")
    _, out, _ = attn_bench("run", "--length=1000000", "--budget=1")
    assert script.asked[0] == 1_000_000 > script.asked[1]
    assert "1 of them scaled down for the CPU" in out
    assert (
        f"length {script.asked[1]} for 1000000" in results.load(SAVED, results.Results).measurements[0].scaled
    )
