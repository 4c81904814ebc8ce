"""Which keys a query sees: the causal mask and the sliding window."""

import dataclasses

import jax.numpy as jnp
from jax import Array

# Lengths, offsets and rows stay within this and windows below twice this, so no sum overflows int32.
MAX_POSITION = 2**29


@dataclasses.dataclass(frozen=True)
class Mask:
    """A query at position p sees the cached keys from p - left to p + right. None is unbounded."""

    left: int | None = None
    right: int | None = None

    def first_key(self, position: Array) -> Array:
        if self.left is None:
            return 0 * position  # Under a mesh, Mosaic GPU cannot lower zeros_like of a scalar.
        return jnp.maximum(position - self.left, 0)

    def end_key(self, position: Array, kv_len: Array) -> Array:
        """One past the last key seen; not above `first_key` where the query sees none."""
        if self.right is None:
            return 0 * position + kv_len
        return jnp.clip(position + (self.right + 1), 0, kv_len)

    def reach(self, tokens: int, capacity: int) -> int:
        """The most keys that `tokens` consecutive queries see between them."""
        if self.left is None or self.right is None:
            return capacity
        return min(self.left + tokens + self.right, capacity)
