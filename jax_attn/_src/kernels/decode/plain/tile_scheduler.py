"""Decode's tile scheduler. Each block derives its work from `kv_lens`, so nothing runs before the kernel."""

import dataclasses
import enum
import functools
import math
import operator

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.metadata import Entry
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.decode.plain import lengths
from jax_attn._src.kernels.refs import Index
from jax_attn._src.scheduler.stream_k import MAX_TILES, Quota, SplitPoint, TileSpace, WorkRange
from jax_attn._src.scheduler.tiles import QueryTile, max_kv_tiles

# Blocks that walk the same tokens side by side, a KV head each: their rows are neighbours in memory.
_SIDE_BY_SIDE = 8


class SplitKV(enum.Enum):
    NONE = enum.auto()  # A block for each work tile.
    CLUSTER = enum.auto()  # A cluster for each, in equal splits, combined before the launch ends.
    STREAM_K = enum.auto()  # Equal ranges of all the live tiles, combined by a second launch.


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """Work tile `seq * head_tiles + i` is one sequence on one KV head, or on a slice of that head's group."""

    batch: int
    head_tiles: int
    tuned: tuning.PlainDecode
    split_kv: SplitKV
    blocks: int
    side_by_side: int = 1
    exact: bool = False  # The caller chose the number of splits.

    @classmethod
    def plan(cls, call: Call, head_tiles: int, tuned: tuning.PlainDecode, num_sms: int) -> "TileScheduler":
        batch, num_splits = call.meta.batch, call.num_splits
        scheduler = functools.partial(cls, batch, head_tiles, tuned)
        work_tiles, resident = batch * head_tiles, num_sms * tuned.blocks_per_sm
        max_cost = max_kv_tiles(call.mask, 1, call.meta.capacity(call.cache), tuned.block_kv)
        splits = min(num_splits or pl.next_power_of_2(-(-max_cost // tuned.min_tiles_per_split)), max_cost)
        if splits == 1 or batch > lengths.MAX_BATCH or work_tiles * max_cost >= MAX_TILES:
            return scheduler(SplitKV.NONE, work_tiles)
        side_by_side = math.gcd(head_tiles, _SIDE_BY_SIDE)
        if num_splits is not None:
            return scheduler(SplitKV.STREAM_K, work_tiles * splits, side_by_side, exact=True)
        if splits <= tuned.cluster and work_tiles * splits <= resident:
            return scheduler(SplitKV.CLUSTER, work_tiles * splits)
        return scheduler(
            SplitKV.STREAM_K, min(work_tiles * splits, resident), math.gcd(side_by_side, resident)
        )

    @property
    def splits(self) -> int:
        """The blocks for each work tile, on average."""
        return -(-self.blocks // (self.batch * self.head_tiles))

    def work_range(self, block: Index, call: Call) -> WorkRange:
        zero = jnp.int32(0)
        if self.split_kv is SplitKV.NONE:
            return WorkRange(SplitPoint(block, zero, zero), SplitPoint(block + 1, zero, zero))
        if self.split_kv is SplitKV.CLUSTER:
            work_tile, split = div(block, self.splits), rem(block, self.splits)
            tiles = cdiv(self._cost(call.meta.entries[div(work_tile, self.head_tiles)], call), self.splits)
            return WorkRange(
                *(SplitPoint(work_tile, at * tiles, self.splits - at) for at in (split, split + 1))
            )

        space, ranges = self._tile_space(call), self.blocks // self.side_by_side
        length = space.before(jnp.int32(self.batch)) * space.repeats
        if self.exact:
            quota = Quota.exact(length, jnp.int32(ranges))
        else:
            quota = Quota.balanced(length, ranges, self.tuned.min_tiles_per_split)
        return space.work_range(div(block, self.side_by_side), length, quota)

    def seq_and_head_tile(self, block: Index, work_tile: Index) -> tuple[Index, Index]:
        """In the tile space a work tile stands for `side_by_side` of them, of which this block has one."""
        work_tile = work_tile * self.side_by_side + rem(block, self.side_by_side)
        return div(work_tile, self.head_tiles), rem(work_tile, self.head_tiles)

    def _cost(self, entry: Entry, call: Call) -> Array:
        query = QueryTile.of_decode(jnp.int32(0), entry, call.meta, call.cache, call.mask)
        return query.kv_tiles(call.mask, self.tuned.block_kv).cost

    def _tile_space(self, call: Call) -> TileSpace:
        entries = call.meta.entries
        costs = [(seq, self._cost(entry, call)) for seq, entry in lengths.load(entries)]

        def before(end: Index) -> Index:
            earlier = (jnp.where(seq < end, cost, jnp.int32(0)) for seq, cost in costs)
            total = functools.reduce(operator.add, earlier)
            return total.sum(dtype=jnp.int32) if total.ndim else total

        repeats = self.head_tiles // self.side_by_side
        return TileSpace(self.batch, repeats, lambda seq: self._cost(entries[seq], call), before)
