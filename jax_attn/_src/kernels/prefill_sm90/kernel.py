"""The kernel: one persistent block an SM, with a producer warpgroup and two consumers.

The pipelines run on from one work tile to the next, so the next one's loads overlap this one's epilogue.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.call import Call
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor
from jax_attn._src.kernels.blocks.paged_kv import PagedKV, TmaSegments
from jax_attn._src.kernels.blocks.scores import QueryRows, RowHeads, TileOptions, negates
from jax_attn._src.kernels.blocks.split_kv import Partials
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private.primitives import asm
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.refs import (
    AccRef,
    Barrier,
    Fragment,
    GmemRef,
    Index,
    PerRow,
    Predicate,
    SmemRef,
)
from jax_attn._src.kernels.prefill_sm90.copies import (
    KVPipeline,
    KVScratch,
    OutputScatter,
    Panels,
    QGather,
    QLoader,
    Route,
    TmaStore,
    Work,
)
from jax_attn._src.kernels.schedule.persistent import OneWave, Planned, Turns
from jax_attn._src.scheduler.stream_k import UNSPLIT
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile

CONSUMERS = 2  # warpgroups
# The three warpgroups start with 168 registers a thread, and trade within that.
_REGISTERS = 3 * 168
_PRODUCER_REGISTERS, _FEWEST_PRODUCER_REGISTERS = 56, 40
# Two named barriers for each consumer. Mosaic GPU has 0 for the block, and one for each warpgroup.
_FIRST_BARRIER = 4
_THREADS = 2 * 128


class Scratch(NamedTuple):
    ping_pong: Barrier | None
    output: Panels | wg.Swizzled  # for `TmaStore` or for `OutputScatter`
    q_loader: Panels | None  # None for `QGather`
    # In registers it would spill from ptxas 13.3 on, and before 13.1 may be overwritten by the weights.
    q: wg.Swizzled
    k: KVScratch
    v: KVScratch
    own_tile: SmemRef  # for `OneWave`
    spoiled: tuple[SmemRef, Barrier | None] | None  # for `Turns`


def kernel(
    block: Index,
    call: Call,
    scheduler: Planned | OneWave,
    out_ref: GmemRef,
    lse_ref: GmemRef | None,
    partials: Partials | None,
    scratch: Scratch,
    *,
    card: Target,
    tuned: tuning.Prefill,
    pack: HeadMajor,
    route: Route,
) -> None:
    number, (keys, values), reader = lax.axis_index("warpgroup"), call.cache.pools(), Reader.of(call, card)
    q = (
        QGather(call.q, pack, scratch.q, number)
        if scratch.q_loader is None
        else QLoader(call.q, pack, scratch.q_loader, scratch.q.ref)
    )
    output = (
        TmaStore(out_ref, pack, scratch.output, number)
        if isinstance(scratch.output, Panels)
        else OutputScatter(out_ref, pack, scratch.output, number)
    )
    work = scheduler.find(call, block, scratch.own_tile) if isinstance(scheduler, OneWave) else scheduler
    k, v = KVPipeline(card, keys, reader, scratch.k), KVPipeline(card, values, reader, scratch.v)
    shared = call, Turns(work, block, scratch.spoiled), route, q, k, v
    ping_pong = PingPongBarrier(tuned.ping_pong, scratch.ping_pong, number)
    consumer = _Consumer(*shared, card, pack, tuned.overlap, number, ping_pong, output, lse_ref, partials)
    lax.cond(number == CONSUMERS, _Producer(*shared).run, consumer.run)


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    call: Call
    turns: Turns
    route: Route
    q: QLoader | QGather
    k: KVPipeline
    v: KVPipeline

    @property
    def producer_registers(self) -> int:
        """The widest head's consumers need all that a producer of nothing but TMA copies can spare."""
        spares = self.route == Route.TMA and isinstance(self.q, QGather) and self.v.pool.width > 128
        return _FEWEST_PRODUCER_REGISTERS if spares else _PRODUCER_REGISTERS


