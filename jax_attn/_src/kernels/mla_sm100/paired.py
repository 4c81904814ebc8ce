"""Two blocks that have the same tokens and half of the heads each, and load every key once between them.

A product of two blocks takes the left half of its right operand from the first and the rest from the second.
Block b holds half b of V's channels, which is how the product with the weights needs them. For the scores,
half b of each block's lanes holds those channels of Q. So each of a row's two threads gets a part of every
score, and they trade parts. The rotary channels, which only K has, are shared out by keys instead.

The next tile's scores and the last tile's product with V run beside the softmax.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.blocks.kv_tile import KVTile
from jax_attn._src.kernels.mla_sm100.mainloop import (
    CHANNELS,
    KEYS,
    LINE_CHANNELS,
    PRODUCT_COLUMNS,
    ROWS,
    SCRATCH_BYTES,
    Mainloop,
    Q,
)
from jax_attn._src.kernels.ops import pairs, tensor_memory
from jax_attn._src.kernels.ops.mbarrier import Barriers
from jax_attn._src.kernels.ops.ptx import THREADS, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.ops.tensor_memory import InShared, TmemAddress
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.kernels.prefill_sm100.config import Rings
from jax_attn._src.kernels.prefill_sm100.softmax import WORD
from jax_attn._src.kernels.prefill_sm100.thread import Work

_SLOTS = 4  # Two are in use while two load.
_OWN_CHANNELS = CHANNELS // 2
_ROTARY_Q = Q + _OWN_CHANNELS // 2
_PARTS = _ROTARY_Q + LINE_CHANNELS // 2  # of the scores
_ROTARY_PARTS = _PARTS + KEYS


def _rotary_layout(head_dim: int) -> TileLayout:
    return TileLayout(KEYS // 2, 2 * (head_dim - CHANNELS))


def _sums(xs: list[Real], ys: list[Real]) -> list[Real]:
    return [z for x, y in zip(pairs.of(xs), pairs.of(ys), strict=True) for z in pairs.add(x, y)]


class Paired(Mainloop):
    @staticmethod
    def shared_memory(head_dim: int) -> tuple[Rings, int]:
        """Its own bytes are the rotary channels of each slot."""
        return ((TileLayout(KEYS, 2 * _OWN_CHANNELS), _SLOTS),), _SLOTS * _rotary_layout(head_dim).size

    @property
    def scratch(self) -> SmemAddress:
        return self.thread.smem

    @property
    def barriers(self) -> Sequence[Barriers]:
        return *super().barriers, self._loaded

    def each_piece(self, tile: KVTile, turn: Index, visit: Callable[[KVTile], None]) -> None:
        def columns(first: int, count: int) -> KVTile:
            pool = dataclasses.replace(tile.pool, columns=slice(first, first + count))
            return dataclasses.replace(tile, pool=pool)

        first, second = (columns(at, _OWN_CHANNELS) for at in (0, _OWN_CHANNELS))
        lax.cond(self.thread.rank == 0, lambda: visit(first), lambda: visit(second))
        if self._rotary_channels:
            k, row = self._rotary_keys(turn), tile.gather.first_row
            gather = dataclasses.replace(tile.gather, first_row=rem(row, k.layout.rows))
            piece = KVTile(
                gather, columns(CHANNELS, self._rotary_channels).pool, tile.reader, k.layout, k.address
            )
            pl.when(div(row, k.layout.rows) == self.thread.rank)(lambda: visit(piece))

    def prepare_q(self, tmem: TmemAddress) -> None:
        lines = _OWN_CHANNELS // LINE_CHANNELS
        count = lines + (self._rotary_channels > 0)
        self.move_q(tmem, count, lambda i: i + jnp.where(i < lines, self.half, jnp.int32(1)) * lines)
        self.meet()  # Its place is the scratch from here on.

    def multiply(self, tmem: TmemAddress, work: Work, done: Index) -> None:
        thread, (ring,), count = self.thread, self.thread.rings, work.tiles.count

        def scores(turn: Index) -> None:
            k = ring.operand(turn, transposed=False)
            self._loaded.wait(turn, earlier=True)
            tensor_memory.acquire()
            thread.product(ROWS, 2 * KEYS, work).start(
                tmem + _PARTS, tmem + Q, k, range(_OWN_CHANNELS), False
            )
            if self._rotary_channels:
                k, depths = self._rotary_keys(turn), range(self._rotary_channels)
                thread.product(ROWS, KEYS, work).start(
                    tmem + _ROTARY_PARTS, tmem + _ROTARY_Q, k, depths, False
                )
            thread.commit(self.scored, turn)

        @pl.loop(jnp.int32(-1), count)
        def _(step: Index) -> None:
            pl.when(step + 1 < count)(lambda: scores(done + step + 1))
            pl.when(step >= 0)(lambda: self.add_values(tmem, done + step, done))

    def products(self, tmem: TmemAddress, turn: Index) -> list[Real]:
        traded = self.offer(tensor_memory.load(tmem + _PARTS + (1 - self.half) * WORD, WORD), SCRATCH_BYTES)
        own = tensor_memory.load(tmem + _PARTS + self.half * WORD, WORD)
        if self._rotary_channels:
            own = _sums(own, tensor_memory.load(tmem + _ROTARY_PARTS, WORD))
        tensor_memory.release()
        self._loaded.arrive(turn)
        return _sums(own, traded())

    def wait_for_values(self, turn: Index, done: Index) -> None:
        pl.when(turn > done)(lambda: self.thread.rings[0].wait_for_products(turn - 1))

    def first_channel(self, product: Index) -> Index:
        return self.half * _OWN_CHANNELS + product * PRODUCT_COLUMNS

    @property
    def _loaded(self) -> Barriers:
        """The scores' parts are in registers, and the next may overwrite them."""
        return self.thread.for_the_products(self.thread.barriers(2, 1, THREADS))

    @property
    def _rotary_channels(self) -> int:
        return self.thread.call.cache.head_dim - CHANNELS

    def _rotary_keys(self, turn: Index) -> InShared:
        layout = _rotary_layout(self.thread.call.cache.head_dim)
        return InShared(layout, self.thread.own_bytes + rem(turn, _SLOTS) * layout.size)
