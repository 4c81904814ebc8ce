"""The prefill kernel: one persistent block an SM, with a producer warpgroup and two consumers.

The pipelines run on from one work tile to the next, so the next one's loads overlap this one's epilogue.
"""

import dataclasses
from typing import cast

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
from jax_attn._src.kernels.prefill.wgmma.ping_pong import PingPongBarrier
from jax_attn._src.kernels.prefill.wgmma.pipeline import ProducerConsumerPipeline
from jax_attn._src.kernels.prefill.wgmma.q_loader import QLoader
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import OneWave, OwnTile, TileScheduler, WorkTile
from jax_attn._src.kernels.refs import Fragment, GmemRef, Index, PerRow
from jax_attn._src.scheduler.tiles import QueryTile


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    arch: Architecture
    config: Config
    call: Call
    block: Index
    number: Index
    scheduler: TileScheduler | OwnTile
    q: QLoader
    k: ProducerConsumerPipeline
    v: ProducerConsumerPipeline
    ping_pong: PingPongBarrier
    epilogue: Epilogue

    def produce_work_tile(self, number: Index, first_step: Index) -> Index:
        work = self.scheduler.work_tile(self.block, number)
        tiles = work.tiles
        paged_kv = PagedKV(self.call.meta, self.call.cache, work.queries, work.head, self.k.block_kv)

        @pl.when(tiles.count > 0)
        def _() -> None:
            pl.when(first_step > 0)(self.q.acquire)
            self.q.produce(work)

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
        self.epilogue.prepare(self.number, work)
        mainloop = self._mainloop(work, first_step)
        softmax, acc = self._attend(work, mainloop)  # QK, mask, softmax and PV, tile by tile
        work = self.scheduler.work_tile(self.block, number)  # The mainloop has no registers to keep it in.
        out, lse = self._options(work).finish(softmax, acc, work.queries.invalid != 0, work.partial)
        self.epilogue.store(self.number, out, lse, work)  # A split's goes to `launch`'s combine.
        return mainloop.last_step + 1

    def producer(self) -> None:
        self.arch.set_max_registers(producer=True, converting=self.k.raw is not None)
        steps = self.scheduler.fold(self.block, self.produce_work_tile, jnp.int32(0))
        pl.when(steps > 0)(self.q.acquire)
        self.k.drain(steps)
        self.v.drain(steps)

    def consumer(self) -> None:
        self.arch.set_max_registers(producer=False, converting=self.k.raw is not None)
        self.ping_pong.open()
        self.scheduler.fold(self.block, self.consume_work_tile, jnp.int32(0))
        self.ping_pong.close()
        self.epilogue.flush()

    def _mainloop(self, work: WorkTile, first_step: Index) -> Mainloop:
        overlap = self.config.tuned.overlap
        return Mainloop(self.arch, work.tiles, first_step, self.k, self.v, self.ping_pong, overlap)

    def _attend(self, work: WorkTile, mainloop: Mainloop) -> tuple[Softmax, Fragment]:
        def attend() -> tuple[Softmax, Fragment]:
            q = self.q.consume(self.number, self.call.cache.head_dim)
            rows = self._options(work).rows(q, self._positions(work.queries))
            operand = self.q.as_operand(self.number, cast(Fragment, rows.q))
            return mainloop.run(dataclasses.replace(rows, q=operand))

        def stand_by() -> tuple[Softmax, Fragment]:
            @pl.when(work.tiles.count > 0)
            def _() -> None:
                self.q.skip()
                mainloop.skip()

            return fragments.empty_softmax(), fragments.zeros(self.v.width)

        pack = self.config.pack
        has_rows = self.number * fragments.ROWS < pack.group * pack.place(work.queries).stride
        return lax.cond(has_rows & (work.tiles.count > 0), attend, stand_by)

    def _options(self, work: WorkTile) -> TileOptions:
        group, stride = self.config.pack.group, self.config.pack.place(work.queries).stride
        heads = RowHeads(work.head * group, group, lambda: lax.div(self._row_numbers(), stride))
        return TileOptions(self.call, work.queries, work.head, heads)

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
    keys, values = call.cache.pools()
    warpgroup = _Warpgroup(
        arch,
        config,
        call,
        block,
        number,
        scheduler.find(call, block, scratch.own_tile) if isinstance(scheduler, OneWave) else scheduler,
        QLoader(arch, call.q, config.pack, scratch.q),
        ProducerConsumerPipeline.over(arch, keys, scratch.k),
        ProducerConsumerPipeline.over(arch, values, scratch.v),
        PingPongBarrier(config.tuned.ping_pong, scratch.ping_pong, number),
        Epilogue(arch, out_ref, lse_ref, partials, config.pack, scratch.epilogue),
    )
    lax.cond(number == CONSUMERS, warpgroup.producer, warpgroup.consumer)
