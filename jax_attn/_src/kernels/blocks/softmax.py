"""The online softmax in one thread's registers. `core/softmax.py` has it on arrays."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_attn._src.core.softmax import LOG2_E, MAX_FLOOR, Scale
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Real
from jax_attn._src.kernels.ops.refs import Predicate

_WEIGHTS_AT_ONCE = 4  # a lane's, of a row, in one product with V


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowState:
    """A thread's share of one query row, over some of its keys. The output is `acc / row_sum`."""

    row_max: Real  # It lacks the `Scale` of the updates until `summed`.
    row_sum: Real  # of exp(score - row_max)
    acc: list[Real]  # some channels of the values, under the same weights

    @classmethod
    def empty(cls, channels: int, floor: float | Real = MAX_FLOOR) -> "RowState":
        return cls(jnp.float32(floor), jnp.float32(0), [jnp.float32(0)] * channels)

    def update(
        self, scores: Sequence[Real], lane_bits: Sequence[int], scale: Scale
    ) -> tuple["RowState", list[Real]]:
        """Takes in this thread's scores, -inf where masked, and gives their weights, to be added to `acc`.

        The lanes that differ in `lane_bits` have the row's other keys. Each keeps its own `row_sum`.
        """
        row_max = functools.reduce(ptx.maximum, scores, self.row_max)
        for bit in lane_bits:
            row_max = ptx.maximum(row_max, ptx.shuffle_xor(row_max, bit))
        if few := len(scores) <= _WEIGHTS_AT_ONCE:  # Subtracting first then costs less than choosing a slope.
            slope, shift = jnp.float32(scale.usual_slope), -row_max
            alpha = ptx.exp2((self.row_max + shift) * slope)
        else:
            slope = scale.slope(row_max)
            shift = -scale.rounded_product(row_max, slope)
            alpha = ptx.exp2(scale.rounded_product(self.row_max, slope) + shift)
        row_sum = self.row_sum
        weights: list[Real] = []
        for i, x in enumerate(scores):
            if i and i % _WEIGHTS_AT_ONCE == 0:
                # Adds 0. Without this wait for the sum, ptxas leaves it to the end and spills the weights.
                shift = ptx.fma(row_sum, jnp.float32(0), shift)
            weights.append(ptx.exp2((x + shift) * slope if few else ptx.fma(x, slope, shift)))
            row_sum = row_sum + weights[i] if i else ptx.fma(row_sum, alpha, weights[i])
        return RowState(row_max, row_sum, [x * alpha for x in self.acc]), weights

    def summed(self, lane_bits: Sequence[int], scale: Scale, scores: int) -> "RowState":
        """After updates with so many scores each. As `Softmax.summed`."""
        row_sum, acc = self.row_sum, self.acc
        if scores > _WEIGHTS_AT_ONCE:
            slope = scale.slope(self.row_max)
            undo = ptx.exp2(ptx.fma(-self.row_max, slope, scale.rounded_product(self.row_max, slope)))
            row_sum, acc = row_sum * undo, [x * undo for x in acc]
        for bit in lane_bits:
            row_sum += ptx.shuffle_xor(row_sum, bit)
        return RowState(scale.applied(self.row_max), row_sum, acc)

    def spoiled(self, invalid: Predicate) -> "RowState":
        return dataclasses.replace(self, row_sum=jnp.where(invalid, jnp.float32(jnp.nan), self.row_sum))

    @property
    def met_a_bad_value(self) -> Predicate:
        """Whether its weights are finite and a channel is not, or is nearly too large."""
        probe = jnp.float32(0)
        for x, y in zip(self.acc[::2], self.acc[1::2], strict=True):
            probe = ptx.fma(x, y, probe)
        return (self.row_sum < jnp.inf) & ~(jnp.abs(probe) < jnp.inf)

    def combined(self, *others: "RowState") -> "RowState":
        """Over the keys of all, added in the order given."""
        if not others:
            return self
        row_max = functools.reduce(ptx.maximum, (other.row_max for other in others), self.row_max)
        alpha = ptx.exp2((self.row_max - row_max) * LOG2_E)
        sums = [x * alpha for x in (self.row_sum, *self.acc)]
        for other in others:
            alpha = ptx.exp2((other.row_max - row_max) * LOG2_E)
            sums = [x + y * alpha for x, y in zip(sums, (other.row_sum, *other.acc), strict=True)]
        return RowState(row_max, sums[0], sums[1:])

    def with_sink(self, logit: Real) -> "RowState":
        """One more score, without a value, if the row has keys."""
        score = jnp.where(self.row_sum == 0, jnp.float32(-jnp.inf), logit)
        return self.combined(RowState(score, jnp.float32(1), [jnp.float32(0)] * len(self.acc)))

    def finish(self, gain: float | Real) -> tuple[list[Real], Real]:
        """The output times `gain`, and the natural-log LSE: 0 and -inf for a row without keys."""
        gain = ptx.reciprocal(jnp.where(self.row_sum == 0, jnp.float32(1), self.row_sum)) * gain
        return [x * gain for x in self.acc], self.row_max + ptx.log2(self.row_sum) * math.log(2)


def tanh(x: Real, factor: float | Real) -> Real:
    """The hardware's own has a relative error of 2^-11, which a cap of 50 turns into 2% of a weight."""
    return 1 - 2 * ptx.reciprocal(1 + ptx.exp2(x * (factor * (2 * LOG2_E))))
