"""One warp's loop over its keys: QK, the mask, the softmax and PV."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.scores import RowScores
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.blocks.value_unit import ValueUnit
from jax_attn._src.kernels.decode_sm80.config import (
    MMA_KEYS,
    Config,
)
from jax_attn._src.kernels.decode_sm80.kv_pipeline import Ahead, KVPipeline, Stage
from jax_attn._src.kernels.decode_sm80.query_operand import QueryOperand
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Packed, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tiles import TileReader

_KEY_LANES = (4, 8, 16)  # the bits of a lane's number that are g's

type ByRow[T] = list[T]  # two for each query operand
type _Sums = tuple[ByRow[RowState], ByRow[ValueUnit]]  # without units, unless the pool has scales
type _Carry = tuple[_Sums, Ahead, Predicate]
type _Products = list[list[list[Real]]]  # `mma`'s results, by 16 keys and by query operand
# For the 16 keys from the first argument on and V's ith 16 channels: a right operand for each query operand.
type _Weights = Callable[[int, int], list[list[Packed]]]


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """The keys are the rows of each product and the queries its columns, eight at a time.

    So a small GQA group is padded to 8, and K and V are left operands, which can be converted in registers.
    Lane 4g + t has the query rows 2t and 2t + 1, with the scores of keys g and g + 8 of every 16.
    """

    config: Config
    pipeline: KVPipeline
    lane: Index

    def prologue(self) -> tuple[Predicate, Index | None]:
        """Fills the pipeline. Returns whether this lane met a bad page, and the last `Ahead.blocks`."""

        def load(step: Index, carry: tuple[Predicate, Index | None]) -> tuple[Predicate, Index | None]:
            ahead = self.pipeline.look_up(step, carry[1])
            return carry[0] | self.pipeline.load(step, ahead), ahead.blocks

        start = jnp.bool_(False), self.pipeline.blocks(jnp.int32(0))
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.config.stages), load, start)

    def run(
        self,
        q: list[QueryOperand],
        scores: ByRow[RowScores],
        q_units: ByRow[float | Real],
        bad_page: Predicate,
        blocks: Index | None,
    ) -> tuple[ByRow[RowState], Predicate]:
        pipeline, stages = self.pipeline, self.config.stages

        def add(step: Index, stage: Stage, positions: list[Index] | None, sums: _Sums) -> _Sums:
            qk = self._scaled_qk(stage, q, q_units) if self.config.groups else self._qk(stage.k, q)
            if positions is None:
                masked = self._masked(qk, scores, pipeline.first_key(step))
            else:
                masked = [list(map(row.selected, x, positions)) for row, x in zip(scores, qk, strict=True)]
            if self.config.groups:
                (states, units), p = self._scaled_softmax(sums, masked, scores, stage)
            else:
                (states, p), units = self._softmax(sums[0], masked, scores), []
            return self._pv(stage.v, p, states), units

        def attend(step: Index, carry: _Carry) -> _Carry:
            sums, ahead, bad_page = carry
            stage = pipeline.wait(step)
            if self.config.selects:  # A short sequence leaves most of its selection empty.
                positions = stage.words.column(0, jnp.int32)
                any_key = ptx.any_lane(functools.reduce(jnp.maximum, positions) >= 0)
                sums = lax.cond(any_key, functools.partial(add, step, stage, positions), lambda x: x, sums)
            else:
                sums = add(step, stage, None, sums)
            pipeline.release()
            loader = pipeline.anew() if self.config.parks_all else pipeline
            bad_page |= loader.load(step + stages, ahead)
            return sums, loader.look_up(step + stages + 1, ahead.blocks), bad_page  # a step ahead

        empty = [RowState.empty(2 * pl.cdiv(self.config.channels, MMA_KEYS)) for _ in scores]
        units = [ValueUnit() for _ in scores if self.config.groups]
        carry = (empty, units), pipeline.look_up(jnp.int32(stages), blocks), bad_page
        (states, units), _, bad_page = lax.fori_loop(jnp.int32(0), pipeline.tiles.count, attend, carry)
        if units:
            states = [
                _rescaled(state, state.acc, unit.size) for state, unit in zip(states, units, strict=True)
            ]
        return [
            state.summed(_KEY_LANES, row.scale, self.config.k.rows // 8)
            for state, row in zip(states, scores, strict=True)
        ], bad_page

    def store(self, state: RowState, row: SmemAddress) -> None:
        """Into the epilogue's buffer."""
        g = div(self.lane, 4)
        first, apart = self.config.reader.output_channels(g)
        address = row + 4 * first
        for i, x in enumerate(state.acc):
            ptx.store(address, [x], 4 * (i // 2 * MMA_KEYS + i % 2 * apart))
        pl.when(g == 0)(lambda: self.config.row_buffer.store_statistics(row, state))

    def rows(self, first_row: Index) -> ByRow[Index]:
        """This lane's, given the warp's first."""
        first = first_row + 2 * rem(self.lane, 4)
        return [first + (8 * tile + i) for tile in range(self.config.query_tiles) for i in (0, 1)]

    def _qk(self, k: TileReader, q: list[QueryOperand]) -> ByRow[list[Real]]:
        operands = [functools.cache(each.operand) for each in q]  # What is parked is loaded once a tile.
        reader, blocks = self.config.reader, []
        for key in range(0, self.config.k.rows, MMA_KEYS):
            sums = [[jnp.float32(0)] * 4 for _ in q]
            for depth, keys in enumerate(reader.operands(k, key, len(q[0]), transposed=False)):
                sums = [
                    ptx.mma(keys, x(depth), c, reader.operand_dtype)
                    for x, c in zip(operands, sums, strict=True)
                ]
            blocks.append(sums)
        return _by_row(blocks)

    def _scaled_qk(
        self, stage: Stage, q: list[QueryOperand], units: ByRow[float | Real]
    ) -> ByRow[list[Real]]:
        """Group by group over all the keys, so that what is parked need not stay in registers."""
        config, groups, firsts = self.config, self.config.groups[0], range(0, self.config.k.rows, MMA_KEYS)
        depth, zeros = groups.count * groups.products, [[[jnp.float32(0)] * 4 for _ in q] for _ in firsts]

        def operands(reader: Reader, tile: TileReader, count: int) -> Iterator[tuple[list[Packed], ...]]:
            return zip(*(reader.operands(tile, key, count, transposed=False) for key in firsts), strict=True)

        def added(
            sums: _Products, k: Iterable[tuple[int, Sequence[list[Packed]]]], reader: Reader
        ) -> _Products:
            for at, blocks in k:
                queries = [each.operand(at) for each in q]
                sums = [
                    [ptx.mma(keys, x, c, reader.operand_dtype) for x, c in zip(queries, own, strict=True)]
                    for keys, own in zip(blocks, sums, strict=True)
                ]
            return sums

        k, sums = enumerate(operands(config.reader, stage.k, depth)), [list(map(list, x)) for x in zeros]
        for group in range(groups.count):
            own = added(zeros, itertools.islice(k, groups.products), config.reader)
            scales = stage.k_scales.column(group)
            for block, tile, i in itertools.product(range(len(firsts)), range(len(q)), range(4)):
                # A tiny scale may make up for a huge query, so they meet before either meets a product.
                factor = scales[2 * block + i // 2] * units[2 * tile + i % 2]
                sums[block][tile][i] = ptx.fma(own[block][tile][i], factor, sums[block][tile][i])
        if stage.rotary:
            rotary = operands(config.rotary_reader, stage.rotary, config.rotary_products)
            sums = added(sums, enumerate(rotary, depth), config.rotary_reader)
        return _by_row(sums)

    def _masked(self, qk: ByRow[list[Real]], scores: ByRow[RowScores], first_key: Index) -> ByRow[list[Real]]:
        keys = [first_key + div(self.lane, 4) + key for key in range(0, self.config.k.rows, 8)]

        def masked(rows: Iterable[RowScores]) -> ByRow[list[Real]]:
            return [
                list(map(row.masked, map(row.score, x, keys), keys)) for row, x in zip(rows, qk, strict=True)
            ]

        if (prefix := scores[0].query.prefix) is None:
            return masked(scores)
        before_the_tree = first_key + self.config.k.rows <= prefix
        return lax.cond(
            before_the_tree, lambda: masked(row.in_the_prefix() for row in scores), lambda: masked(scores)
        )

    def _softmax(
        self, states: ByRow[RowState], masked: ByRow[list[Real]], scores: ByRow[RowScores]
    ) -> tuple[ByRow[RowState], _Weights]:
        updates = [
            state.update(x, _KEY_LANES, row.scale)
            for state, x, row in zip(states, masked, scores, strict=True)
        ]
        gain = self.config.reader.weight_gain
        weights = [row if gain == 1 else [x * gain for x in row] for _, row in updates]
        p = self._as_operands(weights)
        return [state for state, _ in updates], lambda key, _: [x[key // 8 : key // 8 + 2] for x in p]

    def _scaled_softmax(
        self, sums: _Sums, masked: ByRow[list[Real]], scores: ByRow[RowScores], stage: Stage
    ) -> tuple[_Sums, _Weights]:
        """V's scales go into the weights, which so differ from group to group."""
        groups = self.config.groups[1]
        scales = [stage.v_scales.column(i) for i in range(pl.cdiv(self.config.channels, groups.channels))]
        magnitudes = [functools.reduce(ptx.maximum, map(jnp.abs, key)) for key in zip(*scales, strict=True)]
        states, units, weights = [], [], []
        for state, unit, x, row in zip(*sums, masked, scores, strict=True):
            # Sums of just 1 come back as the factor by which the softmax rescales them.
            updated, own = dataclasses.replace(state, acc=[jnp.float32(1)]).update(x, _KEY_LANES, row.scale)
            unit, alpha = unit.update(updated.acc[0], own, magnitudes, _KEY_LANES)
            states.append(_rescaled(updated, state.acc, alpha))
            units.append(unit)
            weights.append([x * unit.inverse for x in own])

        @functools.cache
        def of_group(key: int, group: int) -> list[list[Packed]]:
            # Several groups' scales are read again, because there are no registers to keep them.
            own = slice(key // 8, key // 8 + 2)
            pair = scales[0][own] if len(scales) == 1 else stage.v_scales.pair(group, key)
            return self._as_operands([list(map(operator.mul, row[own], pair)) for row in weights])

        return (states, units), lambda key, i: of_group(key, i // groups.products)

    def _as_operands(self, weights: ByRow[list[Real]]) -> list[list[Packed]]:
        """For each query operand, a matrix for every 8 keys."""
        return [
            [
                ptx.transpose(ptx.pack(x, y, self.config.reader.operand_dtype))
                for x, y in zip(even, odd, strict=True)
            ]
            for even, odd in zip(weights[::2], weights[1::2], strict=True)
        ]

    def _pv(self, v: TileReader, p: _Weights, states: ByRow[RowState]) -> ByRow[RowState]:
        accs, reader = [list(state.acc) for state in states], self.config.reader
        for key in range(0, self.config.k.rows, MMA_KEYS):
            for i, values in enumerate(reader.operands(v, key, len(accs[0]) // 2, transposed=True)):
                for weights, even, odd in zip(p(key, i), accs[::2], accs[1::2], strict=True):
                    c: Sequence[Real] = even[2 * i], odd[2 * i], even[2 * i + 1], odd[2 * i + 1]
                    c = ptx.mma(values, weights, c, reader.operand_dtype)
                    even[2 * i], odd[2 * i], even[2 * i + 1], odd[2 * i + 1] = c
        return [dataclasses.replace(state, acc=acc) for state, acc in zip(states, accs, strict=True)]


def _by_row(products: _Products) -> ByRow[list[Real]]:
    rows = range(2 * len(products[0]))
    return [[x for block in products for x in block[row // 2][row % 2 :: 2]] for row in rows]


def _rescaled(state: RowState, acc: list[Real], factor: Real) -> RowState:
    return dataclasses.replace(state, acc=[x * factor for x in acc])
