"""How a block of the prefill kernel finds its work tiles: in `planner.py`'s plan, or by itself."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.mask import Mask
from jax_attn._src.kernels.common import ptx
from jax_attn._src.kernels.common.paged_kv import sees_bad_page
from jax_attn._src.kernels.common.sequences import Sequences
from jax_attn._src.kernels.common.wgmma.records import Records
from jax_attn._src.kernels.common.work import Search
from jax_attn._src.kernels.prefill.wgmma.block_team import SharedTable
from jax_attn._src.kernels.refs import GmemRef, Index, SmemRef
from jax_attn._src.scheduler.hybrid import BlockSchedule
from jax_attn._src.scheduler.stream_k import UNSPLIT
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile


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
    bad_pages: GmemRef | None  # nonzero for each sequence that sees one, unless the query tiles say so
    mask: Mask
    kv_heads: int = dataclasses.field(metadata={"static": True})
    block_kv: int = dataclasses.field(metadata={"static": True})

    @property
    def blocks(self) -> int:
        return len(self.schedules)

    def count(self, block: Index) -> Index:
        return self.schedules[block].count

    def fold[T](self, block: Index, body: Callable[[Index, T], T], carry: T) -> T:
        """Calls `body` with each number that `work_tile` takes for this block."""
        # The count is read again on each turn, because the body has no register to keep it in.
        _, carry = lax.while_loop(
            lambda state: state[0] < self.count(block),
            lambda state: (state[0] + 1, body(*state)),
            (jnp.int32(0), carry),
        )
        return carry

    def work_tile(self, block: Index, number: Index) -> WorkTile:
        split = self.schedules[block].split(number, block, self.blocks)
        index, head = div(split.work_tile, self.kv_heads), rem(split.work_tile, self.kv_heads)
        queries = self.query_tiles[index]
        if self.bad_pages is not None:  # The padding has the last sequence's number, and no keys.
            bad_page = jnp.where(queries.end_key > 0, self.bad_pages[queries.seq], jnp.int32(0))
            queries = dataclasses.replace(queries, invalid=queries.invalid | bad_page)
        tiles = queries.kv_tiles(self.mask, self.block_kv).split(split.first, split.stop)
        return WorkTile(index, head, split.partial, queries, tiles)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OneWave:
    """Needs no plan: there is a block for every work tile that the shapes allow, and none is split."""

    blocks: int
    kv_heads: int
    tokens: int  # of a query tile
    block_kv: int

    def find(self, call: Call, block: Index, words: SmemRef) -> "OwnTile":
        """The whole block must call this."""
        like, zero = (jnp.int32(0), QueryTile.blank()), jnp.int32(0)
        found, lane = SharedTable(ptx.shared_address(words), 1, jax.tree.structure(like)), ptx.thread()

        @pl.when(lane < ptx.LANES)
        def _() -> None:
            sequences = Sequences.checked(call.meta, call.q.shape[0], lane)
            search = Search.over(len(sequences), lambda seq: sequences.tiles(seq, self.tokens), lane)
            index, used = div(block, self.kv_heads), search.total
            place = jnp.minimum(index, used - 1)
            seq, start = search.locate(place)
            queries = sequences.query_tile(seq, place - start, self.tokens, call.cache, call.mask)
            bad_page = sees_bad_page(call.meta, call.cache, call.mask, queries, lane)
            invalid = queries.invalid | bad_page.astype(jnp.int32)
            record = (index < used).astype(jnp.int32), dataclasses.replace(queries, invalid=invalid)
            pl.when(lane == 0)(lambda: found.__setitem__(zero, record))

        ptx.sync_block()
        return OwnTile(self, call.mask, found)


@dataclasses.dataclass(frozen=True)
class OwnTile:
    """Walked as a `TileScheduler` is. It lies in shared memory: the mainloop has no registers left."""

    wave: OneWave
    mask: Mask
    found: SharedTable  # the number of work tiles, 0 or 1, and the query tile

    def count(self, block: Index) -> Index:
        return self.found[jnp.int32(0)][0]

    def fold[T](self, block: Index, body: Callable[[Index, T], T], carry: T) -> T:
        return lax.fori_loop(jnp.int32(0), self.count(block), body, carry)

    def work_tile(self, block: Index, number: Index) -> WorkTile:
        heads, (_, queries) = self.wave.kv_heads, self.found[jnp.int32(0)]
        tiles = queries.kv_tiles(self.mask, self.wave.block_kv)
        return WorkTile(div(block, heads), rem(block, heads), jnp.int32(UNSPLIT), queries, tiles)
