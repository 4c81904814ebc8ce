"""`flash_attn_with_kvcache` on flash-attn's own grid, judged as flash-attn judges itself."""

import itertools

import pytest
import torch

from jax_attn import compat
from tests.jax_attn.compat.kvcache_grid import GRID, Point, check, sample

DRAWN = sample(1000, seed=0)
BEYOND = sample(16, seed=1, batch_idx=(True,), dtype=(torch.float16, torch.bfloat16))


def values(point, axes, together=1):
    return set(itertools.combinations([(axis, getattr(point, axis)) for axis in axes], together))


def covering(points, axes, together=1):
    """A few of the points, which hold the values of any so many axes in every combination that all do."""
    held = {point: values(point, axes, together) for point in points}
    missing, chosen = set().union(*held.values()), []
    while missing:
        chosen.append(max(points, key=lambda point: len(held[point] & missing)))
        missing -= held[chosen[-1]]
    return chosen


SAMPLE = covering(DRAWN, GRID, together=2)
QUICK = covering(SAMPLE, GRID) + covering(BEYOND, ("dtype", "leftpad", "append"))


def test_the_sample_has_every_two_values_of_the_grid_that_flash_attn_does_not_skip():
    each = [[(axis, value) for value in GRID[axis]] for axis in GRID]
    every = {pair for axes in itertools.combinations(each, 2) for pair in itertools.product(*axes)}
    allowed = {pair for pair in every if not Point(**{"lengths": None, "append": True} | dict(pair)).skipped}
    assert set().union(*(values(point, GRID, 2) for point in SAMPLE)) == allowed


@pytest.mark.parametrize(
    "point",
    [
        pytest.param(point, id=str(point.seed), marks=() if point in QUICK else pytest.mark.full)
        for point in SAMPLE + BEYOND
    ],
)
def test_the_grid(point, record_property):
    record_property("share", check(point))


@pytest.mark.parametrize(
    "point",
    [
        Point(lengths=(1, 44), kv_heads=1, append=True, rotary_fraction=0.5, batch_idx=True),
        pytest.param(
            Point(lengths=(3, 24), kv_heads=1, append=True, causal=True, leftpad=True, alibi=True),
            marks=pytest.mark.full,
        ),
        pytest.param(
            Point(lengths=(5, 48), kv_heads=1, page_size=16, append=True, append_all=False, local=True),
            marks=pytest.mark.full,
        ),
    ],
    ids=["contiguous", "leftpad", "paged"],
)
def test_the_kernels(point):
    check(point, "interpret")


@pytest.mark.parametrize(
    "fault",
    [
        {"rotary_interleaved": False},
        pytest.param({"cache_leftpad": None}, marks=pytest.mark.full),
        pytest.param({"causal": False}, marks=pytest.mark.full),
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_the_verdict_catches_a_wrong_convention(fault):
    def faulty(**arguments):
        return compat.flash_attn_with_kvcache(**arguments | fault)

    with pytest.raises(AssertionError):
        check(
            Point(lengths=(3, 40), append=True, rotary_fraction=1, causal=True, leftpad=True), "xla", faulty
        )