class _Producer(_Warpgroup):
    """K runs one tile ahead of V, which is the order in which they are used."""

    def run(self) -> None:
        plgpu.set_max_registers(self.producer_registers, action="decrease")
        steps = self.turns.fold(self._work_tile)
        if isinstance(self.q, QLoader):
            pl.when(steps > 0)(self.q.acquire)
        self.k.drain(steps)
        self.v.drain(steps)

    def _work_tile(self, turn: Index, first_step: Index) -> Index:
        work = self.turns.work_tile(turn)
        queries, tiles = work.queries, work.tiles
        if isinstance(q := self.q, QLoader):
            pl.when((tiles.count > 0) & (first_step > 0))(q.acquire)
            pl.when(tiles.count > 0)(lambda: q.produce(work))
        first, end = queries.first_key, queries.end_key
        if (only := work.rows.only) is not None:
            own_first, own_end = work.readers(self.call).key_range(self.call.mask)
            end = jnp.where(only < 0, end, jnp.where(own_first < own_end, own_end, first))
            first = jnp.where((only >= 0) & (own_first < own_end), own_first, first)
        keys = PagedKV(self.call.meta, self.call.cache, queries.table_start, work.rows.kv_head, first, end)
        if self.route == Route.GATHER:
            self._gather(keys, tiles, first_step)
        else:
            self._copy(TmaSegments(**vars(keys), block_kv=self.k.block_kv), tiles, first_step)
        return first_step + tiles.count

    def _copy(self, keys: TmaSegments, tiles: KVTiles, first_step: Index) -> None:
        @pl.loop(0, tiles.count + 1)
        def _(i: Index) -> None:
            step, tile = first_step + i, tiles.start + i
            pl.when(i < tiles.count)(lambda: self.k.produce(step, keys, tile, tiles, clear=False))
            pl.when(i > 0)(lambda: self.v.produce(step - 1, keys, tile - 1, tiles, clear=True))

    def _gather(self, keys: PagedKV, tiles: KVTiles, first_step: Index) -> None:
        """A tile is handed over once the next is on its way, so that a copy is always in flight."""

        @pl.loop(jnp.int32(0), tiles.count + 1)
        def _(i: Index) -> None:
            step, tile = first_step + i, tiles.start + i
            self.k.start_gather(step, keys, tile, i < tiles.count)
            self.v.hand_over(step - 2, i > 1, in_flight=1)
            self.v.start_gather(step - 1, keys, tile - 1, i > 0)
            self.k.hand_over(step, i < tiles.count, in_flight=1)

        self.v.hand_over(first_step + tiles.count - 1, tiles.count > 0, in_flight=0)


