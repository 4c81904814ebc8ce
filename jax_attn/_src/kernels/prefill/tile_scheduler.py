"""Prefill's persistent tile scheduler: XLA plans each block's work from the lengths, and the kernel walks it.

The plan depends only on the metadata and the shapes, so XLA computes it once for all the layers of a step.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.mask import Mask
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.common.pack_gqa import PackGQA
from jax_attn._src.kernels.common.partials import CombineInfo
from jax_attn._src.kernels.common.records import Records
from jax_attn._src.kernels.refs import Index
from jax_attn._src.scheduler import stream_k
from jax_attn._src.scheduler.stream_k import BlockSchedule, Quota
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile, max_kv_tiles, query_tiles

# Query tiles that should read the same keys at the same time. With fewer, memory limits the tensor cores.
_SHARING = 4


@dataclasses.dataclass(frozen=True)
class WorkTile:
    """One query tile, one KV head, and the KV tiles of theirs that fall to this block."""

    index: Index  # of the query tile
    head: Index
    partial: Index
    queries: QueryTile
    tiles: KVTiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """Producer and consumers all walk this, so they agree on every trip count, or the card would hang."""

    query_tiles: Records[QueryTile]
    schedules: Records[BlockSchedule]
    kv_heads: int = dataclasses.field(metadata={"static": True})
    mask: Mask
    block_kv: int = dataclasses.field(metadata={"static": True})
    split_kv: bool = dataclasses.field(metadata={"static": True})  # whether any work tile can be split

    @classmethod
    def plan(cls, call: Call, pack: PackGQA, tuned: tuning.Prefill, num_sms: int) -> "TileScheduler":
        meta, cache, mask, num_splits = call.meta, call.cache, call.mask, call.num_splits
        block_kv, least = tuned.block_kv, tuned.min_tiles_per_split
        tiles, count = query_tiles(meta, cache, mask, pack.total_q, pack.tokens)
        heads, work_tiles = cache.kv_heads, len(tiles.seq) * cache.kv_heads
        max_cost = max_kv_tiles(mask, pack.tokens, meta.capacity(cache), block_kv)
        costs = jnp.where(tiles.tokens > 0, tiles.kv_tiles(mask, block_kv).cost, 0)
        total = costs.sum(dtype=jnp.int32) * heads
        splits = min(num_splits or (max_cost if max_cost > 2 * least else 1), max_cost)

        if splits == 1 or work_tiles * max_cost >= stream_k.MAX_TILES:
            blocks, quota = min(work_tiles, num_sms), None
        elif num_splits is None:
            blocks = min(work_tiles * -(-max_cost // least), num_sms)
            quota = Quota.balanced(total, blocks, least)
        else:
            blocks, quota = work_tiles * splits, Quota.exact(total, count * (heads * splits))

        if quota is not None or work_tiles > blocks:
            order = stream_k.longest_first(costs, quota, -(-_SHARING * pack.tokens // block_kv))
            tiles, costs = jax.tree.map(lambda field: field[order], (tiles, costs))
        if quota is None:
            schedules = stream_k.data_parallel(count * heads, blocks)
        else:
            schedules = stream_k.hybrid(costs, heads, quota, blocks, whole_waves=num_splits is None)
        return cls(
            Records.of(tiles), Records.of(schedules), heads, mask, block_kv, split_kv=quota is not None
        )

    @property
    def blocks(self) -> int:
        return len(self.schedules)

    def combine_infos(self, pack: PackGQA) -> Records[CombineInfo]:
        rest = self.schedules[:].rest
        queries = self.query_tiles[div(rest.end.work_tile, self.kv_heads)]
        first_head = rem(rest.end.work_tile, self.kv_heads) * pack.group
        return Records.of(
            CombineInfo(
                rest.opened_splits, queries.first_row, queries.tokens, first_head, pack.place(queries)
            )
        )

    def fold[T](self, block: Index, body: Callable[[Index, T], T], carry: T) -> T:
        """Calls `body` with each number that `work_tile` takes for this block."""
        # The count is read again on each turn, because the body has no register to keep it in.
        _, carry = lax.while_loop(
            lambda state: state[0] < self.schedules[block].count,
            lambda state: (state[0] + 1, body(*state)),
            (jnp.int32(0), carry),
        )
        return carry

    def work_tile(self, block: Index, number: Index) -> WorkTile:
        split = self.schedules[block].split(number, block, self.blocks)
        index, head = div(split.work_tile, self.kv_heads), rem(split.work_tile, self.kv_heads)
        queries = self.query_tiles[index]
        tiles = queries.kv_tiles(self.mask, self.block_kv).split(split.first, split.stop)
        return WorkTile(index, head, split.partial, queries, tiles)
