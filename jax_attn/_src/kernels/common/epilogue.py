"""The epilogue: from the warps' registers, through shared memory, to the output or to a partial."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.kernels.common import convert, ptx
from jax_attn._src.kernels.common.combine import Combine
from jax_attn._src.kernels.common.convert import VECTOR
from jax_attn._src.kernels.common.ptx import SmemAddress
from jax_attn._src.kernels.common.softmax import RowState
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer
from jax_attn._src.kernels.refs import GmemRef, Index, Predicate
from jax_attn._src.scheduler.tiles import QueryTile

THREADS = 128  # of a block


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedRows:
    """GQA packing: row `token * heads + i` of a work tile is that token's query on the ith of `heads`."""

    queries: QueryTile
    kv_head: Index
    first_head: Index
    heads: int = dataclasses.field(metadata={"static": True})
    end_head: Index  # The last slice of a large group may have fewer.

    @classmethod
    def of(cls, queries: QueryTile, head_tile: Index, group: int, heads: int) -> "PackedRows":
        """A head tile is a KV head, or a slice of `heads` of its group."""
        slices = pl.cdiv(group, heads)
        kv_head = div(head_tile, slices)
        first_head = kv_head * group + rem(head_tile, slices) * heads
        return cls(queries, kv_head, first_head, heads, (kv_head + 1) * group)

    @property
    def count(self) -> Index:
        return self.queries.tokens * self.heads

    def token(self, row: Index) -> Index:
        """A row that has no query gets that of another."""
        return jnp.minimum(div(row, self.heads), self.queries.tokens - 1)

    def head(self, row: Index) -> Index:
        return jnp.minimum(self.first_head + rem(row, self.heads), self.end_head - 1)

    def has_query(self, row: Index) -> Predicate:
        return (row < self.count) & (self.first_head + rem(row, self.heads) < self.end_head)

    def vector_index(self, row: Index, q_heads: int) -> Index:
        """Among the [total_q, q_heads] of q and of the output."""
        return (self.queries.first_row + self.token(row)) * q_heads + self.head(row)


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

    call: Call
    out_ref: GmemRef  # [total_q, q_heads, channels]
    lse_ref: GmemRef | None  # [total_q, q_heads]
    rows: PackedRows
    thread: Index
    value_unit: float  # what the accumulated values are to be multiplied by

    def each_vector(self, visit: Callable[[Index, Index], None]) -> None:
        """Shares out the rows and their channels among the block's threads."""
        across = self.out_ref.shape[-1] // VECTOR

        @pl.loop(jnp.int32(0), cdiv(self.rows.count * across, THREADS))
        def _(turn: Index) -> None:
            vector = turn * THREADS + self.thread
            row = div(vector, across)
            pl.when(self.rows.has_query(row))(lambda: visit(row, rem(vector, across) * VECTOR))

    def store(self, row: Index, channel: Index, state: RowState) -> None:
        """Of a row's state over all its keys, the vectors from `channel` on."""
        params, (_, q_heads, channels), dtype = self.call.params, self.out_ref.shape, self.out_ref.dtype
        if params.sinks is not None:
            state = state.with_sink(params.sinks[self.rows.head(row)])
        out, lse = state.finish(params.real_values(jnp.float32(self.value_unit), self.rows.kv_head))
        vector = self.rows.vector_index(row, q_heads)
        target = Pointer(self.out_ref).plus(vector, channels * dtype.itemsize).plus(channel, dtype.itemsize)
        convert.store_vectors(target, out, dtype)
        if (lse_ref := self.lse_ref) is not None:
            pl.when(channel == 0)(lambda: ptx.store(Pointer(lse_ref).plus(vector, 4), [lse]))

    def send(self, combine: Combine | None, row: Index, channel: Index, state: RowState) -> None:
        """Of a row's state over this block's keys: to a partial if other blocks have the rest."""
        if combine is None:
            self.store(row, channel, state)
        else:
            lax.cond(combine.split.count > 1, combine.store_partial, self.store, row, channel, state)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """For warps that have divided the keys."""

    output: Output
    buffer: RowBuffer
    smem: SmemAddress

    def run(self, combine: Combine | None) -> None:
        """Once each warp has stored its rows in the buffer, which is free again when this returns."""

        def send(row: Index, channel: Index) -> None:
            copies = (self.buffer.row(self.smem, copy, row) for copy in range(self.buffer.copies))
            state = RowState.combined(*(self.buffer.load(address, channel) for address in copies))
            self.output.send(combine, row, channel, state)

        ptx.sync_block()
        self.output.each_vector(send)
        ptx.sync_block()
        if combine is not None:
            combine.run(self.output.each_vector, self.output.store)
