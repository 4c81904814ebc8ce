"""FlashAttention-2's mainloop. Lane 4g + t has rows g and g + 8 of every 16, and keys 2t and 2t + 1 of 8."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import rem
from jax_attn._src.kernels.common import convert, ptx
from jax_attn._src.kernels.common.paged_kv import PageLookup, TileReader
from jax_attn._src.kernels.common.ptx import Real
from jax_attn._src.kernels.common.scores import RowScores
from jax_attn._src.kernels.common.softmax import RowState
from jax_attn._src.kernels.prefill.mma.config import MMA_DEPTH, MMA_ROWS, Config
from jax_attn._src.kernels.prefill.mma.loaders import KVBuffer
from jax_attn._src.kernels.refs import Index
from jax_attn._src.scheduler.tiles import KVTiles

_KEY_LANES = (1, 2)  # the bits of a lane's number that are t's
_MIN_SCALE = 2.0**-126  # A masked score is -inf, and 0 times that is NaN.

type ByRow[T] = list[T]  # two for every 16 rows of the warp
type Matrix = ByRow[list[Real]]
type _Carry = tuple[Index, PageLookup, ByRow[RowState]]


@dataclasses.dataclass(frozen=True)
class Operands:
    """Where one thread finds them."""

    q: TileReader  # of this warp's rows
    k: KVBuffer
    v: KVBuffer
    lane: Index


@dataclasses.dataclass(frozen=True)
class Mainloop:
    config: Config
    channels: int  # of V
    scores: ByRow[RowScores]
    # These are fetched anew for each use, from `Parked`.
    operands: Callable[[], Operands]
    masks: Callable[[], ByRow[RowScores]]
    tiles: Callable[[], KVTiles]

    def run(self, lookup: PageLookup) -> ByRow[RowState]:
        """Once the copies of Q and of K's first tile have started."""

        def attend(carry: _Carry, *, on_edge: bool) -> _Carry:
            (tile, lookup, states), own = carry, self.operands()
            own.k.wait()
            own.v.start(lookup)
            lookup = own.k.paged_kv.look_up((tile + 1) * self.config.block_kv)
            qk, own = self._qk(own), self.operands()
            own.v.wait()
            own.k.start(lookup)  # Past the last tile, it reads nothing.
            scores, scale = self._scores(qk, tile, own.lane, on_edge=on_edge)
            states, weights = self._softmax(states, scores, scale)
            return tile + 1, lookup, self._pv(own, weights, states)

        empty = [RowState.empty(self.channels // 4) for _ in self.scores]
        _, _, states = _fold_tiles(self.tiles, attend, (self.tiles().start, lookup, empty))
        ptx.wait_for_copies(in_flight=0)
        return [state.summed(_KEY_LANES) for state in states]

    def _qk(self, own: Operands) -> Matrix:
        config, k = self.config, own.k.layout.reader(own.k.address, own.lane, across_first=True)
        products = [[jnp.float32(0)] * (config.block_kv // 4) for _ in self.scores]
        for depth in range(0, config.head_dim, MMA_DEPTH):
            q = [own.q.matrices(row, 2 * depth) for row in range(0, config.warp_rows, MMA_ROWS)]
            for key in range(0, config.block_kv, 16):
                self._multiply(q, k.matrices(key, 2 * depth), products, key)
        return products

    def _scores(self, qk: Matrix, tile: Index, lane: Index, *, on_edge: bool) -> tuple[Matrix, Real]:
        """A key that is seen gets the same arithmetic on an edge and off it, for `batch_invariant`."""
        first = tile * self.config.block_kv + 2 * rem(lane, 4)
        keys = [first + (key + i) for key in range(0, self.config.block_kv, 8) for i in (0, 1)]
        modified = [list(map(row.unmasked, x, keys)) for row, x in zip(self.scores, qk, strict=True)]
        scores, scale = [[x for x, _ in row] for row in modified], jnp.float32(modified[0][0][1])
        if on_edge:
            scores = [
                [jnp.where(row.sees(key), x, jnp.float32(-jnp.inf)) for x, key in zip(own, keys, strict=True)]
                for row, own in zip(self.masks(), scores, strict=True)
            ]
        return scores, jnp.where(scale == 0, jnp.float32(_MIN_SCALE), scale)

    def _softmax(
        self, states: ByRow[RowState], scores: Matrix, scale: Real
    ) -> tuple[ByRow[RowState], Matrix]:
        updates = [state.update(row, _KEY_LANES, scale) for state, row in zip(states, scores, strict=True)]
        return [state for state, _ in updates], [weights for _, weights in updates]

    def _pv(self, own: Operands, weights: Matrix, states: ByRow[RowState]) -> ByRow[RowState]:
        v = own.v.layout.reader(own.v.address, own.lane)
        accs = [list(state.acc) for state in states]
        for key in range(0, self.config.block_kv, MMA_DEPTH):
            # A product's result lies in the lanes as its left operand must.
            p = [
                [
                    convert.pack(row[at], row[at + 1], self.config.dtype)
                    for at in (key // 4, key // 4 + 2)
                    for row in weights[upper : upper + 2]
                ]
                for upper in range(0, len(weights), 2)
            ]
            for channel in range(0, self.channels, 16):
                self._multiply(p, v.matrices(key, 2 * channel, transposed=True), accs, channel)
        return [dataclasses.replace(state, acc=acc) for state, acc in zip(states, accs, strict=True)]

    def _multiply(
        self, lefts: list[list[ptx.Packed]], right: list[ptx.Packed], sums: Matrix, column: int
    ) -> None:
        """Adds to 16 columns of `sums`, or to the 8 that are left."""
        for half in range(min(2, pl.cdiv(len(sums[0]) - column // 4, 2))):
            at, b = slice(column // 4 + 2 * half, column // 4 + 2 * half + 2), right[2 * half : 2 * half + 2]
            for a, upper, lower in zip(lefts, sums[::2], sums[1::2], strict=True):
                result = ptx.mma(a, b, upper[at] + lower[at], self.config.dtype)
                upper[at], lower[at] = result[:2], result[2:]


def _fold_tiles(tiles: Callable[[], KVTiles], attend: Callable[..., _Carry], carry: _Carry) -> _Carry:
    """In the order of the keys, with one copy of the code for both edges."""

    def until(stop: Index, carry: _Carry, *, on_edge: bool) -> _Carry:
        return lax.while_loop(
            lambda carry: carry[0] < stop, functools.partial(attend, on_edge=on_edge), carry
        )

    def inside_and_edge(carry: _Carry) -> _Carry:
        own = tiles()
        inner_stop = jnp.where(carry[0] < own.inner_start, carry[0], jnp.minimum(own.inner_stop, own.stop))
        carry = until(inner_stop, carry, on_edge=False)
        own = tiles()
        edge_stop = jnp.where(carry[0] < own.inner_start, jnp.minimum(own.inner_start, own.stop), own.stop)
        return until(edge_stop, carry, on_edge=True)

    return lax.while_loop(lambda carry: carry[0] < tiles().stop, inside_and_edge, carry)
