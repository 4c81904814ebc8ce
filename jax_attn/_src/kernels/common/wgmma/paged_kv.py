"""The paged loader: from a tile of keys, through the page table, to the places in the pool that hold it."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.kernels.refs import GmemRef, Index, Predicate, Subscript
from jax_attn._src.scheduler.tiles import QueryTile

_MAX_BATCH = 4  # Table entries that are read together, so that their latencies overlap.


def segment_rows(cache: Cache, block_kv: int) -> int:
    """The rows that one copy moves. Only whole groups of 8 can go straight to where the tensor cores read."""
    rows = math.gcd(cache.page_size, block_kv)
    return rows if rows % 8 == 0 else 1


@dataclasses.dataclass(frozen=True)
class Segment:
    """One KV head's rows in one page: what a single copy moves."""

    rows: Subscript  # of the tile
    page: Index  # as the table has it, so perhaps outside the pool
    slots: Subscript
    head: Index

    def ref(self, pool: Pool) -> GmemRef:
        # Page and head collapse into one TMA coordinate, so the hardware's bounds check cannot be relied on.
        return pool.rows(jnp.clip(self.page, 0, pool.cache.num_pages - 1), self.slots, self.head)


@dataclasses.dataclass(frozen=True)
class PagedKV:
    """One KV head of a sequence that has keys."""

    meta: Metadata
    cache: Cache
    queries: QueryTile
    head: Index
    block_kv: int

    @property
    def rows(self) -> int:
        return segment_rows(self.cache, self.block_kv)

    def of(self, tile: Index) -> "Segments":
        """Starts to read a tile's table entries."""
        count = self.block_kv // self.rows
        batch = max(size for size in range(1, _MAX_BATCH + 1) if count % size == 0)
        return Segments(self, tile, [self.segment(tile, index) for index in range(batch)])

    def segment(self, tile: Index, index: Index | int) -> Segment:
        """A page that the sequence cannot see is replaced by the nearest that it can."""
        size, rows, queries = self.cache.page_size, self.rows, self.queries
        number = tile * (self.block_kv // rows) + index
        column = jnp.clip(
            div(number, size // rows), div(queries.first_key, size), div(queries.end_key - 1, size)
        )
        slots = pl.ds(rem(number, size // rows) * rows, rows) if size > rows else slice(None)
        return Segment(
            pl.ds(index * rows, rows), self.meta.page(queries.table_start, column), slots, self.head
        )


@dataclasses.dataclass(frozen=True)
class Segments:
    paged_kv: PagedKV
    tile: Index
    first_batch: list[Segment]

    def each(self, copy: Callable[[Segment], None]) -> Predicate:
        """Calls `copy` for all of the tile, and returns whether a page was outside the pool."""
        kv, batch = self.paged_kv, len(self.first_batch)

        def copy_all(segments: list[Segment]) -> Predicate:
            for segment in segments:
                copy(segment)
            return ~functools.reduce(operator.and_, (kv.cache.holds(segment.page) for segment in segments))

        def later_batch(turn: Index, bad: Predicate) -> Predicate:
            return bad | copy_all([kv.segment(self.tile, turn * batch + index) for index in range(batch)])

        bad, batches = copy_all(self.first_batch), kv.block_kv // kv.rows // batch
        return lax.fori_loop(jnp.int32(1), jnp.int32(batches), later_batch, bad) if batches > 1 else bad
