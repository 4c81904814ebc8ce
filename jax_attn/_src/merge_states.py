"""Joins attention over disjoint sets of keys into attention over their union."""

import jax.numpy as jnp
from jax import Array

from jax_attn._src.core.transforms import inference_only


@inference_only
def merge(outs: Array, lses: Array) -> tuple[Array, Array]:
    """[parts, ..., dim] and [parts, ...] to float32 [..., dim] and [...]."""
    lses = lses.astype(jnp.float32)
    row_max = lses.max(axis=0, initial=-jnp.inf)
    weights = jnp.exp(lses - jnp.where(row_max == -jnp.inf, 0, row_max)[None])
    row_sum = weights.sum(axis=0)
    # 0 * NaN is NaN, and a part that saw no key may hold anything.
    outs = jnp.where((lses == -jnp.inf)[..., None], 0, outs.astype(jnp.float32))
    out = (outs * weights[..., None]).sum(axis=0) / jnp.where(row_sum == 0, 1, row_sum)[..., None]
    return out, row_max + jnp.log(row_sum)


@inference_only
def merge_from_any_library(outs: Array, lses: Array) -> tuple[Array, Array]:
    """In the dtype of `outs`. flash-attn 2 and FlashMLA mark a part without keys by an LSE of +inf."""
    out, lse = merge(outs, jnp.where(lses == jnp.inf, -jnp.inf, lses))
    return out.astype(outs.dtype), lse
