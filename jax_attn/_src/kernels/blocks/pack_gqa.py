"""GQA packing: the query heads of one KV head share a tile, so that each K and V tile is read once."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate
from jax_attn._src.kernels.ops.tiles import CHUNK, LINE, TileLayout
from jax_attn._src.scheduler.tiles import QueryTile


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Row `token * heads + i` of a work tile is that token's query on the ith of `heads`."""

    queries: QueryTile
    kv_head: Index
    first_head: Index
    heads: int = dataclasses.field(metadata={"static": True})
    end_head: Index  # The last slice of a large group may have fewer.
    only: Index | None = None  # the one token whose results count, unless negative: see `WorkTile`

    @classmethod
    def of(cls, queries: QueryTile, head_tile: Index, group: int, heads: int) -> "PackedRows":
        """A head tile is a KV head, or a slice of `heads` of its group."""
        slices = pl.cdiv(group, heads)
        kv_head = div(head_tile, slices)
        first_head = kv_head * group + rem(head_tile, slices) * heads
        return cls(queries, kv_head, first_head, heads, (kv_head + 1) * group)

    @property
    def count(self) -> Index:
        return self.queries.tokens * self.heads

    def token(self, row: Index) -> Index:
        """A row that has no query gets that of another."""
        return jnp.minimum(div(row, self.heads), self.queries.tokens - 1)

    def head(self, row: Index) -> Index:
        return jnp.minimum(self.first_head + rem(row, self.heads), self.end_head - 1)

    def has_query(self, row: Index) -> Predicate:
        return (row < self.count) & (self.first_head + rem(row, self.heads) < self.end_head)

    @property
    def counted(self) -> tuple[Index, Index]:
        """The first token that counts, and how many do."""
        if self.only is None:
            return jnp.int32(0), self.queries.tokens
        return jnp.maximum(self.only, 0), jnp.where(self.only < 0, self.queries.tokens, jnp.int32(1))

    def counts(self, token: Index) -> Predicate:
        assert self.only is not None
        return (self.only < 0) | (token == self.only)

    def vector_index(self, row: Index, q_heads: int) -> Index:
        """Among the [total_q, q_heads] of q and of the output."""
        return (self.queries.first_row + self.token(row)) * q_heads + self.head(row)

    def start_copies(
        self, q_ref: GmemRef, layout: TileLayout, tile: SmemAddress, thread: Index, threads: int
    ) -> None:
        """Of the queries into a tile, by so many threads."""
        at_once, chunk = threads * CHUNK // LINE, rem(thread, 8)

        @pl.loop(0, layout.rows // at_once)
        def _(turn: Index) -> None:
            row = turn * at_once + div(thread, 8)
            source = Pointer(q_ref).plus(chunk, CHUNK)
            source = source.plus(self.vector_index(row, q_ref.shape[1]), layout.row_bytes)
            layout.copy_row(tile + layout.offset(row, chunk), source, thread, jnp.bool_(False))

        ptx.commit_copies()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placement:
    """Row `head * stride + lead + i` of a tile holds that head of the group for the tile's query i."""

    stride: Array
    lead: Array  # A tile starts this many rows of q early, so as not to run past the end.


@dataclasses.dataclass(frozen=True)
class HeadMajor:
    """Hopper's order of the same rows: head by head, because one TMA copy moves a head's tokens."""

    rows: int
    narrow_rows: int  # A tile with few enough queries keeps within these.
    group: int  # or an equal slice of it
    total_q: int
    slices: int = 1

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

    def in_q(self, rows: PackedRows, row: Array, q_heads: int) -> Array:
        """The index of each `row` among the [total_q, q_heads] of q and of the output."""
        return self.vector_index(rows, row, rows.queries.first_row * q_heads + rows.first_head, q_heads)

    def vector_index(self, rows: PackedRows, row: Array, first: Array, heads: int) -> Array:
        """Of each `row` among [tokens, heads], from `first` on; -1 if it does not count."""
        place, (skipped, tokens) = self.place(rows.queries), rows.counted
        head, token = lax.div(row, place.stride), lax.rem(row, place.stride) - place.lead
        has_query = (head < self.group) & (token >= skipped) & (token < skipped + tokens)
        if self.slices > 1:
            has_query &= rows.first_head + head < rows.end_head
        return jnp.where(has_query, token * heads + (head + first), jnp.int32(-1))

    def unpack(self, packed: Array, tiles: QueryTile) -> Array:
        """One value a row, from [a tile's first row of q, kv_heads, rows] to [total_q, q_heads]."""
        place = jax.tree.map(lambda field: field[:, None, None], self.place(tiles))
        head, token = jnp.divmod(jnp.arange(self.rows, dtype=jnp.int32), place.stride)
        token -= place.lead
        live = (head < self.group) & (token >= 0) & (token < tiles.tokens[:, None, None])
        q_row = jnp.where(live, tiles.first_row[:, None, None] + token, self.total_q)
        q_head = jnp.arange(packed.shape[1], dtype=jnp.int32)[:, None] * self.group + head
        unpacked = jnp.zeros((self.total_q, packed.shape[1] * self.group), packed.dtype)
        return unpacked.at[q_row, q_head].set(packed.at[tiles.first_row].get(mode="clip"), mode="drop")
