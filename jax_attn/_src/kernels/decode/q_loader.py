"""A warp's queries, from global memory straight into the registers of `mma`'s right operand."""

import dataclasses
import functools

import jax.numpy as jnp

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.common import convert, ptx
from jax_attn._src.kernels.common.epilogue import PackedRows
from jax_attn._src.kernels.common.ptx import Packed, Real, SmemAddress
from jax_attn._src.kernels.decode.config import MMA_KEYS, PARKED_PRODUCT_BYTES, Config
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer
from jax_attn._src.kernels.refs import GmemRef, Index

_DEPTH = MMA_KEYS  # channels in one product
_HALF_EXPONENT = 14  # of a row's largest channel, once it is in float16


@dataclasses.dataclass(frozen=True)
class QueryOperand:
    """Eight query rows. Lane 4g + t holds four channels of row g for each product."""

    products: list[list[Packed]]
    unit: Real | None = None  # what this lane's row was divided by
    parked: tuple[SmemAddress, ...] = ()  # where this thread finds its operands of the later products

    @classmethod
    def load(
        cls, q_ref: GmemRef, rows: PackedRows, first_row: Index, lane: Index, config: Config
    ) -> "QueryOperand":
        _, q_heads, head_dim = q_ref.shape
        row = Pointer(q_ref).plus(rows.vector_index(first_row + div(lane, 4), q_heads), 2 * head_dim)
        t, zero = rem(lane, 4), jnp.int32(0)

        def channels(first: int) -> list[Packed]:
            whole = first + _DEPTH <= head_dim
            if config.fp8 is None:
                low = ptx.load(row.plus(t, 4), 1, jnp.int32, 2 * first)
                return low + (ptx.load(row.plus(t, 4), 1, jnp.int32, 2 * first + 16) if whole else [zero])
            # `ldmatrix` gives a lane four adjacent FP8 channels of K, so it takes the same ones of q.
            pairs = ptx.load(row.plus(t if whole else rem(t, 2), 8), 2, jnp.int32, 2 * first)
            return pairs if whole else [jnp.where(t < 2, pair, zero) for pair in pairs]

        return cls([channels(first) for first in range(0, head_dim, _DEPTH)])

    def bfloat16_to_half(self) -> "QueryOperand":
        """FP8 keys convert cheaply only to float16, whose range is small. So each row is scaled into it.

        The scale is a power of two, and float16 has more digits, so only channels 2^31 times smaller than the
        row's largest lose any.
        """
        values = [[convert.unpack(pair, jnp.bfloat16) for pair in product] for product in self.products]
        largest = functools.reduce(
            ptx.maximum, (jnp.abs(x) for product in values for pair in product for x in pair)
        )
        for bit in 1, 2:
            largest = ptx.maximum(largest, ptx.shuffle_xor(largest, bit))
        exponent = (
            jnp.clip(ptx.as_bits(largest) >> 23, 64, 254) - _HALF_EXPONENT
        )  # with float32's bias of 127
        inverse = ptx.as_real((254 - exponent) << 23)
        products = [[convert.pack(x * inverse, y * inverse, jnp.float16) for x, y in each] for each in values]
        return QueryOperand(products, ptx.as_real(exponent << 23))

    def park(self, count: int, own: SmemAddress) -> "QueryOperand":
        """Frees the registers of the last `count` products. No other thread uses this memory."""
        kept = len(self.products) - count
        places = tuple(own + i * PARKED_PRODUCT_BYTES for i in range(count))
        for place, operand in zip(places, self.products[kept:], strict=True):
            ptx.store(place, operand)
        return dataclasses.replace(self, products=self.products[:kept], parked=places)

    def __len__(self) -> int:
        return len(self.products) + len(self.parked)

    def operand(self, product: int) -> list[Packed]:
        if product < len(self.products):
            return self.products[product]
        return ptx.load(self.parked[product - len(self.products)], 2, jnp.int32)

    def unit_of(self, row: Index) -> float | Real:
        return 1.0 if self.unit is None else ptx.shuffle(self.unit, 4 * row)
