"""The epilogue: from the warps' registers, through shared memory, to the output or to a partial."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.scores import ScoreParams
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.blocks.split_kv import Combine, Split
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import THREADS, VECTOR, VECTORS_APART, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate

_COMBINED_VECTORS = 8  # at most, for a thread at a time


@dataclasses.dataclass(frozen=True)
class RowBuffer:
    """Shared memory for [copies, rows] of float32: the channels, `row_max`, `row_sum` and padding.

    Each copy holds a row's state over the keys that one warp took.
    """

    copies: int
    rows: int
    channels: int

    @property
    def _statistics(self) -> int:
        return 4 * pl.cdiv(self.channels, 32) * 32

    @property
    def _pitch(self) -> int:
        return self._statistics + 16  # Rows then start four banks apart, which spreads a warp's stores.

    @property
    def size(self) -> int:
        return self.copies * self.rows * self._pitch

    def row(self, base: SmemAddress, copy: Index | int, row: Index) -> SmemAddress:
        return base + (copy * self.rows + row) * self._pitch

    def store_statistics(self, row: SmemAddress, state: RowState) -> None:
        ptx.store(row, [state.row_max, state.row_sum], self._statistics)

    def load(self, row: SmemAddress, channel: Index) -> RowState:
        row_max, row_sum = ptx.load(row, 2, jnp.float32, self._statistics)
        return RowState(row_max, row_sum, ptx.load(row + 4 * channel, VECTOR, jnp.float32))


@dataclasses.dataclass(frozen=True)
class Output:
    """A work tile's rows of the output and of the LSE."""

    params: ScoreParams
    out_ref: GmemRef  # [total_q, q_heads, channels]
    lse_ref: GmemRef | None  # [total_q, q_heads]
    rows: PackedRows
    thread: Index
    value_unit: float  # what the accumulated values are to be multiplied by

    @staticmethod
    def declare(call: Call) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
        """As a kernel's outputs."""
        rows = call.q.shape[:2]
        lse = jax.ShapeDtypeStruct(rows, jnp.float32) if call.with_lse else None
        return jax.ShapeDtypeStruct((*rows, call.cache.v_head_dim), call.out_dtype), lse

    def each_vector(
        self,
        visit: Callable[[Index, Index], None],
        part: tuple[Index, Index | int] | None = None,
        vectors: int = 1,
    ) -> None:
        """Shares out the rows and their channels among the block's threads, or the ith `part` of n.

        A visit is for so many `vectors`, which lie `VECTORS_APART`.
        """
        across, (first, step) = self.out_ref.shape[-1] // (vectors * VECTOR), part or (jnp.int32(0), 1)

        def channel(place: Index) -> Index:
            if vectors == 1:
                return place * VECTOR
            lanes = VECTORS_APART // VECTOR
            return div(place, lanes) * (vectors * VECTORS_APART) + rem(place, lanes) * VECTOR

        @pl.loop(first, cdiv(self.rows.count * across, THREADS), step=step)
        def _(turn: Index) -> None:
            vector = turn * THREADS + self.thread
            row = div(vector, across)
            pl.when(self.rows.has_query(row))(lambda: visit(row, channel(rem(vector, across))))

    def store(self, row: Index, channel: Index, state: RowState) -> None:
        """Of a row's state over all its keys, the vectors from `channel` on."""
        params, (_, q_heads, channels), dtype = self.params, self.out_ref.shape, self.out_ref.dtype
        if params.sinks is not None:
            state = state.with_sink(params.sinks[self.rows.head(row)])
        out, lse = state.finish(params.real_values(jnp.float32(self.value_unit), self.rows.kv_head))
        vector = self.rows.vector_index(row, q_heads)
        target = Pointer(self.out_ref).plus(vector, channels * dtype.itemsize).plus(channel, dtype.itemsize)
        ptx.store_vectors(target, out, dtype)
        if (lse_ref := self.lse_ref) is not None:
            pl.when(channel == 0)(lambda: ptx.store(Pointer(lse_ref).plus(vector, 4), [lse]))

    def combine(self, split: Split, part: tuple[Index, Index | int], usual_splits: int) -> None:
        """Stores that `part` of the rows, from the partials that an earlier launch left."""

        def visit(row: Index, channel: Index) -> None:
            self.store(row, channel, split.all_combined(row, channel, usual_splits))

        self.each_vector(visit, part)

    def combine_if_last(self, combine: Combine, part: tuple[Index, int] | None = None) -> None:
        """Runs a prefill's `combine`. With many rows, a vector at a time would need dozens of trips to L2."""
        channels, threads = self.out_ref.shape[-1], THREADS * (part[1] if part else 1)
        most = next((n for n in range(_COMBINED_VECTORS, 1, -1) if channels % (n * VECTORS_APART) == 0), 1)

        def run(vectors: int) -> None:
            combine.run(functools.partial(self.each_vector, part=part, vectors=vectors), self.store, vectors)

        if most == 1:
            run(1)
        else:
            lax.cond(self.rows.count * channels <= 2 * threads * VECTOR, lambda: run(1), lambda: run(most))

    def send(self, split: Split | None, row: Index, channel: Index, state: RowState) -> None:
        """Of a row's state over this block's keys: to a partial if other blocks have the rest."""

        @pl.when(self.rows.only is None or self.rows.counts(self.rows.token(row)))
        def _() -> None:
            if split is None:
                self.store(row, channel, state)
            else:
                lax.cond(split.info.count > 1, split.store_partial, self.store, row, channel, state)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """For warps that have divided the keys."""

    output: Output
    buffer: RowBuffer
    smem: SmemAddress

    def run(self, split: Split | None) -> None:
        """Once each warp has stored its rows in the buffer, which is free again when this returns."""

        def send(row: Index, channel: Index) -> None:
            copies = (self.buffer.row(self.smem, copy, row) for copy in range(self.buffer.copies))
            state = RowState.combined(*(self.buffer.load(address, channel) for address in copies))
            self.output.send(split, row, channel, state)

        ptx.sync_block()
        self.output.each_vector(send)
        ptx.sync_block()


