"""A block of the `tcgen05` kernels. It takes one work tile, or in decode a range of them.

Each warpgroup has one job. The first one or two take the softmax, a row for each thread, and store the
output. The next gathers keys and values into rings in shared memory. One warp of the last multiplies.

Two blocks may be a pair, whose work tiles differ only in their heads. The first then starts the products of
both, and the two go through the same passes.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.epilogue import Output, store_row
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.kv_tile import KVTile
from jax_attn._src.kernels.blocks.mask import gaps
from jax_attn._src.kernels.blocks.paged_kv import WarpGather
from jax_attn._src.kernels.blocks.scores import RowScores, negates
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.blocks.split_kv import Combine, Partials, SplitInfo
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import cluster, mbarrier, ptx, tensor_memory
from jax_attn._src.kernels.ops.mbarrier import Barriers
from jax_attn._src.kernels.ops.parked import PARKING_BYTES, Parked
from jax_attn._src.kernels.ops.ptx import THREADS, SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate, SmemRef
from jax_attn._src.kernels.ops.tensor_memory import Product, TmemAddress
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.kernels.prefill_sm100 import kv_pipeline
from jax_attn._src.kernels.prefill_sm100.kv_pipeline import Ring
from jax_attn._src.kernels.prefill_sm100.softmax import RowSoftmax
from jax_attn._src.kernels.schedule.combine import combined
from jax_attn._src.kernels.schedule.longest_first import LongestFirst
from jax_attn._src.kernels.schedule.stream_k import StreamK
from jax_attn._src.kernels.schedule.work import Tiling, WorkTile

WARPS = 4  # of a warpgroup
CONTROL_BYTES = PARKING_BYTES + 512  # the parked work tile, tensor memory's address, a vote, and the barriers
_JOBS_BARRIER, _COMBINE_BARRIER = 6, 7  # between those of Mosaic GPU and of `ptx.sync_warps`
_REGISTERS = {"softmax": 200, "gather": 72, "products": 40}  # with two warpgroups for the softmax
_STORED_AT_ONCE = 64  # columns
_OVERHEAD = 5  # KV tiles take as long as a work tile's Q, its output, and filling the pipeline.

type Work = WorkTile[SplitInfo]
type Fetch = Callable[[], Work]  # from shared memory, so that it holds no register in between
type Rings = tuple[tuple[TileLayout, int], ...]  # a tile and the slots: for K, and for V unless it is in K


@dataclasses.dataclass(frozen=True)
class Config:
    """Shared memory holds Q, the rings, the mainloop's own bytes, and `CONTROL_BYTES`."""

    card: Target
    tuned: tuning.Tcgen05
    reader: Reader
    group: int
    q: TileLayout
    softmax_groups: int
    rings: Rings
    own_bytes: int = 0
    blocks: int = 1  # or 2, for a pair
    streams: bool = False  # By stream-K. A block with two warpgroups for the softmax cannot.
    combines: bool = True  # Or else a second launch does.

    @property
    def block_kv(self) -> int:
        return self.rings[0][0].rows

    @property
    def tiling(self) -> Tiling:
        heads = pl.cdiv(self.group, self.blocks)
        return Tiling.of(self.q.rows, heads, self.block_kv, self.tuned.min_tiles_per_split)

    def after(self, rings: int) -> int:
        """The offset of what follows so many rings."""
        return self.q.size + sum(layout.size * slots for layout, slots in self.rings[:rings])

    @property
    def shared_bytes(self) -> int:
        return self.after(len(self.rings)) + self.own_bytes + CONTROL_BYTES


