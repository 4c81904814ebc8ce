"""GQA packing: the query heads of one KV head share a tile, so that each K and V tile is read once."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.core.integers import div, rem
from jax_attn._src.scheduler.tiles import QueryTile


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placement:
    """Row `head * stride + lead + i` of a tile holds that head of the group for the tile's query i."""

    stride: Array
    lead: Array  # A tile starts this many rows of q early, so as not to run past the end.


@dataclasses.dataclass(frozen=True)
class PackGQA:
    rows: int
    narrow_rows: int  # A tile with few enough queries keeps within these.
    group: int
    total_q: int

    @property
    def tokens(self) -> int:
        return min(self.rows // self.group, self.total_q)

    @property
    def strides(self) -> list[int]:
        """In rising order. A tile takes the first that holds its queries."""
        return sorted({min(self.narrow_rows // self.group, self.total_q), self.tokens} - {0})

    def place(self, queries: QueryTile) -> Placement:
        narrow, wide = jnp.int32(self.strides[0]), jnp.int32(self.tokens)
        stride = jnp.where(queries.tokens <= narrow, narrow, wide)
        return Placement(stride, jnp.maximum(queries.first_row + stride - self.total_q, 0))

    def positions(self, queries: QueryTile, row: Array) -> Array:
        """The position in its sequence of the query in each `row`; arbitrary where there is none."""
        place = self.place(queries)
        return lax.rem(row, place.stride) + (queries.position - place.lead)

    def vector_index(self, queries: QueryTile, kv_head: Array, row: Array, q_heads: int) -> Array:
        """Of each `row` among the [total_q, q_heads] of q and of the output, or -1 if it holds no query."""
        place = self.place(queries)
        head, token = lax.div(row, place.stride), lax.rem(row, place.stride) - place.lead
        index = (token + queries.first_row) * q_heads + (head + kv_head * self.group)
        return jnp.where((head < self.group) & (token >= 0) & (token < queries.tokens), index, jnp.int32(-1))

    def unpack(self, packed: Array, tiles: QueryTile) -> Array:
        """One value a row, from [tiles, kv_heads, rows] to [total_q, q_heads]."""
        place = jax.tree.map(lambda field: field[:, None, None], self.place(tiles))
        head, token = jnp.divmod(jnp.arange(self.rows, dtype=jnp.int32), place.stride)
        token -= place.lead
        live = (head < self.group) & (token >= 0) & (token < tiles.tokens[:, None, None])
        q_row = jnp.where(live, tiles.first_row[:, None, None] + token, self.total_q)
        q_head = jnp.arange(packed.shape[1], dtype=jnp.int32)[:, None] * self.group + head
        unpacked = jnp.zeros((self.total_q, packed.shape[1] * self.group), packed.dtype)
        return unpacked.at[q_row, q_head].set(packed, mode="drop")


@dataclasses.dataclass(frozen=True)
class GroupSlices:
    """One token's group, in as few equal slices as fit `rows`. Head tile `kv_head * count + i` is the ith.

    The two slices of an odd group share a head. They are split alike, so both write the same bits for it.
    """

    group: int
    rows: int

    @property
    def count(self) -> int:
        return -(-self.group // self.rows)

    @property
    def heads(self) -> int:
        return -(-self.group // self.count)

    def kv_head(self, head_tile: Array) -> Array:
        return div(head_tile, self.count)

    def first_head(self, head_tile: Array) -> Array:
        return self.kv_head(head_tile) * self.group + rem(head_tile, self.count) * (self.group - self.heads)
