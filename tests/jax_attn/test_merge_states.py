import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn


def attention(scores, values):
    """[..., keys] and [keys, dim] to the float64 output and LSE."""
    lse = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - lse[..., None]) @ values, lse


@pytest.mark.parametrize("seed", range(4))
def test_parts_merge_to_the_whole(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(rng.choice([-300, 0, 300]), 3, (5, 2, 40))
    values = rng.normal(size=(40, 8))
    cuts = np.split(np.arange(40), sorted(rng.choice(np.arange(1, 40), seed, replace=False)))
    outs, lses = zip(*(attention(scores[..., keys], values[keys]) for keys in cuts), strict=True)
    merged = jax_attn.merge_states(np.float32(outs), np.float32(lses))
    for got, want in zip(merged, attention(scores, values), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)  # An LSE of 300 is rounded to 2e-5.


def test_a_part_without_keys_has_no_effect_and_a_broken_one_spreads():
    outs = jnp.array([[np.nan, np.nan, np.nan], [3, np.inf, 3]], jnp.bfloat16).reshape(2, 3, 1, 1)
    lses = jnp.array([[-np.inf, -np.inf, np.nan], [2, -np.inf, 2]]).reshape(2, 3, 1)
    out, lse = jax_attn.merge_states(list(outs), list(lses))
    assert (out.dtype, lse.dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_array_equal(np.float32(out).ravel(), [3, 0, np.nan])
    np.testing.assert_array_equal(lse.ravel(), [2, -np.inf, np.nan])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_another_librarys_empty_part_has_no_effect(dtype):
    outs = jnp.array([[1, 1, 5, 1], [0, np.nan, 5, 0]], dtype).reshape(2, 4, 1, 1)
    lses = jnp.array([[2, 2, np.inf, np.nan], [np.inf] * 4], dtype).reshape(2, 4, 1)
    out, lse = jax_attn.merge_states(outs, lses)
    np.testing.assert_array_equal(np.float32(out).ravel(), [1, 1, 0, np.nan])
    np.testing.assert_array_equal(lse.ravel(), [2, 2, -np.inf, np.nan])


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        (jnp.zeros((2, 3, 4)), jnp.zeros((2, 3)), "outs has shape.*parts, total_q, heads, head_dim"),
        (jnp.zeros((2, 3, 4, 8)), jnp.zeros((2, 4, 3)), r"lses has shape \(2, 4, 3\).*\(2, 3, 4\)"),
        ([], [], "outs holds no part"),
        ([jnp.zeros((3, 4, 8)), jnp.zeros((2, 4, 8))], jnp.zeros((2, 3, 4)), "outs holds.*must match"),
    ],
)
def test_names_a_wrong_shape(outs, lses, message):
    with pytest.raises(ValueError, match=message):
        jax_attn.merge_states(outs, lses)
