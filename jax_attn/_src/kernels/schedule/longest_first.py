"""Which work tile a block takes. Each warp works it out from the lengths, so nothing runs before the kernel.

A block takes one, and the card starts the blocks in order as it has room. So the order is the schedule: the
longest first, and side by side those that read the same keys, which then come from L2. Stream-K's ranges
would put every block at other keys. Only a sequence whose tiles would outlast the launch's rest is split.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div
from jax_attn._src.kernels.blocks.mask import with_bounds
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.blocks.split_kv import Partials, SplitInfo
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Real
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.schedule.work import Search, Tiling, WorkTile, sum_of_run
from jax_attn._src.scheduler.stream_k import MAX_SHARES
from jax_attn._src.scheduler.tiles import max_kv_tiles, max_query_tiles

# The sequences go in three rounds: those that are split, the other long ones, and the short ones.
_SPLIT, _LONG, _SHORT = _ROUNDS = range(3)
_MAX_QUOTA = 2.0**29


@dataclasses.dataclass(frozen=True)
class LongestFirst:
    tiling: Tiling
    head_tiles: int
    work_tiles: int  # at most
    resident_blocks: int
    shares: int  # The quota of KV tiles for a block is the launch's work divided by this,
    min_quota: int  # or this.
    max_splits: int
    cluster: int  # So many neighbours have the same queries and keys, and differ in their head tile.

    @classmethod
    def plan(
        cls, call: Call, tiling: Tiling, resident_blocks: int, sequences: int, cluster: int = 1
    ) -> "LongestFirst":
        """For at most so many sequences that have queries."""
        head_tiles = call.cache.kv_heads * pl.cdiv(call.group, tiling.heads)
        work_tiles = max_query_tiles(call.q.shape[0], sequences, tiling.tokens) * head_tiles
        max_cost = max_kv_tiles(call.mask, tiling.tokens, call.meta.capacity(call.cache), tiling.block_kv)
        shares, min_quota = resident_blocks, tiling.min_tiles_per_split
        if call.num_splits is not None:
            shares = min(call.meta.batch * head_tiles * min(call.num_splits, max_cost), MAX_SHARES)
            min_quota = 1
        max_splits = min((max_cost + min_quota // 2) // min_quota, pl.cdiv(shares, head_tiles))
        max_splits = 1 if call.num_splits == 1 else max(max_splits, 1)
        return cls(tiling, head_tiles, work_tiles, resident_blocks, shares, min_quota, max_splits, cluster)

    @property
    def partials(self) -> int:
        """A split has 3/4 of the quota or more. The 1 is for the rounding of the launch's work."""
        bound = min(4 * self.shares // 3 + self.shares // 1024 + 1, self.work_tiles * self.max_splits)
        return bound if self.max_splits > 1 else 0

    @property
    def blocks(self) -> int:
        return min(self.work_tiles + self.partials, self.work_tiles * self.max_splits)

    def declare_partials(self, call: Call) -> Partials | None:
        if not self.partials:
            return None
        rows = min(self.tiling.tokens, call.q.shape[0]) * self.tiling.heads
        return Partials.declare(self.partials, self.max_splits, rows, call.cache.v_head_dim)

    def for_own(
        self,
        call: Call,
        sequences: Sequences,
        block: Index,
        lane: Index,
        attend: Callable[[WorkTile[SplitInfo]], None],
    ) -> Index:
        """Calls `attend` with this block's work tile, if there is one. Returns how many there are."""
        span = lane, pl.cdiv(len(sequences), ptx.LANES), jnp.int32(0), jnp.int32(len(sequences))

        def work(seq: Index) -> Real:
            tiles, cost = sequences.tiles(seq, self.tiling.tokens), self._cost(call, sequences, seq)
            return tiles.astype(jnp.float32) * cost.astype(jnp.float32)

        quota = self._quota(sum_of_run(work, jnp.float32(0), *span))

        def blocks_by_round(seq: Index) -> list[Index]:
            cost = self._cost(call, sequences, seq)
            splits = self._splits(cost, quota)
            blocks = sequences.tiles(seq, self.tiling.tokens) * self.head_tiles * splits
            unsplit = jnp.where(cost > div(quota, 4), jnp.int32(_LONG), jnp.int32(_SHORT))
            own = jnp.where(splits > 1, jnp.int32(_SPLIT), unsplit)
            return [jnp.where(own == each, blocks, jnp.int32(0)) for each in _ROUNDS]

        sums = sum_of_run(blocks_by_round, [jnp.int32(0)] * len(_ROUNDS), *span)
        split, long, short = map(_over_lanes, sums)

        def of_round(values: list[Index]) -> Index:
            later = jnp.where(block < split + long, values[_LONG], values[_SHORT])
            return jnp.where(block < split, values[_SPLIT], later)

        @pl.when(block < split + long + short)
        def _() -> None:
            _, run, first, end = span
            start = of_round([jnp.int32(0), split, split + long])
            search = Search.of(
                lambda seq: of_round(blocks_by_round(seq)), lane, first, end, run, of_round(sums), start
            )
            seq, start = search.locate(block)
            splits = self._splits(self._cost(call, sequences, seq), quota)
            attend(self._work_tile(call, sequences, seq, splits, block, block - start))

        return split + long + short

    def _cost(self, call: Call, sequences: Sequences, seq: Index) -> Index:
        """The KV tiles of the last query tile. The others have about as many, or fewer, as under a range."""
        last = jnp.maximum(sequences.tiles(seq, self.tiling.tokens) - 1, 0)
        queries = sequences.query_tile(seq, last, self.tiling.tokens, call.cache, call.mask)
        return queries.kv_tiles(call.mask, self.tiling.block_kv).cost

    def _quota(self, own_work: Real) -> Index:
        share = ptx.divide(_over_lanes(own_work) * self.head_tiles, jnp.float32(self.shares))
        share = jnp.minimum(share, jnp.float32(_MAX_QUOTA))
        whole = share.astype(jnp.int32)
        return jnp.maximum(whole + (whole.astype(jnp.float32) < share).astype(jnp.int32), self.min_quota)

    def _splits(self, cost: Index, quota: Index) -> Index:
        if self.max_splits == 1:
            return jnp.int32(1)
        return jnp.clip(lax.div(cost + div(quota, 2), quota), 1, self.max_splits)

    def _work_tile(
        self, call: Call, sequences: Sequences, seq: Index, splits: Index, block: Index, index: Index
    ) -> WorkTile[SplitInfo]:
        """The sequence's `index`th: by section of heads, by query tile from the last, by split, by head."""
        tiling, count = self.tiling, sequences.tiles(seq, self.tiling.tokens)
        section = self._section(count)
        index, head = lax.div(index, section), lax.rem(index, section)
        index, split = lax.div(index, splits), lax.rem(index, splits)
        head_tile, tile = lax.div(index, count) * section + head, count - 1 - lax.rem(index, count)
        queries = sequences.query_tile(seq, tile, tiling.tokens, call.cache, call.mask)
        queries = with_bounds(call.meta, call.mask, queries)
        tiles = queries.kv_tiles(call.mask, tiling.block_kv)
        each, longer = lax.div(tiles.count, splits), lax.rem(tiles.count, splits)
        first, stop = (at * each + jnp.minimum(at, longer) for at in (split, split + 1))
        return WorkTile(
            PackedRows.of(queries, head_tile, call.group, tiling.heads),
            tiles.split(first, stop),
            SplitInfo(split, splits, block - split * section, section, stream_k=False),
            count == 1,
        )

    def _section(self, query_tiles: Index) -> Index:
        """The fewest head tiles that fill the card twice. Their keys are what L2 must hold at a time."""
        heads = jnp.int32(self.head_tiles)
        for fewer in range(self.head_tiles // 2, 0, -1):
            if self.head_tiles % fewer == 0 and fewer % self.cluster == 0:
                fills = query_tiles >= pl.cdiv(2 * self.resident_blocks, fewer)
                heads = jnp.where(fills, jnp.int32(fewer), heads)
        return heads


def _over_lanes(x: Index | Real) -> Index | Real:
    for bit in 1, 2, 4, 8, 16:
        x += ptx.shuffle_xor(x, bit)
    return x
