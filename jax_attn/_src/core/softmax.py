"""Online softmax over tiles of keys, for the kernels and for XLA alike."""

import dataclasses
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LOG2_E = math.log2(math.e)
# A finite floor under the row_max: a row that has seen no key then gets weights of 0, not -inf - -inf.
MAX_FLOOR = float(np.finfo(np.float32).min)
MIN_SCALE = 2.0**-126  # A masked score is -inf, and 0 times that is NaN.


@dataclasses.dataclass(frozen=True)
class Scale:
    """A positive factor of the scores, which a kernel applies for free: `exp2(score * slope - max * slope)`.

    That is one FMA, so the first product is exact and the second is rounded. The largest score's exponent is
    then not 0 but the rounding error. That cancels in the end, but overflows once the scores are huge. Such a
    row takes a power of two as its slope, which makes both products exact. That changes the weights only of
    keys within a few float32 roundings of the largest, because neighbouring float32s are so far apart there.
    """

    factor: float | Array
    power_of_two: float | Array  # the largest up to the factor, so that no finite score overflows
    rounded_product: Callable[[Array, Array], Array]  # which the compiler cannot fuse into an FMA
    exact_product: Callable[[Array, Array], Array] = operator.mul  # which it does
    lift: int = 0  # The weights are 2 ** lift times too large, so that few underflow in a narrow dtype.
    huge: float = 2.0**26  # Below it, the rounding error makes a weight at most 4 times too large.

    @property
    def usual_slope(self) -> float | Array:
        slope = self.factor * LOG2_E
        return jnp.minimum(slope, -MAX_FLOOR) if isinstance(slope, Array) else min(slope, -MAX_FLOOR)

    def slope(self, row_max: Array) -> Array:
        usual = self.usual_slope
        huge = jnp.abs(row_max) >= (
            self.huge / usual if isinstance(usual, Array) else min(self.huge / usual, -MAX_FLOOR)
        )
        return jnp.where(huge, jnp.float32(self.power_of_two), jnp.float32(usual))

    def lifted(self, shift: Array, slope: Array) -> Array:
        """A huge row's shift is too coarse to be moved."""
        return shift - jnp.where(slope == self.usual_slope, jnp.float32(self.lift), 0) if self.lift else shift

    @property
    def floor(self) -> float | Array:
        """For a row_max, such that its product with the slope is finite."""
        power = self.power_of_two
        return (
            MAX_FLOOR * (1 / jnp.maximum(power, 1)) if isinstance(power, Array) else MAX_FLOOR / max(power, 1)
        )

    def applied(self, row_max: Array) -> Array:
        return jnp.maximum(row_max * self.factor, MAX_FLOOR)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Softmax:
    """The float32 statistics of each row of scores."""

    row_max: Array  # [rows]; the largest score so far. It lacks the `Scale` of the updates until `summed`.
    # [rows]; the sum of exp(score - row_max). Or [rows, n] sums of every nth key, left to `summed`.
    row_sum: Array

    @classmethod
    def empty(cls, zeros: Array) -> "Softmax":
        """The state before any key, with the shape and layout of `zeros`."""
        return cls(zeros + MAX_FLOOR, zeros)

    def update(self, scores: Array, scale: Scale | None = None) -> tuple["Softmax", Array, Array]:
        """Takes in [rows, keys] scores, -inf where masked.

        Returns the new state, this tile's weights, and `alpha`, which rescales each row's earlier sums.
        """
        row_max = jnp.maximum(self.row_max, scores.max(axis=-1))
        if scale is None:
            alpha, weights = jnp.exp(self.row_max - row_max), jnp.exp(scores - by_row(row_max, scores))
        else:
            slope = scale.slope(row_max)
            shift = scale.rounded_product(row_max, slope)
            alpha = jnp.exp2(scale.rounded_product(self.row_max, slope) - shift)
            shift = scale.lifted(shift, slope)
            weights = jnp.exp2(scale.exact_product(scores, by_row(slope, scores)) - by_row(shift, scores))
        if self.row_sum.ndim == row_max.ndim:
            return Softmax(row_max, self.row_sum * alpha + weights.sum(axis=-1)), weights, alpha
        n = self.row_sum.shape[1]
        strips = (weights[:, left : left + n] for left in range(0, weights.shape[1], n))
        return Softmax(row_max, sum(strips, self.row_sum * by_row(alpha, self.row_sum))), weights, alpha

    def undo(self, scale: Scale) -> Array:
        """What frees the sums of the shift's rounding error, in which two splits may differ."""
        slope = scale.slope(self.row_max)
        shift = scale.lifted(scale.rounded_product(self.row_max, slope), slope)
        return jnp.exp2(shift - scale.exact_product(self.row_max, slope))

    def summed(self, scale: Scale, acc: Array) -> tuple["Softmax", Array]:
        """And `acc`, both after `undo`."""
        undo = self.undo(scale)
        return Softmax(scale.applied(self.row_max), self.row_sum.sum(axis=1) * undo), acc * by_row(undo, acc)

    def spoiled(self, invalid: Array) -> "Softmax":
        return Softmax(self.row_max, self.row_sum + jnp.where(invalid, jnp.float32(jnp.nan), jnp.float32(0)))

    def finish(self, weighted_values: Array, invalid: Array) -> tuple[Array, Array]:
        """The output and the natural-log LSE: 0 and -inf for a row without keys, NaN if `invalid`."""
        row_sum = self.spoiled(invalid).row_sum
        inverse = 1 / jnp.where(row_sum == 0, jnp.float32(1), row_sum)
        return weighted_values * by_row(inverse, weighted_values), self.row_max + jnp.log(row_sum)


def by_row(column: Array, like: Array) -> Array:
    """Repeats one value a row along the last axis of `like`, in the form that Mosaic GPU lowers."""
    return lax.broadcast_in_dim(column, like.shape, range(column.ndim))
