"""Arithmetic on int32 that is never negative. `//` and `%` would spend instructions on the sign."""

import jax.numpy as jnp
from jax import Array, lax


def div(x: Array, y: int) -> Array:
    return x >> (y.bit_length() - 1) if y.bit_count() == 1 else lax.div(x, jnp.int32(y))


def rem(x: Array, y: int) -> Array:
    return x & (y - 1) if y.bit_count() == 1 else lax.rem(x, jnp.int32(y))


def cdiv(x: Array, y: int) -> Array:
    return div(x + (y - 1), y)


def owner(bounds: Array, index: Array) -> Array:
    """The i for which bounds[i] <= index < bounds[i + 1]; len(bounds) - 1 past the last."""
    # Unrolled, the search is elementwise and XLA fuses it instead of launching a loop.
    return jnp.searchsorted(bounds[1:], index, side="right", method="scan_unrolled").astype(jnp.int32)
