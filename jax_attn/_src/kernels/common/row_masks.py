"""What a tile of queries sees when each has a mask of its own, from `key_range` or `tree_mask`."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.kernels.refs import Index, Predicate
from jax_attn._src.scheduler.tiles import KeyBounds, QueryTile


def query_row(meta: Metadata, mask: Mask, queries: QueryTile, token: Index) -> QueryRow:
    return QueryRow.of(
        meta, mask, queries.seq, queries.first_row + token, queries.position + token, queries.end_key
    )


def with_bounds(meta: Metadata, mask: Mask, queries: QueryTile) -> QueryTile:
    if not meta.has_row_masks:
        return queries

    def widen(row: QueryRow, bounds: KeyBounds) -> KeyBounds:
        sees_any, had_any = row.first < row.end_index, bounds.first < bounds.end
        apart = sees_any & had_any & ((row.first > bounds.end) | (row.end_index < bounds.first))
        return KeyBounds(
            first=jnp.where(sees_any, jnp.minimum(bounds.first, row.first), bounds.first),
            inner_first=jnp.maximum(bounds.inner_first, row.first),
            inner_end=jnp.minimum(bounds.inner_end, row.plain_end),
            end=jnp.where(sees_any, jnp.maximum(bounds.end, row.end_index), bounds.end),
            gaps=bounds.gaps | apart.astype(jnp.int32),
        )

    zero, far = jnp.int32(0), jnp.int32(MAX_POSITION)
    bounds = _fold(meta, mask, queries, widen, KeyBounds(far, zero, far, zero, zero))
    return dataclasses.replace(queries, bounds=bounds)


def gaps(meta: Metadata, mask: Mask, queries: QueryTile) -> Callable[[Index], Predicate] | None:
    """Tells whether a key within the tile's bounds is one that no query sees."""
    if (bounds := queries.bounds) is None:
        return None
    return lambda key: lax.cond(
        bounds.gaps != 0, lambda: ~any_sees(meta, mask, queries, key, key + 1), lambda: jnp.bool_(False)
    )


def any_sees(meta: Metadata, mask: Mask, queries: QueryTile, first: Index, end: Index) -> Predicate:
    """Whether the keys from index `first` to before `end` meet the range of any query. It takes a loop."""

    def meets(row: QueryRow, found: Predicate) -> Predicate:
        return found | (jnp.maximum(row.first, first) < jnp.minimum(row.end_index, end))

    return _fold(meta, mask, queries, meets, jnp.bool_(False))


def _fold[T](meta: Metadata, mask: Mask, queries: QueryTile, body: Callable[[QueryRow, T], T], carry: T) -> T:
    def visit(token: Index, carry: T) -> T:
        return body(query_row(meta, mask, queries, token), carry)

    return lax.fori_loop(jnp.int32(0), queries.tokens, visit, carry)
