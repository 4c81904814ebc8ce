"""`batch_invariant`: the keys are cut at fixed positions, and the segments' results added from left to right.

A block that has all of a work tile adds them as it goes. Blocks that share one leave a partial for each
segment, and a later launch adds those with the same arithmetic. So the schedule does not change a bit.
"""

from __future__ import annotations

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.scores import ScoreParams
from jax_attn._src.core.softmax import LOG2_E
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels.blocks.epilogue import Output, store_row
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import THREADS, VECTOR
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile, max_kv_tiles

KEYS = 1024  # of a segment. 32,768 keys on four KV heads then fill an H100.
_MAX_SHARED_BYTES = 2**28
_MAX_SHARED_VECTORS = 2**14  # More queries and heads fill the card with whole work tiles.
_COPIES = 8  # of a row's statistics: one for each of its four lanes, in each of two parts of V's columns
_AT_ONCE = 8  # partials whose loads are in flight together


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Piece:
    """The KV tiles of a work tile that fall to one block: whole segments."""

    start: Index
    stop: Index
    first_segment: Index  # of the work tile
    shared: Index  # its number of segments if it is split, and otherwise 0

    @property
    def exists(self) -> Predicate:
        return (self.shared == 0) | (self.start < self.stop)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """Scratch in global memory, for each query and head. Slot 0 also holds an unsplit work tile's sum."""

    accs: GmemRef  # float32 [slots, vectors, channels]
    statistics: GmemRef  # float32 [slots, vectors, copies, 2]: row_max and row_sum
    counts: GmemRef | None  # int32 [vectors]: the slots to add up. None if no work tile can be split.
    tiles: int = dataclasses.field(metadata={"static": True})  # of a segment

    @classmethod
    def declare(cls, call: Call, tokens: int, block_kv: int) -> Segments:
        """As a kernel's output."""
        tiles, vectors, channels = (
            pl.cdiv(KEYS, block_kv),
            len(call.q) * call.q.shape[1],
            call.cache.v_head_dim,
        )
        most = max_kv_tiles(call.mask, tokens, call.meta.capacity(call.cache), tiles * block_kv)
        room = _MAX_SHARED_BYTES // (4 * vectors * (channels + 2 * _COPIES))
        slots = max(min(most, room), 1) if vectors <= _MAX_SHARED_VECTORS else 1
        accs, statistics, counts = (
            cast(GmemRef, jax.ShapeDtypeStruct(shape, dtype))
            for shape, dtype in (
                ((slots, vectors, channels), jnp.float32),
                ((slots, vectors, _COPIES, 2), jnp.float32),
                ((vectors,), jnp.int32),
            )
        )
        return cls(accs, statistics, counts if slots > 1 else None, tiles)

    def scheduled(self, call: Call) -> Call:
        """As the tile scheduler is to see it."""
        return dataclasses.replace(call, num_splits=1 if self.counts is None else None)

    def piece(self, whole: KVTiles, own: KVTiles, is_split: Predicate) -> Piece:
        """Moves a split's ends down to where segments begin. With too many, the first split takes all."""
        first = div(whole.start, self.tiles)
        count = cdiv(whole.stop, self.tiles) - first
        fits = count <= self.accs.shape[0]

        def moved(tile: Index) -> Index:
            down = jnp.maximum(div(tile, self.tiles) * self.tiles, whole.start)
            return jnp.where((tile >= whole.stop) | (~fits & (tile > whole.start)), whole.stop, down)

        leads = (own.start == whole.start) & (own.count > 0)
        shared = jnp.where(is_split & (fits | ~leads), jnp.maximum(count, 1), jnp.int32(0))
        return Piece(moved(own.start), moved(own.stop), first, shared)

    def beginning_at(self, tile: Index, tiles: KVTiles, piece: Piece) -> KVTiles:
        stop = jnp.minimum((div(tile, self.tiles) + 1) * self.tiles, piece.stop)
        return dataclasses.replace(tiles, start=tile, stop=stop)

    def send(
        self, output: Output, row: Index, left: int, state: RowState, tiles: KVTiles, piece: Piece
    ) -> None:
        """In place of `store_row`, for a row's state over the segment of these tiles."""
        rows, t, alone = output.rows, rem(output.thread, 4), piece.shared == 0
        live = (
            rows.has_query(row) if rows.only is None else rows.has_query(row) & rows.counts(rows.token(row))
        )
        slot = jnp.where(alone, jnp.int32(0), div(tiles.start, self.tiles) - piece.first_segment)
        vector = rows.vector_index(row, output.out_ref.shape[1])
        acc, statistics = self._pointers(slot, vector, left + 2 * t, t + 4 * (left > 0))

        def load() -> RowState:
            row_max, row_sum = ptx.load(statistics, 2, jnp.float32)
            pairs = (ptx.load(acc, 2, jnp.float32, 16 * at) for at in range(0, len(state.acc), 2))
            return RowState(row_max, row_sum, [x for pair in pairs for x in pair])

        continues, ends = alone & (tiles.start > piece.start), alone & (tiles.stop == piece.stop)
        total = _followed_by(lax.cond(live & continues, load, lambda: RowState.empty(len(state.acc))), state)

        @pl.when(live & ~ends)
        def _() -> None:
            ptx.store(statistics, [total.row_max, total.row_sum])
            for at in range(0, len(total.acc), 2):
                ptx.store(acc, total.acc[at : at + 2], 16 * at)

        pl.when(ends)(lambda: store_row(output, None, row, left, total))
        if (counts := self.counts) is not None and not left:
            first = live & (t == 0) & (slot == 0) & ~continues
            pl.when(first)(lambda: ptx.store(Pointer(counts).plus(vector, 4), [piece.shared]))

    def combined(
        self, call: Call, card: Target, out: Array, lse: Array | None, value_unit: float
    ) -> tuple[Array, Array | None]:
        """Fills in the rows of the work tiles that were split, in place, with a thread for four channels."""
        if self.counts is None:
            return out, lse
        (out_ref, lse_ref), (_, vectors, channels) = kernel_refs((out, lse)), self.accs.shape
        across, q_heads, group = channels // VECTOR, call.q.shape[1], call.group

        def kernel(block: Index, own: Segments, params: ScoreParams, scratch: object) -> None:
            index = block * THREADS + ptx.thread()
            vector, channel = jnp.minimum(div(index, across), vectors - 1), rem(index, across) * VECTOR
            assert own.counts is not None
            count, head = own.counts[vector], rem(vector, q_heads)

            @pl.when((index < vectors * across) & (count > 0))
            def _() -> None:
                one = dataclasses.replace(
                    QueryTile.blank(), first_row=div(vector, q_heads), tokens=jnp.int32(1)
                )
                rows = PackedRows.of(one, div(head, group), group, group)
                output = Output(params, out_ref, lse_ref, rows, ptx.thread(), value_unit)
                output.store(rem(head, group), channel, own._added_up(vector, channel, count))

        launch = card.launch(kernel, name="paged_combine", blocks=pl.cdiv(vectors * across, THREADS))
        launch(self, ScoreParams(v_scale=call.params.v_scale, sinks=call.params.sinks))
        return jax.tree.map(jax.freeze, (out_ref, lse_ref))

    def _added_up(self, vector: Index, channel: Index, count: Index) -> RowState:
        def load(slot: Index) -> RowState:
            acc, statistics = self._pointers(jnp.minimum(slot, count - 1), vector, channel, jnp.int32(0))
            row_max, row_sum = ptx.load(statistics, 2, jnp.float32)
            return RowState(row_max, row_sum, ptx.load(acc, VECTOR, jnp.float32))

        def add(turn: Index, total: RowState) -> RowState:
            slots = [turn * _AT_ONCE + i for i in range(_AT_ONCE)]
            for slot, state in zip(slots, list(map(load, slots)), strict=True):
                total = jax.tree.map(
                    lambda x, y, slot=slot: jnp.where(slot < count, x, y), _followed_by(total, state), total
                )
            return total

        return lax.fori_loop(jnp.int32(0), cdiv(count, _AT_ONCE), add, RowState.empty(VECTOR))

    def _pointers(self, slot: Index, vector: Index, channel: Index, copy: Index) -> tuple[Pointer, Pointer]:
        _, vectors, channels = self.accs.shape
        acc = Pointer(self.accs).plus(slot * vectors + vector, 4 * channels).plus(channel, 4)
        return acc, Pointer(self.statistics).plus(slot * vectors + vector, 8 * _COPIES).plus(copy, 8)


def _followed_by(earlier: RowState, later: RowState) -> RowState:
    """With each rounding spelt out. A state without keys leaves the other as it is."""
    row_max = ptx.maximum(earlier.row_max, later.row_max)
    a, b = (ptx.exp2((each.row_max - row_max) * LOG2_E) for each in (earlier, later))
    pairs = zip((earlier.row_sum, *earlier.acc), (later.row_sum, *later.acc), strict=True)
    row_sum, *acc = (ptx.fma(y, b, ptx.rounded_product(x, a)) for x, y in pairs)
    return RowState(row_max, row_sum, acc)
