"""What every backward pass starts from, and the gradients that it gives."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call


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

    def d_sinks(self) -> Array:
        """A sink is a key whose value is 0."""
        weights = jnp.exp(jnp.minimum(self.call.params.sinks[None] - self.lse, 0))
        return -(weights * self.delta).sum(axis=0)


class Gradients(NamedTuple):
    """In the dtypes of the call's arrays. None is not wanted."""

    q: Array | None
    pools: tuple[Array, ...] | None
