"""What the options promise beyond agreeing with the reference, which tests/parity checks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from parity._src.cases.case import Case
from tests.jax_attn.calls import (
    DECODE,
    METADATA,
    arrays,
    assert_same_bits,
    every_route,
    on_both,
    on_both_in_full,
)

pytestmark = pytest.mark.optimised
LONG = Case(name="long", kv_lens=(1100, 40, 300), q_lens=(1, 30, 3), q_heads=3, kv_heads=1, head_dim=64)


@on_both_in_full
def test_batch_invariant_bits_depend_on_neither_batch_nor_table_nor_pages(implementation):
    attend = functools.partial(
        jax_attn.paged_attention,
        batch_invariant=True,
        return_lse=True,
        out_dtype="float32",
        implementation=implementation,
    )
    q, k_cache, v_cache, table, kv_lens, cu_q_lens = arrays(LONG).values()
    together = attend(q, k_cache, v_cache, table, kv_lens, cu_q_lens)
    moved = k_cache[::-1], v_cache[::-1], jnp.pad(len(k_cache) - 1 - table[:1], ((0, 0), (0, 50)))
    decoded_alone = attend(q[:1], *moved, kv_lens[:1])
    last_alone = attend(q[31:], k_cache, v_cache, table[2:, :5], kv_lens[2:], [0, 3])
    for whole, first, last in zip(together, decoded_alone, last_alone, strict=True):
        assert_same_bits(first, whole[:1])
        assert_same_bits(last, whole[31:])


@on_both
@pytest.mark.full
def test_a_sequence_in_parts_merges_to_the_whole(implementation):
    """As on three devices, with a window, ALiBi and a sink. The first part is wholly behind the window."""
    case = dataclasses.replace(LONG, kv_lens=(192,), q_lens=(9,))
    q, k_cache, v_cache, table, _, cu_q_lens = arrays(case).values()
    options = {
        "window_size": (90, 0),
        "alibi_slopes": [0.01, 0.1, 0.0],
        "out_dtype": "float32",
        "return_lse": True,
    }
    sinks = jnp.array([1.0, -2.0, 4.0])
    want = jax_attn.paged_attention(q, k_cache, v_cache, table, [192], cu_q_lens, sinks=sinks, **options)

    def part(page):
        own = {"q_offsets": [183 - 64 * page], "sinks": sinks if page == 2 else sinks - jnp.inf}
        metadata = table[:, page : page + 1], [64], cu_q_lens
        return jax_attn.paged_attention(
            q, k_cache, v_cache, *metadata, **own, **options, implementation=implementation
        )

    outs, lses = zip(*map(part, range(3)), strict=True)
    assert np.isneginf(lses[0]).all()
    out, lse = jax_attn.merge_states(outs, lses)
    # The kernels round the weights to bfloat16.
    np.testing.assert_allclose(out, want[0], atol=1e-5 if implementation == "xla" else 2**-7)
    np.testing.assert_allclose(lse, want[1], atol=1e-5)


@every_route
@pytest.mark.parametrize("layer", [-1, 2])
@pytest.mark.full
def test_a_layer_outside_the_cache_gives_nan_and_appends_nothing(case, layer, implementation):
    case = dataclasses.replace(case, append=True, layers=2, padded_rows=2 if case.q_lens else 0)
    arguments = arrays(case, "q", "k_cache", "v_cache", "k_new", "v_new", *METADATA)
    out, *caches = jax_attn.append_and_attend(
        **arguments, layer=jnp.int32(layer), implementation=implementation
    )
    assert np.isnan(np.float32(out)).all()
    assert_same_bits(caches[0], arguments["k_cache"])
    assert_same_bits(caches[1], arguments["v_cache"])


@pytest.mark.parametrize(("dtype", "largest"), [(jnp.float8_e4m3fn, 448), (jnp.float8_e5m2, 57344)])
def test_append_to_fp8_divides_by_the_scale_and_saturates_only_what_is_finite(dtype, largest):
    pool = jnp.zeros((1, 1, 2, 5), dtype)
    new = jnp.broadcast_to(jnp.array([3, 1e6, -jnp.inf, jnp.nan, -0.75]), (1, 2, 5))
    k_cache, v_cache = jax_attn.append_kv(pool, pool, new, new, [[0]], [1], k_scale=[0.5, 2], v_scale=0.25)
    infinite = np.nan if dtype == jnp.float8_e4m3fn else -np.inf
    expected = [[3 / scale, largest, infinite, np.nan, -0.75 / scale] for scale in (0.5, 2, 0.25, 0.25)]
    np.testing.assert_array_equal(np.float32(jnp.concatenate([k_cache[0, 0], v_cache[0, 0]])), expected)


def test_a_scan_over_layers_carries_the_cache_whole():
    case = dataclasses.replace(DECODE, append=True, layers=3, layout="NH2D")
    q, cache, k_new, v_new, *metadata = arrays(case, "q", "k_cache", "k_new", "v_new", *METADATA).values()

    def one_layer(cache, layer):
        out, cache, none = jax_attn.append_and_attend(
            q, cache, None, k_new, v_new, *metadata, layer=layer, layout="NH2D"
        )
        assert none is None
        return cache, out

    final, outs = jax.lax.scan(one_layer, cache, jnp.arange(3))
    for layer in range(3):
        k, v = cache[layer, :, :, :, 0], cache[layer, :, :, :, 1]
        out, k, v = jax_attn.append_and_attend(q, k, v, k_new, v_new, *metadata)
        np.testing.assert_array_equal(np.float32(outs[layer]), np.float32(out))
        assert_same_bits(final[layer], jnp.stack([k, v], axis=3))


def test_an_unknown_option_is_named():
    arguments = arrays(
        dataclasses.replace(DECODE, append=True), "q", "k_cache", "v_cache", "k_new", "v_new", *METADATA
    )
    with pytest.raises(TypeError, match="unexpected keyword argument 'window'"):
        jax_attn.append_and_attend(**arguments, window=(3, 0))
