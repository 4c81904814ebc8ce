"""The decode kernel's PTX in the emulator: its counts, its combine, and its conversions."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._src.scheduler.stream_k import Quota
from parity._src.cases import edits
from parity._src.cases.case import Case
from tests import emulator
from tests.gate.environments import needs_linux

pytestmark = needs_linux
GARBAGE = (edits.fill_unseen_slots(math.nan), edits.fill_unseen_table_entries(-1))
FP8 = {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads"}
PAGES_OF_1 = {"page_size": 1}


def padded(kv_lens, capacity, **fields):
    """Cases that differ only in their lengths then share a compiled kernel."""
    case = Case(name="", kv_lens=tuple(kv_lens), **{"q_heads": 4, "kv_heads": 1, "edits": GARBAGE} | fields)
    pages, counts = capacity // case.page_size, case.page_counts
    return dataclasses.replace(
        case, spare_columns=pages - max(counts), spare_pages=pages * len(counts) - sum(counts)
    )


@pytest.mark.parametrize(
    ("gpu", "pool", "limit"),
    [
        ("H100", {}, 1100),
        ("H100", FP8, 1600),
        ("H100", PAGES_OF_1, 2200),
        pytest.param("A100", {}, 2000, marks=pytest.mark.full),
        ("A100", FP8, 3000),
        pytest.param("A100", PAGES_OF_1, 3000, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_warp_instructions_for_64_more_keys_and_each_byte_once(gpu, pool, limit):
    def run(keys):
        (launch,) = emulator.check(padded([keys], 2048, num_splits=1, **pool), gpu)
        pools = [
            n for name, n in zip(launch.arguments, launch.bytes_read, strict=True) if ", 1, 128]" in name
        ]
        assert pools == [keys * 128 * (1 if pool is FP8 else 2)] * 2
        return launch.instructions

    each = (run(1999) - run(975)) / 16
    assert 0 < each <= limit


def arrivals(launch):
    """At counters. Each of a block's four warps issues the instruction, for the one thread that arrives."""
    return launch.by_opcode["atom.acq_rel.gpu.global.add.u64"] // 4


def attend(seed, lengths, gpu="H100", **options):
    """Outputs as bits. Two KV heads, and a table that holds 16,384 tokens."""
    rng = np.random.default_rng(seed)
    q = rng.standard_normal((len(lengths), 6, 32)).astype(jnp.bfloat16)
    k, v = rng.standard_normal((2, 64, 256, 2, 32)).astype(jnp.bfloat16)
    table = np.stack([rng.permutation(64) for _ in lengths]).astype(np.int32)
    implementation = jax_attn.Pallas(gpu=gpu)
    call = functools.partial(jax_attn.paged_attention, implementation=implementation, **options)
    return np.asarray(jax.jit(call)(q, k, v, table, np.int32(lengths))).view(np.uint16)


def test_the_bits_depend_on_neither_the_order_of_blocks_nor_what_the_counters_held():
    lengths = [16000, 700, 0]  # The first takes two levels of the tree.
    run = functools.partial(emulator.call, attend, 0, lengths)
    expected, (launch,) = run(garbage=0, grid_id=7)
    assert arrivals(launch) > 2 * (63 + 3)
    for seed, settings in enumerate(
        [
            {"garbage": "previous", "grid_id": 7},  # a replay of a CUDA graph
            {"garbage": "previous", "grid_id": 7, "resident_blocks": 1},
            {"garbage": "random"},
            {"garbage": 0xFF, "resident_blocks": 3},
        ]
    ):
        np.testing.assert_array_equal(run(seed=seed + 1, **settings)[0], expected)
    for share in 0.3, 0.8:
        aborted, _ = run(grid_id=8, abort_after=int(share * launch.instructions), resident_blocks=16)
        assert (aborted != expected).any()
        np.testing.assert_array_equal(run(garbage="previous", grid_id=9)[0], expected)


@pytest.mark.full
def test_a_tree_of_three_levels():
    case = padded([128 * 800], 128 * 800, head_dim=32, page_size=1024, num_splits=800, sinks=True)
    (launch,) = emulator.check(case)
    assert arrivals(launch) == 800 + 30 + 2


@pytest.mark.parametrize(
    "speculative", [False, pytest.param(True, marks=pytest.mark.full)], ids=["decode", "speculative"]
)
def test_random_batches(speculative):
    """Forty sequences take two rounds of the search, and few SMs give each block several work tiles."""
    rng = np.random.default_rng(speculative)
    for seed in range(4):
        kv_lens = (rng.integers(0, 1025, 40) >> rng.integers(0, 9, 40)).tolist()
        fields = {"q_heads": 9, "kv_heads": 3, "head_dim": 32, "page_size": 16, "append": True}
        if speculative:
            q_lens = rng.multinomial(150, rng.dirichlet([0.2 + seed] * 40)).tolist()
            fields |= {"q_lens": tuple(q_lens), "padded_rows": 10, "window_size": (300, 0)}
        launches = emulator.check(padded(kv_lens, 1024, **fields), num_sms=11, seed=seed)
        assert [each.name for each in launches] == ["paged_decode"]


