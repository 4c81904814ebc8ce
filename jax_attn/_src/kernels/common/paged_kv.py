"""The paged loader on `cp.async`: gathers rows of the pool, from pages of any size, straight into place."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.kernels.common import ptx, row_masks
from jax_attn._src.kernels.common.ptx import Packed, SmemAddress
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer
from jax_attn._src.kernels.refs import Index, Predicate
from jax_attn._src.scheduler.tiles import QueryTile

LINE = 128  # bytes
CHUNK = 16
_UNSEEN = -1


@dataclasses.dataclass(frozen=True)
class TileLayout:
    """Rows in shared memory, as [rows / 8, lines, 8, `line` bytes] under the swizzle of that width.

    That is what `wgmma` reads, and `ldmatrix` meets no bank conflict in it.
    """

    rows: int
    row_bytes: int
    line: int = LINE  # or 64 or 32, which `reader` does not serve

    @property
    def lines(self) -> int:
        return -(-self.row_bytes // self.line)

    @property
    def chunks(self) -> int:
        """Of a line."""
        return self.line // CHUNK

    @property
    def line_stride(self) -> int:
        return 8 * self.line

    @property
    def size(self) -> int:
        return self.rows * self.lines * self.line

    def offset(self, row: Index, chunk: Index) -> Index:
        """Of a chunk of a row's first line. The swizzle changes every 128 bytes."""
        start = div(row, 8) * (self.lines * self.line_stride) + rem(row, 8) * self.line
        return start + (chunk ^ div(rem(row, 8), LINE // self.line)) * CHUNK

    def reader(self, tile: SmemAddress, lane: Index, *, across_first: bool = False) -> "TileReader":
        down, across = (
            (div(lane, 16), div(lane, 8) & 1) if across_first else (div(lane, 8) & 1, div(lane, 16))
        )
        first = tile + self.offset(8 * down + rem(lane, 8), across)
        return TileReader(self, [first ^ (2 * CHUNK * i) for i in range(4)])

    def copy_row(
        self, target: SmemAddress, source: Pointer, lane: Index, unseen: Predicate, alignment: int = CHUNK
    ) -> None:
        """A lane's chunk of each line. What is unseen, or past the row's end, becomes 0: 0 * NaN is NaN."""
        size = math.gcd(self.row_bytes, alignment, CHUNK)
        for line in range(self.lines):
            for byte in range(0, CHUNK, size):
                left = self.row_bytes - line * self.line - byte
                inside = left > self.line - CHUNK
                zeros = unseen if inside else unseen | (rem(lane, self.chunks) * CHUNK >= left)
                offsets = line * self.line_stride + byte, line * self.line + byte
                ptx.copy_async(target, source, zeros, size=size, offsets=offsets)


@dataclasses.dataclass(frozen=True)
class TileReader:
    layout: TileLayout
    quarters: list[SmemAddress]  # of a line. The swizzle keeps them from being constant offsets.

    def matrices(self, row: int, byte: int, *, transposed: bool = False) -> list[Packed]:
        """16 rows of 32 bytes, as four 8 x 8 matrices: down and then across, unless `across_first`."""
        offset = row * self.layout.lines * LINE + byte // LINE * 8 * LINE
        return ptx.load_matrices(self.quarters[byte % LINE // 32], offset, transposed=transposed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PageLookup:
    """One key for each lane. Its table entry may still be on its way."""

    page: Index
    slot: Index
    seen: Predicate


@dataclasses.dataclass(frozen=True)
class PagedKV:
    """One KV head of a sequence. This warp copies `rows` rows of each tile, from `first_row` on."""

    meta: Metadata
    cache: Cache
    table_start: Index
    head: Index
    first_key: Index  # No key outside these is read, and no table entry of theirs.
    end_key: Index
    first_row: Index
    rows: int
    lane: Index
    in_a_gap: Callable[[Index], Predicate] | None = None  # whether a key between the two is unseen even so

    def look_up(self, tile_key: Index) -> PageLookup:
        """For the tile that starts at this key."""
        key = tile_key + self.first_row + rem(self.lane, self.rows)
        seen = (key >= self.first_key) & (key < self.end_key)
        if self.in_a_gap:
            seen &= ~self.in_a_gap(key)
        column = div(key, self.cache.page_size)
        page = lax.cond(seen, lambda: self.meta.page(self.table_start, column), lambda: jnp.int32(0))
        return PageLookup(page, rem(key, self.cache.page_size), seen)

    def is_bad(self, lookup: PageLookup) -> Predicate:
        """Whether this lane's page is outside the pool. Such a page is not read."""
        return (lookup.page < 0) | (lookup.page >= self.cache.num_pages)

    def copy(self, lookup: PageLookup, *tiles: tuple[Pool, TileLayout, SmemAddress]) -> None:
        """Starts the copies of K's rows, V's, or both, in lines of one width."""
        vector = tiles[0][0].vector_index(lookup.page, lookup.slot, self.head)
        vector = jnp.where(lookup.seen & self.cache.holds(lookup.page), vector, jnp.int32(_UNSEEN))
        chunks = tiles[0][1].chunks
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
        return row_masks.any_sees(meta, mask, whole_sequence(), column * size, (column + 1) * size)

    def check(turn: Index, found: Predicate) -> Predicate:
        column = jnp.minimum(first + turn * ptx.LANES + lane, end - 1)
        page = meta.page(queries.table_start, column)
        bad = (page < 0) | (page >= cache.num_pages)
        if meta.key_range is not None:
            bad = lax.cond(bad, lambda: is_seen(column), lambda: jnp.bool_(False))
        return found | bad

    turns = jnp.where(queries.first_key < queries.end_key, cdiv(end - first, ptx.LANES), jnp.int32(0))
    return ptx.any_lane(lax.fori_loop(jnp.int32(0), turns, check, jnp.bool_(False)))
