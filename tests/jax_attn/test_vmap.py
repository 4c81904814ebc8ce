"""`jax.vmap` gives what a loop over the mapped axis gives, for every function and array."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import compat
from jax_attn.cache import PagedKVCache, Step
from jax_attn.sharding import shard_heads
from parity._src import bridge
from tests.jax_attn.calls import DECODE, METADATA, PREFILL, arrays
from tests.marks import full

POOLS, NEW = ("k_cache", "v_cache"), ("k_new", "v_new")
TRACED = {"alibi": "batch", "sinks": True, "kv_scales": "heads", "layers": 2, "append": True}


def two(case):
    """The arrays of two calls of the same shapes."""
    other = dataclasses.replace(case, seed=1, kv_lens=tuple(n - 1 + 2 * (n % 2) for n in case.kv_lens))
    calls = [
        arrays(own, "q", *POOLS, *NEW, *METADATA) | jax.tree.map(bridge.to_jax, own.inputs().arrays)
        for own in (case, other)
    ]
    changes = {"layer": jnp.int32(2), "cu_q_lens": jnp.int32([0, 20, 25])}  # There is no such layer.
    changes |= {name: calls[1][name] / 2 for name in ("sinks", "alibi_slopes", "k_scale") if name in calls[1]}
    return calls[0], calls[1] | {name: x for name, x in changes.items() if name in calls[1]}


def assert_is_a_loop(function, calls, names, looped=None):
    shared = {name: x for name, x in calls[0].items() if name not in names}
    own = [{name: call[name] for name in names} for call in calls]
    stack = functools.partial(jax.tree.map, lambda *parts: np.stack(parts))
    got = jax.jit(jax.vmap(lambda own, shared: function(**own, **shared), (0, None)))(stack(*own), shared)
    want = stack(*((looped or function)(**call, **shared) for call in own))
    assert any(not np.array_equal(*np.float32(x), equal_nan=True) for x in jax.tree.leaves(want))

    def same(got, want):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(np.float32(got), np.float32(want), rtol=2**-7, atol=2**-7)

    jax.tree.map(same, got, want)


@pytest.mark.parametrize(
    ("case", "names", "implementation"),
    [
        (DECODE, ("q", "sinks", "alibi_slopes"), "xla"),
        (DECODE, ("q", "kv_lens", "page_table", "alibi_slopes"), "xla"),
        (DECODE, ("k_cache",), "xla"),
        (DECODE, ("q",), "interpret"),
        full(DECODE, ("kv_lens", "sinks"), "xla"),
        full(DECODE, ("layer", *POOLS), "xla"),
        full(DECODE, ("k_scale",), "xla"),
        full(PREFILL, ("cu_q_lens",), "xla"),
        full(PREFILL, ("q", "alibi_slopes"), "interpret"),
    ],
)
def test_attention(case, names, implementation):
    calls = [{n: x for n, x in c.items() if n not in NEW} for c in two(dataclasses.replace(case, **TRACED))]
    attend = functools.partial(jax_attn.paged_attention, return_lse=True)
    assert_is_a_loop(functools.partial(attend, implementation=implementation), calls, names, attend)


@pytest.mark.parametrize(
    ("case", "names", "implementation"),
    [
        full(dataclasses.replace(DECODE, append=True), ("k_new", "kv_lens"), "interpret"),
        (dataclasses.replace(DECODE, append=True), ("q",), "xla"),
        full(dataclasses.replace(PREFILL, **TRACED, kv_dtype="float8_e4m3fn"), (*POOLS, "layer"), "xla"),
        full(dataclasses.replace(DECODE, append=True), POOLS, jax_attn.Pallas(interpret=True, check=True)),
    ],
)
def test_append_and_attend(case, names, implementation):
    step = jax_attn.append_and_attend
    assert_is_a_loop(functools.partial(step, implementation=implementation), two(case), names, step)


@pytest.mark.parametrize("kv_dtype", [None, "float8_e5m2"])
@pytest.mark.parametrize("names", [NEW, ("k_cache", "page_table")])
def test_append(kv_dtype, names):
    calls = two(dataclasses.replace(PREFILL, append=True, kv_dtype=kv_dtype))
    assert_is_a_loop(lambda q, **others: jax_attn.append_kv(**others), calls, names)


def test_merge_states():
    outs = np.random.default_rng(0).normal(size=(2, 3, 4, 2, 8)).astype(np.float32)
    assert_is_a_loop(jax_attn.merge_states, [{"outs": x, "lses": x[..., 0]} for x in outs], ["lses"])


def test_check_metadata():
    check = jax.vmap(lambda lengths: jax_attn.check_metadata([[0], [1]], lengths, num_pages=2, page_size=4))
    check(jnp.int32([[1, 2], [3, 4]]))
    with pytest.raises(ValueError, match="sequence 1: kv_lens is 5"):
        check(jnp.int32([[1, 2], [3, 5]]))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(check)(jnp.int32([[1, 2], [3, 4]]))


def compat_calls(seed):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float16)

    pools = {name: normal(2, 8, 1, 32) for name in POOLS}
    offsets = np.int32([0, 1 + seed, 3])
    return {
        "flash_attn_with_kvcache": {
            **{name: normal(2, 1, 1, 32) for name in "qkv"},
            **{name: normal(8, 4) for name in ("rotary_cos", "rotary_sin")},
            **pools,
            "cache_seqlens": np.int32([3, 5 + seed]),
            "cache_leftpad": np.int32([seed, 2]),
            "cache_batch_idx": np.int32([seed, 1 - seed]),
        },
        "flash_attn_varlen_func": {name: normal(3, 1, 32) for name in "qkv"}
        | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 2, "max_seqlen_k": 2},
        "flashinfer_paged_decode": {"q": normal(2, 2, 32), **pools, "kv_indptr": np.int32([0, 1, 2])}
        | {"kv_indices": np.int32([seed, 1 - seed]), "kv_last_page_len": np.int32([3 + seed, 8])},
    }


@pytest.mark.parametrize("name", [full(name) if "varlen" in name else name for name in compat_calls(0)])
def test_compat(name):
    calls = [compat_calls(seed)[name] for seed in (0, 1)]
    assert_is_a_loop(getattr(compat, name), calls, list(calls[0]))


@pytest.mark.full
def test_the_cache_and_sharded_heads():
    calls = jax.device_get(two(dataclasses.replace(DECODE, append=True, layers=2)))
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))

    def step(q, k_cache, v_cache, k_new, v_new, page_table, kv_lens, layer):
        cache = PagedKVCache(jnp.array(k_cache), jnp.array(v_cache)).copy_pages([(0, 1)])
        return cache.attend(q, k_new, v_new, Step(page_table, kv_lens, *[None] * 4), layer)

    assert_is_a_loop(step, calls, ("q", *POOLS, "kv_lens"))
    sharded = shard_heads(jax_attn.append_and_attend, mesh, "x")
    assert_is_a_loop(sharded, calls, ("v_new", "kv_lens"), jax_attn.append_and_attend)


@pytest.mark.parametrize("size", [0, pytest.param(3, marks=pytest.mark.full)])
def test_nested_and_along_any_axis(size):
    q, *others = arrays(DECODE).values()
    qs = q[..., None, None] * jnp.arange(2 * size, dtype=q.dtype).reshape(size, 2)
    out = jax.vmap(jax.vmap(lambda q: jax_attn.paged_attention(q, *others), -1), -2)(qs)
    assert out.shape == (size, 2, *q.shape)
    if size:
        want = jax_attn.paged_attention(qs[..., 1, 0], *others)
        np.testing.assert_allclose(np.float32(out[1, 0]), np.float32(want), rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("mapped", [(0, None, None), (0, 0, 0)], ids=["q", "pools"])
def test_no_pool_is_copied(mapped):
    def temporaries(pages):
        shapes = (3, 4, 64), (pages, 16, 2, 64), (pages, 16, 2, 64)
        given = [
            jax.ShapeDtypeStruct(shape if axis is None else (5, *shape), jnp.bfloat16)
            for shape, axis in zip(shapes, mapped, strict=True)
        ]
        attend = jax.vmap(lambda *given: jax_attn.paged_attention(*given, [[0]] * 3, [9] * 3), mapped)
        return jax.jit(attend).lower(*given).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(4096) == temporaries(64)


@pytest.mark.parametrize(("size", "folded"), [(2, "3x8x64"), full(65, "195x4x64")])
def test_a_mapped_q_takes_one_launch(size, folded):
    q, *others = arrays(DECODE).values()
    attend = jax.vmap(
        lambda q: jax_attn.paged_attention(q, *others, implementation=jax_attn.Pallas(gpu="H100"))
    )
    program = jax.jit(attend).trace(jnp.stack([q] * size)).lower(lowering_platforms=("cuda",)).as_text()
    assert (
        "paged_decode" in program and f"tensor<{folded}xbf16>" in program and "stablehlo.while" not in program
    )
