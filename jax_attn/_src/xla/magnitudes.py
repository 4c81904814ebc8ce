"""The sizes of what a query attends to, from which a bound on its rounding error follows."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Magnitudes:
    """One float32 for each query and head, over the keys that it sees. p is a weight, and |x| a 2-norm."""

    count: Array
    max_k: Array  # max |k|, times the scale once finished
    sum_v: Array  # sum |v|
    sum_pv: Array  # sum p |v|
    norm_pv: Array  # sqrt(sum p^2 |v|^2)
    max_p: Array

    @classmethod
    def empty(cls, zeros: Array) -> "Magnitudes":
        return cls(zeros, zeros, zeros, zeros, zeros, zeros)

    def update(self, weights: Array, alpha: Array, visible: Array, k: Array, v: Array) -> "Magnitudes":
        """Follows a step of the online softmax. `k` and `v` hold a norm for each of `weights`."""
        visible = jnp.broadcast_to(visible, weights.shape)
        k, v = jnp.where(visible, k, 0), jnp.where(visible, v, 0)
        return Magnitudes(
            count=self.count + visible.sum(axis=-1, dtype=jnp.float32),
            max_k=jnp.maximum(self.max_k, k.max(axis=-1)),
            sum_v=self.sum_v + v.sum(axis=-1),
            sum_pv=self.sum_pv * alpha + (weights * v).sum(axis=-1),
            norm_pv=jnp.hypot(self.norm_pv * alpha, norm(weights * v)),
            max_p=self.max_p,
        )

    def finish(self, row_max: Array, lse: Array, k_factor: float | Array, v_factor: Array) -> "Magnitudes":
        """Normalises the weights, whose largest is 1 until now, and applies the scales."""
        max_p = jnp.exp(jnp.minimum(row_max - lse, 0))
        v_factor = jnp.abs(v_factor)
        return Magnitudes(
            self.count,
            self.max_k * jnp.abs(k_factor),
            self.sum_v * v_factor,
            self.sum_pv * max_p * v_factor,
            self.norm_pv * max_p * v_factor,
            max_p,
        )


def norm(x: Array) -> Array:
    """Along the last axis. The squares of bfloat16 values can leave float32's range."""
    x = jnp.abs(x.astype(jnp.float32))
    largest = x.max(axis=-1, keepdims=True)
    unit = jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)
    return unit[..., 0] * jnp.sqrt(jnp.square(x / unit).sum(axis=-1))
