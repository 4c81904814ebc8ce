"""Plans each block's work from the lengths, in one small kernel.

It reads only the metadata and has no side effect, so XLA launches it once for all the layers of a step. The
interpreter, and a call with too many query tiles for one block to sort, make the same plan under XLA.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.common import ptx
from jax_attn._src.kernels.common.paged_kv import sees_bad_page, warps_share
from jax_attn._src.kernels.common.sequences import Sequences
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.pack_gqa import PackGQA
from jax_attn._src.kernels.common.wgmma.partials import CombineInfo
from jax_attn._src.kernels.common.wgmma.records import Records
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer
from jax_attn._src.kernels.prefill.wgmma.block_team import THREADS, WARPGROUPS, BlockTeam
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import OneWave, TileScheduler
from jax_attn._src.kernels.refs import GmemRef, Index, SmemRef
from jax_attn._src.scheduler.costs import CostModel
from jax_attn._src.scheduler.hybrid import BlockSchedule, Hybrid, Work, fits_int32
from jax_attn._src.scheduler.stream_k import MAX_SHARES, SplitPoint, WorkRange
from jax_attn._src.scheduler.team import Columns, Team, XLATeam, last, last_where
from jax_attn._src.scheduler.tiles import QueryTile, max_kv_tiles, max_query_tiles, query_tiles

# Query tiles that should read the same keys at the same time. With fewer, memory limits the tensor cores.
_SHARING = 4
_MAX_SORTED = 2048  # query tiles

type Plan = tuple[TileScheduler | OneWave, Records[CombineInfo] | None]
type ByIndex[T] = Callable[[Index], T]


@dataclasses.dataclass(frozen=True)
class Planner:
    pack: PackGQA
    block_kv: int
    query_tiles: int  # at most
    hybrid: Hybrid

    @classmethod
    def of(cls, call: Call, pack: PackGQA, tuned: tuning.Prefill, num_sms: int) -> "Planner":
        block_kv, least, heads = tuned.block_kv, tuned.min_tiles_per_split, call.cache.kv_heads
        tiles = max_query_tiles(pack.total_q, call.meta.batch, pack.tokens)
        work_tiles = tiles * heads
        longest = max_kv_tiles(call.mask, pack.tokens, call.meta.capacity(call.cache), block_kv)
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

    def plan(self, call: Call, arch: Generation) -> Plan:
        """With what the combine needs, if any work tile can be split."""
        if arch.target.interpret:
            return self.under_xla(call)
        if not self.hybrid.split_kv and self.query_tiles * self.hybrid.heads == self.hybrid.blocks:
            return OneWave(self.hybrid.blocks, self.hybrid.heads, self.pack.tokens, self.block_kv), None
        if (
            self.query_tiles > _MAX_SORTED
            or smem.size(self._scratch(call.meta)) > arch.target.shared_bytes // 2
        ):
            return self.under_xla(call)
        cache = Cache((jax.ShapeDtypeStruct((call.cache.num_pages, call.cache.page_size, 1, 1), jnp.int8),))
        tiles, schedules, infos, bad_pages = self._in_a_kernel(arch, cache, call.meta, call.mask)
        return self._scheduler(call, tiles, schedules, bad_pages), infos

    def under_xla(self, call: Call) -> tuple[TileScheduler, Records[CombineInfo] | None]:
        team, blocks = XLATeam(), self.hybrid.blocks
        tiles, used = query_tiles(call.meta, call.cache, call.mask, self.pack.total_q, self.pack.tokens)
        tile, schedule = self._schedule(team, call.mask, Columns(tiles).__getitem__, used)
        ordered, schedules = team.table(self.query_tiles, tile), team.table(blocks, schedule)
        infos = team.table(blocks, lambda block: self._combine_info(ordered.__getitem__, schedules[block]))
        return (
            self._scheduler(call, Records.of(ordered.arrays), Records.of(schedules.arrays), None),
            Records.of(infos.arrays) if self.hybrid.split_kv else None,
        )

    def _scratch(self, meta: Metadata) -> tuple[SmemRef]:
        return (smem.buffer((meta.batch + 8 + self.hybrid.words(self.query_tiles),), jnp.int32),)

    # One trace for all layers that have the same plan: JAX 0.11 numbers each kernel that it lowers, and XLA
    # merges only equal ones.
    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _in_a_kernel(self, arch: Generation, cache: Cache, meta: Metadata, mask: Mask) -> Any:
        """Block 0 plans, and each of the others checks one sequence's pages. `cache` holds only sizes."""
        blocks = self.hybrid.blocks

        def kernel(
            _: Generation,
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
                share = warps_share(queries, queries.first_key, queries.end_key, warp, warps)
                bad = sees_bad_page(meta, cache, mask, share, team.lane)
                flag = ptx.any_thread(bad).astype(jnp.int32)
                pl.when(team.thread == 0)(lambda: ptx.store(Pointer(bad_pages).plus(seq, 4), [flag]))

            lax.cond(block == 0, plan, check_pages)

        point = SplitPoint(*[jnp.int32(0)] * 3)
        return arch.launch(
            kernel,
            name="paged_plan",
            blocks=1 + meta.batch,
            warpgroups=WARPGROUPS,
            out_type=(
                Records.declare(self.query_tiles, QueryTile.blank()),
                Records.declare(blocks, BlockSchedule(point.offset, WorkRange(point, point))),
                Records.declare(blocks, CombineInfo.blank()) if self.hybrid.split_kv else None,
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
            return sequences.query_tile(seq, index - bounds[seq], self.pack.tokens, cache, mask)

        return tile, last(bounds)

    def _schedule(
        self, team: Team, mask: Mask, tile: ByIndex[QueryTile], used: Index
    ) -> tuple[ByIndex[QueryTile], ByIndex[BlockSchedule]]:
        def work(index: Index) -> Work:
            queries = tile(index)
            tiles = queries.kv_tiles(mask, self.block_kv)
            narrow = self.pack.place(queries).stride * self.pack.group <= fragments.ROWS
            return Work(
                jnp.where(index < used, self.hybrid.model.of(tiles, narrow), jnp.int32(0)), tiles.cost
            )

        order, schedule = self.hybrid.plan(team, team.table(self.query_tiles, work), used)
        return lambda index: tile(order[index]), schedule

    def _combine_info(self, tile: ByIndex[QueryTile], schedule: BlockSchedule) -> CombineInfo:
        work_tile, heads = schedule.rest.end.work_tile, self.hybrid.heads
        queries = tile(jnp.minimum(div(work_tile, heads), self.query_tiles - 1))
        first_head, place = rem(work_tile, heads) * self.pack.group, self.pack.place(queries)
        return CombineInfo(schedule.rest.opened_splits, queries.first_row, queries.tokens, first_head, place)

    def _scheduler(
        self,
        call: Call,
        tiles: Records[QueryTile],
        schedules: Records[BlockSchedule],
        bad_pages: GmemRef | None,
    ) -> TileScheduler:
        return TileScheduler(tiles, schedules, bad_pages, call.mask, self.hybrid.heads, self.block_kv)
