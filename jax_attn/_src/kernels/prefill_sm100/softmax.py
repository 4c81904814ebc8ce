"""The online softmax of a thread that owns a row of scores, whose output lies in tensor memory."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.rows import QueryRow
from jax_attn._src.core.softmax import Scale
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks.scores import RowScores
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.jax_private.primitives import asm
from jax_attn._src.kernels.ops import pairs, ptx, tensor_memory
from jax_attn._src.kernels.ops.pairs import Pair
from jax_attn._src.kernels.ops.ptx import Packed, Real
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tensor_memory import TmemAddress

WORD = 32  # keys, whose mask is one register
_SLACK = 8.0  # A weight may grow to 2 to this power before its row's maximum is raised.
_CHAINS = 4  # of dependent instructions
_RESCALED_AT_ONCE = 16  # columns


def masked_scores(row: RowScores, products: list[Real], first_key: Index, on_edge: Predicate) -> list[Real]:
    """But for the row's `scale`."""
    distance = (row.query.position - first_key).astype(jnp.float32)  # A conversion each would be slow.
    scores = [
        row.score_mod.apply(x, functools.partial(jnp.subtract, distance, i)) for i, x in enumerate(products)
    ]

    def masked() -> list[Real]:
        words = range(0, len(scores), WORD)
        return [x for at in words for x in _without(scores[at : at + WORD], _hidden(row, first_key + at))]

    return lax.cond(on_edge, masked, lambda: scores)


def _hidden(row: RowScores, start: Index) -> Index:
    """A bit for each of the keys from `start` on."""
    query = row.query
    bits = _bits_from(query.plain_end - start)
    if row.hides_earlier_keys:
        bits |= ~_bits_from(query.first - start)
    return bits if query.prefix is None else bits & ~_seen_in_the_tree(query, query.prefix, start)


def _bits_from(bit: Index) -> Index:
    """A shift by 32 or more gives 0."""
    return asm("shl.b32 $0, -1, $1;", jnp.maximum(bit, 0), results=[jnp.int32], pure=True)[0]


def _seen_in_the_tree(query: QueryRow, prefix: Index, start: Index) -> Index:
    def add(bit: Index, bits: Index) -> Index:
        return bits | query.sees(query.key_position(start + bit)).astype(jnp.int32) << bit

    return lax.fori_loop(jnp.maximum(prefix - start, 0), jnp.int32(WORD), add, jnp.int32(0))


def _without(scores: list[Real], bits: Index) -> list[Real]:
    """In the order in which ptxas turns seven bits into predicates with one `R2P`."""
    steps = (
        f"and.b32 n, ${2 * WORD}, {1 << i:#x}; setp.ne.b32 p, n, 0; selp.f32 ${i}, 0fFF800000, ${i}, p;"
        for i in range(WORD)
    )
    text = "\n".join(["{ .reg .b32 n; .reg .pred p;", *steps, "}"])
    return asm(text, *scores, bits, results=[jnp.float32] * WORD, pure=True, in_place=True)


def largest(scores: list[Real]) -> Real:
    """The assembler joins every two steps of a chain in one instruction, for which ptxas 12.8 has no name."""
    chains = scores[:_CHAINS]
    for i, pair in enumerate(pairs.of(scores[_CHAINS:])):
        chains[i % _CHAINS] = functools.reduce(ptx.maximum, pair, chains[i % _CHAINS])
    return functools.reduce(ptx.maximum, chains)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistics:
    """As in `RowState`, but `row_max` may lag behind the scores, so that the output is seldom rescaled."""

    row_max: Real
    sums: list[Pair]

    @classmethod
    def empty(cls, scale: Scale) -> "Statistics":
        return cls(jnp.float32(scale.floor), [[jnp.float32(0)] * 2] * 2)

    def state(self, scale: Scale) -> RowState:
        """Its one channel is what the output must be multiplied by."""
        row_sum = functools.reduce(jnp.add, (x for pair in self.sums for x in pair))
        return RowState(self.row_max, row_sum, [jnp.float32(1)]).summed((), scale, WORD)


@dataclasses.dataclass(frozen=True)
class RowSoftmax:
    scale: Scale
    tuned: tuning.Tcgen05
    dtype: jnp.dtype  # of the weights
    output: TmemAddress  # of this warp's lanes
    columns: int

    def raised(
        self, old: Statistics, top: Real, has_output: Predicate, wait: Callable[[], None]
    ) -> Statistics:
        """For scores up to `top`. A row decides for itself, so no other changes its bits.

        `wait` returns once the products with the earlier weights are complete.
        """
        scale, row_max = self.scale, ptx.maximum(old.row_max, top)
        if self.tuned.lazy_rescale:
            rises = (row_max - old.row_max) * scale.usual_slope > _SLACK
            row_max = jnp.where(rises | (old.row_max == scale.floor), row_max, old.row_max)

        def rescaled() -> list[Pair]:
            slope = scale.slope(row_max)
            alpha = ptx.exp2(
                scale.rounded_product(old.row_max, slope) - scale.rounded_product(row_max, slope)
            )
            wait()
            self._rescale_output(alpha)
            return [pairs.multiply(each, [alpha] * 2) for each in old.sums]

        changes = ptx.any_lane(has_output & (row_max != old.row_max))
        return Statistics(row_max, lax.cond(changes, rescaled, lambda: old.sums))

    def weigh(
        self, old: Statistics, scores: list[Real], store: Callable[[int, list[Packed]], None]
    ) -> Statistics:
        """Gives `store` the weights of every `WORD` of keys, and the number of the first."""
        slope = self.scale.slope(old.row_max)
        shift, sums = -self.scale.rounded_product(old.row_max, slope), list(old.sums)
        for at in range(0, len(scores), WORD):
            packed = []
            for i, pair in enumerate(pairs.of(scores[at : at + WORD])):
                exponents = pairs.fma(pair, [slope] * 2, [shift] * 2)
                # The special function unit alone would take as long as the products.
                by_polynomial = self.tuned.polynomial and i % 8 == 7
                weights = pairs.exp2(exponents) if by_polynomial else list(map(ptx.exp2, exponents))
                sums[i % 2] = pairs.add(sums[i % 2], weights)
                packed.append(ptx.pack(weights[0], weights[1], self.dtype))
            store(at, packed)
        return Statistics(old.row_max, sums)

    def clear_output(self) -> None:
        @pl.loop(0, self.columns, step=_RESCALED_AT_ONCE)
        def _(column: Index) -> None:
            tensor_memory.store(self.output + column, [jnp.float32(0)] * _RESCALED_AT_ONCE)

        tensor_memory.release()

    def _rescale_output(self, alpha: Real) -> None:
        @pl.loop(0, self.columns, step=_RESCALED_AT_ONCE)
        def _(column: Index) -> None:
            old = tensor_memory.load(self.output + column, _RESCALED_AT_ONCE)
            new = [x for pair in pairs.of(old) for x in pairs.multiply(pair, [alpha] * 2)]
            tensor_memory.store(self.output + column, new)