@dataclasses.dataclass(frozen=True)
class Mainloop(abc.ABC):
    """What a kernel adds. `done` counts the block's earlier KV tiles, for the barriers' phases."""

    thread: Thread

    @property
    @abc.abstractmethod
    def barriers(self) -> Sequence[Barriers]: ...

    def each_piece(self, tile: KVTile, turn: Index, visit: Callable[[KVTile], None]) -> None:
        """In a gathering thread: what the block holds of this turn's tile."""
        visit(tile)

    @abc.abstractmethod
    def prepare_q(self, tmem: TmemAddress) -> None:
        """In a softmax thread, whose copies of Q have landed."""

    @abc.abstractmethod
    def multiply(self, tmem: TmemAddress, work: Work, done: Index) -> None:
        """In the products' warp."""

    @abc.abstractmethod
    def attend(self, tmem: TmemAddress, work: Fetch, done: Index) -> Predicate:
        """In a softmax thread. It ends with `Thread.store`, and returns what that does."""


def run(
    call: Call, config: Config, mainloop: Callable[[Thread], Mainloop], name: str
) -> tuple[Array, Array | None, Cache]:
    tiling, sms = config.tiling, config.card.num_sms
    scheduler = (
        StreamK.plan(call, tiling, sms, config.blocks, _OVERHEAD)
        if config.streams
        else LongestFirst.plan(call, tiling, sms, call.meta.batch, config.blocks)
    )

    def kernel(
        block: Index, call: Call, out: GmemRef, lse: GmemRef | None, partials: Partials | None, smem: SmemRef
    ) -> None:
        index = ptx.thread()
        warp = ptx.shuffle(div(index, ptx.LANES), jnp.int32(0))  # ptxas then knows that the lanes agree.
        thread = Thread(call, config, out, lse, partials, ptx.shared_address(smem), index, warp)
        sequences = Sequences.checked(call.meta, call.q.shape[0], thread.lane)
        place = call, sequences, block, thread.lane
        if isinstance(scheduler, StreamK):
            thread.run_each(mainloop, functools.partial(scheduler.for_each, *place))
        else:
            scheduler.for_own(*place, functools.partial(thread.run_one, mainloop(thread)))

    partials = scheduler.declare_partials(call)
    if partials and not config.combines:
        _, rows, channels = partials.accs.shape
        usual_splits = call.num_splits or pl.cdiv(sms, config.blocks * call.meta.batch)
        partials = Partials.declare_for_later(len(partials), usual_splits, rows, channels)
    out, lse, partials = config.card.launch(
        kernel,
        name=name,
        blocks=scheduler.blocks,
        cluster=config.blocks,
        warpgroups=config.softmax_groups + 2,
        out_type=(*Output.declare(call), partials),
        scratch=ptx.raw_buffer(config.shared_bytes),
    )(call)
    if partials and not config.combines:
        out, lse = combined(
            call, config.card, scheduler, partials, (out, lse), kv_tile.unit(call, config.reader)
        )
    return out, lse, call.cache


class _Done(NamedTuple):
    work_tiles: Index
    kv_tiles: Index


