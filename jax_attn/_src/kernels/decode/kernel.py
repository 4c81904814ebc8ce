"""The decode kernel: a block of four warps reads one KV head of one sequence at a time, for its whole group.

Memory bounds it, so it is built to keep bytes in flight: each warp runs a `cp.async` pipeline of its own, and
the warps meet only at the end of a work tile. One launch schedules, appends, attends and combines.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.common import ptx, row_masks
from jax_attn._src.kernels.common.append import NewTokens
from jax_attn._src.kernels.common.combine import Combine, Partials
from jax_attn._src.kernels.common.epilogue import THREADS, Epilogue, Output
from jax_attn._src.kernels.common.paged_kv import PagedKV, sees_bad_page
from jax_attn._src.kernels.common.ptx import SmemAddress
from jax_attn._src.kernels.common.scores import RowScores
from jax_attn._src.kernels.common.softmax import RowState
from jax_attn._src.kernels.common.work import WorkTile
from jax_attn._src.kernels.decode.config import MMA_QUERIES, Config
from jax_attn._src.kernels.decode.mainloop import ByRow, Mainloop
from jax_attn._src.kernels.decode.pipeline import KVPipeline
from jax_attn._src.kernels.decode.q_loader import QueryOperand
from jax_attn._src.kernels.decode.tile_scheduler import TileScheduler
from jax_attn._src.kernels.refs import GmemRef, Index, Predicate, SmemRef
from jax_attn._src.scheduler.tiles import QueryTile


@dataclasses.dataclass(frozen=True)
class _Thread:
    call: Call
    config: Config
    out_ref: GmemRef
    lse_ref: GmemRef | None
    partials: Partials | None
    smem: SmemAddress
    index: Index

    def attend(self, work: WorkTile) -> None:
        q = self._load_q(work)
        if self.call.new:
            self._append(work, NewTokens.of(self.call.new, self.call.params))
        mainloop = Mainloop(self.config, self._pipeline(work), self.lane)
        bad_page = mainloop.prologue()
        combine = Combine(self.partials, work.split, self.index) if self.partials else None
        if combine:
            combine.prepare()  # while the first tiles are on their way
        q, scores = self._scores(work, q, mainloop)
        states, bad_page = mainloop.run(q, scores, bad_page)  # QK, mask, softmax and PV, tile by tile
        self._store(mainloop, states, self._is_invalid(work, bad_page))
        self._epilogue(work, mainloop).run(combine)

    @property
    def lane(self) -> Index:
        return rem(self.index, ptx.LANES)

    @property
    def q_warp(self) -> Index:
        return rem(div(self.index, ptx.LANES), self.config.q_warps)

    @property
    def kv_warp(self) -> Index:
        return div(self.index, ptx.LANES * self.config.q_warps)

    @property
    def first_row(self) -> Index:
        """Of the work tile, in this warp."""
        return self.q_warp * (self.config.query_tiles * MMA_QUERIES)

    def _load_q(self, work: WorkTile) -> list[QueryOperand]:
        firsts = (self.first_row + tile * MMA_QUERIES for tile in range(self.config.query_tiles))
        return [QueryOperand.load(self.call.q, work.rows, first, self.lane, self.config) for first in firsts]

    def _append(self, work: WorkTile, new: NewTokens) -> None:
        """The block that will read a sequence's newest token first writes it."""
        call, queries = self.call, work.rows.queries

        @pl.when((work.tiles.count > 0) & (work.split.index == work.split.count - 1))
        def _() -> None:
            page = call.meta.page(queries.table_start, div(queries.position, call.cache.page_size))
            slot = rem(queries.position, call.cache.page_size)

            @pl.when(call.cache.holds(page) & ~call.cache.lacks_layer())
            def _() -> None:
                for first in range(0, new.vectors, THREADS):
                    new.write(
                        call.cache, queries.first_row, work.rows.kv_head, first + self.index, page, slot
                    )

            ptx.sync_block()

    def _pipeline(self, work: WorkTile) -> KVPipeline:
        call, config, queries = self.call, self.config, work.rows.queries
        (first_key, end_key), rows = queries.key_range(call.mask), config.k.rows // config.q_warps
        paged_kv = PagedKV(
            call.meta,
            call.cache,
            queries.table_start,
            work.rows.kv_head,
            first_key,
            jnp.minimum(end_key, work.tiles.stop * config.block_kv),
            self.q_warp * rows,
            rows,
            self.lane,
            row_masks.gaps(call.meta, call.mask, queries),
        )
        return KVPipeline(config, call.cache.pools(), paged_kv, work.tiles, self.kv_warp, self.smem)

    def _scores(
        self, work: WorkTile, q: list[QueryOperand], mainloop: Mainloop
    ) -> tuple[list[QueryOperand], ByRow[RowScores]]:
        if self.config.operand_dtype != self.call.q.dtype:
            q = [each.bfloat16_to_half() for each in q]
        if self.config.parked_products:  # So wide a head leaves a warp one query operand.
            q = [
                q[0].park(
                    self.config.parked_products, self.smem + self.config.parking_offset + 8 * self.index
                )
            ]
        scores = [
            RowScores.of(
                self.call, work.rows, row, q[i // 2].unit_of(rem(row, MMA_QUERIES)) * mainloop.key_unit
            )
            for i, row in enumerate(mainloop.rows(self.first_row))
        ]
        return q, scores

    def _is_invalid(self, work: WorkTile, bad_page: Predicate) -> Predicate:
        """Also a barrier of the block, after which no warp reads its pipeline."""
        call, queries = self.call, work.rows.queries
        if call.meta.cu_q_lens is not None:
            checks = ~work.whole_sequence & (work.split.index == 0)
            bad_page |= lax.cond(checks, lambda: self._others_see_bad_page(queries), lambda: jnp.bool_(False))
        return ptx.any_thread(bad_page | (queries.invalid != 0) | call.cache.lacks_layer())

    def _others_see_bad_page(self, queries: QueryTile) -> Predicate:
        """A bad page spoils all of a sequence. This looks at the keys that this query tile does not read."""
        sees = functools.partial(sees_bad_page, self.call.meta, self.call.cache, self.call.mask)
        if self.call.meta.key_range is not None:
            return sees(queries, self.lane)
        first, end = queries.key_range(self.call.mask)
        earlier = dataclasses.replace(queries, end_key=jnp.minimum(first, queries.end_key))
        later = dataclasses.replace(queries, first_key=jnp.maximum(end, queries.first_key))
        return sees(earlier, self.lane) | sees(later, self.lane)

    def _store(self, mainloop: Mainloop, states: ByRow[RowState], invalid: Predicate) -> None:
        for state, row in zip(states, mainloop.rows(self.first_row), strict=True):
            state = dataclasses.replace(
                state, row_sum=jnp.where(invalid, jnp.float32(jnp.nan), state.row_sum)
            )
            mainloop.store(state, self.config.row_buffer.row(self.smem, self.kv_warp, row))

    def _epilogue(self, work: WorkTile, mainloop: Mainloop) -> Epilogue:
        output = Output(self.call, self.out_ref, self.lse_ref, work.rows, self.index, mainloop.value_unit)
        return Epilogue(output, self.config.row_buffer, self.smem)


def kernel(
    arch: Generation,
    block: Index,
    call: Call,
    out_ref: GmemRef,
    lse_ref: GmemRef | None,
    partials: Partials | None,
    scratch: tuple[SmemRef],
    *,
    scheduler: TileScheduler,
    written: tuple[GmemRef, ...],
) -> None:
    call, config = call.with_pools(written or call.cache.arrays), scheduler.config
    if config.tuned.dependent_launch:
        arch.wait_for_previous_kernel()
    thread = _Thread(call, config, out_ref, lse_ref, partials, ptx.shared_address(*scratch), ptx.thread())
    scheduler.for_each(call, block, thread.lane, thread.attend)
