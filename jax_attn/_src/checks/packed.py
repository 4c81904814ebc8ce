"""Checks `varlen_attention`'s keys and values, and restates them as a pool with pages of one token."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._src.checks import arguments
from jax_attn._src.checks.arguments import FLOATS, AnyArray
from jax_attn._src.core.kv_format import FP8


def as_pools(q: Any, k: Any, v: Any, *, latent: bool) -> tuple[AnyArray, AnyArray | None]:
    arguments.floats("q", q, ("total_q", "q_heads", "head_dim"), FLOATS + FP8)
    axes = "total_kv", "kv_heads", "head_dim"
    for name, x in {"k": k, "v": k if latent and v is None else v}.items():
        arguments.floats(name, x, axes, FLOATS + FP8)
        arguments.fixed(name, x, axes)
        if x.dtype != k.dtype or x.dtype not in (q.dtype, *FP8):
            raise TypeError(
                f"q, k and v must have one dtype, or k and v be FP8; q has {q.dtype} and {name} {x.dtype}"
            )
        if x.shape[:2] != k.shape[:2] or 0 in x.shape[1:]:
            raise ValueError(
                f"{name} has shape {x.shape} and k has {k.shape}; their rows and heads must match, "
                "and kv_heads and head_dim be at least 1"
            )
    if q.shape[2] != k.shape[2] or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"q has shape {q.shape} and k has {k.shape}; they need one head_dim, "
            "and q_heads must be a multiple of kv_heads"
        )
    return k[:, None], None if v is None else v[:, None]


def starts_and_lengths(cu_q_lens: Any, cu_kv_lens: Any, total_kv: int) -> tuple[AnyArray, AnyArray]:
    """Invalid bounds on the device give every sequence a length of -1, so valid ones never overlap."""
    bounds = of_queries = arguments.integers("cu_q_lens", cu_q_lens, ("batch + 1",))
    name = "cu_q_lens" if cu_kv_lens is None else "cu_kv_lens"
    if cu_kv_lens is not None:
        bounds = arguments.integers(name, cu_kv_lens, ("batch + 1",))
    if len(bounds) != len(of_queries) or not len(bounds):
        raise ValueError(
            f"{name} has {len(bounds)} entries and cu_q_lens has {len(of_queries)}; each needs batch + 1"
        )
    bounds = arguments.int32(bounds)
    if isinstance(bounds, jax.Array):
        return _on_the_device(bounds, total_kv)
    if bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any() or bounds[-1] > total_kv:
        raise ValueError(
            f"{name} is {np.array2string(bounds, threshold=16)}; it must start at 0, never decrease, "
            f"and stay within the {total_kv} rows of k"
        )
    return bounds[:-1], np.diff(bounds)


@jax.jit
def _on_the_device(bounds: jax.Array, total_kv: int) -> tuple[jax.Array, jax.Array]:
    valid = (bounds[0] == 0) & (bounds[-1] <= total_kv) & jnp.all(bounds[:-1] <= bounds[1:])
    return bounds[:-1], jnp.where(valid, jnp.diff(bounds), jnp.int32(-1))
