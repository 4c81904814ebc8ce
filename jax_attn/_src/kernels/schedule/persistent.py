"""Work for persistent blocks: from a plan that one small kernel makes, or without one if it fits a wave.

The plan reads only the metadata and has no side effect, so XLA launches it once for all the layers of a step.
The interpreter, and a call with too many query tiles for one block, make the same plan under XLA.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks import topk
from jax_attn._src.kernels.blocks.mask import with_bounds
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor, PackedRows
from jax_attn._src.kernels.blocks.paged_kv import sees_bad_page, warps_share
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.refs import Barrier, GmemRef, Index, Predicate, SmemRef
from jax_attn._src.kernels.schedule.block_team import THREADS, WARPGROUPS, BlockTeam, Records, SharedTable
from jax_attn._src.kernels.schedule.work import Search, WorkTile
from jax_attn._src.scheduler.costs import CostModel
from jax_attn._src.scheduler.hybrid import BlockSchedule, Hybrid, Work, fits_int32
from jax_attn._src.scheduler.stream_k import MAX_SHARES, UNSPLIT, SplitPoint, WorkRange
from jax_attn._src.scheduler.team import Columns, Team, XLATeam, last, last_where
from jax_attn._src.scheduler.tiles import QueryTile, max_kv_tiles, max_query_tiles, query_tiles

# Query tiles that should read the same keys at the same time. With fewer, memory limits the tensor cores.
_SHARING = 4
_MAX_SORTED = 2048  # query tiles
_TURNS = 256  # for each work tile: one for all its tokens, and one for each
_NEVER = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CombineInfo:
    """One for each block, about the work tile whose first split it has."""

    splits: Index  # 0 if there is no such work tile
    first_row: Index  # in q
    tokens: Index
    kv_head: Index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Planned:
    """Producer and consumers all walk this, so they agree on every trip count, or the card would hang."""

    query_tiles: Records[QueryTile]
    schedules: Records[BlockSchedule]
    bad_pages: GmemRef | None  # nonzero for each sequence that sees one, unless the query tiles say so
    mask: Mask
    kv_heads: int = dataclasses.field(metadata={"static": True})
    group: int = dataclasses.field(metadata={"static": True})
    block_kv: int = dataclasses.field(metadata={"static": True})

    @property
    def blocks(self) -> int:
        return len(self.schedules)

    def count(self, block: Index) -> Index:
        return self.schedules[block].count

    def work_tile(self, block: Index, number: Index) -> WorkTile[Index]:
        split = self.schedules[block].split(number, block, self.blocks)
        index, head = div(split.work_tile, self.kv_heads), rem(split.work_tile, self.kv_heads)
        queries = self.query_tiles[index]
        if self.bad_pages is not None:  # The padding has the last sequence's number, and no keys.
            bad_page = jnp.where(queries.end_key > 0, self.bad_pages[queries.seq], jnp.int32(0))
            queries = dataclasses.replace(queries, invalid=queries.invalid | bad_page)
        tiles = queries.kv_tiles(self.mask, self.block_kv).split(split.first, split.stop)
        return WorkTile(
            PackedRows.of(queries, head, self.group, self.group), tiles, split.partial, jnp.bool_(False)
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OneWave:
    """Needs no plan: there is a block for every work tile that the shapes allow, and none is split."""

    blocks: int
    kv_heads: int
    group: int
    tokens: int  # of a query tile
    block_kv: int
    WORDS: ClassVar[int] = 16  # that it needs

    def find(self, call: Call, block: Index, words: SmemRef) -> OwnTile:
        """The whole block must call this."""
        like, zero = (jnp.int32(0), _blank(call.meta)), jnp.int32(0)
        found, lane = SharedTable(ptx.shared_address(words), 1, jax.tree.structure(like)), ptx.thread()

        @pl.when(lane < ptx.LANES)
        def _() -> None:
            sequences = Sequences.checked(call.meta, call.q.shape[0], lane)
            search = Search.over(len(sequences), lambda seq: sequences.tiles(seq, self.tokens), lane)
            index, used = div(block, self.kv_heads), search.total
            place = jnp.minimum(index, used - 1)
            seq, start = search.locate(place)
            queries = sequences.query_tile(seq, place - start, self.tokens, call.cache, call.mask)
            queries = _bounded(call.meta, call.mask, queries)
            bad_page = sees_bad_page(call.meta, call.cache, call.mask, queries, lane)
            invalid = queries.invalid | bad_page.astype(jnp.int32)
            record = (index < used).astype(jnp.int32), dataclasses.replace(queries, invalid=invalid)
            pl.when(lane == 0)(lambda: found.__setitem__(zero, record))

        ptx.sync_block()
        return OwnTile(self, call.mask, found)


@dataclasses.dataclass(frozen=True)
class OwnTile:
    """Walked as a `Planned` is. It lies in shared memory: the mainloop has no registers left."""

    wave: OneWave
    mask: Mask
    found: SharedTable  # the number of work tiles, 0 or 1, and the query tile

    def count(self, block: Index) -> Index:
        return self.found[jnp.int32(0)][0]

    def work_tile(self, block: Index, number: Index) -> WorkTile[Index]:
        heads, (_, queries) = self.wave.kv_heads, self.found[jnp.int32(0)]
        tiles = queries.kv_tiles(self.mask, self.wave.block_kv)
        rows = PackedRows.of(queries, rem(block, heads), self.wave.group, self.wave.group)
        return WorkTile(rows, tiles, jnp.int32(UNSPLIT), jnp.bool_(False))


type Plan = tuple[Planned | OneWave, Records[CombineInfo] | None]
type ByIndex[T] = Callable[[Index], T]


@dataclasses.dataclass(frozen=True)
class Turns:
    """A block's work tiles, and then the spoiled ones again, token by token: see `WorkTile`.

    The producer runs ahead, so it learns which are spoiled only when all warpgroups meet after the last one.
    A turn is one integer, because the mainloop has no registers to spare: a work tile's number, and a token.
    """

    scheduler: Planned | OwnTile
    block: Index
    # For each consumer, a bit for each spoiled work tile, by its number mod 32. The interpreter also needs a
    # barrier for the meeting.
    spoiled: tuple[SmemRef, Barrier | None] | None
    refine: Callable[[WorkTile[Index]], WorkTile[Any]]  # from the scheduler's work tile to this block's

    @staticmethod
    def declare(consumers: int, card: Target) -> tuple[SmemRef, Barrier | None]:
        return wg.buffer((consumers,), jnp.int32), wg.barrier(
            arrivals=consumers + 1
        ) if card.interpret else None

    def work_tile(self, turn: Index) -> WorkTile[Any]:
        work = self.refine(self.scheduler.work_tile(self.block, div(turn, _TURNS)))
        return work if self.spoiled is None else work.only(rem(turn, _TURNS) - 1)

    def exists(self, turn: Index) -> Predicate:
        return turn < self.scheduler.count(self.block) * _TURNS

    def foreseen(self, turn: Index) -> Index:
        """The turn after this one, if it is known before the meeting. Otherwise one that does not exist."""
        return jnp.where(rem(turn, _TURNS) == 0, turn + _TURNS, jnp.int32(_NEVER))

    def begin(self, consumer: Index) -> None:
        if self.spoiled is not None:
            self.spoiled[0][consumer] = jnp.int32(0)

    def report(self, consumer: Index, turn: Index, is_spoiled: Callable[[], Predicate]) -> None:
        """`is_spoiled` must be a barrier of the warpgroup, because every thread reads and writes the bits."""
        assert self.spoiled is not None
        bits = self.spoiled[0]
        earlier = bits[consumer]

        @pl.when(is_spoiled() & (rem(turn, _TURNS) == 0))
        def _() -> None:
            bits[consumer] = earlier | _bit(div(turn, _TURNS))

    def fold(
        self,
        body: Callable[[Index, Index], Index],
        before_meeting: Callable[[], None] = lambda: None,
        unforeseen: Callable[[Index], None] = lambda turn: None,
    ) -> Index:
        """Calls `body` with each turn and what it last returned, at first 0."""

        def again(turn: Index) -> Index:
            assert self.spoiled is not None
            (bits, meeting), first_round = self.spoiled, rem(turn, _TURNS) == 0

            @pl.when(first_round)
            def _() -> None:
                before_meeting()
                if meeting is None:
                    ptx.sync_block()
                else:
                    plgpu.barrier_arrive(meeting)
                    plgpu.barrier_wait(meeting)

            spoiled = functools.reduce(operator.or_, (bits[i] for i in range(bits.shape[0])))

            def search() -> Index:
                later = jnp.where(first_round, jnp.int32(0), div(turn, _TURNS) + 1)
                number = lax.while_loop(lambda n: spoiled & _bit(n) == 0, lambda n: n + 1, later)
                more = (rem(turn, _TURNS) > 0) & (rem(turn, _TURNS) < self.work_tile(turn).queries.tokens)
                following = jnp.where(more, turn + 1, number * _TURNS + 1)
                unforeseen(following)
                return following

            return lax.cond(spoiled == 0, lambda: jnp.int32(_NEVER), search)

        def take(state: tuple[Index, Index]) -> tuple[Index, Index]:
            turn, carry = state[0], body(*state)
            following = self.foreseen(turn)
            if self.spoiled is not None:
                following = lax.cond(self.exists(following), lambda: self.foreseen(turn), lambda: again(turn))
            return following, carry

        return lax.while_loop(lambda state: self.exists(state[0]), take, (jnp.int32(0), jnp.int32(0)))[1]


def _bounded(meta: Metadata, mask: Mask, queries: QueryTile) -> QueryTile:
    return with_bounds(meta, mask, queries) if meta.topk is None else topk.with_bounds(meta, queries)


def _blank(meta: Metadata) -> QueryTile:
    return QueryTile.blank(with_bounds=meta.has_row_masks or meta.topk is not None)


def _bit(number: Index) -> Index:
    return jnp.int32(1) << (number & 31)


@dataclasses.dataclass(frozen=True)
class Planner:
    pack: HeadMajor
    block_kv: int
    query_tiles: int  # at most
    hybrid: Hybrid

    @classmethod
    def of(cls, call: Call, pack: HeadMajor, tuned: tuning.Prefill, num_sms: int) -> Planner:
        block_kv, least, heads = tuned.block_kv, tuned.min_tiles_per_split, call.cache.kv_heads
        tiles = max_query_tiles(pack.total_q, call.meta.batch, pack.tokens)
        work_tiles = tiles * heads
        spread = max(pack.tokens, 0 if call.meta.tree is None else call.meta.tree.shape[1])
        longest = max_kv_tiles(call.mask, spread, call.meta.capacity(call.cache), block_kv)
        if call.meta.topk is not None:
            longest = topk.most_tiles(call.meta, block_kv)
        splits = min(call.num_splits or (longest if longest > 2 * least else 1), longest)
        model = CostModel.counted(block_kv)
        if not fits_int32(model, work_tiles, longest) or (splits > 1 and call.num_splits):
            model = CostModel()
        coarseness = pl.cdiv(_SHARING * pack.tokens, block_kv) * model.tile

        if splits == 1 or not fits_int32(model, work_tiles, longest):
            hybrid = Hybrid(heads, min(work_tiles, num_sms), model, coarseness)
        elif call.num_splits is None:
            blocks = min(work_tiles * pl.cdiv(longest, least), num_sms)
            hybrid = Hybrid(heads, blocks, model, coarseness, least_quota=least)
        else:
            hybrid = Hybrid(heads, min(work_tiles * splits, MAX_SHARES), model, coarseness, splits=splits)
        return cls(pack, block_kv, tiles, hybrid)

    def plan(self, call: Call, card: Target) -> Plan:
        """With what the combine needs, if any work tile can be split."""
        if card.interpret:
            return self.under_xla(call)
        if not self.hybrid.split_kv and self.query_tiles * self.hybrid.heads == self.hybrid.blocks:
            sizes = self.hybrid.heads, self.pack.group, self.pack.tokens, self.block_kv
            return OneWave(self.hybrid.blocks, *sizes), None
        if self.query_tiles > _MAX_SORTED or wg.size(self._scratch(call.meta)) > card.shared_bytes // 2:
            return self.under_xla(call)
        cache = Cache((jax.ShapeDtypeStruct((call.cache.num_pages, call.cache.page_size, 1, 1), jnp.int8),))
        tiles, schedules, infos, bad_pages = self._in_a_kernel(card, cache, call.meta, call.mask)
        return self._scheduler(call, tiles, schedules, bad_pages), infos

    def under_xla(self, call: Call) -> tuple[Planned, Records[CombineInfo] | None]:
        team, blocks = XLATeam(), self.hybrid.blocks
        tiles, used = query_tiles(call.meta, call.cache, call.mask, self.pack.total_q, self.pack.tokens)
        tiles = jax.vmap(functools.partial(_bounded, call.meta, call.mask))(tiles)
        tile, schedule = self._schedule(team, call.mask, Columns(tiles).__getitem__, used)
        ordered, schedules = team.table(self.query_tiles, tile), team.table(blocks, schedule)
        infos = team.table(blocks, lambda block: self._combine_info(ordered.__getitem__, schedules[block]))
        return (
            self._scheduler(call, Records.of(ordered.arrays), Records.of(schedules.arrays), None),
            Records.of(infos.arrays) if self.hybrid.split_kv else None,
        )

    def _scratch(self, meta: Metadata) -> tuple[SmemRef]:
        return (wg.buffer((meta.batch + 8 + self.hybrid.words(self.query_tiles),), jnp.int32),)

    # One trace for all layers that have the same plan: JAX 0.11 numbers each kernel that it lowers, and XLA
    # merges only equal ones.
    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _in_a_kernel(self, card: Target, cache: Cache, meta: Metadata, mask: Mask) -> Any:
        """Block 0 plans, and each of the others checks one sequence's pages. `cache` holds only sizes."""
        blocks = self.hybrid.blocks

        def kernel(
            block: Index,
            meta: Metadata,
            mask: Mask,
            tiles: Records[QueryTile],
            schedules: Records[BlockSchedule],
            infos: Records[CombineInfo] | None,
            bad_pages: GmemRef,
            scratch: tuple[SmemRef],
        ) -> None:
            team = BlockTeam(scratch[0])
            sequences = Sequences.checked(meta, self.pack.total_q, team.lane)

            def plan() -> None:
                tile, schedule = self._schedule(team, mask, *self._query_tiles(team, sequences, cache, mask))
                team.write(tiles, tile)
                team.write(schedules, schedule)
                if infos is not None:
                    team.write(infos, lambda block: self._combine_info(tile, schedule(block)))

            def check_pages() -> None:
                seq = block - 1
                queries = sequences.query_tile(seq, jnp.int32(0), 1, cache, mask)
                warp, warps = div(team.thread, ptx.LANES), THREADS // ptx.LANES
                # Under bad bounds no sequence has rows, whose ranges the check might read.
                end = jnp.where(sequences.bad_bounds, queries.first_key, queries.end_key)
                share = warps_share(queries, queries.first_key, end, warp, warps)
                bad = sees_bad_page(meta, cache, mask, share, team.lane)
                flag = ptx.any_thread(bad).astype(jnp.int32)
                pl.when(team.thread == 0)(lambda: ptx.store(Pointer(bad_pages).plus(seq, 4), [flag]))

            lax.cond(block == 0, plan, check_pages)

        point = SplitPoint(*[jnp.int32(0)] * 3)
        return card.launch(
            kernel,
            name="paged_plan",
            blocks=1 + meta.batch,
            warpgroups=WARPGROUPS,
            out_type=(
                Records.declare(self.query_tiles, _blank(meta)),
                Records.declare(blocks, BlockSchedule(point.offset, WorkRange(point, point))),
                Records.declare(blocks, CombineInfo(*[point.offset] * 4)) if self.hybrid.split_kv else None,
                jax.ShapeDtypeStruct((meta.batch,), jnp.int32),
            ),
            scratch=self._scratch(meta),
        )(meta, mask)

    def _query_tiles(
        self, team: BlockTeam, sequences: Sequences, cache: Cache, mask: Mask
    ) -> tuple[ByIndex[QueryTile], Index]:
        bounds = team.bounds(len(sequences), lambda seq: sequences.tiles(seq, self.pack.tokens))

        def tile(index: Index) -> QueryTile:
            index = jnp.minimum(index, last(bounds) - 1)
            seq = last_where(len(sequences), lambda seq: bounds[seq] <= index)
            queries = sequences.query_tile(seq, index - bounds[seq], self.pack.tokens, cache, mask)
            return _bounded(sequences.meta, mask, queries)

        return tile, last(bounds)

    def _schedule(
        self, team: Team, mask: Mask, tile: ByIndex[QueryTile], used: Index
    ) -> tuple[ByIndex[QueryTile], ByIndex[BlockSchedule]]:
        def work(index: Index) -> Work:
            queries = tile(index)
            tiles = queries.kv_tiles(mask, self.block_kv)
            narrow = self.pack.place(queries).stride * self.pack.group <= wg.ROWS
            return Work(
                jnp.where(index < used, self.hybrid.model.of(tiles, narrow), jnp.int32(0)), tiles.cost
            )

        order, schedule = self.hybrid.plan(team, team.table(self.query_tiles, work), used)
        return lambda index: tile(order[index]), schedule

    def _combine_info(self, tile: ByIndex[QueryTile], schedule: BlockSchedule) -> CombineInfo:
        work_tile, heads = schedule.rest.end.work_tile, self.hybrid.heads
        queries = tile(jnp.minimum(div(work_tile, heads), self.query_tiles - 1))
        return CombineInfo(
            schedule.rest.opened_splits, queries.first_row, queries.tokens, rem(work_tile, heads)
        )

    def _scheduler(
        self,
        call: Call,
        tiles: Records[QueryTile],
        schedules: Records[BlockSchedule],
        bad_pages: GmemRef | None,
    ) -> Planned:
        return Planned(
            tiles, schedules, bad_pages, call.mask, self.hybrid.heads, self.pack.group, self.block_kv
        )
