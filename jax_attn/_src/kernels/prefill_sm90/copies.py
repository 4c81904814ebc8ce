"""How K and V, the queries and the outputs move between global and shared memory in Hopper's prefill."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor
from jax_attn._src.kernels.blocks.paged_kv import EachSegment, PagedKV, Segment, TmaSegments, WarpGather
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.jax_private.primitives import Pointer, wait_for_phase
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.ptx import THREADS, SmemAddress
from jax_attn._src.kernels.ops.refs import Barrier, Fragment, GmemRef, Index, Predicate, SmemRef
from jax_attn._src.kernels.ops.tiles import CHUNK, LINE
from jax_attn._src.kernels.schedule.work import WorkTile
from jax_attn._src.scheduler.tiles import KVTiles

_WARPS = THREADS // ptx.LANES
_LANDING_STAGES = 2
_WORDS_AT_ONCE = 16  # that a thread of the producer loads before it converts them: it has few registers

type Work = WorkTile[Index]


class Route(enum.Enum):
    """Of K and V to where the tensor cores read them."""

    TMA = enum.auto()
    GATHER = enum.auto()  # with `cp.async`, from pages that are no multiple of 8
    REGISTERS = enum.auto()  # by TMA to a landing buffer, and from there through the producer's registers

    @staticmethod
    def of(cache: Cache, reader: Reader, tuned: tuning.Prefill, card: Target) -> Route:
        if reader.converts:
            return Route.REGISTERS
        if cache.page_size % 8 == 0:
            return Route.TMA
        # A warp needs a lane for each of its rows, and enough rows for all its lanes to copy.
        rows, line = (
            tuned.block_kv // _WARPS,
            2 * wg.operand_line(tuned.block_kv, cache.head_dim, cache.dtype),
        )
        gathers = rows <= ptx.LANES and rows * line % (ptx.LANES * CHUNK) == 0 and tuned.stages > 1
        return Route.GATHER if gathers and not card.interpret else Route.REGISTERS


class KVScratch(NamedTuple):
    tiles: wg.Swizzled  # [stages, block_kv, columns]
    full: Barrier  # one a stage, and a spare one
    empty: Barrier  # one a stage, with one arrival for each consumer
    landing: tuple[SmemRef, Barrier] | None

    @classmethod
    def declare(
        cls, cache: Cache, tuned: tuning.Prefill, dtype: DTypeLike, route: Route, consumers: int
    ) -> KVScratch:
        tile, rows = (tuned.block_kv, cache.head_dim), TmaSegments.rows(cache, tuned.block_kv)
        copies, landing = tuned.block_kv // rows, None
        if route == Route.REGISTERS:
            buffer = wg.plain_buffer((_LANDING_STAGES, *tile), cache.dtype, row_by_row=rows == 1)
            landing = buffer, wg.barrier(arrivals=copies, count=_LANDING_STAGES)
        return cls(
            wg.Swizzled.declare((tuned.stages, *tile), dtype, wg.operand_line(*tile, dtype)),
            wg.barrier(arrivals=copies if route == Route.TMA else 1, count=tuned.stages + 1),
            wg.barrier(arrivals=consumers, count=tuned.stages),
            landing,
        )


@dataclasses.dataclass(frozen=True)
class KVPipeline:
    """Of K or V. A step counts the tiles that a block has loaded, and step s lies in stage s mod stages."""

    card: Target
    pool: Pool
    reader: Reader
    scratch: KVScratch

    @property
    def stages(self) -> int:
        return self.scratch.tiles.ref.shape[0]

    @property
    def block_kv(self) -> int:
        return self.scratch.tiles.ref.shape[1]

    def tile(self, step: Index) -> SmemRef:
        return self.scratch.tiles.ref.at[rem(step, self.stages)]

    # The consumers' side.

    def wait(self, step: Index) -> None:
        if self.card.interpret:
            plgpu.barrier_wait(self._full(step))
        else:
            wait_for_phase(self.scratch.full, rem(step, self.stages), div(step, self.stages))

    def wait_after(self, step: Index) -> None:
        """For the next step. With two stages its phase follows from the one that V's wait has worked out."""
        if self.card.interpret or self.stages != 2:
            self.wait(step + 1)
        else:
            wait_for_phase(self.scratch.full, rem(step + 1, 2), ~((step - 1) >> 1))

    def release(self, step: Index) -> None:
        """Once nothing reads this step's tile any more."""
        plgpu.barrier_arrive(self._empty(step))

    def skip(self, step: Index) -> None:
        """Frees the stage for a consumer that has no use for this step's tile."""
        self.wait(step)
        self.release(step)

    # The producer's side.

    def produce(self, step: Index, keys: TmaSegments, tile: Index, tiles: KVTiles, *, clear: bool) -> None:
        """With `clear`, the consumers find zeros in the rows outside `keys`: 0 * NaN is NaN."""
        first, end = keys.first_key - tile * self.block_kv, keys.end_key - tile * self.block_kv
        if self.scratch.landing is not None:
            self._through_registers(step, keys, tile, tiles, first, end)
            return
        segments = keys.of(tile)
        self._acquire(step)
        if not clear:
            self._copy(segments, self.tile(step), self._full(step))
            return
        # A tile to be cleared lands on the spare barrier, which the consumers do not watch.
        partly_seen = (first > 0) | (end < self.block_kv)
        barrier = self.scratch.full.at[jnp.where(partly_seen, jnp.int32(self.stages), rem(step, self.stages))]
        self._copy(segments, self.tile(step), barrier)

        @pl.when(partly_seen)
        def _() -> None:
            plgpu.barrier_wait(barrier)
            self._clear(step, first, end)
            wg.fence()
            for _ in range(keys.count):
                plgpu.barrier_arrive(self._full(step))

    def start_gather(self, step: Index, keys: PagedKV, tile: Index, wanted: Predicate) -> None:
        """One group of copies, which is empty unless `wanted`. A row that nobody sees becomes zeros."""

        @pl.when(wanted)
        def _() -> None:
            thread, rows = ptx.thread(), self.block_kv // _WARPS
            first_row, lane = rem(div(thread, ptx.LANES), _WARPS) * rows, rem(thread, ptx.LANES)
            gather = WarpGather(**vars(keys), first_row=first_row, rows=rows, lane=lane)
            lookup = gather.look_up(tile * self.block_kv)
            self._acquire(step)
            gather.copy(lookup, (self.pool, self.scratch.tiles.layout, self._address(step)))

        ptx.commit_copies()

    def hand_over(self, step: Index, wanted: Predicate, *, in_flight: int) -> None:
        """A gathered tile. `in_flight` later groups of copies may go on."""

        @pl.when(wanted)
        def _() -> None:
            ptx.wait_for_copies(in_flight=in_flight)
            wg.fence()  # `wgmma` reads through another proxy, and the arrival is for all four warps.
            plgpu.barrier_arrive(self._full(step))

    def drain(self, steps: Index) -> None:
        """Waits for the last releases: every arrival must be waited for before the kernel ends."""
        pl.loop(jnp.maximum(steps - self.stages, 0), steps)(
            lambda step: plgpu.barrier_wait(self._empty(step))
        )

    def _copy(self, segments: EachSegment, tile: SmemRef, barrier: Barrier) -> None:
        def copy(segment: Segment) -> None:
            plgpu.copy_gmem_to_smem(segment.ref(self.pool), tile.at[segment.rows, : self.pool.width], barrier)

        segments(copy)

    def _through_registers(
        self, step: Index, keys: TmaSegments, tile: Index, tiles: KVTiles, first: Index, end: Index
    ) -> None:
        assert self.scratch.landing is not None
        landing, landed = self.scratch.landing

        # The next tile lands while this one is converted. A split's first has had no such start.
        @pl.loop((tile > tiles.start).astype(jnp.int32), jnp.minimum(tiles.stop - tile, _LANDING_STAGES))
        def _(ahead: Index) -> None:
            stage = rem(step + ahead, _LANDING_STAGES)
            self._copy(keys.of(tile + ahead), landing.at[stage], landed.at[stage])

        stage = rem(step, _LANDING_STAGES)
        plgpu.barrier_wait(landed.at[stage])
        self._acquire(step)
        if self.card.interpret:
            self._move_interpreted(landing.at[stage], step, first, end)
        else:
            pitch = landing.shape[-1] * landing.dtype.itemsize
            source = wg.plain_address(landing, self.pool.width) + stage * (self.block_kv * pitch)
            self._move(source, pitch, step, first, end)
        wg.fence()
        plgpu.barrier_arrive(self._full(step))

    def _move(self, source: SmemAddress, pitch: int, step: Index, first: Index, end: Index) -> None:
        """A thread takes 8 channels of each line of its rows. Unseen rows become zeros."""
        layout, (own_row, chunk) = self.scratch.tiles.layout, self._own_chunk()
        words, down = 2 * self.reader.dtype.itemsize, THREADS // layout.chunks
        source_line = 4 * words * layout.chunks
        # Rows that would meet in the banks take their lines in different orders.
        together = LINE // source_line
        twist = rem(own_row, together) if pitch % LINE == layout.lines % together == 0 else jnp.int32(0)
        source += own_row * pitch + chunk * (4 * words)
        target = self._address(step) + layout.offset(own_row, chunk)

        def move(pieces: list[tuple[int, int]]) -> None:
            loaded = [
                ptx.load(source + (twist ^ line) * source_line, words, jnp.int32, top * pitch)
                for top, line in pieces
            ]
            for (top, line), held in zip(pieces, loaded, strict=True):
                seen = (own_row >= first - top) & (own_row < end - top)
                pairs = self.reader.widened([jnp.where(seen, word, jnp.int32(0)) for word in held])
                ptx.store(
                    target + (twist ^ line) * layout.line_stride, pairs, top * layout.lines * layout.line
                )

        whole, at_once = self.block_kv // down * down, _WORDS_AT_ONCE // words
        pieces = [(top, line) for top in range(0, whole, down) for line in range(layout.lines)]
        for at in range(0, len(pieces), at_once):
            move(pieces[at : at + at_once])
        for line in range(layout.lines if whole < self.block_kv else 0):
            pl.when(own_row < self.block_kv - whole)(functools.partial(move, [(whole, line)]))

    def _clear(self, step: Index, first: Index, end: Index) -> None:
        if self.card.interpret:
            self._move_interpreted(self.tile(step), step, first, end)
            return
        layout, (own_row, chunk) = self.scratch.tiles.layout, self._own_chunk()
        down, tile = THREADS // layout.chunks, self._address(step)

        @pl.loop(0, pl.cdiv(self.block_kv, down))
        def _(turn: Index) -> None:
            row = turn * down + own_row

            @pl.when((row < self.block_kv) & ((row < first) | (row >= end)))
            def _() -> None:
                for line in range(layout.lines):
                    ptx.store(tile + layout.offset(row, chunk), [jnp.int32(0)] * 4, line * layout.line_stride)

    def _move_interpreted(self, source: SmemRef, step: Index, first: Index, end: Index) -> None:
        held = source[:, : self.pool.width].astype(jnp.float32)
        row = lax.broadcasted_iota(jnp.int32, held.shape, 0)
        self.tile(step)[...] = jnp.where((row >= first) & (row < end), held, 0).astype(self.reader.q_dtype)

    def _own_chunk(self) -> tuple[Index, Index]:
        thread, chunks = rem(ptx.unforeseen(ptx.thread()), THREADS), self.scratch.tiles.layout.chunks
        return div(thread, chunks), rem(thread, chunks)

    def _address(self, step: Index) -> SmemAddress:
        return self.scratch.tiles.address() + rem(step, self.stages) * self.scratch.tiles.layout.size

    def _acquire(self, step: Index) -> None:
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self._empty(step)))

    def _full(self, step: Index) -> Barrier:
        return self.scratch.full.at[rem(step, self.stages)]

    def _empty(self, step: Index) -> Barrier:
        return self.scratch.empty.at[rem(step, self.stages)]


