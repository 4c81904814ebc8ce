"""The search's control flow. A made-up card answers in place of the child process."""

import dataclasses
import json
import math
import types

import pytest

from bench._src import backends, jobs
from bench._src.backends import candidates
from bench._src.process import supervisor
from bench._src.process.finding import Finding, Result
from bench._src.results import Outcome, Spread, Status
from bench._src.suites.suite import uniform
from bench._src.tune import command, space
from jax_attn._tools import tuning
from tests.bench import made_up

ENTRIES = {
    "prefill": {"overlap": False, "narrow": False, "block_kv": 128, "stages": 2, "min_tiles_per_split": 4},
    "decode": {
        "fused_append": False,
        "cluster": 1,
        "stages": 2,
        "blocks_per_sm": 2,
        "min_tiles_per_split": 4,
    },
}
TABLE = {
    "format_version": tuning.FORMAT_VERSION,
    "head_dim": {
        head_dim: {kernel: {"basis": "reasoned", "values": values} for kernel, values in ENTRIES.items()}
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
            now += min(TRIAL_S, limit_s)
            if limit_s < TRIAL_S:
                return Finding(Result.HUNG)
            faults = [found for entry in job.args[-1] if isinstance(found := card(entry), Finding)]
            return faults[0] if faults else job()

        device = dataclasses.replace(made_up.GPU, **{"device_kind": "NVIDIA H100"} | environment)
        monkeypatch.setattr(jobs, "identify", lambda _: (device, []))
        monkeypatch.setattr(supervisor.Supervisor, "ask", ask)
        monkeypatch.setattr(command, "time", types.SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(jobs, "card", lambda _: "H100")
        monkeypatch.setattr(tuning, "TABLES", tmp_path)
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


def test_a_second_search_keeps_what_the_first_measured(tune, tmp_path):
    tune(with_overlap(50))
    first = (tmp_path / "H100.json").read_bytes()
    tune(with_overlap(200))
    assert (
        (tmp_path / "out/earlier/H100-1.json").read_bytes() == first != (tmp_path / "H100.json").read_bytes()
    )


@pytest.mark.parametrize("card", [path.stem for path in tuning.TABLES.glob("*.json")])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_every_move_reaches_the_kernels_tuning_and_stays_near_the_entrys_bytes(monkeypatch, card, head_dim):
    def size(values):
        return math.prod(values.get(field, 1) for field in ("block_kv", "stages", "blocks_per_sm"))

    monkeypatch.setattr(candidates, "table_name", lambda: card)
    tuned = dataclasses.asdict(tuning.look_up(card, head_dim))
    for kernel, entry in tuned.items():
        moves = space.moves(entry, hopper=True)
        assert {field for move in moves for field in move} == entry.keys()
        for move in moves:
            found = dataclasses.asdict(candidates.changed(kernel, move, head_dim).tuning)
            assert found == tuned | {kernel: entry | move}
            assert size(entry | move) <= (2 if kernel == "mma_prefill" else 1.5) * size(entry)


def test_a_card_without_wgmma_tunes_the_kernel_that_it_runs_and_can_read_the_result(
    attn_bench, in_process, monkeypatch, tmp_path
):
    def compare(case, kernel, *entries):
        assert case.decode == (kernel == "decode")
        return [made_up.outcome(50 if each.get("block_q") == 64 else 100) for each in entries]

    monkeypatch.setattr(
        jobs, "identify", lambda _: (dataclasses.replace(made_up.GPU, device_kind="NVIDIA A100"), [])
    )
    monkeypatch.setattr(jobs, "card", lambda _: "A100")
    monkeypatch.setattr(candidates, "compare", compare)
    assert attn_bench("tune", "--out=.")[0] == 0
    monkeypatch.setattr(tuning, "TABLES", tmp_path)
    entries = tuning.table("A100")["head_dim"]["128"]
    assert {kernel for kernel in entries if entries[kernel]["basis"] == "measured"} == {
        "mma_prefill",
        "decode",
    }
    assert entries["mma_prefill"]["values"]["block_q"] == 64

    (tmp_path / "A100.json").write_text("{}")
    status, _, err = attn_bench("tune", "--out=.")
    assert status == 2 and "lacks" in err


def test_on_a_cpu_a_candidate_is_checked_and_never_timed():
    assert backends.ours("", candidates.changed("decode", {}, 64)).interpreted
    case = uniform(1, 1, 3, q_heads=1, kv_heads=1, head_dim=64)
    (found,) = candidates.compare(case, "plain_decode", {"block_kv": 128})
    assert (found.status, found.timing) == (Status.OK, None)
