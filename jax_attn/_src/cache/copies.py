"""Copies within the pools, in place. Their number may vary under `jit`: a row of -1 is padding."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Copies = Iterable[tuple[int, int]] | Array | np.ndarray

_LEAST_ROWS = 64


def as_array(copies: Copies, what: str, limit: int) -> Any:
    """int32 [n, 2]. Copies on the host are checked, and padded so that few programs are compiled."""
    rows = copies if isinstance(copies, Array | np.ndarray) else list(copies)
    if not len(rows):
        return np.zeros((0, 2), np.int32)
    on_device = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(rows))
    array = jnp.asarray(rows) if on_device else np.asarray(rows)
    if array.shape[1:] != (2,) or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"copies is {array.dtype} {array.shape}; it must be pairs of ints, (source, target), or [n, 2]"
        )
    if on_device:
        return array.astype(jnp.int32)
    array = array[(array != -1).any(axis=1)]
    for index in array[(array < 0) | (array >= limit)]:
        raise ValueError(f"copies names {what} {index}, and the pool has {what}s 0 to {limit - 1}")
    padding = max(_LEAST_ROWS, 1 << (len(array) - 1).bit_length()) - len(array)
    return np.pad(array.astype(np.int32), ((0, padding), (0, 0)), constant_values=-1)


@functools.partial(jax.jit, donate_argnums=0)
def pages[T](pools: T, copies: Array) -> T:
    """One after another. Pages are large, so padding must cost neither time nor scratch memory."""
    live = _live(copies, jax.tree.leaves(pools)[0].shape[1])
    copies = copies[jnp.argsort(~live, stable=True)]

    def turn(index: Array, pools: T) -> T:
        source, target = copies[index]

        def copy(pool: Array) -> Array:
            page = lax.dynamic_slice_in_dim(pool, source, 1, 1)
            return lax.dynamic_update_slice_in_dim(pool, page, target, 1)

        return jax.tree.map(copy, pools)

    return lax.fori_loop(jnp.int32(0), live.astype(jnp.int32).sum(dtype=jnp.int32), turn, pools)


@functools.partial(jax.jit, donate_argnums=0)
def slots[T](pools: T, copies: Array) -> T:
    """All at once: every source is read before any target is written."""
    num_pages, page_size = jax.tree.leaves(pools)[0].shape[1:3]
    live = _live(copies, num_pages * page_size)
    (source, target), (source_slot, target_slot) = jnp.divmod(copies.T, page_size)

    def copy(pool: Array) -> Array:
        tokens = pool.at[:, source, source_slot].get(mode="clip")
        return pool.at[:, jnp.where(live, target, num_pages), target_slot].set(tokens, mode="drop")

    return jax.tree.map(copy, pools)


def _live(copies: Array, limit: int) -> Array:
    return ((copies >= 0) & (copies < limit)).all(axis=1)
