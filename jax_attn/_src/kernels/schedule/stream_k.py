"""Decode's tile scheduler: stream-K, with each warp finding its block's range from the lengths by itself.

So nothing runs before the kernel. The tile space is that of `scheduler/stream_k.py`: sequence by sequence,
query tile by query tile.
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.kernels.blocks import topk
from jax_attn._src.kernels.blocks.mask import with_bounds
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.blocks.split_kv import Partials, SplitInfo
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.schedule.work import Search, Tiling, WorkTile
from jax_attn._src.scheduler.stream_k import MAX_SHARES, MAX_TILES, Quota
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile, max_kv_tiles, max_query_tiles

# Blocks that walk the same tokens side by side, a KV head each: their rows are neighbours in memory.
_SIDE_BY_SIDE = 8
# Under top-k every token is a query tile. Each block reads all the lengths, so the blocks must not follow the
# tokens. So many waves of them leave the hardware enough to balance.
_MAX_WAVES = 8


@dataclasses.dataclass(frozen=True)
class StreamK:
    tiling: Tiling
    side_by_side: int
    repeats: int  # A query tile stands this often in the tile space, for `side_by_side` head tiles each time.
    ranges: int
    max_splits: int
    exact: bool = False  # The caller chose the number of splits.
    overhead: int = 0  # What a work tile costs beside its keys, in KV tiles. No split starts there.

    @classmethod
    def plan(
        cls, call: Call, tiling: Tiling, resident_blocks: int, cluster: int = 1, overhead: int = 0
    ) -> "StreamK":
        """The blocks of a `cluster` go side by side."""
        total_q, batch, head_tiles = (
            call.q.shape[0],
            call.meta.batch,
            call.cache.kv_heads * pl.cdiv(call.group, tiling.heads),
        )
        side_by_side = math.gcd(
            head_tiles, _SIDE_BY_SIDE, pl.next_power_of_2(max(resident_blocks // 8, cluster))
        )
        repeats = head_tiles // side_by_side
        work_tiles = max_query_tiles(total_q, batch, tiling.tokens) * repeats
        # Under a window, a tree's deepest node may be far from its last, and the keys of both are read.
        spread = tiling.tokens if call.meta.tree is None else call.meta.tree.shape[1]
        max_cost = max_kv_tiles(call.mask, spread, call.meta.capacity(call.cache), tiling.block_kv)
        unsplit, to_split = work_tiles, batch * repeats
        if call.meta.topk is not None:
            max_cost = topk.most_tiles(call.meta, tiling.block_kv)
            unsplit = to_split = min(work_tiles, _MAX_WAVES * resident_blocks // side_by_side)
        splits = min(call.num_splits or pl.cdiv(max_cost, tiling.min_tiles_per_split), max_cost)
        if call.meta.topk is not None and call.num_splits:  # Each of a prompt's tokens would leave partials.
            splits = min(splits, max(MAX_SHARES // (to_split * side_by_side), 1))
        if splits == 1 or call.batch_invariant or work_tiles * (max_cost + overhead) >= MAX_TILES:
            return cls(tiling, side_by_side, repeats, unsplit, max_splits=1)
        if call.num_splits is not None:
            ranges = to_split * splits
            return cls(tiling, side_by_side, repeats, ranges, min(ranges, max_cost), exact=True)
        ranges = min(
            work_tiles * (splits + pl.cdiv(overhead, tiling.min_tiles_per_split)),
            max(resident_blocks // side_by_side, 1),
        )
        return cls(tiling, side_by_side, repeats, ranges, min(ranges, splits + 1), overhead=overhead)

    @property
    def blocks(self) -> int:
        return self.ranges * self.side_by_side

    def declare_partials(self, call: Call) -> Partials | None:
        if self.max_splits == 1:
            return None
        rows = self.tiling.tokens * self.tiling.heads
        return Partials.declare(2 * self.blocks, self.max_splits, rows, call.cache.v_head_dim)

    def for_each[T](
        self,
        call: Call,
        sequences: Sequences,
        block: Index,
        lane: Index,
        attend: Callable[[WorkTile[SplitInfo], T], T],
        carry: T,
    ) -> T:
        """Calls `attend` with each of this block's work tiles."""
        number = div(block, self.side_by_side)
        search = Search.over(len(sequences), lambda seq: self._sequence_cost(call, sequences, seq), lane)
        quota = self._quota(search.total)
        place = number * quota.tiles
        end = jnp.where(place < search.total, jnp.minimum(place + quota.tiles, search.total), jnp.int32(0))

        def step(state: tuple[Index, Index, Index, T]) -> tuple[Index, Index, Index, T]:
            seq, index, start, carry = state
            queries = self._query_tile(call, sequences, seq, div(index, self.repeats))
            count, cost = sequences.tiles(seq, self.tiling.tokens), self._cost(call, queries)
            first_range, splits = (
                quota.ranges_of(start, cost - self.overhead)
                if self.max_splits > 1
                else _unsplit(start, quota)
            )
            first_block = first_range * self.side_by_side + rem(block, self.side_by_side)
            split = SplitInfo(number - first_range, splits, first_block, jnp.int32(self.side_by_side))

            def own_part() -> T:
                first = jnp.where(split.index == 0, jnp.int32(0), place - start)
                stop = jnp.where(split.index == splits - 1, jnp.int32(MAX_TILES), end - start)
                tiles = self._kv_tiles(call, queries).split(first, stop)
                head_tile = rem(index, self.repeats) * self.side_by_side + rem(block, self.side_by_side)
                rows = PackedRows.of(queries, head_tile, call.group, self.tiling.heads)
                return attend(WorkTile(rows, tiles, split, count == 1), carry)

            carry = lax.cond(
                (count > 0) & (split.index >= 0) & (split.index < splits), own_part, lambda: carry
            )
            more = index + 1 < count * self.repeats
            start += jnp.where(count > 0, cost, jnp.int32(0))
            following = seq + 1
            if call.meta.cu_q_lens is not None:  # Hundreds of sequences without queries may lie between.
                following = lax.cond(more | (start >= end), lambda: seq, lambda: search.locate(start)[0])
            return jnp.where(more, seq, following), jnp.where(more, index + 1, jnp.int32(0)), start, carry

        seq, start = search.locate(place)
        skipped, passed = self._skipped(call, sequences, seq, place - start)
        return lax.while_loop(lambda state: state[2] < end, step, (seq, skipped, start + passed, carry))[3]

    def _skipped(self, call: Call, sequences: Sequences, seq: Index, distance: Index) -> tuple[Index, Index]:
        """The work tiles that need no visit on the way so far into a sequence, and their cost."""
        if call.meta.topk is None:
            skipped = div(jnp.where(sequences.is_padding(seq), distance, jnp.int32(0)), self._keyless_cost)
            return skipped, skipped * self._keyless_cost
        each = self._token_cost(call, sequences, jnp.clip(seq, 0, len(sequences) - 1))
        skipped = lax.div(distance, each)
        return skipped, skipped * each

    def _quota(self, total: Index) -> Quota:
        least = 1 if self.exact or self.max_splits == 1 else self.tiling.min_tiles_per_split
        tiles = jnp.maximum(cdiv(total, self.ranges), least)
        return Quota(tiles, jnp.int32(0) if self.exact else div(tiles, 32))

    def _query_tile(self, call: Call, sequences: Sequences, seq: Index, index: Index) -> QueryTile:
        queries = sequences.query_tile(seq, index, self.tiling.tokens, call.cache, call.mask)
        return with_bounds(call.meta, call.mask, queries) if call.meta.topk is None else queries

    def _kv_tiles(self, call: Call, queries: QueryTile) -> KVTiles:
        if call.meta.topk is None:
            return queries.kv_tiles(call.mask, self.tiling.block_kv)
        return topk.kv_tiles(call.meta, queries, self.tiling.block_kv)

    def _cost(self, call: Call, queries: QueryTile) -> Index:
        """Where nothing is split, each work tile gets a block, and the hardware balances them."""
        return self._kv_tiles(call, queries).cost + self.overhead if self.max_splits > 1 else jnp.int32(1)

    @property
    def _keyless_cost(self) -> int:
        return 1 + self.overhead if self.max_splits > 1 else 1

    def _token_cost(self, call: Call, sequences: Sequences, seq: Index) -> Index:
        """Under top-k, of any work tile of this sequence."""
        return self._cost(call, self._query_tile(call, sequences, seq, jnp.int32(0)))

    def _sequence_cost(self, call: Call, sequences: Sequences, seq: Index) -> Index:
        def add(index: Index, total: Index) -> Index:
            return total + self._cost(call, self._query_tile(call, sequences, seq, index)) * self.repeats

        tiles = sequences.tiles(seq, self.tiling.tokens)
        if call.meta.topk is not None:
            return tiles * self.repeats * self._token_cost(call, sequences, seq)
        keyless = jnp.where(sequences.is_padding(seq), tiles, jnp.int32(0))
        return lax.fori_loop(keyless, tiles, add, keyless * (self.repeats * self._keyless_cost))


def _unsplit(start: Index, quota: Quota) -> tuple[Index, Index]:
    return lax.div(start, quota.tiles), jnp.int32(1)
