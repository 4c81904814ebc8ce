"""The search's control flow. A made-up card answers in place of the child process."""

import dataclasses
import json
import math
import sys
import types
from pathlib import Path

import pytest

from bench._src import backends, jobs
from bench._src.backends import candidates
from bench._src.process import supervisor
from bench._src.process.finding import Finding, Result
from bench._src.results import Outcome, Spread, Status
from bench._src.suites.suite import uniform
from bench._src.tune import command, space
from jax_attn._tools import CARDS, select, tuning
from tests.bench import made_up

RELEASED = Path(__file__).parents[2] / "jax_attn/data/tuning"
START = dataclasses.asdict(tuning.Tuning())
TRIAL_S = 10


@pytest.fixture
def tune(attn_bench, monkeypatch, tuning_folder):
    """`card` gives an entry's time, outcome or fault. Returns the status, the output and the table."""

    def invoke(card, *flags, gpu="H100", **environment):
        now = 0

        def ask(_, job, limit_s):
            nonlocal now
            now += min(TRIAL_S, limit_s)
            if limit_s < TRIAL_S:
                return Finding(Result.HUNG)
            faults = [found for entry in job.args[-1] if isinstance(found := card(entry), Finding)]
            return faults[0] if faults else job()

        device = dataclasses.replace(made_up.GPU, **{"device_kind": f"NVIDIA {gpu}"} | environment)
        monkeypatch.setattr(jobs, "identify", lambda _: (device, []))
        monkeypatch.setattr(supervisor.Supervisor, "ask", ask)
        monkeypatch.setattr(command, "time", types.SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(jobs, "card", lambda _: gpu)
        monkeypatch.setattr(jobs, "kernel", lambda _, *arguments: candidates.serving(*arguments))
        monkeypatch.setattr(
            candidates, "compare", lambda _, __, *entries: [made_up.outcome(card(each)) for each in entries]
        )
        status, out, err = attn_bench("tune", *flags)
        path = tuning_folder / f"{gpu}.json"
        tuning._read_once.cache_clear()  # As in the next process.
        return status, out + err, json.loads(path.read_text())["head_dim"] if path.exists() else None

    return invoke


def without_overlap(answer):
    return lambda entry: 100 if entry.get("overlap", True) else answer


def test_gains_add_up_and_the_kernels_read_them(tune):
    def card(entry):
        return 100 - 10 * (entry.get("fused_append") is False) - 20 * (entry["min_tiles_per_split"] == 4)

    status, printed, table = tune(card)
    decode, gains = table["128"]["decode"], {"fused_append": False, "min_tiles_per_split": 4}
    assert (status, list(table)) == (0, ["128"]) and "decode_sm80: measured" in printed
    assert tuning.look_up("H100", 128) == tuning.Tuning().changed("decode", gains)
    assert (decode["basis"], decode["device"], decode["untried"]) == ("measured", "NVIDIA H100", [])
    assert decode["latency_us"] == {case.name: 70 for case in space.cases("decode", 128)}


@pytest.mark.parametrize("version", ["1", "2"])
def test_tuning_one_head_dim_loses_nothing_else_of_a_released_table(tune, tuning_folder, version):
    (path := tuning_folder / "H100.json").write_bytes(
        stored := (RELEASED / version / "H100.json").read_bytes()
    )
    before = tuning.read(path)["head_dim"]
    _, _, table = tune(without_overlap(50), "--head_dim=80")
    assert not tuning.look_up("H100", 80).prefill.overlap
    assert table == before | {
        "80": before["80"] | {name: table["80"][name] for name in ("prefill", "decode")}
    }
    assert table["80"]["plain_decode"]["values"]["cluster"] == 8
    assert [each.read_bytes() for each in (tuning_folder / "earlier").iterdir()] == [stored]


def test_out_leaves_the_users_folder_alone_and_a_bad_table_there_is_refused(tune, tuning_folder):
    assert tune(without_overlap(50), "--out=there")[0] == 0 and not list(tuning_folder.iterdir())
    path = Path("there/H100.json")
    assert not tuning.read(path)["head_dim"]["128"]["prefill"]["values"]["overlap"]
    path.write_text("{")
    status, printed, _ = tune(without_overlap(50), "--out=there")
    assert (status, path.read_text()) == (2, "{") and "there/H100.json cannot be used" in printed


def test_no_table_is_written_that_the_kernels_could_not_read(tune, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    status, printed, table = tune(without_overlap(50))
    assert (status, table) == (2, None) and "need pydantic" in printed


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
    found, printed, table = tune(without_overlap(answer))
    prefill = table["128"]["prefill"]
    first, *later = prefill["trials"]
    assert (found, prefill["values"], first["verdict"]) == (status, START["prefill"], verdict)
    assert reason in first["reason"] and f"overlap=false: {verdict}" in printed
    assert {each["verdict"] for each in later} == {"no better"}


def test_an_entry_that_the_budget_did_not_reach_is_not_written(tune):
    status, _, table = tune(without_overlap(50), f"--budget={3.5 * TRIAL_S}")
    prefill = table["128"]["prefill"]
    assert (status, list(table["128"])) == (0, ["prefill"])
    assert (prefill["basis"], len(prefill["trials"])) == ("measured", 1) and prefill["untried"]


@pytest.mark.parametrize(
    ("answer", "flags", "environment", "status", "cause"),
    [
        (100, [], {"platform": "cpu"}, 2, "needs a GPU"),
        (100, [], {"device_kind": "NVIDIA L4"}, 2, "does not support the NVIDIA L4"),
        (100, ["--head_dim=59"], {}, 2, "one of 32, 64"),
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


@pytest.mark.parametrize("card", tuning.CARDS)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_every_move_is_a_valid_entry_near_the_first_ones_bytes(tmp_path, card, head_dim):
    def size(values):
        return math.prod(values.get(field, 1) for field in ("block_kv", "stages", "blocks_per_sm"))

    tuned = dataclasses.asdict(tuning.look_up(card, head_dim))
    for kernel in map(select.name_of, select.KERNELS):
        name, moves = space.ENTRIES[kernel], space.moves(kernel, CARDS[card], head_dim)
        fields = {field for move in moves for field in move}
        assert fields == tuned[name].keys() - {"pairs"} or kernel.startswith("mla")  # Only MLA has pairs.
        assert max(size(tuned[name] | move) for move in moves) <= 2 * size(tuned[name])
        entries = {str(number): {name: {"values": move}} for number, move in enumerate(moves)}
        (tmp_path / "table").write_text(json.dumps({"format_version": 3, "head_dim": entries}))
        assert tuning.read(tmp_path / "table")["head_dim"] == entries


def test_every_case_of_a_search_runs_the_kernel_that_is_tuned():
    served = [
        {candidates.serving("H100", case) for case in space.cases(each, 128)} for each in space.WORKLOADS
    ]
    assert served == [{"prefill_sm90"}, {"decode_sm80"}]


def test_a_card_without_wgmma_tunes_the_kernel_that_it_runs(tune):
    status, _, table = tune(lambda entry: 50 if entry.get("block_q") == 64 else 100, gpu="A100")
    assert (status, set(table["128"])) == (0, {"mma_prefill", "decode"})
    assert tuning.look_up("A100", 128).mma_prefill.block_q == 64


def test_a_b200_tunes_its_own_prefill(tune):
    status, _, _ = tune(lambda entry: 100 if entry.get("polynomial", True) else 50, gpu="B200")
    assert status == 0 and not tuning.look_up("B200", 128).tcgen05.polynomial


def test_on_a_cpu_a_candidate_is_checked_and_never_timed():
    candidate = candidates.changed("prefill", {"block_kv": 64}, 64)
    assert backends.ours("", candidate).interpreted and candidate.tuning.prefill.block_kv == 64
    case = uniform(1, 1, 3, q_heads=1, kv_heads=1, head_dim=64)
    (found,) = candidates.compare(case, "prefill", {"block_kv": 64})
    assert (found.status, found.timing, found.kernel) == (Status.OK, None, "prefill_sm90")