def store_row(output: Output, split: Split | None, row: Index, left: Index | int, state: RowState) -> None:
    """The epilogue, straight from the registers."""
    send = functools.partial(output.send, split, row)
    in_vectors(output.thread, output.rows.has_query(row), left, state, send)


def in_vectors(
    thread: Index,
    live: Predicate,
    left: Index | int,
    state: RowState,
    send: Callable[[Index, RowState], None],
) -> None:
    """From channels 2t and 2t + 1 of every 8 from `left` on, to vectors and the first one's channel.

    Neighbouring lanes trade halves. Each then has four in a row, and a store fills whole sectors of 32 bytes.
    """
    t, whole = rem(thread, 4), len(state.acc) // VECTOR * VECTOR
    odd = rem(t, 2) == 1
    channel = left + jnp.where(odd, 2 * t + 6, 2 * t)

    def traded(four: list[Real]) -> list[Real]:
        pairs = list(zip(four[:2], four[-2:], strict=True))
        got = [ptx.shuffle_xor(jnp.where(odd, low, high), 1) for low, high in pairs]
        first = [jnp.where(odd, x, low) for x, (low, _) in zip(got, pairs, strict=True)]
        return first + [jnp.where(odd, high, x) for x, (_, high) in zip(got, pairs, strict=True)]

    acc = [x for at in range(0, len(state.acc), VECTOR) for x in traded(state.acc[at : at + VECTOR])]
    head, tail = acc[:whole], acc[whole:]
    if head:
        pl.when(live)(lambda: send(channel, dataclasses.replace(state, acc=head)))
    if tail:  # of 8 channels
        last = channel + whole // VECTOR * VECTORS_APART
        pl.when(live & ~odd)(lambda: send(last, dataclasses.replace(state, acc=tail)))
