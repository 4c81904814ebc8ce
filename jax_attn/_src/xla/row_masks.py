"""What tiles of queries see when each query may have a mask of its own, from `key_range` or `tree_mask`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.mask import MAX_POSITION
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.scheduler.tiles import KeyBounds, QueryTile


def query_rows(call: Call, tiles: QueryTile, token: Array) -> QueryRow:
    if call.meta.has_row_masks:  # Past a tile's end lie the masks of other sequences.
        token = jnp.minimum(token, jnp.maximum(tiles.tokens - 1, 0))
    row = jnp.minimum(tiles.first_row + token, len(call.q) - 1)
    return QueryRow.of(call.meta, call.mask, tiles.seq, row, tiles.position + token, tiles.end_key)


def with_bounds(call: Call, tiles: QueryTile, tokens: int) -> QueryTile:
    """The outer bounds alone: XLA masks every key."""
    if not call.meta.has_row_masks:
        return tiles
    token = jnp.arange(tokens, dtype=jnp.int32)[None]
    rows = query_rows(call, jax.tree.map(lambda field: field[:, None], tiles), token)
    sees_any = rows.first < rows.end_index
    end = jnp.where(sees_any, rows.end_index, 0).max(axis=1)
    first = jnp.minimum(jnp.where(sees_any, rows.first, MAX_POSITION).min(axis=1), end)
    bounds = KeyBounds(first, inner_first=end, inner_end=first, end=end, gaps=jnp.ones_like(end))
    return dataclasses.replace(tiles, bounds=bounds)
