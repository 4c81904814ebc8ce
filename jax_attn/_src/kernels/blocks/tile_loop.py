"""The loop over a work tile's steps, of which only those on a mask's edge are masked."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.scheduler.tiles import KVTiles


def fold_tiles[C: tuple[Any, ...]](tiles: Callable[[], KVTiles], attend: Callable[..., C], carry: C) -> C:
    """In order, with one copy of the code for both edges. `attend` advances the tile, which is `carry[0]`."""

    def until(stop: Index, carry: C, *, on_edge: bool) -> C:
        return lax.while_loop(
            lambda carry: carry[0] < stop, functools.partial(attend, on_edge=on_edge), carry
        )

    def inside_and_edge(carry: C) -> C:
        own = tiles()
        inner_stop = jnp.where(carry[0] < own.inner_start, carry[0], jnp.minimum(own.inner_stop, own.stop))
        carry = until(inner_stop, carry, on_edge=False)
        own = tiles()
        edge_stop = jnp.where(carry[0] < own.inner_start, jnp.minimum(own.inner_start, own.stop), own.stop)
        return until(edge_stop, carry, on_edge=True)

    return lax.while_loop(lambda carry: carry[0] < tiles().stop, inside_and_edge, carry)