class Panels(NamedTuple):
    """Where a ragged, GQA-packed tile meets TMA, which makes one copy for each head and panel."""

    ref: SmemRef  # [panels, rows, columns]
    full: Barrier
    empty: Barrier

    @classmethod
    def declare_for_q(cls, columns: int, dtype: DTypeLike, pack: HeadMajor) -> Panels:
        ref = wg.panel_buffer(pack.rows, columns, dtype)
        return cls(
            ref, wg.barrier(arrivals=pack.group * ref.shape[0]), wg.barrier(arrivals=pack.rows // wg.ROWS)
        )

    @classmethod
    def declare_for_output(cls, columns: int, dtype: DTypeLike, pack: HeadMajor, at_most: int) -> Panels:
        """A wider output goes through in several passes."""
        ref = wg.panel_buffer(pack.rows, columns, dtype, at_most=at_most)
        return cls(ref, wg.barrier(arrivals=pack.rows // wg.ROWS), wg.barrier())


@dataclasses.dataclass(frozen=True)
class QLoader:
    """The producer loads a tile while the consumers still work on the one before."""

    q_ref: GmemRef  # [total_q, q_heads, head_dim]
    pack: HeadMajor
    scratch: Panels
    operand: SmemRef  # the same rows as the tensor cores read them

    def produce(self, work: Work) -> None:
        """Needs the buffer to be free: new, or after `acquire`."""
        place = self.pack.place(work.queries)

        def copy(stride: int, head: Index) -> None:
            q_rows, rows = pl.ds(work.queries.first_row - place.lead, stride), pl.ds(head * stride, stride)
            for panel, columns in self._panels():
                source = self.q_ref.at[q_rows, work.rows.first_head + head, columns]
                plgpu.copy_gmem_to_smem(source, panel.at[rows], self.scratch.full)

        for stride in self.pack.strides:  # A copy's size is static.
            heads = jnp.where(place.stride == stride, jnp.int32(self.pack.group), jnp.int32(0))
            pl.loop(0, heads)(functools.partial(copy, stride))

    def acquire(self) -> None:
        """Waits until every consumer has taken its rows."""
        plgpu.barrier_wait(self.scratch.empty)

    def consume(self, warpgroup: Index, signed: Callable[[Fragment], Fragment]) -> SmemRef:
        """Moves a consumer's rows to where it keeps them until the work tile ends."""
        plgpu.barrier_wait(self.scratch.full)
        operand = wg.rows_of(self.operand, warpgroup)
        for panel, columns in self._panels():
            rows = versions.load(wg.rows_of(panel, warpgroup), layout=wg.MATRIX, optimized=False)
            end = min(columns.stop, operand.shape[1])
            operand[:, columns.start : end] = signed(rows[:, : end - columns.start])
        wg.fence()
        plgpu.barrier_arrive(self.scratch.empty)
        return operand

    def skip(self) -> None:
        """In place of `consume`, for a consumer that has no rows."""
        plgpu.barrier_wait(self.scratch.full)
        plgpu.barrier_arrive(self.scratch.empty)

    def _panels(self) -> wg.Panels:
        return wg.passes(self.scratch.ref, self.q_ref.shape[-1])[0]


@dataclasses.dataclass(frozen=True)
class TmaStore:
    """Every consumer stores its rows here. The last, which runs behind the others, sends them."""

    out_ref: GmemRef  # [total_q, q_heads, head_dim]
    pack: HeadMajor
    scratch: Panels
    warpgroup: Index

    def free(self) -> None:
        """Once before each `store`. Called early, it lets the consumer in front store its rows and go on."""

        @pl.when(self._sends)
        def _() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.barrier_arrive(self.scratch.empty)

    def store(self, out: Fragment, work: Work) -> None:
        if padding := -out.shape[1] % self.scratch.ref.shape[-1]:
            out = jnp.concatenate([out, wg.zeros(padding)], axis=1)
        for number, panels in enumerate(wg.passes(self.scratch.ref, out.shape[1])):
            if number:
                self.free()
            self._pass(panels, out, work)

    def flush(self) -> None:
        plgpu.wait_smem_to_gmem(0)

    @property
    def _sends(self) -> Predicate:
        return self.warpgroup == self.pack.rows // wg.ROWS - 1

    def _pass(self, panels: wg.Panels, out: Fragment, work: Work) -> None:
        plgpu.barrier_wait(self.scratch.empty)
        wg.store([(wg.rows_of(panel, self.warpgroup), columns) for panel, columns in panels], out)
        plgpu.barrier_arrive(self.scratch.full)

        @pl.when(self._sends)
        def _() -> None:
            plgpu.barrier_wait(self.scratch.full)
            self._send_ragged(work, panels)
            plgpu.commit_smem_to_gmem_group()

    def _send_ragged(self, work: Work, panels: wg.Panels) -> None:
        """Copy sizes are static, so a ragged number of tokens goes out as a sum of powers of two."""
        queries, group, place = work.queries, self.pack.group, self.pack.place(work.queries)
        skipped, tokens = work.rows.counted

        def send(size: int, head: Index) -> None:
            done = skipped + (tokens & (size - 1))
            rows = pl.ds(head * place.stride + place.lead + done, size)
            q_rows = pl.ds(queries.first_row + done, size)
            for panel, columns in panels:
                target = self.out_ref.at[q_rows, work.rows.first_head + head, columns]
                plgpu.copy_smem_to_gmem(panel.at[rows], target, commit_group=False)

        for bit in range(self.pack.tokens.bit_length()):
            heads = jnp.where(tokens & (1 << bit) != 0, jnp.int32(group), jnp.int32(0))
            pl.loop(0, heads)(functools.partial(send, 1 << bit))


@dataclasses.dataclass(frozen=True)
class _OwnRows:
    """A consumer's rows of Q or of the output, moved by its own threads, 16 bytes at a time.

    TMA starts only at a multiple of 128 bytes in shared memory, and of 8 rows in an operand. So a ragged
    tile's rows must be whole lines, and Q needs a second buffer. This serves the heads that rule out either.
    """

    array: GmemRef  # [total_q, q_heads, head_dim]
    pack: HeadMajor
    tile: wg.Swizzled
    warpgroup: Index

    def chunks(self, work: Work) -> Iterator[tuple[SmemAddress, Pointer, Predicate]]:
        """This thread's chunk of the first line of each of its rows, and whether the row holds a query."""
        layout, tile, thread = self.tile.layout, self.tile.address(), rem(ptx.thread(), THREADS)
        chunk, first_row = rem(thread, layout.chunks), self.warpgroup * wg.ROWS
        for top in range(0, wg.ROWS, THREADS // layout.chunks):
            row = first_row + top + div(thread, layout.chunks)
            vector = self.pack.in_q(work.rows, row, self.array.shape[1])
            pointer = Pointer(self.array).plus(chunk, CHUNK).plus(jnp.maximum(vector, 0), layout.row_bytes)
            yield tile + layout.offset(row, chunk), pointer, vector >= 0


class QGather(_OwnRows):
    """With `cp.async`, straight into the operand. The next work tile's copies run beside the epilogue."""

    def start(self, work: Work) -> None:
        """Once this consumer's products with the last queries are complete. `wait` must follow."""
        wg.fence()
        for target, source, has_query in self.chunks(work):
            self.tile.layout.copy_row(target, source, ptx.thread(), ~has_query)
        ptx.commit_copies()

    def wait(self, work: Work, negate: Predicate | bool) -> SmemRef:
        ptx.wait_for_copies(in_flight=0)

        @pl.when(negate)
        def _() -> None:
            for first, *_ in self.chunks(work):
                for line in range(self.tile.layout.lines):
                    ptx.negate_chunk(first + line * self.tile.layout.line_stride)

        wg.fence()
        return wg.rows_of(self.tile.ref, self.warpgroup)


class OutputScatter(_OwnRows):
    """Through shared memory, so that each store fills whole sectors."""

    def store(self, out: Fragment, work: Work) -> None:
        # Mosaic GPU puts a barrier on each side of the store. A fence might wait for Q's copies in flight.
        wg.rows_of(self.tile.ref, self.warpgroup)[...] = out.astype(self.tile.ref.dtype)
        for source, target, has_query in self.chunks(work):
            pl.when(has_query)(functools.partial(self._send, source, target))

    def _send(self, source: SmemAddress, target: Pointer) -> None:
        layout = self.tile.layout
        chunks = [ptx.load(source, 4, jnp.int32, line * layout.line_stride) for line in range(layout.lines)]
        for line, words in enumerate(chunks):
            ptx.store(target, words, line * layout.line)
