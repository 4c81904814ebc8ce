"""The kernel: a block of four warps takes one tile of queries on one KV head, for its whole GQA group.

The warps divide the rows, and all of them load and compute. One launch schedules, attends and combines.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.common import ptx, row_masks
from jax_attn._src.kernels.common.combine import Combine, Partials
from jax_attn._src.kernels.common.epilogue import Output
from jax_attn._src.kernels.common.paged_kv import LINE, PagedKV, PageLookup, sees_bad_page, warps_share
from jax_attn._src.kernels.common.ptx import Real, SmemAddress
from jax_attn._src.kernels.common.scores import RowScores
from jax_attn._src.kernels.common.softmax import RowState
from jax_attn._src.kernels.common.work import WorkTile
from jax_attn._src.kernels.prefill.mma import epilogue, loaders
from jax_attn._src.kernels.prefill.mma.config import WARPS, Config
from jax_attn._src.kernels.prefill.mma.loaders import KVBuffer
from jax_attn._src.kernels.prefill.mma.mainloop import ByRow, Mainloop, Operands
from jax_attn._src.kernels.prefill.mma.parking import Parked
from jax_attn._src.kernels.prefill.mma.tile_scheduler import TileScheduler
from jax_attn._src.kernels.refs import GmemRef, Index, SmemRef
from jax_attn._src.scheduler.tiles import QueryTile


class _Keys(NamedTuple):
    """What the loader needs to know of a work tile."""

    table_start: Index
    head: Index
    first_key: Index
    end_key: Index
    zero: Index  # Once it is parked, the compiler does not know that.
    layer: tuple[Index] | None
    queries: QueryTile | None  # if each has a mask of its own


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
        loaders.start_q(self.config, self.call.q, work.rows, self.smem, self.index)
        lookup = self._start_k(work)
        if combine := self._combine(work):
            combine.prepare()  # This and the next two steps pass while the copies are on their way.
        keys, parked = self._park(self._checked(work))
        self._make_the_scale_positive(work)
        for columns in self.config.passes:
            if columns.start:
                ptx.sync_block()
                lookup = self._start_k(work)
            states = self._mainloop(work, columns, keys, parked).run(lookup)  # QK, mask, softmax and PV
            work = parked.load()
            self._anew(keys.load())._store(work, columns, states)
        if combine := self._combine(work):
            combine.run(self._output(work).each_vector, self._output(work).store)

    @property
    def lane(self) -> Index:
        return rem(self.index, ptx.LANES)

    @property
    def warp(self) -> Index:
        return div(self.index, ptx.LANES)

    @property
    def rows(self) -> ByRow[Index]:
        first = self.warp * self.config.warp_rows + div(self.lane, 4)
        return [first + row for row in range(0, self.config.warp_rows, 8)]

    def _keys(self, work: WorkTile) -> _Keys:
        first, end = work.rows.queries.key_range(self.call.mask)
        end = jnp.minimum(end, work.tiles.stop * self.config.block_kv)
        return _Keys(
            work.rows.queries.table_start,
            work.rows.kv_head,
            first,
            end,
            jnp.int32(0),
            None if self.call.cache.layer is None else (self.call.cache.layer[0],),
            work.rows.queries if self.call.meta.has_row_masks else None,
        )

    def _operands(self, keys: _Keys, columns: slice) -> Operands:
        call, config, rows = self.call, self.config, self.config.block_kv // WARPS
        gaps = None if keys.queries is None else row_masks.gaps(call.meta, call.mask, keys.queries)
        cache = dataclasses.replace(call.cache, layer=keys.layer)
        paged_kv = PagedKV(call.meta, cache, *keys[:4], self.warp * rows, rows, self.lane, gaps)
        (k_pool, v_pool), shared = cache.pools(), (self.smem + config.staging_offset, paged_kv)
        k = KVBuffer(config, k_pool, self.smem + config.q.size, *shared)
        v = KVBuffer(config, dataclasses.replace(v_pool, columns=columns), k.address + config.k.size, *shared)
        q = self.smem + rem(self.warp * config.warp_rows, config.block_q) * (config.q.lines * LINE)
        return Operands(config.q.reader(q, self.lane), k, v, self.lane)

    def _start_k(self, work: WorkTile) -> PageLookup:
        k = self._operands(self._keys(work), self.config.passes[0]).k
        lookup = k.paged_kv.look_up(work.tiles.start * self.config.block_kv)
        k.start(lookup)
        return lookup

    def _park(self, work: WorkTile) -> tuple[Parked[_Keys], Parked[WorkTile]]:
        area = self.smem + self.config.parking_offset
        keys = Parked.store(self._keys(work), area, self.index)
        parked = Parked.store(work, area, self.index, keys.end)
        ptx.sync_block()
        return keys, parked

    def _anew(self, keys: _Keys) -> "_Thread":
        """What follows from its index is worked out here, and not ahead of the mainloop."""
        return dataclasses.replace(self, index=self.index + keys.zero)

    def _checked(self, work: WorkTile) -> WorkTile:
        """A bad page spoils all of a sequence. If it is one query tile, each split checks its own keys."""
        call, queries, own = self.call, work.rows.queries, self._keys(work)
        first = jnp.maximum(own.first_key, work.tiles.start * self.config.block_kv)
        first = jnp.where(work.whole_sequence, first, queries.first_key)
        end = jnp.where(work.whole_sequence, own.end_key, queries.end_key)
        share = warps_share(queries, first, end, self.warp, WARPS)
        invalid = sees_bad_page(call.meta, call.cache, call.mask, share, self.lane) | (queries.invalid != 0)
        invalid = ptx.any_thread(invalid | call.cache.lacks_layer())
        queries = dataclasses.replace(queries, invalid=invalid.astype(jnp.int32))
        return dataclasses.replace(work, rows=dataclasses.replace(work.rows, queries=queries))

    def _sign(self, work: WorkTile) -> float | Real:
        gain = self.call.params.gain(self.call.scale, work.rows.kv_head)
        if isinstance(gain, float | int):
            return -1.0 if gain < 0 else 1.0
        return jnp.where(gain < 0, jnp.float32(-1), jnp.float32(1))

    def _make_the_scale_positive(self, work: WorkTile) -> None:
        """The softmax finds the largest score before it scales them."""
        pl.when(self._sign(work) < 0)(lambda: loaders.negate_q(self.config, self.smem, self.index))

    def _mainloop(
        self, work: WorkTile, columns: slice, keys: Parked[_Keys], parked: Parked[WorkTile]
    ) -> Mainloop:
        unit = self._sign(work) * self.config.unit

        def scores(thread: _Thread, work: WorkTile) -> ByRow[RowScores]:
            return [RowScores.of(self.call, work.rows, row, unit) for row in thread.rows]

        def operands() -> Operands:
            own = keys.load()
            return self._anew(own)._operands(own, columns)

        return Mainloop(
            self.config,
            columns.stop - columns.start,
            scores(self, work),
            operands,
            masks=lambda: scores(self._anew(keys.load()), parked.load()),
            tiles=lambda: parked.load().tiles,
        )

    def _store(self, work: WorkTile, columns: slice, states: ByRow[RowState]) -> None:
        for row, state in zip(self.rows, states, strict=True):
            row_sum = jnp.where(work.rows.queries.invalid != 0, jnp.float32(jnp.nan), state.row_sum)
            state = dataclasses.replace(state, row_sum=row_sum)
            epilogue.store_row(self._output(work), self._combine(work), row, columns.start, state)

    def _output(self, work: WorkTile) -> Output:
        return Output(self.call, self.out_ref, self.lse_ref, work.rows, self.index, self.config.unit)

    def _combine(self, work: WorkTile) -> Combine | None:
        return Combine(self.partials, work.split, self.index) if self.partials else None


def kernel(
    _: Generation,
    block: Index,
    call: Call,
    out_ref: GmemRef,
    lse_ref: GmemRef | None,
    partials: Partials | None,
    scratch: tuple[SmemRef],
    *,
    scheduler: TileScheduler,
) -> None:
    smem = ptx.shared_address(*scratch)
    thread = _Thread(call, scheduler.config, out_ref, lse_ref, partials, smem, ptx.thread())
    scheduler.for_own(call, block, thread.lane, thread.attend)
