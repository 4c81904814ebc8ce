"""Hopper's prefill in the emulator: its plan, the costs that the plan assumes, and its counts."""

import dataclasses

import jax
import numpy as np
import pytest

from jax_attn._src.core.mask import Mask
from jax_attn._src.scheduler.costs import CostModel
from jax_attn._src.scheduler.tiles import KVTiles
from jax_attn._tools import CARDS
from parity._src.cases import edits
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.kernels import walks
from tests.jax_attn.kernels.test_decode import padded
from tests.jax_attn.kernels.walks import Setting
from tests.marks import full

pytestmark = needs_linux


def instructions(q_lens, kv_lens, **fields):
    case = padded(kv_lens, 2048, q_lens=q_lens, num_splits=1, **fields)
    return emulator.check(case, kernel="prefill", num_sms=1)[-1].instructions


@pytest.mark.parametrize(
    ("pool", "limit"), [({}, 2600), ({"page_size": 1}, 3700), full({"head_dim": 256}, 4500)], ids=str
)
def test_warp_instructions_for_64_more_keys(pool, limit):
    each = (instructions((32,), (1024,), **pool) - instructions((32,), (512,), **pool)) / 8
    assert 0 < each <= limit


@pytest.mark.full
def test_the_costs_are_the_emulators_counts():
    """Each step has three work tiles without keys, as the empty one has, and the one that is counted."""

    def step(queries, keys):
        return instructions((1, queries), (0, keys), padded_rows=65 - queries)

    model, empty = CostModel.counted(128), instructions((0, 0), (0, 0), padded_rows=66)
    for queries, keys in (1, 500), (1, 2000), (32, 100), (32, 500), (32, 2000):
        count = -(-keys // 128)
        tiles = KVTiles(0, 0, (keys - queries + 1) // 128, count)
        assert 128 * int(model.of(tiles, queries == 1)) == pytest.approx(
            step(queries, keys) - empty, rel=0.15
        )


@pytest.mark.parametrize(
    ("setting", "batch", "total_q"),
    [
        (Setting(), 256, 2048),
        full(Setting(kv_heads=3, group=5, mask=Mask(1500, 0), capacity=8192, num_sms=17), 7, 16384),
        full(Setting(kv_heads=4, group=7, mask=Mask(700, 90), capacity=2048, num_splits=3), 33, 300),
        full(Setting(kv_heads=2, capacity=4096, num_splits=1), 600, 2500),
    ],
    ids=["mixed-step", "window", "three-splits", "one-split"],
)
def test_the_kernel_makes_the_plan_that_the_schedule_tests_judge(setting, batch, total_q):
    def both(kv_lens, bounds):
        call = walks.call_of(setting, kv_lens, bounds)
        planner = walks.planner(setting, total_q, call)
        plans = planner.plan(call, CARDS["H100"]), planner.under_xla(call)
        return [(each.query_tiles[:], each.schedules[:], infos and infos[:]) for each, infos in plans]

    def steps():
        rng, plan = np.random.default_rng(batch), jax.jit(both)
        for live in 0, 1, batch // 2, batch:
            kv_lens = rng.integers(0, setting.capacity + 1, batch) >> rng.integers(0, 8, batch)
            q_lens = (np.arange(batch) < live) * rng.integers(1, 4, batch)
            q_lens[0] += (total_q - q_lens.sum()) // rng.integers(1, 3) * (live > 0)
            yield jax.device_get(plan(np.int32(kv_lens), np.cumsum([0, *q_lens], dtype=np.int32)))

    plans, launches = emulator.call(lambda: list(steps()))
    assert [launch.name for launch in launches] == ["paged_plan"] * 4
    for (tiles, schedules, infos), (wanted_tiles, wanted_schedules, wanted_infos) in plans:
        jax.tree.map(np.testing.assert_array_equal, schedules, wanted_schedules)
        in_use = wanted_tiles.tokens > 0
        for name in "first_row", "tokens", "end_key", "invalid":
            np.testing.assert_array_equal(getattr(tiles, name)[in_use], getattr(wanted_tiles, name)[in_use])
        if infos is not None:
            np.testing.assert_array_equal(infos.splits, wanted_infos.splits)
            split = wanted_infos.splits > 0
            for ours, wanted in zip(*map(jax.tree.leaves, (infos, wanted_infos)), strict=True):
                np.testing.assert_array_equal(ours[split], wanted[split])


@pytest.mark.parametrize("num_sms", [None, full(2)], ids=["one-wave", "planned"])
def test_a_bad_page_spoils_its_whole_sequence_and_no_other(num_sms):
    case = padded((70, 0, 200), 256, q_lens=(40, 0, 100), padded_rows=3, q_heads=10, kv_heads=2)
    launches = emulator.check(case, num_sms=num_sms)
    assert [launch.name for launch in launches] == ["paged_plan"] * bool(num_sms) + ["paged_prefill"]
    for place in (0, 0), (2, 3):
        stray = (*case.edits, edits.overwrite("page_table", place, -1))
        emulator.check(dataclasses.replace(case, edits=stray), num_sms=num_sms)


@pytest.mark.full
@pytest.mark.parametrize(
    "fields",
    [
        {"page_size": 1, "flat_table": True, "layout": "NH2D", "layers": 3, "layer": 1},
        {"page_size": 12, "head_dim": 64, "window_size": (300, 0), "layout": "HND"},
        {"page_size": 3, "head_dim": 192},
        {"page_size": 1, "head_dim": 80, "traced_scale": True, "scale": -0.1},
        {"page_size": 5, "head_dim": 96, "out_dtype": "float32", "layout": "HPND"},
        {"page_size": 2, "head_dim": 256, "scale": -0.05, "softcap": 3.0},
    ],
    ids=str,
)
def test_gathered_pages_in_every_order(fields):
    case = padded(
        (130, 1500, 0, 140), 1536, q_lens=(1, 3, 2, 40), padded_rows=2, q_heads=10, kv_heads=2, **fields
    )
    for seed in range(4):
        launches = emulator.check(case, kernel="prefill", num_sms=3, seed=seed)
    assert any(name.startswith("cp.async.cg") for name in launches[1].by_opcode)


@pytest.mark.parametrize("head_dim", [full(32), 80, full(96), full(256)])
def test_rows_that_tma_cannot_move_follow_one_another_in_one_block(head_dim):
    """A consumer meets wide, narrow, empty and split tiles in turn, and the last rows of q."""
    case = padded(
        (40, 0, 1500, 9, 300, 2), 1536, q_lens=(27, 2, 1, 9, 13, 2), q_heads=10, kv_heads=2, head_dim=head_dim
    )
    for seed in range(3):
        launches = emulator.check(case, kernel="prefill", num_sms=3, seed=seed)
    rows = [name for name in launches[1].arguments if f"[54, 10, {head_dim}]" in name]
    assert len(rows) == 2  # q and the output, neither padded
