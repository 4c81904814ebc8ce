"""Top-k: a work tile is one token's heads, and its KV tiles run over the places of the token's selection.

A key is three dependent reads away: the index, the table and the pool. So a kernel asks for a tile's `blocks`
a step before it uses them in `look_up`, and for that a step before the copy.
"""

import dataclasses

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.kernels.blocks.mask import query_row
from jax_attn._src.kernels.blocks.paged_kv import PageLookup, WarpGather
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.scheduler.tiles import KeyBounds, KVTiles, QueryTile


def most_tiles(meta: Metadata, block_kv: int) -> int:
    return pl.cdiv(meta.selection, block_kv)


def kv_tiles(meta: Metadata, queries: QueryTile, block_kv: int) -> KVTiles:
    zero = jnp.int32(0)
    return KVTiles(zero, zero, zero, _unless_empty(queries, most_tiles(meta, block_kv), zero))


def with_bounds(meta: Metadata, queries: QueryTile) -> QueryTile:
    """They count places."""
    zero = 0 * queries.end_key
    bounds = KeyBounds(zero, zero, zero, _unless_empty(queries, meta.selection, zero), zero)
    return dataclasses.replace(queries, bounds=bounds)


def _unless_empty(queries: QueryTile, count: int, zero: Index) -> Index:
    """Every token of a sequence has all the places, unless the sequence has no keys."""
    return jnp.where(queries.end_key > 0, jnp.int32(count), zero)


@dataclasses.dataclass(frozen=True)
class Selection:
    """A warp's gather of what one token selects. The `first_key` and `end_key` of `gather` count places."""

    query: QueryRow
    gather: WarpGather

    @classmethod
    def of(cls, call: Call, queries: QueryTile, gather: WarpGather) -> "Selection":
        return cls(query_row(call.meta, call.mask, queries, jnp.int32(0)), gather)

    def blocks(self, tile_place: Index) -> Index:
        """Starts to read this lane's index, for the tile that starts at this place."""
        return self.query.selected_block(self.gather.head, self.gather.own(tile_place))

    def look_up(self, tile_place: Index, blocks: Index) -> tuple[PageLookup, Index]:
        """This lane's key in the pool, and its position, which is -1 if any mask hides it."""
        place = self.gather.own(tile_place)
        key = self.query.selected_key(blocks, place)
        seen = (key >= 0) & (place < self.gather.end_key)
        return self.gather.find(key, seen), jnp.where(seen, self.query.key_position(key), jnp.int32(-1))
