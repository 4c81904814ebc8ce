"""Decode's mainloop. The keys are the rows of each product and the queries its columns, eight at a time.

So a small GQA group is padded to 8, and K and V are left operands, which can be converted in registers. Lane
4g + t has the query rows 2t and 2t + 1, with the scores of keys g and g + 8 of every 16.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.common import convert, ptx
from jax_attn._src.kernels.common.paged_kv import PageLookup, TileReader
from jax_attn._src.kernels.common.ptx import Packed, Real, SmemAddress
from jax_attn._src.kernels.common.scores import RowScores
from jax_attn._src.kernels.common.softmax import RowState
from jax_attn._src.kernels.decode.config import MMA_KEYS, Config
from jax_attn._src.kernels.decode.pipeline import KVPipeline
from jax_attn._src.kernels.decode.q_loader import QueryOperand
from jax_attn._src.kernels.refs import Index, Predicate

_KEY_LANES = (4, 8, 16)  # the bits of a lane's number that are g's
# With an FP8 pool the weights are float16, whatever q is. This takes their underflow down to 2^-38.
_WEIGHT_GAIN = 2.0**14

type ByRow[T] = list[T]  # two for each query operand
type _Carry = tuple[ByRow[RowState], PageLookup, Predicate]


@dataclasses.dataclass(frozen=True)
class Mainloop:
    config: Config
    pipeline: KVPipeline
    lane: Index

    def prologue(self) -> Predicate:
        """Fills the pipeline, and returns whether this lane met a bad page."""

        def load(step: Index, bad_page: Predicate) -> Predicate:
            return bad_page | self.pipeline.load(step, self.pipeline.look_up(step))

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.config.stages), load, jnp.bool_(False))

    def run(
        self, q: list[QueryOperand], scores: ByRow[RowScores], bad_page: Predicate
    ) -> tuple[ByRow[RowState], Predicate]:
        pipeline, stages = self.pipeline, self.config.stages

        def attend(step: Index, carry: _Carry) -> _Carry:
            states, lookup, bad_page = carry
            k, v = pipeline.wait(step)
            qk = self._qk(k, q)
            masked = self._masked(qk, scores, pipeline.first_key(step))
            states, p = self._softmax(states, masked)
            states = self._pv(v, p, states)
            pipeline.release()
            bad_page |= pipeline.load(step + stages, lookup)
            return states, pipeline.look_up(step + stages + 1), bad_page  # The table is read a step ahead.

        empty = [RowState.empty(2 * pl.cdiv(self.config.channels, MMA_KEYS)) for _ in scores]
        carry = empty, pipeline.look_up(jnp.int32(stages)), bad_page
        states, _, bad_page = lax.fori_loop(jnp.int32(0), pipeline.tiles.count, attend, carry)
        return [state.summed(_KEY_LANES) for state in states], bad_page

    @property
    def key_unit(self) -> float:
        return self.config.fp8.unit if self.config.fp8 else 1.0

    @property
    def value_unit(self) -> float:
        return self.config.fp8.unit / _WEIGHT_GAIN if self.config.fp8 else 1.0

    def store(self, state: RowState, row: SmemAddress) -> None:
        """Into the epilogue's buffer. From FP8, a lane has channels 2g and 2g + 1 in place of g and g + 8."""
        g = div(self.lane, 4)
        first, apart = (2 * g, 1) if self.config.fp8 else (g, 8)
        address = row + 4 * first
        for i, x in enumerate(state.acc):
            ptx.store(address, [x], 4 * (i // 2 * MMA_KEYS + i % 2 * apart))
        pl.when(g == 0)(lambda: self.config.row_buffer.store_statistics(row, state))

    def rows(self, first_row: Index) -> ByRow[Index]:
        """This lane's, given the warp's first."""
        first = first_row + 2 * rem(self.lane, 4)
        return [first + (8 * tile + i) for tile in range(self.config.query_tiles) for i in (0, 1)]

    def _qk(self, k: TileReader, q: list[QueryOperand]) -> ByRow[list[Real]]:
        products: ByRow[list[Real]] = [[] for _ in range(2 * len(q))]
        operands = [functools.cache(each.operand) for each in q]  # What is parked is loaded once a tile.
        for key in range(0, self.config.k.rows, MMA_KEYS):
            sums = [[jnp.float32(0)] * 4 for _ in q]
            for depth, keys in enumerate(self._operands(k, key, len(q[0]), transposed=False)):
                sums = [self._mma(keys, each(depth), c) for each, c in zip(operands, sums, strict=True)]
            for row, each in enumerate(products):
                each += sums[row // 2][row % 2 :: 2]
        return products

    def _masked(self, qk: ByRow[list[Real]], scores: ByRow[RowScores], first_key: Index) -> ByRow[list[Real]]:
        keys = [first_key + div(self.lane, 4) + key for key in range(0, self.config.k.rows, 8)]

        def masked(rows: Iterable[RowScores]) -> ByRow[list[Real]]:
            return [list(map(row.score, products, keys)) for row, products in zip(rows, qk, strict=True)]

        if (prefix := scores[0].query.prefix) is None:
            return masked(scores)
        before_the_tree = first_key + self.config.k.rows <= prefix
        return lax.cond(
            before_the_tree, lambda: masked(row.in_the_prefix() for row in scores), lambda: masked(scores)
        )

    def _softmax(
        self, states: ByRow[RowState], scores: ByRow[list[Real]]
    ) -> tuple[ByRow[RowState], list[list[Packed]]]:
        """The weights come as right operands: for each query operand, a matrix for every 8 keys."""
        updates = [state.update(row, _KEY_LANES) for state, row in zip(states, scores, strict=True)]
        weights = [[x * _WEIGHT_GAIN for x in row] if self.config.fp8 else row for _, row in updates]
        p = [
            [
                ptx.transpose(convert.pack(x, y, self.config.operand_dtype))
                for x, y in zip(even, odd, strict=True)
            ]
            for even, odd in zip(weights[::2], weights[1::2], strict=True)
        ]
        return [state for state, _ in updates], p

    def _pv(self, v: TileReader, p: list[list[Packed]], states: ByRow[RowState]) -> ByRow[RowState]:
        accs = [list(state.acc) for state in states]
        for key in range(0, self.config.v.rows, MMA_KEYS):
            for i, values in enumerate(self._operands(v, key, len(accs[0]) // 2, transposed=True)):
                for weights, even, odd in zip(p, accs[::2], accs[1::2], strict=True):
                    c: Sequence[Real] = even[2 * i], odd[2 * i], even[2 * i + 1], odd[2 * i + 1]
                    c = self._mma(values, weights[key // 8 : key // 8 + 2], c)
                    even[2 * i], odd[2 * i], even[2 * i + 1], odd[2 * i + 1] = c
        return [dataclasses.replace(state, acc=acc) for state, acc in zip(states, accs, strict=True)]

    def _operands(
        self, tile: TileReader, key: int, count: int, *, transposed: bool
    ) -> Iterator[list[Packed]]:
        """Left operands of 16 keys and 16 channels, each loaded as it is needed."""
        fp8 = self.config.fp8
        matrices: list[Packed] = []
        for i in range(count):
            if fp8 is None:
                yield tile.matrices(key, 32 * i, transposed=transposed)
                continue
            # One load holds two operands. Transposed, a lane's bytes alternate between two channels.
            matrices = matrices[2:] or tile.matrices(key, 16 * i, transposed=transposed)
            (a, c), (b, d) = (fp8(each, interleaved=transposed) for each in matrices[:2])
            yield [a, c, b, d] if transposed else [a, b, c, d]

    def _mma(self, a: list[Packed], b: list[Packed], c: Sequence[Real]) -> list[Real]:
        return ptx.mma(a, b, c, self.config.operand_dtype)
