"""How a work tile's queries come in, and how its outputs go out by TMA."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.softmax import by_row
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.ptx import THREADS, SmemAddress
from jax_attn._src.kernels.ops.refs import Barrier, Fragment, GmemRef, Index, PerRow, Predicate, SmemRef
from jax_attn._src.kernels.ops.tiles import CHUNK
from jax_attn._src.kernels.schedule.work import WorkTile

type Work = WorkTile[Any]  # with its partial's index, or under `batch_invariant` a `Piece`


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

    def consume(self, first_row: Index, signed: Callable[[Fragment], Fragment]) -> PerRow | float:
        """Moves a consumer's rows to where it keeps them until the work tile ends. Returns their unit."""
        plgpu.barrier_wait(self.scratch.full)
        operand = wg.rows_from(self.operand, first_row)
        unit: PerRow | float = 1.0
        parts: Iterable[Fragment] = (
            versions.load(wg.rows_from(panel, first_row), layout=wg.MATRIX, optimized=False)
            for panel, _ in self._panels()
        )
        if operand.dtype != self.q_ref.dtype:
            parts, unit = _in_float16([part.astype(jnp.float32) for part in parts])
        for rows, (_, columns) in zip(parts, self._panels(), strict=True):
            end = min(columns.stop, operand.shape[1])
            operand[:, columns.start : end] = signed(rows[:, : end - columns.start])
        wg.fence()
        plgpu.barrier_arrive(self.scratch.empty)
        return unit

    def skip(self) -> None:
        """In place of `consume`, for a consumer that has no rows."""
        plgpu.barrier_wait(self.scratch.full)
        plgpu.barrier_arrive(self.scratch.empty)

    def _panels(self) -> wg.Panels:
        return wg.passes(self.scratch.ref, self.q_ref.shape[-1])[0]


def _in_float16(parts: list[Fragment]) -> tuple[list[Fragment], PerRow]:
    """Each row in a power of two of its own, which leaves its largest value just under 2^15."""
    largest = functools.reduce(jnp.maximum, (jnp.abs(part).max(axis=1) for part in parts))
    exponent = jnp.clip(lax.bitcast_convert_type(largest, jnp.int32) >> 23 & 0xFF, 15, 254) - 14
    unit, inverse = (lax.bitcast_convert_type(x << 23, jnp.float32) for x in (exponent, 254 - exponent))
    return [(part * by_row(inverse, part)).astype(jnp.float16) for part in parts], unit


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
        wg.store([(wg.rows_from(panel, self.warpgroup * wg.ROWS), columns) for panel, columns in panels], out)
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
class QGather:
    """A consumer's rows, with `cp.async` straight into the operand, beside the last work tile's epilogue.

    TMA starts only at a multiple of 128 bytes in shared memory, and of 8 rows in an operand. So a ragged
    tile's rows must be whole lines, and Q needs a second buffer. This serves the heads that rule out either.
    """

    q_ref: GmemRef  # [total_q, q_heads, head_dim]
    pack: HeadMajor
    tile: wg.Swizzled

    def start(self, work: Work, first_row: Index) -> None:
        """Once this consumer's products with the last queries are complete. `wait` must follow."""
        layout = self.tile.layout
        wg.fence()
        for row, chunk, target in self._chunks(first_row):
            vector = self.pack.in_q(work.rows, row, self.q_ref.shape[1])
            source = Pointer(self.q_ref).plus(chunk, CHUNK).plus(jnp.maximum(vector, 0), layout.row_bytes)
            layout.copy_row(target, source, ptx.thread(), vector < 0)
        ptx.commit_copies()

    def wait(self, first_row: Index, negate: Predicate | bool) -> None:
        ptx.wait_for_copies(in_flight=0)

        @pl.when(negate)
        def _() -> None:
            for *_, first in self._chunks(first_row):
                for line in range(self.tile.layout.lines):
                    ptx.negate_chunk(first + line * self.tile.layout.line_stride, self.q_ref.dtype.itemsize)

        wg.fence()

    def _chunks(self, first_row: Index) -> Iterator[tuple[Index, Index, SmemAddress]]:
        """This thread's rows, its chunk, and where that lies in each row's first line."""
        layout, tile, thread = self.tile.layout, self.tile.address(), rem(ptx.thread(), THREADS)
        for top in range(0, wg.ROWS, THREADS // layout.chunks):
            row, chunk = first_row + top + div(thread, layout.chunks), rem(thread, layout.chunks)
            yield row, chunk, tile + layout.offset(row, chunk)
