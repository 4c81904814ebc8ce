"""The kernel: one persistent block an SM, with a producer warpgroup and two consumers.

The pipelines run on from one work tile to the next, so the next one's loads overlap this one's epilogue.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.softmax import Softmax
from jax_attn._src.kernels.blocks.epilogue import Output, in_vectors, store_row
from jax_attn._src.kernels.blocks.mask import (
    RowRanges,
    hidden_by_the_selection,
    hidden_by_the_tree,
    query_row,
)
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor, PackedRows
from jax_attn._src.kernels.blocks.scores import QueryRows, RowHeads, TileOptions, negates
from jax_attn._src.kernels.blocks.segments import Segments
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.blocks.split_kv import Partials
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx, registers
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.refs import (
    Fragment,
    GmemRef,
    Index,
    PerRow,
    Predicate,
    SmemRef,
)
from jax_attn._src.kernels.prefill_sm90.config import CONSUMERS, Config, Scratch
from jax_attn._src.kernels.prefill_sm90.kv_pipeline import KVPipeline, Route
from jax_attn._src.kernels.prefill_sm90.mainloop import FIRST_BARRIER, Mainloop, PingPongBarrier
from jax_attn._src.kernels.prefill_sm90.producer import Producer
from jax_attn._src.kernels.prefill_sm90.query_rows import QGather, QLoader, TmaStore, Work
from jax_attn._src.kernels.schedule.persistent import OneWave, Planned, Turns
from jax_attn._src.scheduler.stream_k import UNSPLIT
from jax_attn._src.scheduler.tiles import QueryTile

# The three warpgroups start with 168 registers a thread, and trade within that.
_REGISTERS = 3 * 168


def kernel(
    config: Config,
    consumer: type[Consumer],
    block: Index,
    call: Call,
    scheduler: Planned | OneWave,
    out_ref: GmemRef,
    lse_ref: GmemRef | None,
    partials: Partials | Segments | None,
    scratch: Scratch,
) -> None:
    number, pools, card, pack = lax.axis_index("warpgroup"), call.cache.pools(), config.card, config.pack
    # Neighbouring blocks take the slices of a large group, so they find each other's keys in L2.
    block, own_slice = (
        (div(block, pack.slices), rem(block, pack.slices)) if pack.slices > 1 else (block, None)
    )

    def refine(work: Work) -> Work:
        if own_slice is not None:
            rows = PackedRows.of(
                work.queries, work.rows.kv_head * pack.slices + own_slice, call.group, pack.group
            )
            work = dataclasses.replace(work, rows=rows)
        if isinstance(partials, Segments):
            return work.in_segments(partials, call.mask, config.tuned.block_kv, work.split != UNSPLIT)
        return work

    q = (
        QLoader(call.q, pack, scratch.q_loader, scratch.q.ref)
        if scratch.q_loader
        else QGather(call.q, pack, scratch.q)
    )
    output = TmaStore(out_ref, pack, scratch.output, number) if scratch.output else None
    work = scheduler.find(call, block, scratch.words) if isinstance(scheduler, OneWave) else scheduler
    k = KVPipeline(card, pools[0], config.readers[0], scratch.k)
    v = KVPipeline(card, pools[1], config.readers[1], scratch.v) if scratch.v else k
    shared = call, Turns(work, block, scratch.spoiled, refine), q, k, v
    ping_pong = PingPongBarrier(config.tuned.ping_pong, scratch.ping_pong, number)
    own = consumer(
        *shared, config, number, ping_pong, scratch.q.ref, scratch.words, output, out_ref, lse_ref, partials
    )
    spare = _producer_registers(call, scratch, v)

    def produce() -> None:
        plgpu.set_max_registers(spare, action="decrease")
        Producer(*shared).run()

    def consume() -> None:
        plgpu.set_max_registers((_REGISTERS - spare) // CONSUMERS, action="increase")
        own.run()

    lax.cond(number == CONSUMERS, produce, consume)


def _producer_registers(call: Call, scratch: Scratch, v: KVPipeline) -> int:
    if scratch.k.route == Route.TMA:  # The widest head's consumers need all that such a producer can spare.
        return 40 if scratch.q_loader is None and v.width > 128 else 56
    matrices = v.width // 2 + 3 * v.block_kv // 4  # a consumer's registers for the output, scores and weights
    if matrices > 160 and call.params.slopes is not None:
        return 40
    return 72 if matrices <= 144 else 56


@dataclasses.dataclass(frozen=True)
class Consumer:
    """Of 64 rows of each work tile."""

    call: Call
    turns: Turns
    q: QLoader | QGather
    k: KVPipeline
    v: KVPipeline
    config: Config
    number: Index
    ping_pong: PingPongBarrier
    q_operand: SmemRef
    words: SmemRef
    output: TmaStore | None
    out_ref: GmemRef
    lse_ref: GmemRef | None  # [total_q, q_heads]; in the interpreter [total_q, kv_heads, rows]
    partials: Partials | Segments | None

    def run(self) -> None:
        self.turns.begin(self.number)
        self._gather_q(jnp.int32(0))
        self.ping_pong.open()
        self.turns.fold(self._work_tile, before_meeting=self._flush, unforeseen=self._gather_q)
        self.ping_pong.close()
        self._flush()

    @property
    def card(self) -> Target:
        return self.config.card

    @property
    def pack(self) -> HeadMajor:
        return self.config.pack

    @property
    def first_row(self) -> Index:
        return self.number * wg.ROWS

    def has_queries(self, work: Work) -> Predicate:
        """Whether it multiplies any with K."""
        has_rows = self.first_row < self.pack.group * self.pack.place(work.queries).stride
        return has_rows & (work.tiles.count > 0)

    def parts(self) -> list[tuple[Predicate | bool, slice]]:
        """The columns of the output that a consumer may have, and whether this one does."""
        return [(True, slice(0, self.call.cache.v_head_dim))]

    def attend(self, work: Work, mainloop: Mainloop, fresh: Predicate | bool) -> tuple[Softmax, Fragment]:
        """`fresh` is whether these are the first keys that the work tile's queries meet in this block."""

        def attend() -> tuple[Softmax, Fragment]:
            rows = self.query_rows(work, fresh)
            softmax, acc = mainloop.run(rows)
            return softmax.summed(rows.scale, acc)

        def stand_by() -> tuple[Softmax, Fragment]:
            @pl.when(work.tiles.count > 0)
            def _() -> None:
                if isinstance(self.q, QLoader):
                    pl.when(fresh)(self.q.skip)
                mainloop.skip()

            return Softmax.empty(wg.zero_column()), wg.zeros(self.v.width)

        return lax.cond(self.has_queries(work), attend, stand_by)

    def query_rows(self, work: Work, fresh: Predicate | bool) -> QueryRows:
        options, q = self._options(work), self.q
        unit: PerRow | float = 1.0
        if isinstance(q, QLoader):
            consume = functools.partial(q.consume, self.first_row, options.signed)
            if fresh is True:
                unit = consume()
            else:  # `batch_invariant` keeps q's dtype.
                lax.cond(fresh, lambda: (consume(), None)[1], lambda: None)
        else:
            pl.when(fresh)(lambda: q.wait(self.first_row, negates(self.call, work.rows.kv_head)))
        operand = (
            self.q_operand if self.pack.rows == wg.ROWS else wg.rows_from(self.q_operand, self.first_row)
        )
        narrower = self.v.reader.q_dtype != self.call.q.dtype
        lift = 8 if self.v.is_transposed else 12 * narrower
        rows = options.rows(operand, self._positions(work.queries), lift, unit)
        return self._with_own_masks(work, rows)

    def _with_own_masks(self, work: Work, rows: QueryRows) -> QueryRows:
        meta, queries, keys = self.call.meta, work.queries, self.k.block_kv
        query = functools.partial(query_row, meta, self.call.mask, queries)
        if meta.topk is not None:
            lane, own = rem(ptx.thread(), ptx.LANES), query(jnp.int32(0))
            hidden = functools.partial(hidden_by_the_selection, own, work.rows.kv_head, lane=lane)
            return dataclasses.replace(rows, mask=Mask(), end_key=jnp.int32(meta.selection), hidden=hidden)
        if not meta.has_row_masks:
            return rows
        numbers = (self.first_row + row for row in registers.own_rows(ptx.thread()))
        pair = [
            query(jnp.clip(self.pack.positions(queries, row) - queries.position, 0, queries.tokens - 1))
            for row in numbers
        ]
        first, end = (
            registers.from_words(bounds, jnp.int32, per_row=True)
            for bounds in ([each.first for each in pair], [each.end_index for each in pair])
        )
        rows = dataclasses.replace(rows, mask=RowRanges(first, end))
        if meta.tree is None:
            return rows
        return dataclasses.replace(
            rows, hidden=functools.partial(hidden_by_the_tree, pair, keys=keys, t=rem(ptx.thread(), 4))
        )

    def _flush(self) -> None:
        if self.output:
            self.output.flush()

    def _work_tile(self, turn: Index, first_step: Index) -> Index:
        if isinstance(self.partials, Segments):
            return self._in_segments(self.partials, turn, first_step)
        work = self.turns.work_tile(turn)
        if self.output:
            pl.when(self.partials is None or work.split == UNSPLIT)(self.output.free)
        mainloop = self._mainloop(work, first_step)
        softmax, acc = self._anew(turn).attend(work, mainloop, True)  # QK, mask, softmax and PV, tile by tile
        self._anew(mainloop.last_step + 1)._epilogue(turn, softmax, acc)
        return mainloop.last_step + 1

    def _in_segments(self, segments: Segments, turn: Index, first_step: Index) -> Index:
        def find(step: Index) -> Work:
            work = self.turns.work_tile(turn + (step >> 31))  # as in `_anew`
            return work.segment(segments, work.tiles.start + (step - first_step))

        def one(state: tuple[Index, Predicate]) -> tuple[Index, Predicate]:
            step, work = state[0], find(state[0])
            mainloop = self._mainloop(work, step)
            softmax, acc = self._anew(step).attend(work, mainloop, step == first_step)
            own, work = self._anew(mainloop.last_step + 1), find(step + (mainloop.last_step + 1 >> 31))
            goes_on = work.tiles.stop < work.split.stop
            pl.when(~goes_on)(lambda: own._gather_q(self.turns.foreseen(turn)))
            own._report(turn, work, softmax, acc)
            send = functools.partial(segments.send, own._output(work), tiles=work.tiles, piece=work.split)
            pl.when(work.split.exists)(lambda: own._each_row(work, softmax, acc, send))
            return mainloop.last_step + 1, goes_on

        return lax.while_loop(lambda state: state[1], one, (first_step, jnp.bool_(True)))[0]

    def _mainloop(self, work: Work, first_step: Index) -> Mainloop:
        return Mainloop(
            self.card, work.tiles, first_step, self.k, self.v, self.ping_pong, self.config.tuned.overlap
        )

    def _anew(self, count: Index) -> Consumer:
        """The compiler cannot foresee this 0, so it holds no addresses in registers during the mainloop."""
        number = self.number + (count >> 31)
        return dataclasses.replace(
            self, number=number, output=self.output and dataclasses.replace(self.output, warpgroup=number)
        )

    def _epilogue(self, turn: Index, softmax: Softmax, acc: Fragment) -> None:
        self._gather_q(self.turns.foreseen(turn))
        work = self.turns.work_tile(turn)  # The mainloop has no registers to keep it in.
        self._report(turn, work, softmax, acc)
        if self.partials is None:
            self._store(work, softmax, acc)
        else:
            lax.cond(
                work.split == UNSPLIT,
                *(functools.partial(each, work, softmax, acc) for each in (self._store, self._store_partial)),
            )

    def _gather_q(self, turn: Index) -> None:
        """Starts the copies for that turn, if this block has it and this consumer will need them."""
        if isinstance(q := self.q, QGather):

            @pl.when(self.turns.exists(turn))
            def _() -> None:
                work = self.turns.work_tile(turn)
                pl.when(self.has_queries(work))(lambda: q.start(work, self.first_row))

    def _report(self, turn: Index, work: Work, softmax: Softmax, acc: Fragment) -> None:
        if work.rows.only is not None:
            self.turns.report(self.number, turn, lambda: self._met_a_bad_value(work, softmax, acc))

    def _met_a_bad_value(self, work: Work, softmax: Softmax, acc: Fragment) -> Predicate:
        """As `RowState.met_a_bad_value`, in any of this consumer's rows that hold a query."""
        half, zeros = acc.shape[1] // 2, wg.zero_column()
        probe = jnp.where(softmax.row_sum < jnp.inf, (acc[:, :half] * acc[:, half:]).sum(axis=1), zeros)
        probe = jnp.where(
            self._row_numbers() < self.pack.group * self.pack.place(work.queries).stride, probe, zeros
        )
        if self.card.interpret:
            return ~jnp.isfinite(probe.sum())
        return wg.any_not_finite(probe, FIRST_BARRIER + CONSUMERS + self.number)

    def _store(self, work: Work, softmax: Softmax, acc: Fragment) -> None:
        if self.output is None:
            self._each_row(work, softmax, acc, functools.partial(store_row, self._output(work), None))
            return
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
        """In the order of the whole group's `PackedRows`."""
        partials, rows = self.partials, work.rows
        assert isinstance(partials, Partials)

        def store(row: Index, left: int, state: RowState) -> None:
            own = row + (rows.first_head - rows.kv_head * self.call.group)
            send = functools.partial(partials.store, jnp.int32(0), work.split, own)
            in_vectors(ptx.thread(), rows.has_query(row), left, state, send)

        self._each_row(work, softmax, acc, store)

    def _each_row(
        self, work: Work, softmax: Softmax, acc: Fragment, send: Callable[[Index, int, RowState], None]
    ) -> None:
        """Gives `send` this thread's rows as `PackedRows` counts them, with their first column."""
        softmax = softmax.spoiled(self._options(work).invalid)
        held = registers.words(softmax.row_max), registers.words(softmax.row_sum), registers.by_row(acc)
        own = (self.first_row + row for row in registers.own_rows(ptx.thread()))
        numbers = [self.pack.vector_index(work.rows, row, jnp.int32(0), self.pack.group) for row in own]
        for mine, columns in self.parts():

            @pl.when(mine)
            def _(columns: slice = columns) -> None:
                for row, row_max, row_sum, channels in zip(numbers, *held, strict=True):
                    state = RowState(row_max, row_sum, channels[: (columns.stop - columns.start) // 4])
                    send(jnp.where(row < 0, jnp.int32(MAX_POSITION), row), columns.start, state)

    def _output(self, work: Work) -> Output:
        return Output(self.call.params, self.out_ref, self.lse_ref, work.rows, ptx.thread(), value_unit=1.0)

    def _options(self, work: Work) -> TileOptions:
        stride = self.pack.place(work.queries).stride
        heads = RowHeads(work.rows.first_head, self.pack.group, lambda: lax.div(self._row_numbers(), stride))
        return TileOptions(self.card, self.call, work.queries, work.rows.kv_head, heads)

    def _positions(self, queries: QueryTile) -> PerRow:
        """The position of each row's query, or one scalar where that says as much: see `RowHeads.of_row`."""
        meta = self.call.meta
        unused = (self.call.mask.hides_nothing or meta.has_row_masks) and self.call.params.slopes is None
        if unused or self.pack.tokens == 1:
            return queries.position
        return self.pack.positions(queries, self._row_numbers())

    def _row_numbers(self) -> PerRow:
        return wg.row_numbers() + self.first_row
