"""Which keys a query sees by its position alone: the causal mask, the sliding window and the chunk."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.core.integers import div

# Lengths, offsets and rows stay within this and windows below twice this, so no sum overflows int32.
MAX_POSITION = 2**29

# None is unbounded. A traced side is int32 [1], or inside a kernel its ref, and -1 there is unbounded.
type Side = int | Any | None


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query at position p sees the cached keys from p - left to p + right that are in p's chunk.

    Neither end ever falls as p rises, so the ends of a tile's first and last queries bound the tile's keys.
    """

    left: Side = None
    right: Side = None
    chunk: int | None = None

    @property
    def hides_earlier_keys(self) -> bool:
        return self.left is not None or self.chunk is not None

    @property
    def hides_nothing(self) -> bool:
        return not self.hides_earlier_keys and self.right is None

    @property
    def traced(self) -> list[Any]:
        return [side for side in (self.left, self.right) if not _is_static(side)]

    def first_key(self, position: Array) -> Array:
        # Under a mesh, Mosaic GPU cannot lower zeros_like of a scalar.
        first = 0 * position if self.left is None else jnp.maximum(position - _distance(self.left), 0)
        if self.chunk is not None:
            first = jnp.maximum(first, div(jnp.maximum(position, 0), self.chunk) * self.chunk)
        return first

    def end_key(self, position: Array, kv_len: Array) -> Array:
        """One past the last key seen; not above `first_key` where the query sees none."""
        if self.right is None:
            end = 0 * position + kv_len
        else:
            end = jnp.clip(position + (_distance(self.right) + 1), 0, kv_len)
        if self.chunk is not None:  # The chunks before position 0 hold no key.
            end = jnp.minimum(end, div(jnp.maximum(position + self.chunk, 0), self.chunk) * self.chunk)
        return end

    def reach(self, tokens: int, capacity: int) -> int:
        """The most keys that `tokens` consecutive queries see between them."""
        most = capacity if self.chunk is None else self.chunk - 1
        left, right = (min(side, most) if isinstance(side, int) else most for side in (self.left, self.right))
        return min(left + tokens + right, capacity)

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        static = tuple(side if _is_static(side) else ... for side in (self.left, self.right))
        return self.traced, (*static, self.chunk)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], traced: Any) -> "Mask":
        sides = iter(traced)
        return cls(*(next(sides) if each is ... else each for each in static))


def _is_static(side: Side) -> bool:
    return side is None or type(side) is int


def _distance(side: Any) -> int | Array:
    if isinstance(side, int):
        return side
    unbounded = jnp.int32(2 * MAX_POSITION - 1)
    return jnp.where(side[0] < 0, unbounded, jnp.minimum(side[0], unbounded))
