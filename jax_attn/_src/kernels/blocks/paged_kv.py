"""The paged loader: from keys, through the page table, to their places in the pool."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.kernels.blocks.mask import any_sees
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate, Subscript
from jax_attn._src.kernels.ops.tiles import CHUNK, LINE, TileLayout
from jax_attn._src.scheduler.tiles import QueryTile

_UNSEEN = -1
_MAX_BATCH = 4  # Table entries that are read together, so that their latencies overlap.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PageLookup:
    """One key for each lane. Its table entry may still be on its way."""

    page: Index
    slot: Index
    seen: Predicate

    @classmethod
    def none(cls) -> "PageLookup":
        return cls(jnp.int32(0), jnp.int32(0), jnp.bool_(False))


@dataclasses.dataclass(frozen=True)
class PagedKV:
    """One KV head of a sequence."""

    meta: Metadata
    cache: Cache
    table_start: Index
    head: Index
    first_key: Index  # No key outside these is read, and no table entry of theirs.
    end_key: Index


@dataclasses.dataclass(frozen=True)
class WarpGather(PagedKV):
    """With `cp.async`, from pages of any size. This warp copies `rows` of a tile's, from `first_row` on."""

    first_row: Index
    rows: int
    lane: Index
    in_a_gap: Callable[[Index], Predicate] | None = None  # whether a key between the two is unseen even so

    def look_up(self, tile_key: Index) -> PageLookup:
        """For the tile that starts at this key."""
        key = self.own(tile_key)
        seen = (key >= self.first_key) & (key < self.end_key)
        if self.in_a_gap:
            seen &= ~self.in_a_gap(key)
        return self.find(key, seen)

    def own(self, first: Index) -> Index:
        """This lane's row of a tile, counted from `first`."""
        return first + self.first_row + rem(self.lane, self.rows)

    def find(self, key: Index, seen: Predicate) -> PageLookup:
        """Any key for each lane. The table is read only for one that is seen."""
        column = div(key, self.cache.page_size)
        page = lax.cond(seen, lambda: self.meta.page(self.table_start, column), lambda: jnp.int32(0))
        return PageLookup(page, rem(key, self.cache.page_size), seen)

    def is_bad(self, lookup: PageLookup) -> Predicate:
        """Whether this lane's page is outside the pool. Such a page is not read."""
        return (lookup.page < 0) | (lookup.page >= self.cache.num_pages)

    def vector(self, lookup: PageLookup, pool: Pool) -> Index:
        """The `vector_index` of this lane's key, or a negative number if it is not to be read."""
        vector = pool.vector_index(lookup.page, lookup.slot, self.head)
        return jnp.where(lookup.seen & self.cache.holds(lookup.page), vector, jnp.int32(_UNSEEN))

    def copy(self, lookup: PageLookup, *tiles: tuple[Pool, TileLayout, SmemAddress]) -> None:
        """Starts the copies of K's rows, V's, or both, in lines of one width."""
        vector, chunks = self.vector(lookup, tiles[0][0]), tiles[0][1].chunks
        chunk = rem(self.lane, chunks)
        for first in range(0, self.rows, ptx.LANES // chunks):
            row = first + div(self.lane, chunks)
            its_vector = ptx.shuffle(vector, row)
            unseen, its_vector = its_vector < 0, jnp.maximum(its_vector, 0)
            for pool, layout, tile in tiles:
                source = vector_pointer(pool, its_vector, chunk, CHUNK)
                target = tile + layout.offset(self.first_row + div(self.lane, chunks), chunk)
                # Four rows down, the swizzle moves a chunk by four too.
                target = (
                    target ^ first % 8 * (LINE + CHUNK)
                ) + first // 8 * layout.lines * layout.line_stride
                layout.copy_row(
                    target, source, self.lane, unseen, math.gcd(pool.vector_stride, pool.byte_offset)
                )


@dataclasses.dataclass(frozen=True)
class Segment:
    """One KV head's rows in one page: what a single TMA copy moves."""

    rows: Subscript  # of the tile
    page: Index  # as the table has it, so perhaps outside the pool
    slots: Subscript
    head: Index

    def ref(self, pool: Pool) -> GmemRef:
        # Page and head collapse into one TMA coordinate, so the hardware's bounds check cannot be relied on.
        return pool.rows(jnp.clip(self.page, 0, pool.cache.num_pages - 1), self.slots, self.head)


type EachSegment = Callable[[Callable[[Segment], None]], None]


@dataclasses.dataclass(frozen=True)
class TmaSegments(PagedKV):
    """With TMA, which cannot leave rows out. The table must have an entry for `first_key`."""

    block_kv: int

    @staticmethod
    def rows(cache: Cache, block_kv: int) -> int:
        """Of one copy. Only whole groups of 8 can go straight to where the tensor cores read."""
        rows = math.gcd(cache.page_size, block_kv)
        return rows if rows % 8 == 0 else 1

    @property
    def count(self) -> int:
        return self.block_kv // self.rows(self.cache, self.block_kv)

    def of(self, tile: Index) -> EachSegment:
        """Starts to read a tile's table entries."""
        batch = max(size for size in range(1, _MAX_BATCH + 1) if self.count % size == 0)
        first = [self._segment(tile, index) for index in range(batch)]

        def each(copy: Callable[[Segment], None]) -> None:
            def later(turn: Index) -> None:
                for segment in [self._segment(tile, turn * batch + index) for index in range(batch)]:
                    copy(segment)

            for segment in first:
                copy(segment)
            if self.count > batch:
                pl.loop(jnp.int32(1), jnp.int32(self.count // batch))(later)

        return each

    def _segment(self, tile: Index, index: Index | int) -> Segment:
        """A page that the sequence cannot see is replaced by the nearest that it can."""
        size, rows, number = self.cache.page_size, self.block_kv // self.count, tile * self.count + index
        last_key = jnp.maximum(self.end_key - 1, self.first_key)
        column = jnp.clip(div(number, size // rows), div(self.first_key, size), div(last_key, size))
        slots = pl.ds(rem(number, size // rows) * rows, rows) if size > rows else slice(None)
        return Segment(pl.ds(index * rows, rows), self.meta.page(self.table_start, column), slots, self.head)


def vector_pointer(pool: Pool, vector: Index, piece: Index, piece_bytes: int) -> Pointer:
    """To a piece of one head's vector. The term that changes most often comes last."""
    pointer = Pointer(pool.array).plus(jnp.int32(1), pool.byte_offset)
    return pointer.plus(piece, piece_bytes).plus(vector, pool.vector_stride)


def warps_share(queries: QueryTile, first: Index, end: Index, warp: Index, warps: int) -> QueryTile:
    """With one warp's part of the keys from `first` to `end`, for `sees_bad_page`."""
    share = cdiv(jnp.maximum(end - first, 0), warps)
    first += warp * share
    end = jnp.where(first < end, jnp.minimum(first + share, end), jnp.int32(0))
    return dataclasses.replace(queries, first_key=first, end_key=end)


def sees_bad_page(meta: Metadata, cache: Cache, mask: Mask, queries: QueryTile, lane: Index) -> Predicate:
    """Whether any page that the sequence of these queries sees is outside the pool."""
    if meta.is_packed or meta.topk is not None:  # Under top-k, the reader checks the pages.
        return jnp.bool_(False)
    size = cache.page_size
    first, end = div(queries.first_key, size), cdiv(queries.end_key, size)

    def whole_sequence() -> QueryTile:
        if meta.cu_q_lens is None:
            return queries
        first_row, end_row = meta.cu_q_lens[queries.seq], meta.cu_q_lens[queries.seq + 1]
        position = queries.position - (queries.first_row - first_row)
        return dataclasses.replace(
            queries, first_row=first_row, tokens=end_row - first_row, position=position
        )

    def is_seen(column: Index) -> Predicate:
        return any_sees(meta, mask, whole_sequence(), column * size, (column + 1) * size)

    def check(turn: Index, found: Predicate) -> Predicate:
        column = jnp.minimum(first + turn * ptx.LANES + lane, end - 1)
        page = meta.page(queries.table_start, column)
        bad = (page < 0) | (page >= cache.num_pages)
        if meta.key_range is not None:
            bad = lax.cond(bad, lambda: is_seen(column), lambda: jnp.bool_(False))
        return found | bad

    turns = jnp.where(queries.first_key < queries.end_key, cdiv(end - first, ptx.LANES), jnp.int32(0))
    return ptx.any_lane(lax.fori_loop(jnp.int32(0), turns, check, jnp.bool_(False)))
