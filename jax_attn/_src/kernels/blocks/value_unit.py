"""Keeps a row's weights within float16 once the values' scales are folded into them."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Real

_HALF_EXPONENT = 14  # of a row's largest product
_FLOOR = 2.0**-100  # so that the inverse is finite
_EXPONENT = 0x7F800000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ValueUnit:
    """A power of two, in which a row's sums are counted.

    It follows the largest product of a weight and a scale, as the softmax follows the largest score. Neither
    factor would do alone: a token with a huge scale may have no weight. Products under 2^-38 of it are lost.
    """

    largest: Real = dataclasses.field(default_factory=lambda: jnp.float32(_FLOOR))

    @property
    def size(self) -> Real:
        return ptx.as_real(self._exponent - (_HALF_EXPONENT << 23))

    @property
    def inverse(self) -> Real:
        return ptx.as_real((254 << 23) - (self._exponent - (_HALF_EXPONENT << 23)))

    def update(
        self, alpha: Real, weights: Sequence[Real], magnitudes: Sequence[Real], lane_bits: Sequence[int]
    ) -> tuple["ValueUnit", Real]:
        """With what the earlier sums must be multiplied by, in place of the softmax's `alpha`."""
        products = (x * y for x, y in zip(weights, magnitudes, strict=True))
        largest = functools.reduce(
            ptx.maximum, products, ptx.maximum(self.largest * alpha, jnp.float32(_FLOOR))
        )
        for bit in lane_bits:
            largest = ptx.maximum(largest, ptx.shuffle_xor(largest, bit))
        unit = ValueUnit(largest)
        return unit, ptx.rounded_product(alpha, self.size) * unit.inverse

    @property
    def _exponent(self) -> jax.Array:
        return ptx.as_bits(self.largest) & _EXPONENT
