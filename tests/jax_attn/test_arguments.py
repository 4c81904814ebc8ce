"""A wrong rank, dtype, size or option is refused at trace time, with what it got and what it needs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._src import dispatch
from tests.jax_attn.calls import DECODE, METADATA, PREFILL, arrays, assert_passes, assert_same_bits, on_both


def zeros(*shape, dtype=jnp.bfloat16):
    return jnp.zeros(shape, dtype)


LAYERED = {"k_cache": zeros(3, 8, 16, 2, 64), "v_cache": zeros(3, 8, 16, 2, 64)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(1, 29, 4, 64)}, ValueError, r"q has shape \(1, 29, 4, 64\).*total_q, q_heads, head_dim"),
        ({"q": [[[0.0]]]}, TypeError, "q is a list"),
        ({"q": zeros(29, 3, 64)}, ValueError, "q has 3 heads and k_cache has 2.*multiple"),
        ({"q": zeros(29, 4, 32)}, ValueError, "q has head_dim 32 and k_cache has 64"),
        ({"q": zeros(29, 4, 64, dtype=jnp.int8)}, TypeError, "q has dtype int8.*bfloat16"),
        ({"q": np.zeros((29, 4, 64))}, TypeError, "q has dtype float64"),
        (
            {"q": zeros(29, 4, 64, dtype=jnp.float16)},
            TypeError,
            "q has dtype float16 and k_cache has bfloat16",
        ),
        (
            {"k_cache": zeros(8, 16, 64)},
            ValueError,
            "k_cache has shape.*pages, page_size, kv_heads, head_dim",
        ),
        ({"v_cache": None}, TypeError, "v_cache is a NoneType"),
        ({"v_cache": zeros(9, 16, 2, 64)}, ValueError, r"v_cache has shape \(9, 16, 2, 64\) and k_cache"),
        ({"v_cache": zeros(8, 16, 2, 64, dtype=jnp.float16)}, TypeError, "v_cache has dtype float16"),
        ({"k_cache": zeros(8, 16, 0, 64), "v_cache": zeros(8, 16, 0, 64)}, ValueError, "at least 1"),
        ({"page_table": zeros(2, 5)}, TypeError, "page_table has dtype bfloat16.*integers"),
        ({"page_table": [0, 1]}, ValueError, "page_table has shape.*batch, max_pages"),
        ({"page_table": [[0, 1, 2, 3, 4], [5, 6, 7]]}, ValueError, "page_table must be a rectangular.*-1"),
        ({"kv_lens": [70, 33, 1]}, ValueError, "kv_lens has 3 entries and page_table has 2 rows"),
        ({"kv_lens": [70.0, 33.0]}, TypeError, "kv_lens has dtype float64"),
        ({"kv_lens": 70}, ValueError, r"kv_lens has shape \(\)"),
        ({"cu_q_lens": [9, 29]}, ValueError, "cu_q_lens has 2 entries; 2 sequences need 3"),
        ({"cu_q_lens": None}, ValueError, "q has 29 rows and kv_lens has 2; without cu_q_lens"),
        ({"scale": "0.1"}, TypeError, "scale is '0.1'"),
        ({"scale": float("nan")}, ValueError, "scale is nan.*finite"),
        ({"causal": 2}, TypeError, "causal is 2"),
        ({"causal": "no"}, TypeError, "causal is 'no'"),
        ({"window_size": 7}, TypeError, r"window_size is 7.*\(left, right\)"),
        ({"window_size": (7.0, 0)}, TypeError, "window_size.*ints"),
        ({"window_size": (-2, 0)}, ValueError, r"window_size is \(-2, 0\).*-1 for unbounded"),
        ({"attention_chunk": -4}, ValueError, "attention_chunk is -4.*at least 1"),
        ({"key_range": np.zeros((28, 2), int)}, ValueError, r"key_range has shape \(28, 2\).*\(29, 2\)"),
        ({"key_range": np.zeros((29, 2))}, TypeError, "key_range has dtype float64"),
        ({"tree_mask": np.zeros((29, 20))}, TypeError, "tree_mask has dtype float64; it must be bool"),
        ({"tree_mask": np.eye(20, dtype=bool)}, ValueError, r"tree_mask has shape \(20, 20\).*29 rows"),
        (
            {"tree_mask": np.eye(29, 19, dtype=bool), "cu_q_lens": [0, 9, 29]},
            ValueError,
            "sequence 1: it has 20 queries and tree_mask has 19 columns",
        ),
        ({"v_head_dim": 32}, ValueError, "v_head_dim takes V from K.*v_cache is given"),
        ({"v_head_dim": 65, "v_cache": None}, ValueError, "v_head_dim is 65; k_cache has only 64"),
        ({"num_splits": -1}, ValueError, "num_splits is -1.*at least 1"),
        ({"num_splits": 2.0}, TypeError, "num_splits is 2.0"),
        ({"scale": jnp.ones(2)}, ValueError, r"scale has shape \(2,\); it must be \(\)"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0.*None or 0 for no cap"),
        ({"alibi_slopes": np.ones(2)}, ValueError, r"alibi_slopes has shape \(2,\).*\(4,\) or \(2, 4\)"),
        ({"sinks": np.ones((1, 4))}, ValueError, r"sinks has shape \(1, 4\); it must be \(4,\)"),
        ({"k_scale": np.ones(4)}, ValueError, r"k_scale has shape \(4,\); it must be \(\) or \(2,\)"),
        ({"v_scale": "one"}, TypeError, "v_scale has dtype .*real numbers"),
        ({"layout": "nhd"}, ValueError, "layout is 'nhd'.*NHD, HND, HPND, NH2D"),
        ({"layout": "NH2D", "k_cache": zeros(8, 16, 2, 2, 64)}, ValueError, "v_cache is given.*None"),
        (
            {"layout": "NH2D", "k_cache": zeros(8, 16, 2, 3, 64), "v_cache": None},
            ValueError,
            "kv_heads, 2, head_dim",
        ),
        ({"layer": 0}, ValueError, "k_cache has shape.*layers, pages"),
        (LAYERED | {"layer": 3}, ValueError, "layer is 3; k_cache has 3.*from 0 to 2"),
        (LAYERED | {"layer": -1}, ValueError, "layer is -1"),
        (LAYERED | {"layer": 1.0}, TypeError, "layer has dtype float64"),
        (LAYERED | {"layer": [1, 2]}, ValueError, "layer has shape.*a scalar"),
        ({"page_starts": [0, 5]}, ValueError, r"page_table has shape \(2, 5\); it must be \[entries\]"),
        ({"q_offsets": [0]}, ValueError, "q_offsets has 1 entries; 2 sequences need 2"),
        ({"out_dtype": jnp.int8}, TypeError, "out_dtype is.*bfloat16, float16 or float32"),
        ({"out_dtype": "half precision"}, TypeError, "out_dtype is 'half precision'"),
        ({"return_lse": None}, TypeError, "return_lse is None"),
        ({"implementation": "triton"}, ValueError, "implementation is 'triton'.*'xla'"),
    ],
)
def test_attention_names_a_wrong_argument(change, error, message):
    arguments = arrays(PREFILL) | change
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_attn.paged_attention(**arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k_new": zeros(3, 4, 64)}, ValueError, r"k_new has shape \(3, 4, 64\).*\(2, 64\)"),
        ({"v_new": zeros(2, 2, 64)}, ValueError, r"v_new has shape \(2, 2, 64\) and k_new"),
        (
            {"k_new": zeros(2, 2, 64), "v_new": zeros(2, 2, 64)},
            ValueError,
            "k_new has 2 rows and kv_lens has 3",
        ),
        ({"k_new": zeros(3, 2, 64, dtype=jnp.int32)}, TypeError, "k_new has dtype int32"),
        ({"v_head_dim": 32, "v_cache": None}, ValueError, "v_new is given; with v_head_dim"),
        ({"v_cache": zeros(9, 16, 2, 32)}, ValueError, r"v_new has shape.*\(3, 2, 32\)"),
        ({"implementation": "fast"}, ValueError, "implementation is 'fast'"),
    ],
)
def test_append_names_a_wrong_argument(change, error, message):
    case = dataclasses.replace(DECODE, append=True)
    with pytest.raises(error, match=message):
        jax_attn.append_kv(**arrays(case, "k_cache", "v_cache", "k_new", "v_new", *METADATA) | change)


@pytest.mark.parametrize(
    "option", ["softcap", "batch_invariant", "causal", "num_splits", "attention_chunk", "v_head_dim"]
)
def test_a_traced_option_is_refused(option):
    with pytest.raises(TypeError, match=f"(?s){option} is.*static"):
        jax.jit(jax_attn.paged_attention)(**arrays(DECODE), **{option: 1})


def test_positions_must_fit_in_int32():
    wide = jax.ShapeDtypeStruct((3, 2**26), jnp.int32)
    with pytest.raises(ValueError, match="the limit is 536870912"):
        jax.eval_shape(jax_attn.paged_attention, **arrays(DECODE) | {"page_table": wide})


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.int64, np.uint8, jnp.int16, jnp.uint32],
    ids=["list", "int64", "uint8", "device-int16", "device-uint32"],
)
def test_metadata_may_be_any_integers(convert):
    arguments = arrays(PREFILL)
    converted = {name: convert(np.array(arguments[name])) for name in METADATA}
    assert_same_bits(jax_attn.paged_attention(**arguments | converted), jax_attn.paged_attention(**arguments))


def test_numpy_arrays_and_scalars_are_taken():
    arguments = {name: np.asarray(x) for name, x in arrays(DECODE).items()}
    out = jax_attn.paged_attention(**arguments, scale=np.float32(0.25), window_size=[np.int64(9), 0])
    assert_passes(dataclasses.replace(DECODE, scale=0.25, window_size=(9, 0)), out)


@on_both
@pytest.mark.parametrize("scale", [0.0, -0.3])
@pytest.mark.full
def test_any_finite_scale_is_taken(scale, implementation):
    out = jax_attn.paged_attention(**arrays(DECODE), scale=scale, implementation=implementation)
    assert_passes(dataclasses.replace(DECODE, scale=scale), out)


@on_both
@pytest.mark.full
def test_a_window_wider_than_int32_is_no_window(implementation):
    out = jax_attn.paged_attention(
        **arrays(DECODE), window_size=(2**40, 2**31 - 1), implementation=implementation
    )
    assert_passes(DECODE, out)


@pytest.mark.full
@on_both
@pytest.mark.parametrize(
    ("rows", "page_table", "kv_lens", "cu_q_lens"),
    [
        (0, np.zeros((0, 3), int), [], None),
        (0, [[0]], [5], [0, 0]),
        (2, np.zeros((0, 3), int), [], [0]),
        (2, np.zeros((2, 0), int), [0, 0], None),
    ],
    ids=["no-batch", "no-queries", "only-padding", "no-columns"],
)
def test_empty_shapes(rows, page_table, kv_lens, cu_q_lens, implementation):
    pool, new = jnp.ones((2, 16, 1, 64), jnp.bfloat16), zeros(rows, 1, 64)
    metadata = page_table, kv_lens, cu_q_lens
    out, lse = jax_attn.paged_attention(
        zeros(rows, 2, 64) + 1, pool, pool, *metadata, return_lse=True, implementation=implementation
    )
    assert_same_bits(out, zeros(rows, 2, 64))
    assert_same_bits(lse, jnp.full((rows, 2), -jnp.inf, jnp.float32))
    for cache in jax_attn.append_kv(pool, pool, new, new, *metadata):
        assert_same_bits(cache, pool)


@on_both
@pytest.mark.parametrize("shape", [(0, 16, 1, 64), (2, 0, 1, 64)], ids=["no-pages", "no-slots"])
@pytest.mark.full
def test_an_empty_pool_holds_no_key(shape, implementation):
    pool, new, table = zeros(*shape), zeros(2, 1, 64), [[0], [0]]
    step = jax.jit(jax_attn.append_and_attend, static_argnames="implementation")
    out, *caches = step(new, pool, pool, new, new, table, [0, 1], implementation=implementation)
    assert (out[0] == 0).all() and jnp.isnan(out[1]).all()
    caches += jax_attn.append_kv(pool, pool, new, new, table, [0, 0])
    assert [cache.shape for cache in caches] == [shape] * 4
    with pytest.raises(ValueError, match=r"sequence 1: .*(no query may see a key|above the capacity)"):
        jax_attn.paged_attention(new, pool, pool, table, [0, 1], implementation=implementation)


@on_both
def test_no_query_heads_still_append(implementation):
    pool, new = zeros(1, 16, 1, 64), zeros(1, 1, 64) + 1
    out, k_cache, _ = jax_attn.append_and_attend(
        zeros(1, 0, 64), pool, pool, new, new, [[0]], [3], alibi_slopes=[], implementation=implementation
    )
    assert out.shape == (1, 0, 64) and (k_cache[0, :, 0, 0] == (np.arange(16) == 2)).all()


def test_no_parts_merge_to_no_keys():
    out, lse = jax_attn.merge_states(zeros(0, 3, 2, 8), zeros(0, 3, 2))
    assert_same_bits(out, zeros(3, 2, 8))
    assert_same_bits(lse, jnp.full((3, 2), -jnp.inf, jnp.float32))


@pytest.mark.parametrize(
    ("name", "own", "others"),
    [
        ("causal", True, [1, np.int64(1), np.array([True]), jnp.array(True)]),
        ("causal", False, [0]),
        ("return_lse", True, [1]),
        ("batch_invariant", False, [0]),
        ("softcap", None, [0, 0.0, np.zeros(1), jnp.float32(0)]),
        ("softcap", 30.0, [30, [30], jnp.array([30.0])]),
        ("num_splits", None, [0]),
        ("num_splits", 2, [np.array(2)]),
        ("scale", 0.5, [[0.5], np.full((1, 1), 0.5), jnp.bfloat16.dtype.type(0.5)]),
        ("scale", jnp.float32(0.5), [jnp.full(1, 0.5)]),
        ("k_scale", 0.5, [[0.5], np.full(1, 0.5), jnp.full((1, 1, 1), 0.5)]),
        ("v_scale", 2.0, [np.int32([2])]),
        ("layer", 1, [[1], jnp.int32([1])]),
        ("window_size", (-1, -1), [None, (None, None)]),
        ("window_size", (7, -1), [(7, None), np.array([7, -1]), jnp.array([7, -1]), (jnp.int32(7), -1)]),
    ],
)
def test_a_scalar_may_be_spelt_as_other_libraries_spell_it(name, own, others, monkeypatch):
    calls = []
    monkeypatch.setattr(dispatch, "attend", lambda call, _: (calls.append(call), None, ()))
    for value in (own, *others):
        jax_attn.paged_attention(**arrays(DECODE) | LAYERED | {"layer": 0, name: value})
    for call in calls[1:]:
        jax.tree.map(assert_same_bits, call, calls[0])  # The static fields must match too.
