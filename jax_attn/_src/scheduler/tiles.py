"""Lengths to work: which queries go together, and which tiles of keys they visit.

Integer arithmetic only. The methods run on arrays under XLA and on scalars inside a kernel.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.core.integers import cdiv, div, owner
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Entry, Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.rows import has_bad_page_in_range


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVTiles:
    """The tiles start <= t < stop. Those with inner_start <= t < inner_stop need no mask."""

    start: Array
    inner_start: Array
    inner_stop: Array
    stop: Array

    @property
    def count(self) -> Array:
        return self.stop - self.start

    @property
    def cost(self) -> Array:
        """What the tiles weigh in the schedule. Queries without keys still have an output to write."""
        return jnp.maximum(self.count, 1)

    def is_on_an_edge(self, tile: Array) -> Array:
        return (tile < self.inner_start) | (tile >= self.inner_stop)

    def split(self, first: Array, stop: Array) -> "KVTiles":
        """Of these tiles, counted from 0, those from `first` to before `stop`."""
        first, stop = jnp.minimum(first, self.count), jnp.minimum(stop, self.count)
        return dataclasses.replace(self, start=self.start + first, stop=self.start + stop)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyBounds:
    """Some query of a tile sees the keys `first` and `end - 1`, and all see those between the inner two."""

    first: Array
    inner_first: Array
    inner_end: Array
    end: Array
    gaps: Array  # nonzero if there may be keys between the outer two that none sees


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryTile:
    """Consecutive queries of one sequence. Every field is int32."""

    seq: Array
    first_row: Array  # in q
    tokens: Array
    position: Array  # of the first query in its sequence
    table_start: Array
    # The keys that the sequence sees, as in `SeqlenInfo`.
    first_key: Array
    end_key: Array
    invalid: Array  # nonzero if the metadata is invalid and the output must be NaN
    bounds: KeyBounds | None = None  # if each query has a mask of its own

    @classmethod
    def blank(cls, *, with_bounds: bool = False) -> "QueryTile":
        zero = jnp.int32(0)
        bounds = KeyBounds(zero, zero, zero, zero, zero) if with_bounds else None
        return cls(zero, zero, zero, zero, zero, zero, zero, zero, bounds)

    @classmethod
    def of_decode(cls, seq: Array, entry: Entry, meta: Metadata, cache: Cache, mask: Mask) -> "QueryTile":
        """A sequence's single query. Its page ids are left for the reader to check."""
        seqlen = meta.seqlen_info(entry, 1, mask, cache)
        table_start, invalid = meta.table_start(seq, entry), seqlen.invalid.astype(jnp.int32)
        return cls(
            seq, seq, jnp.int32(1), seqlen.position, table_start, seqlen.first_key, seqlen.end_key, invalid
        )

    def key_range(self, mask: Mask) -> tuple[Array, Array]:
        """The first key that any of the queries sees, and one past the last."""
        if self.bounds is not None:
            return self.bounds.first, self.bounds.end
        return mask.first_key(self.position), mask.end_key(self.position + self.tokens - 1, self.end_key)

    def kv_tiles(self, mask: Mask, block_kv: int) -> KVTiles:
        """The tiles that hold a visible key; tile t starts at key t * block_kv."""
        first, end = self.key_range(mask)
        start = div(first, block_kv)
        if self.bounds is None:
            inner_start = cdiv(mask.first_key(self.position + self.tokens - 1), block_kv)
            inner_stop = div(mask.end_key(self.position, self.end_key), block_kv)
        else:
            inner_start = cdiv(self.bounds.inner_first, block_kv)
            inner_stop = div(jnp.maximum(self.bounds.inner_end, 0), block_kv)
        return KVTiles(start, inner_start, inner_stop, jnp.where(first < end, cdiv(end, block_kv), start))


def max_kv_tiles(mask: Mask, tokens: int, capacity: int, block_kv: int) -> int:
    """A bound on the KV tiles that `tokens` consecutive queries visit. A window may start within a tile."""
    return -(-min(mask.reach(tokens, capacity) + block_kv - 1, capacity) // block_kv)


def max_query_tiles(total_q: int, batch: int, tokens: int) -> int:
    """A bound on `query_tiles`' count: each sequence, and the padding, may end in a short tile."""
    return min(total_q, (total_q + (batch + 1) * (tokens - 1)) // tokens)


def query_tiles(
    meta: Metadata, cache: Cache, mask: Mask, total_q: int, tokens: int
) -> tuple[QueryTile, Array]:
    """Divides all rows of q into tiles of up to `tokens` queries.

    Returns `max_query_tiles` entries and the number in use; the rest hold no query.
    """
    bounds, bounds_valid = meta.row_bounds(total_q)
    seqlens = meta.seqlen_info(meta.entries, jnp.diff(bounds), mask, cache)
    if meta.is_packed or meta.topk is not None:  # Under top-k, the reader checks the pages.
        invalid = seqlens.invalid
    elif meta.key_range is None:
        invalid = seqlens.invalid | meta.has_bad_page(seqlens, cache)
    else:
        invalid = seqlens.invalid | has_bad_page_in_range(meta, mask, cache, seqlens, bounds)

    # The rows that belong to no sequence are one more sequence, without keys.
    bounds = jnp.append(bounds, jnp.int32(total_q))
    end_keys = jnp.append(jnp.where(invalid, 0, seqlens.end_key), jnp.int32(0))
    invalid = jnp.append(invalid, ~bounds_valid).astype(jnp.int32)
    q_lens = jnp.diff(bounds)

    tile_bounds = jnp.cumulative_sum(cdiv(q_lens, tokens), include_initial=True, dtype=jnp.int32)
    index = jnp.arange(max_query_tiles(total_q, meta.batch, tokens), dtype=jnp.int32)
    source = jnp.where(index < tile_bounds[-1], owner(tile_bounds, index), meta.batch)
    done = jnp.minimum((index - tile_bounds[source]) * tokens, q_lens[source])
    seq = jnp.minimum(source, meta.batch - 1)
    tiles = QueryTile(
        seq=seq,
        first_row=bounds[source] + done,
        tokens=jnp.minimum(q_lens[source] - done, tokens),
        position=seqlens.position[seq] + done,
        table_start=meta.table_start(seq, meta.entries[seq]),
        first_key=seqlens.first_key[seq],
        end_key=end_keys[source],
        invalid=invalid[source],
    )
    return tiles, tile_bounds[-1]
