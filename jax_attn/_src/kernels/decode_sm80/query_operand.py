"""Queries as the right operand of `mma`."""

from __future__ import annotations

import dataclasses
import functools

import jax.numpy as jnp

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.decode_sm80.config import (
    MMA_KEYS,
    PARKED_PRODUCT_BYTES,
    Config,
)
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Packed, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate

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
    ) -> QueryOperand:
        _, q_heads, head_dim = q_ref.shape
        row = Pointer(q_ref).plus(rows.vector_index(first_row + div(lane, 4), q_heads), 2 * head_dim)
        t, firsts = rem(lane, 4), range(0, head_dim, MMA_KEYS)
        readers = [config.reader] * (len(firsts) - config.rotary_products) + [
            config.rotary_reader
        ] * config.rotary_products
        return cls(
            [
                x.query_channels(row, t, at, whole=at + MMA_KEYS <= head_dim)
                for x, at in zip(readers, firsts, strict=True)
            ]
        )

    def negated(self, wanted: Predicate | bool) -> QueryOperand:
        signs = jnp.where(wanted, jnp.int32(ptx.SIGNS), jnp.int32(0))
        return QueryOperand([[pair ^ signs for pair in product] for product in self.products])

    def bfloat16_to_half(self, config: Config) -> QueryOperand:
        """8-bit keys convert cheaply only to float16, whose range is small. So each row is scaled into it.

        The scale is a power of two, and float16 has more digits, so only channels 2^31 times smaller than the
        row's largest lose any.
        """
        count = len(self) - config.rotary_products
        values = [[ptx.unpack(pair, jnp.bfloat16) for pair in product] for product in self.products[:count]]
        largest = functools.reduce(
            ptx.maximum, (jnp.abs(x) for product in values for pair in product for x in pair)
        )
        for bit in 1, 2:
            largest = ptx.maximum(largest, ptx.shuffle_xor(largest, bit))
        # With float32's bias of 127. The unit must stay normal, and so must a gain that takes it in.
        least = _HALF_EXPONENT + 1 if config.groups else 64
        exponent = jnp.clip(ptx.as_bits(largest) >> 23, least, 254) - _HALF_EXPONENT
        inverse = ptx.as_real((254 - exponent) << 23)
        products = [[ptx.pack(x * inverse, y * inverse, jnp.float16) for x, y in each] for each in values]
        return QueryOperand(products + self.products[count:], ptx.as_real(exponent << 23))

    def park(self, count: int, own: SmemAddress) -> QueryOperand:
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
