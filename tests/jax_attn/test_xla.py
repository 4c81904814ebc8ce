"""The XLA path's blocking, for each platform, and its append to an FP8 pool on a CPU."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._src import dispatch
from jax_attn._src.core import pool
from jax_attn._src.xla import blocking
from parity._src import runner
from parity._src.cases import options
from tests.jax_attn.calls import PREFILL, assert_same_bits

pytestmark = pytest.mark.optimised
# Loops of several turns at small sizes, traced on the one and static on the other.
SMALL = blocking.Platform(
    block_q=16, block_kv=(16, 32), elements=2**13, static_turns=1, invariant=(8, 32), branches=True
)
PLATFORMS = [dataclasses.replace(SMALL, static_turns=99), SMALL, blocking.ACCELERATOR]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))])
def test_a_mixed_step_is_right_however_it_is_blocked(seed, monkeypatch):
    rng = random.Random(seed)
    q_lens = rng.sample([rng.randint(17, 40), rng.randint(5, 9), 4, 3, 1, 1, *[0] * 24], 30)
    kv_lens = tuple(count + rng.randint(0, 70) for count in q_lens)
    case = dataclasses.replace(PREFILL, q_lens=tuple(q_lens), kv_lens=kv_lens, padded_rows=3, seed=seed)
    case = dataclasses.replace(options.with_random_options(case, rng), batch_invariant=False)
    monkeypatch.setattr(blocking, "CPU", PLATFORMS[seed % 3])
    result = runner.run_case(case, "xla")
    assert result.status == "passed", result.record()


def shapes(rows, batch, max_pages, ragged):
    array, cache = jax.ShapeDtypeStruct, jax.ShapeDtypeStruct((99, 64, 8, 128), jnp.bfloat16)
    metadata = array((batch, max_pages), "int32"), array((batch,), "int32"), array((batch + 1,), "int32")
    return array((rows, 32, 128), jnp.bfloat16), cache, cache, *metadata[: 2 + ragged]


def test_a_prompt_among_empty_rows_gets_the_tiles_that_it_gets_alone(monkeypatch):
    calls = []
    monkeypatch.setattr(dispatch, "attend", lambda call, _: (calls.append(call), None, ()))
    for batch in (1, 256):
        jax.eval_shape(jax_attn.paged_attention, *shapes(512, batch, 8, ragged=True))
    alone, padded = (
        [(own.block_q, own.block_kv) for own in blocking.blockings(call, blocking.CPU) if 300 in own.q_lens]
        for call in calls
    )
    assert alone == padded == [(64, 128)]


@pytest.mark.parametrize(("max_pages", "waits"), [(64, False), (2048, True)])
def test_a_gpu_waits_for_the_host_only_when_the_table_is_wide(max_pages, waits):
    """A loop with a static trip count compares its counter with a constant."""
    traced = jax.jit(jax_attn.paged_attention).trace(*shapes(8, 8, max_pages, ragged=False))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    conditions = [
        loop.partition("} do {")[0].partition("cond {")[2] for loop in program.split("stablehlo.while")[1:]
    ]
    assert conditions and any("stablehlo.constant" not in condition for condition in conditions) == waits


@pytest.mark.parametrize("layout", ["NHD", pytest.param("HPND", marks=pytest.mark.full)])
def test_an_fp8_append_reaches_every_window_of_its_map(layout, monkeypatch):
    monkeypatch.setattr(pool, "_MAPPED_SLOTS", 12)
    rng, sizes = np.random.default_rng(0), {"pages": 11, "page_size": 4, "kv_heads": 2, "head_dim": 3}
    cache = rng.integers(1, 99, [2, *(sizes[axis] for axis in pool.LAYOUTS[layout])]).astype(
        jnp.float8_e4m3fn
    )
    new = -rng.integers(1, 99, (17, 2, 3)).astype(cache.dtype)
    table = jnp.int32([[10, 0, 3], [2, 11, 6], [-1, -1, -1]])
    append = functools.partial(
        jax_attn.append_kv,
        page_table=table,
        kv_lens=[10, 9, 0],
        cu_q_lens=[0, 9, 16, 17],
        layout=layout,
        layer=1,
    )
    wide = cache.astype(np.float32)
    want = append(wide, wide, new, new)[0].astype(cache.dtype)
    assert np.count_nonzero(np.float32(want) < 0) == 12 * 2 * 3
    assert_same_bits(append(cache, cache, new, new)[0], want)
