"""`batch_invariant` over several segments of keys: the same bits however the kernels share the work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.kernels.test_decode import padded

pytestmark = needs_linux
LENGTH, PAGE, CHUNK = 3300, 16, 40


def in_every_way(gpu, widths, options):
    """The last queries' bits: packed in one block, in a paged chunk on many, and each decoded alone."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((CHUNK, 3, widths[0])).astype(jnp.bfloat16)
    k, v = (rng.standard_normal((LENGTH + 12, 1, size)).astype(jnp.bfloat16) for size in widths)
    v[LENGTH - 3, 0, 1] = np.nan  # Only the last three see it, so a chunk is done again token by token.
    pools = [x.reshape(-1, PAGE, 1, x.shape[-1])[::-1] for x in (k, v)]
    table = np.arange(len(pools[0]), dtype=np.int32)[None, ::-1]
    options = options | {"batch_invariant": True, "return_lse": True, "out_dtype": jnp.float32}

    def compiled(function, num_sms):
        own = jax_attn.Pallas(gpu=gpu, num_sms=num_sms)
        return jax.jit(functools.partial(function, implementation=own, **options))

    bounds = np.int32([0, CHUNK])
    packed = compiled(jax_attn.varlen_attention, 1)(q, k, v, bounds, np.int32([0, LENGTH]))
    chunk = compiled(jax_attn.paged_attention, 9)(q, *pools, table, np.int32([LENGTH]), bounds)
    decode = compiled(jax_attn.paged_attention, 3)
    alone = [decode(q[i : i + 1], *pools, table, np.int32([LENGTH - CHUNK + 1 + i])) for i in (0, 30)]
    return jax.device_get((packed, chunk, alone))


@pytest.mark.parametrize(
    ("gpu", "widths", "options"),
    [
        ("A100", (32, 32), {}),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                (
                    "H100",
                    (64, 64),
                    {"window_size": (2240, 0), "sinks": np.float32([1, 2, 3]), "v_scale": 0.3},
                ),
                ("H100", (320, 320), {}),
                ("B200", (64, 64), {}),
                ("L40S", (32, 320), {"window_size": (2240, 0), "sinks": np.float32([1, 2, 3])}),
            ]
        ),
    ],
    ids=["A100", "H100", "H100-wide", "B200", "L40S-two-passes"],
)
def test_training_a_chunk_and_decode_give_the_same_bits(gpu, widths, options):
    (packed, chunk, alone), launches = emulator.call(in_every_way, gpu, widths, options, gpu=gpu)
    assert np.isnan(packed[0]).any(axis=(1, 2)).tolist() == [False] * (CHUNK - 3) + [True] * 3
    np.testing.assert_equal(chunk, packed)
    for row, own in zip((0, 30), alone, strict=True):
        np.testing.assert_equal(own, tuple(x[row : row + 1] for x in packed))
    assert launches[-1].name == "paged_combine" and sum(launches[-1].bytes_written)  # Decode was split.


@pytest.mark.full
@pytest.mark.parametrize(("gpu", "sms"), [("H100", 132), ("A100", 108)])
def test_one_long_sequence_uses_the_whole_card(gpu, sms):
    """No block gets more than its share of the 8 x 32 segments, rounded up."""
    case = padded((32768,), 32768, q_heads=8, kv_heads=8, head_dim=32, batch_invariant=True)
    (launch,) = (each for each in emulator.check(case, gpu, meter=True) if each.name == "paged_prefill")
    segment = 2 * 1024 * 32 * 2  # bytes of K and V
    shares = [round(block["loaded"].sum() / segment) for block in launch.meter.blocks]
    assert sum(shares) == 256 and max(shares) <= -(-256 // sms), sorted(shares)


def with_one_range_empty(gpu):
    pool, ranges = np.ones((33, 64, 1, 32), jnp.bfloat16), np.int32([[0, 0], [5, 2100]])
    options = {"key_range": ranges, "batch_invariant": True, "implementation": jax_attn.Pallas(gpu=gpu)}
    attend = jax.jit(functools.partial(jax_attn.paged_attention, **options))
    table = np.tile(np.arange(33, dtype=np.int32), (2, 1))
    return np.asarray(attend(pool[:2, 0], pool, pool, table, np.int32([2100, 2100])), np.float32)


@pytest.mark.full
@pytest.mark.parametrize("gpu", ["A100", "H100"])
def test_a_query_of_a_split_sequence_that_sees_no_key_gives_0(gpu):
    out, _ = emulator.call(with_one_range_empty, gpu, gpu=gpu)
    np.testing.assert_array_equal(out[:, 0], [[0] * 32, [1] * 32])
