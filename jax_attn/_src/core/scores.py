"""The options that change scores and outputs, each written once for the kernels and for XLA."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.core.softmax import MAX_FLOOR, Softmax, by_row


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreParams:
    """The options that may be traced: float32 arrays, or inside a kernel their refs. None is off.

    An axis of length 1 stands for all.
    """

    scale: Any = None  # [1]; multiplies the static one
    k_scale: Any = None  # [kv_heads]
    v_scale: Any = None
    slopes: Any = None  # [batch, q_heads]
    sinks: Any = None  # [q_heads]
    q_scale: Any = None  # [kv_heads]

    def gain(self, scale: float, kv_head: Array) -> float | Array:
        """What turns the product of a query and a stored key into a score."""
        return math.prod(
            (of_head(x, kv_head) for x in (self.scale, self.q_scale, self.k_scale) if x is not None),
            start=scale,
        )

    def slope(self, seq: Array, head: Array) -> Array:
        return self.slopes[seq if self.slopes.shape[0] > 1 else 0, head]

    def real_values(self, out: Array, kv_head: Array) -> Array:
        return out if self.v_scale is None else out * of_head(self.v_scale, kv_head)


@dataclasses.dataclass(frozen=True)
class ScoreMod:
    """From a query's product with a key to its score: the scale, the softcap and ALiBi."""

    gain: float | Array
    softcap: float | None
    slopes: Array | None  # one a row
    # Of a product, so that a kernel can fold its own constant into the factor.
    tanh: Callable[[Array, float | Array], Array] = lambda x, factor: jnp.tanh(x * factor)

    @property
    def factor(self) -> float | Array:
        """What `apply` leaves out, because a kernel's softmax applies it for free."""
        return 1.0 if self.slopes is not None else self.softcap or self.gain

    def apply(self, products: Array, distance: Callable[[], Array]) -> Array:
        """The scores, but for `factor`."""
        scores, factor = products, self.gain
        if self.softcap is not None:
            scores, factor = self.tanh(scores, factor / self.softcap), self.softcap
        if self.slopes is not None:
            scores = scores * factor - by_row(self.slopes, scores) * jnp.abs(distance())
        return scores


def with_sinks(out: Array, lse: Array, sinks: Array) -> tuple[Array, Array]:
    """Adds one logit without a value to each row that has keys. For whole rows, so that it counts once."""
    sinks = jnp.where(lse == -jnp.inf, lse, sinks)
    row_max = jnp.maximum(jnp.maximum(lse, sinks), MAX_FLOOR)
    share = jnp.exp(lse - row_max)
    return Softmax(row_max, share + jnp.exp(sinks - row_max)).finish(
        out * by_row(share, out), jnp.bool_(False)
    )


def of_head(values: Any, index: Array) -> Array:
    """From one value for each KV head, or one for all."""
    return values[index if values.shape[0] > 1 else 0]
