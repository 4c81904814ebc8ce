"""The prefill kernel: one persistent block an SM, with a producer warpgroup and two consumers.

The pipelines run on from one work tile to the next, so the next one's loads overlap this one's epilogue.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.softmax import Softmax
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.common.wgmma.paged_kv import PagedKV
from jax_attn._src.kernels.common.wgmma.partials import Partials
from jax_attn._src.kernels.common.wgmma.scores import RowHeads, TileOptions
from jax_attn._src.kernels.prefill.wgmma.config import CONSUMERS, Config, Scratch
from jax_attn._src.kernels.prefill.wgmma.epilogue import Epilogue
from jax_attn._src.kernels.prefill.wgmma.gather import Gather
from jax_attn._src.kernels.prefill.wgmma.mainloop import Mainloop
from jax_attn._src.kernels.prefill.wgmma.packed_rows import OutputScatter, QGather
from jax_attn._src.kernels.prefill.wgmma.ping_pong import PingPongBarrier
from jax_attn._src.kernels.prefill.wgmma.pipeline import ProducerConsumerPipeline
from jax_attn._src.kernels.prefill.wgmma.q_loader import QLoader
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import OneWave, OwnTile, TileScheduler, WorkTile
from jax_attn._src.kernels.prefill.wgmma.tma_store import OutputScratch, TmaStore
from jax_attn._src.kernels.refs import Fragment, GmemRef, Index, PerRow, Predicate
from jax_attn._src.scheduler.tiles import QueryTile


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    arch: Architecture
    config: Config
    call: Call
    block: Index
    number: Index
    scheduler: TileScheduler | OwnTile
    q: QLoader | QGather
    k: ProducerConsumerPipeline
    v: ProducerConsumerPipeline
    ping_pong: PingPongBarrier
    epilogue: Epilogue

    def produce_work_tile(self, number: Index, first_step: Index) -> Index:
        work = self.scheduler.work_tile(self.block, number)
        tiles = work.tiles
        paged_kv = PagedKV(self.call.meta, self.call.cache, work.queries, work.head, self.k.block_kv)

        if isinstance(q := self.q, QLoader):
            pl.when((tiles.count > 0) & (first_step > 0))(q.acquire)
            pl.when(tiles.count > 0)(lambda: q.produce(work))

        if self.config.gathered:
            Gather(self.arch, self.call, self.k, self.v).produce(work, first_step)
            return first_step + tiles.count

        # K runs one tile ahead of V, which is the order in which they are used.
        @pl.loop(0, tiles.count + 1)
        def _(i: Index) -> None:
            step, tile = first_step + i, tiles.start + i
            pl.when(i < tiles.count)(lambda: self.k.produce(step, paged_kv, tile, tiles, clear=False))
            pl.when(i > 0)(lambda: self.v.produce(step - 1, paged_kv, tile - 1, tiles, clear=True))

        return first_step + tiles.count

    def consume_work_tile(self, number: Index, first_step: Index) -> Index:
        work = self.scheduler.work_tile(self.block, number)
        self.epilogue.prepare(work)
        mainloop = self._mainloop(work, first_step)
        softmax, acc = self._attend(work, mainloop)  # QK, mask, softmax and PV, tile by tile
        self._gather_q(number + 1)
        work = self.scheduler.work_tile(self.block, number)  # The mainloop has no registers to keep it in.
        out, lse = self._options(work).finish(softmax, acc, work.queries.invalid != 0, work.partial)
        self.epilogue.store(out, lse, work)  # A split's goes to `launch`'s combine.
        return mainloop.last_step + 1

    def producer(self) -> None:
        self.arch.set_max_registers(producer=True, converting=self.k.raw is not None)
        steps = self.scheduler.fold(self.block, self.produce_work_tile, jnp.int32(0))
        if isinstance(self.q, QLoader):
            pl.when(steps > 0)(self.q.acquire)
        self.k.drain(steps)
        self.v.drain(steps)

    def consumer(self) -> None:
        self.arch.set_max_registers(producer=False, converting=self.k.raw is not None)
        self._gather_q(jnp.int32(0))
        self.ping_pong.open()
        self.scheduler.fold(self.block, self.consume_work_tile, jnp.int32(0))
        self.ping_pong.close()
        self.epilogue.flush()

    def _gather_q(self, number: Index) -> None:
        """Starts the copies for that work tile, if this block has it and this consumer will attend."""
        if isinstance(q := self.q, QGather):

            @pl.when(number < self.scheduler.count(self.block))
            def _() -> None:
                work = self.scheduler.work_tile(self.block, number)
                pl.when(self._attends(work))(lambda: q.start(work))

    def _attends(self, work: WorkTile) -> Predicate:
        pack = self.config.pack
        has_rows = self.number * fragments.ROWS < pack.group * pack.place(work.queries).stride
        return has_rows & (work.tiles.count > 0)

    def _mainloop(self, work: WorkTile, first_step: Index) -> Mainloop:
        overlap = self.config.tuned.overlap
        return Mainloop(self.arch, work.tiles, first_step, self.k, self.v, self.ping_pong, overlap)

    def _attend(self, work: WorkTile, mainloop: Mainloop) -> tuple[Softmax, Fragment]:
        def attend() -> tuple[Softmax, Fragment]:
            options = self._options(work)
            if isinstance(self.q, QLoader):
                q = self.q.consume(self.number, options.signed)
            else:
                q = self.q.wait(work, options.negates)
            return mainloop.run(options.rows(q, self._positions(work.queries)))

        def stand_by() -> tuple[Softmax, Fragment]:
            @pl.when(work.tiles.count > 0)
            def _() -> None:
                if isinstance(self.q, QLoader):
                    self.q.skip()
                mainloop.skip()

            return fragments.empty_softmax(), fragments.zeros(self.v.width)

        return lax.cond(self._attends(work), attend, stand_by)

    def _options(self, work: WorkTile) -> TileOptions:
        group, stride = self.config.pack.group, self.config.pack.place(work.queries).stride
        heads = RowHeads(work.head * group, group, lambda: lax.div(self._row_numbers(), stride))
        return TileOptions(self.arch, self.call, work.queries, work.head, heads)

    def _positions(self, queries: QueryTile) -> PerRow:
        """The position of each row's query, or one scalar where that says as much: see `RowHeads.of_row`."""
        unused = self.call.mask.hides_nothing and self.call.params.slopes is None
        if unused or self.config.pack.tokens == 1:
            return queries.position
        return self.config.pack.positions(queries, self._row_numbers())

    def _row_numbers(self) -> PerRow:
        return fragments.row_numbers() + self.number * fragments.ROWS


