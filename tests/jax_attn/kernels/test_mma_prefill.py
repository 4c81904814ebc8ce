"""The `mma` prefill kernel's PTX in the emulator: its counts, its schedule, its bits and its conversions."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from parity._src.cases import edits
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.kernels.test_decode import FP8, PAGES_OF_1, arrivals, padded
from tests.marks import full

pytestmark = needs_linux


@pytest.mark.parametrize(("pool", "limit"), [({}, 5500), full(PAGES_OF_1, 5500), full(FP8, 9500)], ids=str)
def test_warp_instructions_for_64_more_keys_and_each_byte_once(pool, limit):
    def run(keys):
        (launch,) = emulator.check(padded([keys], 2048, q_lens=(32,), num_splits=1, **pool), "A100")
        reads = [
            n for name, n in zip(launch.arguments, launch.bytes_read, strict=True) if ", 1, 128]" in name
        ]
        assert reads == [keys * 128 * (1 if pool is FP8 else 2)] * 2
        return launch.instructions

    each = (run(1999) - run(975)) / 16
    assert 0 < each <= limit


def batch(kv_lens, q_lens, **fields):
    """Forty sequences, which take two rounds of the search, in 600 rows. All share a compiled kernel."""
    empty = (0,) * (40 - len(kv_lens))
    fields |= {"q_heads": 18, "kv_heads": 6, "head_dim": 32, "page_size": 16}
    return padded((*kv_lens, *empty), 2048, q_lens=(*q_lens, *empty), padded_rows=600 - sum(q_lens), **fields)


def run(case, **settings):
    (launch,) = emulator.check(case, "A100", kernel="prefill", num_sms=7, **settings)
    return launch


def test_random_batches():
    rng = np.random.default_rng(0)
    for seed in range(4):
        kv_lens = (rng.integers(0, 2049, 40) >> rng.integers(0, 12, 40)).tolist()
        q_lens = rng.multinomial(590, rng.dirichlet([0.02 + seed * seed / 4] * 40)).tolist()
        run(batch(kv_lens, q_lens), seed=seed)


def test_only_a_sequence_that_would_outlast_the_rest_is_split():
    assert not arrivals(run(batch([600], [600])))
    # With the padding, the work is (32 + 2 + 13) KV tiles on 6 heads, and 14 blocks are resident.
    assert arrivals(run(batch([2048, 100], [40, 40]), garbage="random")) == 2 * 6


@pytest.mark.parametrize(("column", "q_len"), [(0, 1), (127, 1), (127, 90)])
def test_a_bad_page_spoils_every_split_and_query_tile_of_its_sequence_and_no_other(column, q_len):
    run(batch([2048, 100], [q_len, 50], edits=(edits.overwrite("page_table", (0, column), -1),)))


def in_chunks(gpu, steps, **options):
    """Of one sequence's 300 tokens, the bits of the last queries of each step: (length, queries, row)."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((300, 3, 32)).astype(jnp.bfloat16)
    k, v = rng.standard_normal((2, 20, 16, 1, 32)).astype(jnp.bfloat16)
    table = np.stack([np.arange(20, dtype=np.int32)] * 2)
    options |= {"implementation": jax_attn.Pallas(gpu=gpu), "batch_invariant": True, "out_dtype": jnp.float32}
    attend = jax.jit(functools.partial(jax_attn.paged_attention, return_lse=True, **options))
    found = []
    for length, queries, row in steps:
        rows = np.roll(q, row + queries - length, axis=0)
        results = attend(rows, k, v, table, np.int32([77, length]), np.int32([0, row, row + queries]))
        found.append([np.asarray(x)[row : row + queries].view(np.uint32) for x in results])
    return found


@pytest.mark.parametrize(
    ("gpu", "options"),
    [
        ("A100", {"window_size": (200, 0)}),
        full("H100", {"window_size": (200, 0)}),
        full("L40S", {"softcap": 2.0, "alibi_slopes": np.float32([0.1, 0.01, 0])}),
    ],
)
def test_batch_invariant_bits_do_not_depend_on_where_a_row_falls(gpu, options):
    """A tile of keys that is on an edge for a row's neighbours in one step is not in another."""
    steps = [(300, 300, 0), (300, 1, 5), (256, 1, 0), (257, 100, 31), (128, 1, 9)]
    (whole, *chunks), _ = emulator.call(functools.partial(in_chunks, gpu, steps, **options), gpu=gpu)
    for (length, queries, _), chunk in zip(steps[1:], chunks, strict=True):
        np.testing.assert_equal(chunk, [x[length - queries : length] for x in whole])


@pytest.mark.full
def test_a_traced_scale_of_either_sign_or_zero():
    case = padded([200], 256, q_lens=(40,), head_dim=32, traced_scale=True)
    for scale in 0.2, -0.2, 0.0:
        emulator.check(dataclasses.replace(case, scale=scale), "A100")


def every_fp8_value(gpu, stored, dtype):
    """A query that sees one key gets its value, and its first channel as the LSE."""
    codes = np.arange(256, dtype=np.uint8).view(stored)
    codes = codes[np.isfinite(codes.astype(np.float32))]
    k, v = np.zeros((2, len(codes), 1, 1, 32), stored)
    k[:, 0, 0, 0], v[:, 0, 0] = codes, [np.roll(codes, -i)[:32] for i in range(len(codes))]
    q = np.zeros((len(codes), 1, 32), dtype)
    q[..., 0] = 1
    options = {"scale": 1.0, "window_size": (0, 0), "return_lse": True, "out_dtype": jnp.float32}
    attend = functools.partial(jax_attn.paged_attention, implementation=jax_attn.Pallas(gpu=gpu), **options)
    out, lse = jax.jit(attend)(q, k, v, np.arange(len(q))[None], np.int32([len(q)]), np.int32([0, len(q)]))
    return (np.asarray(out), v[:, 0].astype(np.float32)), (np.asarray(lse)[:, 0], codes.astype(np.float32))


@pytest.mark.parametrize(
    ("gpu", "stored", "dtype"),
    [
        ("A10", jnp.float8_e4m3fn, jnp.bfloat16),
        full("A100", jnp.float8_e5m2, jnp.bfloat16),
        full("RTX5090", jnp.float8_e4m3fn, jnp.float16),
    ],
)
def test_fp8_converts_exactly(gpu, stored, dtype):
    (values, keys), _ = emulator.call(every_fp8_value, gpu, stored, dtype, gpu=gpu)
    np.testing.assert_allclose(*values, rtol=2**-7)  # The weight is rounded. FP8's values are 2^-4 apart.
    np.testing.assert_allclose(*keys, rtol=3e-7)  # It has been to base 2 and back.
