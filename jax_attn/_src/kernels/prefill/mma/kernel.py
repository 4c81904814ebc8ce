"""The kernel: a block of four warps takes one tile of queries on one KV head, for its whole GQA group.

The warps divide the rows, and all of them load and compute. One launch schedules, attends and combines.
"""

import dataclasses

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.kernels.arch.base import Architecture
from jax_attn._src.kernels.prefill.mma import epilogue, loaders
from jax_attn._src.kernels.prefill.mma.config import WARPS, Config
from jax_attn._src.kernels.prefill.mma.loaders import KVBuffer
from jax_attn._src.kernels.prefill.mma.mainloop import ByRow, Mainloop
from jax_attn._src.kernels.prefill.mma.parking import Parked
from jax_attn._src.kernels.prefill.mma.tile_scheduler import TileScheduler
from jax_attn._src.kernels.refs import GmemRef, Index, SmemRef
from jax_attn._src.kernels.warp import ptx
from jax_attn._src.kernels.warp.combine import Combine, Partials
from jax_attn._src.kernels.warp.epilogue import Output
from jax_attn._src.kernels.warp.paged_kv import LINE, PagedKV, PageLookup, sees_bad_page
from jax_attn._src.kernels.warp.ptx import Real, SmemAddress
from jax_attn._src.kernels.warp.scores import RowScores
from jax_attn._src.kernels.warp.softmax import RowState
from jax_attn._src.kernels.warp.work import WorkTile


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
        parked = Parked.of(self._checked(work), self.smem + self.config.parking_offset, self.index)
        self._make_the_scale_positive(work)
        for columns in self.config.passes:
            if columns.start:
                ptx.sync_block()
                work = parked.load()
                lookup = self._start_k(work)
            states = self._mainloop(work, parked, columns).run(lookup)  # QK, softmax and PV
            work = parked.load()
            self._store(work, columns, states)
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
        own = dataclasses.replace(self, index=ptx.anew(self.index))
        first = own.warp * self.config.warp_rows + div(own.lane, 4)
        return [first + row for row in range(0, self.config.warp_rows, 8)]

    def _paged_kv(self, work: WorkTile) -> PagedKV:
        call, config, queries = self.call, self.config, work.rows.queries
        first_key, end_key = queries.key_range(call.mask)
        end_key, rows = jnp.minimum(end_key, work.tiles.stop * config.block_kv), config.block_kv // WARPS
        sequence = call.meta, call.cache, queries.table_start, work.rows.kv_head
        return PagedKV(*sequence, first_key, end_key, self.warp * rows, rows, self.lane)

    def _buffers(self, work: WorkTile, columns: slice) -> tuple[KVBuffer, KVBuffer]:
        config, (keys, values) = self.config, self.call.cache.pools()
        k, shared = self.smem + config.q.size, (self.smem + config.staging_offset, self._paged_kv(work))
        values = dataclasses.replace(values, columns=columns)
        return KVBuffer(config, keys, k, *shared), KVBuffer(config, values, k + config.k.size, *shared)

    def _start_k(self, work: WorkTile) -> PageLookup:
        k, _ = self._buffers(work, self.config.passes[0])
        lookup = k.paged_kv.look_up(work.tiles.start * self.config.block_kv)
        k.start(lookup)
        return lookup

    def _checked(self, work: WorkTile) -> WorkTile:
        """A bad page spoils all of a sequence. If it is one query tile, each split checks its own keys."""
        call, queries, own = self.call, work.rows.queries, self._paged_kv(work)
        first = jnp.maximum(own.first_key, work.tiles.start * self.config.block_kv)
        first = jnp.where(work.whole_sequence, first, queries.first_key)
        end = jnp.where(work.whole_sequence, own.end_key, queries.end_key)
        quarter = cdiv(jnp.maximum(end - first, 0), WARPS)
        first += self.warp * quarter
        end = jnp.where(first < end, jnp.minimum(first + quarter, end), jnp.int32(0))
        share = dataclasses.replace(queries, first_key=first, end_key=end)
        invalid = sees_bad_page(call.meta, call.cache, share, self.lane) | (queries.invalid != 0)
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

    def _mainloop(self, work: WorkTile, parked: Parked, columns: slice) -> Mainloop:
        config, unit = self.config, self._sign(work) * self.config.unit

        def scores(work: WorkTile) -> ByRow[RowScores]:
            return [RowScores.of(self.call, work.rows, row, unit) for row in self.rows]

        first_row = rem(self.warp * config.warp_rows, config.block_q)
        q = self.smem + first_row * (config.q.lines * LINE)
        k, v = self._buffers(work, columns)
        on_edges = (lambda: scores(parked.load())), (lambda: parked.load().tiles)
        return Mainloop(config, q, k, v, self.lane, scores(work), *on_edges)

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
    _: Architecture,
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