@dataclasses.dataclass(frozen=True)
class Thread:
    call: Call
    config: Config
    out_ref: GmemRef
    lse_ref: GmemRef | None
    partials: Partials | None
    smem: SmemAddress
    index: Index
    warp: Index

    def run_one(self, mainloop: Mainloop, work: Work) -> None:
        self._start_q(work)
        self._prepare(mainloop)
        self._attend(mainloop, work, _Done(jnp.int32(0), jnp.int32(0)), last=True)

    def run_each(
        self,
        mainloop: Callable[[Thread], Mainloop],
        for_each: Callable[[Callable[[Work, _Done], _Done], _Done], _Done],
    ) -> None:
        def attend(work: Work, done: _Done) -> _Done:
            own = dataclasses.replace(self, index=ptx.unforeseen(self.index))
            own._start_q(work)
            return _Done(done.work_tiles + 1, own._attend(mainloop(own), work, done, last=False))

        self._prepare(mainloop(self))
        for_each(attend, _Done(jnp.int32(0), jnp.int32(0)))
        self._meet()  # There may have been none.
        self._free()

    # For the mainloop.

    @property
    def lane(self) -> Index:
        return rem(self.index, ptx.LANES)

    @property
    def rank(self) -> Index:
        """In a pair."""
        return cluster.rank()

    @property
    def own_bytes(self) -> SmemAddress:
        return self.smem + self.config.after(len(self.config.rings))

    @property
    def rings(self) -> list[Ring]:
        rings, first = [], 1
        for number, (layout, slots) in enumerate(self.config.rings):
            filled, read = self._barriers(first, slots, THREADS), self._barriers(first + slots, slots, 1)
            relayed = dataclasses.replace(self._barriers(first + 2 * slots, slots, 1), in_first_block=True)
            address = self.smem + self.config.after(number)
            rings.append(Ring(layout, address, filled, read, relayed if self.config.blocks > 1 else None))
            first += (1 + self.config.blocks) * slots
        return rings

    def barriers(self, first: Index | int, count: int, arrivals: int) -> Barriers:
        """The mainloop's, from its `first` on."""
        of_rings = (1 + self.config.blocks) * sum(slots for _, slots in self.config.rings)
        return self._barriers(first + 1 + of_rings, count, arrivals)

    def for_the_products(self, barriers: Barriers) -> Barriers:
        """That warp alone waits for them, so in a pair both blocks arrive at the first's."""
        blocks = self.config.blocks
        return dataclasses.replace(barriers, arrivals=blocks * barriers.arrivals, in_first_block=blocks > 1)

    def commit(self, barriers: Barriers, turn: Index) -> None:
        """Arrives in each block when the products so far are complete."""
        tensor_memory.commit(barriers.at(turn), self.config.blocks)

    def product(self, rows: int, columns: int, signed_for: Work | None = None) -> Product:
        """The scores get the gain's sign from their product."""
        negated = signed_for is not None and negates(self.call, signed_for.rows.kv_head)
        return Product(rows, columns, self.config.reader.q_dtype, negated, self.config.blocks)

    def row(self, work: Work, row: Index, output: TmemAddress, columns: int) -> tuple[RowScores, RowSoftmax]:
        scores = RowScores.of(self.call, work.rows, row, self._unit)
        return scores, RowSoftmax(
            scores.scale, self.config.tuned, self.config.reader.q_dtype, output, columns
        )

    def wait_for_output(self, softmax: RowSoftmax, work: Work, done: Index) -> None:
        last = done + work.tiles.count - 1
        lax.cond(last >= done, lambda: self.rings[-1].wait_for_products(last), softmax.clear_output)

    def store(
        self, work: Work, first_row: Index, state: RowState, output: TmemAddress, channels: int, left: Index
    ) -> Predicate:
        """The warp's 32 rows, whose columns from `output` on are so many `channels` from `left` on.

        `state` is `Statistics.state` of this lane's row. Returns whether a row met a bad value.
        """
        state = state.spoiled(work.queries.invalid != 0)

        def sixteen(top: Index, at: Index, width: int, spoiled: Predicate) -> Predicate:
            loaded = tensor_memory.load_rows(output + top * tensor_memory.LANE + at, _STORED_AT_ONCE)
            for below, acc in zip((0, 8), loaded, strict=True):
                row = top + div(self.lane, 4) + below
                row_max, row_sum, undo = (
                    ptx.shuffle(x, row) for x in (state.row_max, state.row_sum, *state.acc)
                )
                own = RowState(row_max, row_sum, [x * undo for x in acc[: width // 4]])
                store_row(self._output(work), self._combine(work), first_row + row, left + at, own)
                spoiled |= own.met_a_bad_value
            return spoiled

        whole, rest = divmod(channels, _STORED_AT_ONCE)
        spoiled = jnp.bool_(False)
        for start, count, width in (0, whole, _STORED_AT_ONCE), (whole, int(rest > 0), rest):

            def step(i: Index, spoiled: Predicate, width: int = width) -> Predicate:
                return sixteen(16 * rem(i, 2), div(i, 2) * _STORED_AT_ONCE, width, spoiled)

            if count:
                spoiled = lax.fori_loop(jnp.int32(2 * start), jnp.int32(2 * (start + count)), step, spoiled)
        return spoiled

    # The jobs.

    def _start_q(self, work: Work) -> None:
        config, threads = self.config, self.config.softmax_groups * THREADS
        pl.when(self.warp < threads // ptx.LANES)(
            lambda: work.rows.start_copies(self.call.q, config.q, self.smem, self.index, threads)
        )

    def _prepare(self, mainloop: Mainloop) -> None:
        """A pair's allocation needs both blocks to have started. Mosaic GPU's prologue waits for that."""
        of_rings = (each for ring in self.rings for each in ring.barriers)
        every = [self._q_is_ready, *of_rings, *mainloop.barriers]

        def initialise() -> None:
            for barriers in every:
                barriers.initialise()
            mbarrier.fence_initialisation()

        @pl.when(self._multiplies)
        def _() -> None:
            tensor_memory.allocate(self._control + PARKING_BYTES, self.config.blocks)
            pl.when(self.lane == 0)(initialise)

    def _free(self) -> None:
        pl.when(self._multiplies)(lambda: tensor_memory.free(self._tmem(), self.config.blocks))

    def _attend(self, mainloop: Mainloop, work: Work, done: _Done, *, last: bool) -> Index:
        """Returns the KV tiles that are then done. The jobs need not join again after the `last`."""
        config, groups, warp = self.config, self.config.softmax_groups, self.warp
        if config.combines and (combine := self._combine(work)):
            combine.prepare()
        work = work.checked(self.call, config.block_kv, self.index, (groups + 2) * WARPS)
        parked = Parked.store(work, self._control, self.index)
        self._meet()

        def job(name: str, body: Callable[[Mainloop, Parked[Work], _Done], Index]) -> Callable[[], Index]:
            def start() -> Index:
                if groups > 1:
                    count = _REGISTERS[name]
                    plgpu.set_max_registers(count, action="increase" if name == "softmax" else "decrease")
                kv_tiles = body(mainloop, parked, done)
                if last and name == "products":
                    self._free()
                return kv_tiles

            return start

        others = job("gather", self._gather), job("products", self._products)
        return lax.cond(
            warp < groups * WARPS,
            job("softmax", self._softmax),
            lambda: lax.cond(warp < (groups + 1) * WARPS, *others),
        )

    def _each_pass(
        self, parked: Parked[Work], done: _Done, body: Callable[[Fetch, Index], Predicate | None]
    ) -> Index:
        """One for all the tokens, and if that is spoiled one for each. The whole block meets after each."""

        def one_pass(token: Index | None, done: Index) -> tuple[Index, Index]:
            def fetch() -> Work:
                return parked.load() if token is None else parked.load().only(token)

            spoiled, following = body(fetch, done), jnp.int32(-1)
            if token is None:
                self._meet()
            else:
                spoiled = self._meet_and_tell(jnp.bool_(False) if spoiled is None else spoiled)
                following = fetch().token_after(self.call, spoiled, self._all_jobs)
            return following, done + fetch().tiles.count

        if not self.call.hides_within_a_sequence:
            return one_pass(None, done.kv_tiles)[1]

        def again(state: tuple[Predicate, Index, Index]) -> tuple[Predicate, Index, Index]:
            token, done = one_pass(*state[1:])
            return token >= 0, token, done

        return lax.while_loop(lambda state: state[0], again, (jnp.bool_(True), jnp.int32(-1), done.kv_tiles))[
            2
        ]

    def _softmax(self, mainloop: Mainloop, parked: Parked[Work], done: _Done) -> Index:
        tmem = tensor_memory.of_warp(self._tmem(), self.warp)
        ptx.wait_for_copies(in_flight=0)
        mainloop.prepare_q(tmem)
        ptx.fence_for_wgmma()
        self._q_is_ready.arrive(done.work_tiles)
        kv_tiles = self._each_pass(parked, done, functools.partial(mainloop.attend, tmem))
        if self.config.combines and (combine := self._combine(work := parked.load())):
            output, part = self._output(work), (div(self.warp, WARPS), self.config.softmax_groups)
            combine.run(functools.partial(output.each_vector, part=part), output.store)
        return kv_tiles

    def _products(self, mainloop: Mainloop, parked: Parked[Work], done: _Done) -> Index:
        def multiply(work: Work, first: Index) -> None:
            self._q_is_ready.wait(done.work_tiles)
            tensor_memory.acquire()
            mainloop.multiply(self._tmem(), work, first)

        def relay(work: Work, first: Index) -> None:
            (ring,) = self.rings
            pl.when(self.lane == 0)(lambda: pl.loop(first, first + work.tiles.count)(ring.relay))

        def one_pass(work: Fetch, first: Index) -> None:
            @pl.when(self._multiplies)
            def _() -> None:
                if self.config.blocks == 1:
                    multiply(work(), first)
                else:
                    lax.cond(self.rank == 0, lambda: multiply(work(), first), lambda: relay(work(), first))
                    ptx.sync_warp()

        return self._each_pass(parked, done, one_pass)

    def _gather(self, mainloop: Mainloop, parked: Parked[Work], done: _Done) -> Index:
        call, config, rows = self.call, self.config, self.config.block_kv // WARPS

        def one_pass(fetch: Fetch, first: Index) -> None:
            work = fetch()
            keys = work.queries.table_start, work.rows.kv_head, *work.key_range(call, config.block_kv)
            first_row, in_a_gap = rem(self.warp, WARPS) * rows, gaps(call.meta, call.mask, work.readers(call))
            gather = WarpGather(call.meta, call.cache, *keys, first_row, rows, self.lane, in_a_gap)
            kv_pipeline.fill(self.rings, gather, config.reader, mainloop.each_piece, work.tiles, first)

        return self._each_pass(parked, done, one_pass)

    def _meet(self) -> None:
        """Of the block, or of the pair."""
        tensor_memory.release()
        if self.config.blocks == 1:
            ptx.sync_block(self._all_jobs)
        else:
            cluster.sync()
        tensor_memory.acquire()

    def _meet_and_tell(self, holds: Predicate) -> Predicate:
        """In a pair, the result also holds if `holds` does for a thread of the other block."""
        if self.config.blocks == 1:
            self._meet()
            return holds
        vote, own = self._control + PARKING_BYTES + 4, ptx.any_thread(holds, self._all_jobs).astype(jnp.int32)
        pl.when(self.index == 0)(lambda: cluster.store(cluster.in_block(self.rank ^ 1, vote), own))
        self._meet()
        return holds | (ptx.load(vote, 1, jnp.int32)[0] != 0)

    @property
    def _multiplies(self) -> Predicate:
        return self.warp == (self.config.softmax_groups + 1) * WARPS

    @property
    def _all_jobs(self) -> ptx.Meeting:
        return _JOBS_BARRIER, (self.config.softmax_groups + 2) * THREADS

    @property
    def _control(self) -> SmemAddress:
        return self.own_bytes + self.config.own_bytes

    def _tmem(self) -> TmemAddress:
        return ptx.load(self._control, 1, jnp.int32, PARKING_BYTES)[0]

    def _barriers(self, first: Index | int, count: int, arrivals: int) -> Barriers:
        return Barriers(self._control + PARKING_BYTES + (first + 1) * mbarrier.BYTES, count, arrivals)

    @property
    def _q_is_ready(self) -> Barriers:
        return self.for_the_products(self._barriers(0, 1, self.config.softmax_groups * THREADS))

    @property
    def _unit(self) -> float:
        return kv_tile.unit(self.call, self.config.reader)

    def _output(self, work: Work) -> Output:
        return Output(
            self.call.params, self.out_ref, self.lse_ref, work.rows, rem(self.index, THREADS), self._unit
        )

    def _combine(self, work: Work) -> Combine | None:
        softmax_warps = _COMBINE_BARRIER, self.config.softmax_groups * THREADS
        return Combine(self.partials, work.split, self.index, softmax_warps) if self.partials else None