def kernel(
    arch: Architecture,
    block: Index,
    call: Call,
    scheduler: TileScheduler | OneWave,
    out_ref: GmemRef,
    lse_ref: GmemRef | None,
    partials: Partials | None,
    scratch: Scratch,
    *,
    config: Config,
) -> None:
    number = lax.axis_index("warpgroup")
    (keys, values), pack = call.cache.pools(), config.pack
    q = (
        QGather(arch, call.q, pack, scratch.q, number)
        if scratch.q_loader is None
        else QLoader(arch, call.q, pack, scratch.q_loader, scratch.q.ref)
    )
    output = (
        TmaStore(arch, out_ref, pack, scratch.output, number)
        if isinstance(scratch.output, OutputScratch)
        else OutputScatter(arch, out_ref, pack, scratch.output, number)
    )
    warpgroup = _Warpgroup(
        arch,
        config,
        call,
        block,
        number,
        scheduler.find(call, block, scratch.own_tile) if isinstance(scheduler, OneWave) else scheduler,
        q,
        ProducerConsumerPipeline.over(arch, keys, scratch.k),
        ProducerConsumerPipeline.over(arch, values, scratch.v),
        PingPongBarrier(config.tuned.ping_pong, scratch.ping_pong, number),
        Epilogue(arch, output, lse_ref, partials, pack, number),
    )
    lax.cond(number == CONSUMERS, warpgroup.producer, warpgroup.consumer)
