"""Scaled pools in the decode and append kernels, in the emulator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._src.core import kv_format
from jax_attn._src.core.kv_format import PackedLatent
from parity._src.cases import edits
from parity._src.cases.case import Case
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.kernels.test_decode import FP8, GARBAGE, padded
from tests.marks import full

pytestmark = needs_linux
E4M3, E5M2, INT8 = "float8_e4m3fn", "float8_e5m2", "int8"
LATENT = {"head_dim": 576, "v_head_dim": 512, "latent": True, "q_heads": 16, "kv_heads": 1}
PACKED = LATENT | {"packed_latent": True}


def scaled(dtype, groups, /, **fields):
    return {"kv_dtype": dtype, "scale_groups": groups} | fields


DRAFTS = {"q_lens": (3, 0, 4), "padded_rows": 2}
A_PROMPT_AMONG_EMPTY_SLOTS = {"kv_lens": (300, 90) + (5,) * 18, "q_lens": (3, 70) + (0,) * 18}


@pytest.mark.parametrize(
    ("gpu", "fields"),
    [
        ("H100", scaled(E4M3, 2, head_dim=64, layout="NH2D", layers=2, layer=1, append=True)),
        full(
            "A100", scaled(E4M3, 1, head_dim=72, v_head_dim=40, layout="HPND", kv_scales="heads", softcap=9.0)
        ),
        full(
            "L40S",
            scaled(E5M2, 3, head_dim=96, dtype="float16", q_heads=128, page_size=12, window_size=(99, 0)),
        ),
        full("H100", scaled(INT8, 1, head_dim=32, **DRAFTS, edits=(*GARBAGE, edits.last_value_nan))),
        full("A100", PACKED | DRAFTS | {"append": True, "q_heads": 8, "dtype": "float16"}),
        full("L40S", scaled(INT8, 6, **LATENT)),
        full("H100", scaled(INT8, 2, head_dim=64, append=True, **A_PROMPT_AMONG_EMPTY_SLOTS)),
    ],
    ids=lambda x: x if isinstance(x, str) else x.get("kv_dtype", "packed"),
)
def test_against_float64_with_nan_in_every_unused_scale(gpu, fields):
    fields = {"kv_lens": (700, 0, 37), "q_heads": 6, "kv_heads": 2, "edits": GARBAGE} | fields
    launches = emulator.check(Case(name="", **fields), gpu, num_sms=5)
    assert [each.name for each in launches] == ["paged_decode"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("gpu", "dtype", "limit"),
    # No instruction converts int8, which so takes twice as many as FP8 does on an H100.
    [("H100", E4M3, 1.25), ("A100", E4M3, 1.25), ("A100", INT8, 1.25), ("H100", INT8, 1.55)],
)
def test_the_instructions_beside_those_of_plain_fp8(gpu, dtype, limit):
    def for_1024_more_keys(pool):
        few, many = (emulator.check(padded([keys], 2048, num_splits=1, **pool), gpu) for keys in (975, 1999))
        return many[0].instructions - few[0].instructions

    assert 0 < for_1024_more_keys(scaled(dtype, 1)) <= limit * for_1024_more_keys(FP8)


def hard_tokens(rng, rows, heads, width):
    """Of every magnitude, with exact ties, groups of zeros, and values that are not finite."""
    x = rng.standard_normal((rows, heads, width)) * 2.0 ** rng.integers(-100, 100, (rows, heads, 1))
    x[0, 0] = rng.integers(-254, 255, width) / 2
    x[0, 0, ::8], x[1, 0], x[0, -1, 1::8] = 127, 0, -0.0
    x[1, -1, -1], x[2, 0, 0], x[2, -1, 5] = np.nan, np.inf, 3e38
    return x.astype(jnp.bfloat16)


def appended(gpu, dtype, groups, rows, heads, width, attend, options):
    """The bytes of the pools, from the kernel and from XLA. The last row has no page.

    `groups` may be a pair, K's and V's.
    """
    rng = np.random.default_rng(rows)
    shape = {"NHD": (rows, 4, heads), "HND": (rows, heads, 4), "NH2D": (rows, 4, heads, 2)}[options["layout"]]
    new = [hard_tokens(rng, rows, heads, width) for _ in range(2)]
    values = rng.integers(0, 100, (*shape, width), np.uint8).view(dtype)
    pools = [jax_attn.Quantized(values, np.full((*shape, n), 7, np.float32)) for n in np.resize(groups, 2)]
    if width == PackedLatent.CHANNELS and groups == PackedLatent.GROUPS:
        pools = [PackedLatent(rng.integers(0, 100, (*shape, PackedLatent.BYTES), np.uint8))] * 2
        new[0][1, -1, -1] = 1  # The bits of a converted NaN are not fixed.
    if "v_head_dim" in options:
        pools[1] = new[1] = None
    if options["layout"] == "NH2D":
        pools[1] = None
    table, lengths = np.int32([*rng.permutation(rows - 1), -1])[:, None], rng.integers(1, 5, rows, np.int32)
    q = [np.ones((rows, heads, width), jnp.bfloat16)] * attend

    def run(implementation, attend):
        function = jax_attn.append_and_attend if attend else jax_attn.append_kv
        step = jax.jit(functools.partial(function, implementation=implementation, **options))
        results = step(*q[:attend], *pools, *new, table, lengths)
        return [np.asarray(x).view(np.uint8) for x in jax.tree.leaves(results)[attend:]]

    return run(jax_attn.Pallas(gpu=gpu), attend), run("xla", False)


@pytest.mark.parametrize(
    ("gpu", "dtype", "groups", "rows", "heads", "width", "attend", "options"),
    [
        ("H100", E4M3, 1, 9, 3, 72, False, {"layout": "NH2D"}),
        ("A100", INT8, (3, 1), 9, 5, 144, False, {"layout": "HND", "k_scale": np.float32(3)}),
        full("A100", E5M2, 8, 5, 2, 128, False, {}),
        full("H100", E5M2, 1, 4, 2, 64, True, {}),  # So few rows that each block writes its own head.
        full("A100", E4M3, 1, 6, 2, 576, False, {"v_head_dim": 512}),
        full("H100", E4M3, 4, 6, 3, 576, False, {"v_head_dim": 512}),
        full("L40S", INT8, (1, 2), 9, 2, 32, True, {}),
    ],
    ids=str,
)
def test_the_append_has_the_bits_of_xla(gpu, dtype, groups, rows, heads, width, attend, options):
    arguments = gpu, jnp.dtype(dtype), groups, rows, heads, width, attend, {"layout": "NHD"} | options
    (ours, expected), launches = emulator.call(appended, *arguments, gpu=gpu)
    assert [each.name for each in launches] == ["paged_decode" if attend else "paged_append"]
    for x, y in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(x, y)


def attend_with_scales_far_apart(gpu, dtype):
    """Head 0 weighs the tokens by the inverse of V's scales, so all count. Head 1 favours small ones."""
    rng, keys = np.random.default_rng(0), 320
    q = np.zeros((4, 2, 32), np.float32)
    k, v = np.zeros((4, keys, 1, 32), np.float32), rng.standard_normal((4, keys, 1, 32)).astype(np.float32)
    exponents = np.stack(
        [np.linspace(-40, 40, keys), np.linspace(40, -40, keys), *rng.uniform(-40, 40, (2, keys))]
    )
    v *= 2.0 ** (exponents + np.array([0, 0, 60, -50])[:, None])[..., None, None]
    k[..., 0, 0], q[:, :, 0] = -exponents * np.log(2), (1, 1.25)
    k[3], q[3] = k[3] * 2.0**-100, q[3] * 2.0**100
    k[2], q[2] = k[2] * 2.0**118, q[2] * 2.0**-118
    v[..., 16:] *= 2.0**-10
    pools = [kv_format.stored(x, kv_format.Format(dtype, groups)) for x, groups in ((k, 1), (v, 2))]
    options = {"scale": 1.0, "out_dtype": jnp.float32, "implementation": jax_attn.Pallas(gpu=gpu)}
    attend = jax.jit(functools.partial(jax_attn.paged_attention, **options))
    out = attend(q.astype(jnp.bfloat16), *pools, np.arange(4)[:, None], np.full(4, keys))
    k, v = (
        (np.float64(x.values) * x.scales.repeat(32 // x.scales.shape[-1], -1))[:, :, 0]
        for x in jax.device_get(pools)
    )
    weights = np.exp(np.einsum("bhd,bkd->bhk", np.float64(q), k))
    weights /= weights.sum(-1, keepdims=True)
    return np.asarray(out), weights @ v, weights @ np.abs(v)


@pytest.mark.parametrize(("gpu", "dtype"), [("H100", INT8), full("A100", E4M3)])
def test_scales_may_differ_by_far_more_than_the_range_of_float16(gpu, dtype):
    (out, expected, size), _ = emulator.call(attend_with_scales_far_apart, gpu, jnp.dtype(dtype), gpu=gpu)
    np.testing.assert_array_less(np.abs(out - expected), size * 2.0**-11)  # One rounding of each weight.


def test_other_groups_are_refused_with_the_reason():
    pool = jax_attn.Quantized(np.zeros((1, 4, 1, 48), np.int8), np.ones((1, 4, 1, 2), np.float32))
    x, metadata = np.ones((1, 1, 48), jnp.bfloat16), (np.int32([[0]]), np.int32([1]))
    for function, arrays in (
        (jax_attn.paged_attention, (x, pool, pool)),
        (jax_attn.append_kv, (pool, pool, x, x)),
    ):
        with pytest.raises(NotImplementedError, match="multiple of 16 channels, and one serves 24"):
            function(*arrays, *metadata, implementation=jax_attn.Pallas(gpu="H100"))
