"""The search's control flow. A made-up card answers in place of the child process."""

import dataclasses
import json
import types

import pytest

from bench._src import backends, jobs
from bench._src.backends import candidates
from bench._src.process import supervisor
from bench._src.process.finding import Finding, Result
from bench._src.results import Outcome, Spread, Status
from bench._src.suites.suite import uniform
from bench._src.tune import command, space, trial
from jax_attn._tools import tuning
from tests.bench import made_up

TABLE = {
    "format_version": 1,
    "head_dim": {
        head_dim: {
            kernel: {"basis": "reasoned", "values": {k: v for move in moves[::-1] for k, v in move.items()}}
            for kernel, moves in space.MOVES.items()
        }
        for head_dim in ("80", "128")
    },
}
START = TABLE["head_dim"]["128"]
TRIAL_S = 10


@pytest.fixture
def tune(attn_bench, monkeypatch, tmp_path):
    """`card` gives an entry's time, outcome or fault. Returns the status, the output and the table."""

    def invoke(card, *flags, **environment):
        now = 0

        def ask(_, job, limit_s):
            nonlocal now
            if job is trial.table_name:
                return Finding(Result.PASSED, value="H100")
            now += min(TRIAL_S, limit_s)
            if limit_s < TRIAL_S:
                return Finding(Result.HUNG)
            faults = [found for entry in job.args[-1] if isinstance(found := card(entry), Finding)]
            return faults[0] if faults else job()

        device = dataclasses.replace(made_up.GPU, **{"device_kind": "NVIDIA H100"} | environment)
        monkeypatch.setattr(jobs, "identify", lambda _: (device, []))
        monkeypatch.setattr(supervisor.Supervisor, "ask", ask)
        monkeypatch.setattr(command, "time", types.SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(command, "TABLES", tmp_path)
        monkeypatch.setattr(tuning, "table", lambda _: json.loads(json.dumps(TABLE)))
        monkeypatch.setattr(
            candidates, "compare", lambda _, __, *entries: [made_up.outcome(card(each)) for each in entries]
        )
        status, out, err = attn_bench("tune", *flags)
        path = tmp_path / "H100.json"
        return status, out + err, json.loads(path.read_text())["head_dim"] if path.exists() else None

    return invoke


def with_overlap(answer):
    return lambda entry: answer if entry.get("overlap") else 100


def test_gains_add_up_and_other_head_dims_are_left_alone(tune):
    def card(entry):
        return 100 - 10 * (entry.get("cluster") == 4) - 20 * (entry["min_tiles_per_split"] == 8)

    status, _, table = tune(card)
    decode = table["128"]["decode"]
    assert (status, table["80"]) == (0, TABLE["head_dim"]["80"])
    assert decode["values"] == START["decode"]["values"] | {"cluster": 4, "min_tiles_per_split": 8}
    assert (decode["basis"], decode["device"], decode["untried"]) == ("measured", "NVIDIA H100", [])
    assert decode["latency_us"] == {case.name: 70 for case in space.cases("decode", 128)}


def test_another_head_dim_is_tuned_on_request(tune):
    _, _, table = tune(with_overlap(50), "--head_dim=80")
    assert table["80"]["prefill"]["values"]["overlap"] and table["128"] == START


NOISY = made_up.outcome(90)
NOISY = dataclasses.replace(NOISY, timing=dataclasses.replace(NOISY.timing, latency_us=Spread(90, 80, 105)))


@pytest.mark.parametrize(
    ("answer", "status", "verdict", "reason"),
    [
        (99.5, 0, "no better", ""),
        (NOISY, 0, "no better", ""),
        (Outcome(Status.ERROR, "exceeds available shared memory"), 0, "rejected", "shared memory"),
        (Outcome(Status.WRONG, "row 3 is off"), 1, "wrong", "row 3 is off"),
        (Finding(Result.HUNG, "no answer"), 3, "fault", "no answer"),
    ],
)
def test_only_a_right_and_clearly_faster_candidate_wins(tune, answer, status, verdict, reason):
    found, printed, table = tune(with_overlap(answer))
    prefill = table["128"]["prefill"]
    first, *later = prefill["trials"]
    assert (found, prefill["values"], first["verdict"]) == (status, START["prefill"]["values"], verdict)
    assert reason in first["reason"] and f"overlap=true: {verdict}" in printed
    assert {each["verdict"] for each in later} == {"no better"}


def test_an_entry_that_the_budget_did_not_reach_stays_reasoned(tune):
    status, _, table = tune(with_overlap(50), f"--budget={3.5 * TRIAL_S}")
    prefill = table["128"]["prefill"]
    assert (status, table["128"]["decode"]) == (0, START["decode"])
    assert (prefill["basis"], len(prefill["trials"])) == ("measured", 1) and prefill["untried"]


@pytest.mark.parametrize(
    ("answer", "flags", "environment", "status", "cause"),
    [
        (100, [], {"platform": "cpu"}, 2, "needs a GPU"),
        (100, [], {"device_kind": "NVIDIA L4"}, 2, "does not support the NVIDIA L4"),
        (100, ["--head_dim=59"], {}, 2, "which has 80, 128"),
        (100, ["--budget=25"], {}, 2, "raise --budget"),
        (Outcome(Status.UNSUPPORTED, "the cause"), [], {}, 2, "does not run on the NVIDIA H100"),
        (Outcome(Status.ERROR, "the cause"), [], {}, 3, "the cause"),
        (Outcome(Status.WRONG, "the cause"), [], {}, 1, "the cause"),
    ],
)
def test_without_a_comparison_on_a_supported_gpu_nothing_is_written(
    tune, answer, flags, environment, status, cause
):
    found, printed, table = tune(lambda _: answer, *flags, **environment)
    assert (found, table) == (status, None) and cause in printed


def test_every_move_reaches_the_kernels_tuning():
    tuned = tuning.look_up("H100", 128)
    for kernel, moves in space.MOVES.items():
        for move in moves:
            found = dataclasses.asdict(candidates.changed(kernel, move, 128).tuning)
            assert found == dataclasses.asdict(tuned) | {kernel: vars(getattr(tuned, kernel)) | move}


def test_on_a_cpu_a_candidate_is_checked_and_never_timed():
    assert backends.ours("", candidates.changed("decode", {}, 64)).interpreted
    case = uniform(1, 1, 3, q_heads=1, kv_heads=1, head_dim=64)
    (found,) = candidates.compare(case, "decode", {"block_kv": 128})
    assert (found.status, found.timing) == (Status.OK, None)
