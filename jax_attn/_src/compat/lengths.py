"""Arithmetic on metadata. As in the library, a bad value raises on the host and gives NaN on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._src.compat.arguments import AnyArray

_INVALID = -1  # The library answers a negative length with NaN, and appends nothing to that sequence.


def where(condition: AnyArray, x: Any, y: Any) -> AnyArray:
    """Stays on the host if it can, so that the result can still be checked."""
    on_device = any(isinstance(operand, jax.Array) for operand in (condition, x, y))
    return jnp.where(condition, x, y) if on_device else np.where(condition, x, y)


def unless_invalid(lengths: AnyArray, valid: AnyArray) -> AnyArray:
    return where(valid, lengths, _INVALID)


def within(name: str, values: AnyArray, most: AnyArray | int, reason: str) -> AnyArray:
    """Per sequence, whether its value is from 0 to `most`."""
    valid = (values >= 0) & (values <= most)
    if isinstance(valid, np.ndarray):
        for seq in np.flatnonzero(~valid):
            limit = np.broadcast_to(most, valid.shape)[seq]
            raise ValueError(
                f"sequence {seq}: {name} is {values[seq]}; it must be from 0 to {limit}, {reason}"
            )
    return valid


def between(name: str, offsets: AnyArray, total: int | None = None, items: str = "") -> AnyArray:
    """The lengths that `offsets` marks off among `total` items."""
    starts, ends = offsets[:-1], offsets[1:]
    valid = (starts >= 0) & (starts <= ends)
    if total is not None:
        valid &= ends <= total
    if isinstance(valid, np.ndarray):
        for seq in np.flatnonzero(~valid):
            limit = "" if total is None else f", or pass the {total} {items}"
            raise ValueError(
                f"sequence {seq}: {name} goes from {starts[seq]} to {ends[seq]}; "
                f"it must not be negative or decrease{limit}"
            )
    return unless_invalid(ends - starts, valid)


@jax.jit
def in_order(cu_q_lens: AnyArray, k_offsets: AnyArray, total: int) -> tuple[jax.Array, jax.Array]:
    """Valid `cu_kv_lens`, which have a 0 before `k_offsets`, and the `q_offsets` that go with them.

    A bad bound would make every sequence NaN. So it is moved, and a position past the limit spoils only the
    sequences that it bounds.
    """
    given = jnp.pad(k_offsets, (1, 0))
    bounds = jax.lax.cummax(jnp.where(given <= total, given, 0))
    kept = bounds == given
    first_positions = jnp.diff(bounds) - jnp.diff(cu_q_lens)
    return bounds, jnp.where(kept[:-1] & kept[1:], first_positions, np.iinfo(np.int32).max)


def check_queries(name: str, offsets: AnyArray, total_q: int) -> None:
    """On the device, the library itself contains bad query offsets."""
    if isinstance(offsets, np.ndarray):
        if offsets[0] != 0:
            raise ValueError(f"sequence 0: {name} starts at {offsets[0]}; it must start at 0")
        between(name, offsets, total_q, "rows of q")