@dataclasses.dataclass(frozen=True)
class _Consumer(_Warpgroup):
    card: Target
    pack: HeadMajor
    overlap: bool
    number: Index
    ping_pong: PingPongBarrier
    output: TmaStore | OutputScatter
    lse_ref: GmemRef | None  # [total_q, q_heads]; in the interpreter [total_q, kv_heads, rows]
    partials: Partials | None

    def run(self) -> None:
        plgpu.set_max_registers((_REGISTERS - self.producer_registers) // 2, action="increase")
        self.turns.begin(self.number)
        self._gather_q(jnp.int32(0))
        self.ping_pong.open()
        self.turns.fold(self._work_tile, before_meeting=self._flush, unforeseen=self._gather_q)
        self.ping_pong.close()
        self._flush()

    def _flush(self) -> None:
        if isinstance(self.output, TmaStore):
            self.output.flush()

    def _work_tile(self, turn: Index, first_step: Index) -> Index:
        work = self.turns.work_tile(turn)
        if isinstance(self.output, TmaStore):
            pl.when(self.partials is None or work.split == UNSPLIT)(self.output.free)
        mainloop = Mainloop(self.card, work.tiles, first_step, self.k, self.v, self.ping_pong, self.overlap)
        softmax, acc = self._anew(turn)._attend(work, mainloop)  # QK, mask, softmax and PV, tile by tile
        self._anew(mainloop.last_step + 1)._epilogue(turn, softmax, acc)
        return mainloop.last_step + 1

    def _anew(self, count: Index) -> _Consumer:
        """The compiler cannot foresee this 0, so it holds no addresses in registers during the mainloop."""
        number = self.number + (count >> 31)
        return dataclasses.replace(
            self, number=number, output=dataclasses.replace(self.output, warpgroup=number)
        )

    def _epilogue(self, turn: Index, softmax: Softmax, acc: Fragment) -> None:
        self._gather_q(self.turns.foreseen(turn))
        work = self.turns.work_tile(turn)  # The mainloop has no registers to keep it in.
        if work.rows.only is not None:
            self.turns.report(self.number, turn, lambda: self._met_a_bad_value(work, softmax, acc))
        if self.partials is None:
            self._store(work, softmax, acc)
        else:
            lax.cond(
                work.split == UNSPLIT,
                *(functools.partial(each, work, softmax, acc) for each in (self._store, self._store_partial)),
            )

    def _gather_q(self, turn: Index) -> None:
        """Starts the copies for that turn, if this block has it and this consumer will attend."""
        if isinstance(q := self.q, QGather):

            @pl.when(self.turns.exists(turn))
            def _() -> None:
                work = self.turns.work_tile(turn)
                pl.when(self._attends(work))(lambda: q.start(work))

    def _attends(self, work: Work) -> Predicate:
        has_rows = self.number * wg.ROWS < self.pack.group * self.pack.place(work.queries).stride
        return has_rows & (work.tiles.count > 0)

    def _attend(self, work: Work, mainloop: Mainloop) -> tuple[Softmax, Fragment]:
        def attend() -> tuple[Softmax, Fragment]:
            options = self._options(work)
            if isinstance(self.q, QLoader):
                q = self.q.consume(self.number, options.signed)
            else:
                q = self.q.wait(work, negates(self.call, work.rows.kv_head))
            return mainloop.run(options.rows(q, self._positions(work.queries)))

        def stand_by() -> tuple[Softmax, Fragment]:
            @pl.when(work.tiles.count > 0)
            def _() -> None:
                if isinstance(self.q, QLoader):
                    self.q.skip()
                mainloop.skip()

            return Softmax.empty(wg.zero_column()), wg.zeros(self.v.pool.width)

        return lax.cond(self._attends(work), attend, stand_by)

    def _met_a_bad_value(self, work: Work, softmax: Softmax, acc: Fragment) -> Predicate:
        """As `RowState.met_a_bad_value`, in any of this consumer's rows that hold a query."""
        half, zeros = acc.shape[1] // 2, wg.zero_column()
        probe = jnp.where(softmax.row_sum < jnp.inf, (acc[:, :half] * acc[:, half:]).sum(axis=1), zeros)
        probe = jnp.where(
            self._row_numbers() < self.pack.group * self.pack.place(work.queries).stride, probe, zeros
        )
        if self.card.interpret:
            return ~jnp.isfinite(probe.sum())
        return wg.any_not_finite(probe, _FIRST_BARRIER + CONSUMERS + self.number)

    def _store(self, work: Work, softmax: Softmax, acc: Fragment) -> None:
        out, lse = self._options(work).finish(softmax, acc)
        if self.lse_ref is not None and self.card.interpret:  # It cannot scatter.
            rows = pl.ds(self.number * wg.ROWS, wg.ROWS)
            own = self.lse_ref.at[work.queries.first_row, work.rows.kv_head, rows]
            pl.when(work.rows.only is None or work.rows.only < 0)(lambda: own.__setitem__(..., lse))
        elif self.lse_ref is not None:
            wg.scatter(
                self.lse_ref, self.pack.in_q(work.rows, self._row_numbers(), self.lse_ref.shape[1]), lse
            )
        self.output.store(out, work)

    def _store_partial(self, work: Work, softmax: Softmax, acc: Fragment) -> None:
        """Straight from the registers, in the order of `PackedRows`."""
        assert self.partials is not None
        first = work.split * self.partials.accs.shape[1]
        row = self.pack.vector_index(work.rows, self._row_numbers(), first, self.pack.group)
        wg.scatter(self.partials.accs, row, acc)
        wg.scatter(self.partials.statistics, 2 * row, softmax.row_max)
        wg.scatter(
            self.partials.statistics, 2 * row + 1, softmax.spoiled(self._options(work).invalid).row_sum
        )

    def _options(self, work: Work) -> TileOptions:
        stride = self.pack.place(work.queries).stride
        heads = RowHeads(work.rows.first_head, self.pack.group, lambda: lax.div(self._row_numbers(), stride))
        return TileOptions(self.card, self.call, work.queries, work.rows.kv_head, heads)

    def _positions(self, queries: QueryTile) -> PerRow:
        """The position of each row's query, or one scalar where that says as much: see `RowHeads.of_row`."""
        unused = self.call.mask.hides_nothing and self.call.params.slopes is None
        if unused or self.pack.tokens == 1:
            return queries.position
        return self.pack.positions(queries, self._row_numbers())

    def _row_numbers(self) -> PerRow:
        return wg.row_numbers() + self.number * wg.ROWS


# The softmax so far, the weighted values before the latest tile, and that tile's weights.
type Carry = tuple[Softmax, Fragment, Fragment]


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """A consumer's pass over at least one KV tile, in the pipelines' steps.

    The tensor cores work while the softmax runs. Within a warpgroup, a tile's softmax overlaps the previous
    tile's product with V. Between the two, one issues its products while the other is in its softmax.
    """

    card: Target
    tiles: KVTiles
    first_step: Index  # for the first of `tiles`
    k: KVPipeline
    v: KVPipeline
    ping_pong: PingPongBarrier
    overlap: bool

    @property
    def last_step(self) -> Index:
        return self.first_step + self.tiles.count - 1

    def first_key(self, step: Index) -> Index:
        return (self.tiles.start + (step - self.first_step)) * self.k.block_kv

    def run(self, rows: QueryRows) -> tuple[Softmax, Fragment]:
        return pl.run_scoped(functools.partial(self._run, rows), self._accumulator())

    def skip(self) -> None:
        """Keeps the pipelines and the ping-pong going, for a consumer that has no rows."""

        @pl.loop(self.first_step, self.last_step + 1)
        def _(step: Index) -> None:
            self.ping_pong.take()
            self.ping_pong.give()
            self.k.skip(step)
            pl.when(step > self.first_step)(lambda: self.v.skip(step - 1))

        self.v.skip(self.last_step)

    def _accumulator(self) -> plgpu.ACC:
        return plgpu.ACC((wg.ROWS, self.v.pool.width))

    def _run(self, rows: QueryRows, acc_ref: AccRef) -> tuple[Softmax, Fragment]:
        carry, next_tile = self._first_tile(rows, acc_ref), functools.partial(self._next_tile, rows, acc_ref)
        softmax, acc = self._last_pv(self._fold(next_tile, self.first_step + 1, rows.mask, carry))
        return softmax.summed(rows.scale, acc)

    def _fold(self, body: Callable[..., Carry], step: Index, mask: Mask, carry: Carry) -> Carry:
        """Calls `body(step, carry, on_edge=...)` from this step to the last."""
        on_edge, inside = (functools.partial(body, on_edge=edge) for edge in (True, False))
        # The last tile counts as an edge, so that the unmasked loop need not ask whether another follows.
        inner_start, inner_stop = (
            jnp.minimum(self.first_step + (tile - self.tiles.start), self.last_step)
            for tile in (self.tiles.inner_start, self.tiles.inner_stop)
        )

        def both_loops(first: Index, edge: Index, stop: Index, carry: Carry) -> Carry:
            carry = lax.fori_loop(first, edge, inside, carry)
            return lax.fori_loop(jnp.maximum(first, edge), stop, on_edge, carry)

        def windowed(turn: Index, carry: Carry) -> Carry:
            """The window's first edge, and then the rest. A second copy of the masked loop would spill."""
            first_edge = step, step, inner_start
            rest = jnp.maximum(step, inner_start), inner_stop, self.last_step + 1
            first, edge, stop = (
                jnp.where(turn == 0, *either) for either in zip(first_edge, rest, strict=True)
            )
            return both_loops(first, edge, stop, carry)

        if not mask.hides_earlier_keys:
            return both_loops(step, inner_stop, self.last_step + 1, carry)
        return lax.fori_loop((inner_start <= step).astype(jnp.int32), jnp.int32(2), windowed, carry)

    def _first_tile(self, rows: QueryRows, acc_ref: AccRef) -> Carry:
        step = self.first_step
        self.k.wait(step)
        # Eight sums a row are two a thread, so the loop needs no shuffles for them.
        softmax = Softmax(wg.zero_column() + rows.scale.floor, wg.zeros(8))
        acc = plgpu.layout_cast(acc_ref[...], wg.MATRIX)
        softmax, weights, _ = self._softmax(rows, softmax, self._qk(rows, step), step, on_edge=True)
        return softmax, acc, weights.astype(rows.q.dtype)

    def _next_tile(
        self, rows: QueryRows, acc_ref: AccRef, step: Index, carry: Carry, *, on_edge: bool
    ) -> Carry:
        softmax, acc, last_weights = carry

        def multiply(acc_ref: AccRef) -> Carry:
            complete = self._start_from(acc_ref, acc)
            qk = self._qk(rows, step, behind=lambda: self._issue_pv(acc_ref, last_weights, step - 1))
            update = functools.partial(self._softmax, rows, softmax, qk, step, on_edge=on_edge)
            if self.overlap:
                (new_softmax, weights, alpha), product = update(), _release_after(self.v, step - 1, acc_ref)
            else:
                product, (new_softmax, weights, alpha) = _release_after(self.v, step - 1, acc_ref), update()
            return new_softmax, complete(product) * by_row(alpha, acc), weights.astype(rows.q.dtype)

        return pl.run_scoped(multiply, self._accumulator()) if self.card.interpret else multiply(acc_ref)

    def _last_pv(self, carry: Carry) -> tuple[Softmax, Fragment]:
        softmax, acc, weights = carry

        def add(acc_ref: AccRef) -> None:
            self._issue_pv(acc_ref, weights, self.last_step)
            _release_after(self.v, self.last_step, acc_ref)

        return softmax, pl.run_state(add)(plgpu.ACC.init(acc))

    def _start_from(self, acc_ref: AccRef, acc: Fragment) -> Callable[[Fragment], Fragment]:
        """Starts a zeroed accumulator from `acc`, and returns what completes the value read from it.

        The interpreter cannot assign to an accumulator, so there `acc` is added at the end.
        """
        if self.card.interpret:
            return lambda product: product + acc
        acc_ref[...] = acc
        return lambda product: product

    def _softmax(
        self, rows: QueryRows, softmax: Softmax, qk: Fragment, step: Index, *, on_edge: bool
    ) -> tuple[Softmax, Fragment, PerRow]:
        softmax, weights, alpha = softmax.update(
            rows.scores(qk, self.first_key(step), on_edge=on_edge), rows.scale
        )
        # Waiting for the next keys here keeps ptxas from hoisting the wait for V's product above the softmax.
        pl.when(step < self.last_step if on_edge else True)(lambda: self.k.wait_after(step))
        return softmax, weights, alpha

    def _qk(self, rows: QueryRows, step: Index, behind: Callable[[], None] | None = None) -> Fragment:
        """[rows, block_kv] products with K. `behind` issues one more `wgmma`, which is left running."""

        def multiply(qk_ref: AccRef) -> Fragment:
            plgpu.wgmma(qk_ref, wg.unhoisted(rows.q, step), self.k.tile(step).transpose((1, 0)))
            if behind:
                behind()
            self.ping_pong.give()
            return _release_after(self.k, step, qk_ref, in_flight=1 if behind else 0)

        # With a wait or a fence between zeroing the scores and their wgmma, ptxas keeps 64 needless moves.
        self.ping_pong.take()
        return pl.run_scoped(multiply, plgpu.ACC((wg.ROWS, self.k.block_kv)))

    def _issue_pv(self, acc_ref: AccRef, weights: Fragment, step: Index) -> None:
        self.v.wait(step)
        plgpu.wgmma(acc_ref, weights, self.v.tile(step))  # [rows, head_dim]


def _release_after(pipeline: KVPipeline, step: Index, acc_ref: AccRef, *, in_flight: int = 0) -> Fragment:
    """Waits for the `wgmma` that reads this step's tile, frees the stage, and returns the product.

    One operation, so that no stage is freed early. `in_flight` later `wgmma`s may go on.
    """
    product = plgpu.wgmma_accumulator_load(acc_ref, wait_n=in_flight)
    pipeline.release(step)
    return product


@dataclasses.dataclass(frozen=True)
class PingPongBarrier:
    """The right to issue products, passed between two warpgroups that take it equally often.

    A named barrier takes one instruction, where an `mbarrier` also needs its phase worked out.
    """

    enabled: bool
    twins: Barrier | None  # two, for the interpreter, which has no named barriers
    warpgroup: Index

    def open(self) -> None:
        pl.when(self.warpgroup == 1)(self.give)

    def take(self) -> None:
        if self.twins is not None:
            plgpu.barrier_wait(self.twins.at[self.warpgroup])
        elif self.enabled:
            asm(f"bar.sync $0, {_THREADS};", _FIRST_BARRIER + self.warpgroup)

    def give(self) -> None:
        if self.twins is not None:
            plgpu.barrier_arrive(self.twins.at[1 - self.warpgroup])
        elif self.enabled:
            asm(f"bar.arrive $0, {_THREADS};", _FIRST_BARRIER + 1 - self.warpgroup)

    def close(self) -> None:
        pl.when(self.warpgroup == 0)(self.take)
