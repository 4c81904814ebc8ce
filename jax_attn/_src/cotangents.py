"""What every backward pass starts from, and the gradients that it gives."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.pool import KV, LAYOUTS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Backward:
    """A call, its results and their cotangents."""

    call: Call
    out: Array
    lse: Array
    d_out: Array
    d_lse: Array | None
    # Which gradients are wanted.
    of_q: bool = dataclasses.field(default=True, metadata={"static": True})
    of_pools: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def delta(self) -> Array:
        """float32 [total_q, q_heads]. A score's gradient is its weight times `d_out . value - delta`."""
        delta = (self.out.astype(jnp.float32) * self.d_out.astype(jnp.float32)).sum(axis=-1)
        return jnp.where(self.lse == -jnp.inf, 0, delta if self.d_lse is None else delta - self.d_lse)

    @property
    def part_dtype(self) -> Any:
        """That of dk and dv. A latent pool's gradient is their sum, which is rounded once."""
        return jnp.float32 if self.call.cache.latent else self.call.q.dtype

    def d_sinks(self) -> Array:
        """A sink is a key whose value is 0."""
        weights = jnp.exp(jnp.minimum(self.call.params.sinks[None] - self.lse, 0))
        return -jnp.where(self.lse == -jnp.inf, 0, weights * self.delta).sum(axis=0)

    def as_pools(self, dk: Array, dv: Array) -> tuple[Array, ...]:
        """In the shapes and the dtype of the call's pools."""
        cache, axes = self.call.cache, LAYOUTS[self.call.cache.layout]
        if cache.latent:
            parts = [dk.at[..., : cache.latent].add(dv)]
        else:
            parts = [jnp.stack([dk, dv], axis=3)] if KV in axes else [dk, dv]
        order = [LAYOUTS["NH2D" if KV in axes else "NHD"].index(axis) for axis in axes]
        parts = [part.astype(cache.dtype).transpose(order) for part in parts]
        if cache.layer is None:
            return tuple(parts)
        (layer,) = cache.pools()[0].layer
        return tuple(
            jnp.zeros_like(pool).at[layer].set(x) for pool, x in zip(cache.arrays, parts, strict=True)
        )


class Gradients(NamedTuple):
    """None is not wanted."""

    q: Array | None = None
    k: Array | None = None  # [pages, page_size, kv_heads, channels], whatever the layout
    v: Array | None = None
