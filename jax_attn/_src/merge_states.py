"""Joins attention over disjoint sets of keys into attention over their union."""

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.jit
def merge(outs: Array, lses: Array) -> tuple[Array, Array]:
    """[parts, ..., dim] and [parts, ...] to float32 [..., dim] and [...]."""
    lses = lses.astype(jnp.float32)
    row_max = lax.stop_gradient(lses).max(axis=0, initial=-jnp.inf)
    # 0 * NaN is NaN, and a part that saw no key may hold anything. So may the cotangent of a row with none.
    empty = lses == -jnp.inf
    weights = jnp.where(empty, 0, jnp.exp(lses - jnp.where(row_max == -jnp.inf, 0, row_max)[None]))
    outs = jnp.where(empty[..., None], 0, outs.astype(jnp.float32))
    row_sum = weights.sum(axis=0)
    row_sum = jnp.where(row_sum == 0, 1, row_sum)
    return (outs * weights[..., None]).sum(axis=0) / row_sum[..., None], row_max + jnp.log(row_sum)


@jax.jit
def merge_from_any_library(outs: Array, lses: Array) -> tuple[Array, Array]:
    """In the dtype of `outs`. flash-attn 2 and FlashMLA mark a part without keys by an LSE of +inf."""
    out, lse = merge(outs, jnp.where(lses == jnp.inf, -jnp.inf, lses))
    return out.astype(outs.dtype), lse
