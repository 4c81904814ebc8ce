"""Online softmax over tiles of keys, for the kernels and for XLA alike."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

# A finite floor under the row_max: a row that has seen no key then gets weights of 0, not -inf - -inf.
MAX_FLOOR = -3e38


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Softmax:
    """The float32 statistics of each row of scores, in base 2, which the hardware's exponential uses."""

    row_max: Array  # [rows]; the largest scaled score so far
    # [rows]; the sum of exp2(scaled score - row_max). Or [rows, n] sums of every nth key, left to `summed`.
    row_sum: Array

    @classmethod
    def empty(cls, zeros: Array) -> "Softmax":
        """The state before any key, with the shape and layout of `zeros`."""
        return cls(zeros + MAX_FLOOR, zeros)

    def update(self, scores: Array, scale: float | Array) -> tuple["Softmax", Array, Array]:
        """Takes in [rows, keys] scores, -inf where masked, to be multiplied by a positive `scale`.

        Returns the new state, this tile's weights, and `alpha`, which rescales each row's earlier sums.
        """
        scale = scale * math.log2(math.e)
        row_max = jnp.maximum(self.row_max, scores.max(axis=-1) * scale)
        alpha = jnp.exp2(self.row_max - row_max)
        weights = jnp.exp2(scores * scale - by_row(row_max, scores))
        if self.row_sum.ndim == row_max.ndim:
            return Softmax(row_max, self.row_sum * alpha + weights.sum(axis=-1)), weights, alpha
        n = self.row_sum.shape[1]
        strips = (weights[:, left : left + n] for left in range(0, weights.shape[1], n))
        return Softmax(row_max, sum(strips, self.row_sum * by_row(alpha, self.row_sum))), weights, alpha

    def summed(self) -> "Softmax":
        return Softmax(self.row_max, self.row_sum.sum(axis=1))

    def spoiled(self, invalid: Array) -> "Softmax":
        return Softmax(self.row_max, self.row_sum + jnp.where(invalid, jnp.float32(jnp.nan), jnp.float32(0)))

    def finish(self, weighted_values: Array, invalid: Array) -> tuple[Array, Array]:
        """The output and the natural-log LSE: 0 and -inf for a row without keys, NaN if `invalid`."""
        row_sum = self.spoiled(invalid).row_sum
        inverse = 1 / jnp.where(row_sum == 0, jnp.float32(1), row_sum)
        return weighted_values * by_row(inverse, weighted_values), self.row_max * math.log(2) + jnp.log(
            row_sum
        )


def by_row(column: Array, like: Array) -> Array:
    """Repeats one value a row along the last axis of `like`, in the form that Mosaic GPU lowers."""
    return lax.broadcast_in_dim(column, like.shape, range(column.ndim))