@pytest.mark.full
def test_padding_costs_no_more_than_as_many_empty_decode_rows():
    fields = {"q_heads": 9, "kv_heads": 3, "head_dim": 32, "page_size": 16, "append": True}
    kv_lens, fields = (500,) + (0,) * 39, fields | {"window_size": (300, 0)}
    launches = (
        emulator.check(
            padded(kv_lens, 1024, q_lens=q_lens, padded_rows=160 - sum(q_lens), **fields), num_sms=11
        )[-1]
        for q_lens in [(1,) + (0,) * 39, (1,) + (4,) * 39]
    )
    assert next(launches).instructions <= next(launches).instructions


def test_a_bad_page_spoils_every_query_tile_of_its_sequence_and_no_other():
    fields = {"q_heads": 9, "kv_heads": 3, "head_dim": 32, "page_size": 16, "append": True}
    bad = edits.overwrite("page_table", (0, 2), -1)
    q_lens = (40, 110) + (0,) * 38
    fields |= {"q_lens": q_lens, "padded_rows": 10, "window_size": (300, 0), "edits": (bad,)}
    emulator.check(padded((40, 500) + (0,) * 38, 1024, **fields), num_sms=11)


def test_ranges_share_out_every_tile_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        costs = 1 + (rng.integers(0, 400, 30) >> rng.integers(0, 9, 30))
        starts, tiles = np.cumsum(costs) - costs, int(rng.integers(1, 200))
        slack = tiles // 32
        first, count = map(
            np.asarray, Quota(jnp.int32(tiles), jnp.int32(slack)).ranges_of(np.int32(starts), np.int32(costs))
        )
        loads = np.zeros(-(-costs.sum() // tiles), int)
        for start, cost, number, splits in zip(starts, costs, first, count, strict=True):
            assert number * tiles < start + cost and start < (number + 1) * tiles  # That block comes by here.
            sizes = np.diff([start, *(tiles * (number + i) for i in range(1, splits)), start + cost])
            assert sizes.min() > 0
            loads[number : number + splits] += sizes
        assert loads.max() <= tiles + 2 * slack


def every_fp8_value(dtype, gpu):
    """Appends every bfloat16 and float32s near each tie, and reads every FP8 value back as K and as V."""
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    finite = np.sort(codes.astype(np.float32)[np.isfinite(codes.astype(np.float32))])
    ties = (finite[1:] + finite[:-1]) / 2
    near = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    k_new, v_new = every.reshape(256, 2, 128), np.resize(near, (256, 2, 128))
    pool, table, ones = np.zeros((256, 1, 2, 128), dtype), np.arange(256)[:, None], np.ones(256, np.int32)
    table = np.pad(table, ((0, 0), (0, 1023)))  # Or else each head gets a block, and all wait for all.
    q = np.zeros((256, 2, 128), jnp.bfloat16)
    q[:, 0, 0] = 1

    @functools.partial(jax.jit, static_argnums=0)
    def step(implementation, k_new, v_new):
        options = {"scale": 1.0, "return_lse": True, "out_dtype": jnp.float32}
        return jax_attn.append_and_attend(
            q, pool, pool, k_new, v_new, table, ones, implementation=implementation, **options
        )

    kernels = jax_attn.Pallas(gpu=gpu, num_sms=4)
    stored = [
        [np.asarray(x).astype(np.float32) for x in step(each, k_new, v_new)[2:]] for each in (kernels, "xla")
    ]
    values = np.clip(codes.astype(np.float32), finite[0], finite[-1])
    k_new, v_new = np.zeros((2, 256, 2, 128), np.float32)
    k_new[:, 0, 0], v_new[:, 1] = values, [np.roll(values, i)[:128] for i in range(256)]
    out, lse, _, _ = step(kernels, k_new, v_new)
    return stored, (np.asarray(out)[:, 1], v_new[:, 1]), (np.asarray(lse)[:, 0], values)


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [
        ("A100", jnp.float8_e4m3fn),
        ("H100", jnp.float8_e4m3fn),
        ("A100", jnp.float8_e5m2),
    ],
)
@pytest.mark.full
def test_fp8_converts_exactly_both_ways(gpu, dtype):
    (stored, values, keys), _ = emulator.call(every_fp8_value, dtype, gpu, gpu=gpu)
    np.testing.assert_array_equal(*stored)
    np.testing.assert_array_equal(*values)
    np.testing.assert_allclose(*keys, rtol=3e-7)  # It has been to base 2 and back.


@pytest.mark.parametrize("factor", [2.0**40, 2.0**-40], ids=["large", "small"])
def test_bfloat16_queries_outside_the_range_of_float16_on_an_fp8_pool(factor):
    case = padded([300], 2048, num_splits=1, traced_scale=True, scale=0.1 / factor, **FP8)
    emulator.check(dataclasses.replace(case, edits=(edits.times_q(factor),)))


@pytest.mark.full
@pytest.mark.parametrize("q_lens", [None, (40,)], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "sizes", [{"head_dim": 264}, {"head_dim": 72, "v_head_dim": 64, "latent": True}], ids=str
)
def test_fp8_rows_that_are_aligned_to_only_8_bytes(sizes, q_lens):
    emulator.check(padded([100], 128, q_lens=q_lens, kv_dtype="float8_e4m3fn", **sizes))
