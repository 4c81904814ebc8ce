"""Conversions between float32, the 16-bit formats and FP8, in registers."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_attn._src.kernels.common import ptx
from jax_attn._src.kernels.common.ptx import Packed, Real, SmemAddress
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer, asm

VECTOR = 4  # channels that a thread loads or stores at once
VECTORS_APART = 4 * VECTOR  # where it has several of a row, which four lanes share
_SIGNS = -0x7FFF8000  # of two 16-bit numbers


def pack(low: Real, high: Real, dtype: DTypeLike) -> Packed:
    text = f"cvt.rn.{ptx.NAMES[np.dtype(dtype)]}x2.f32 $0, $2, $1;"
    return asm(text, low, high, results=[jnp.int32], pure=True)[0]


def unpack(pair: Packed, dtype: DTypeLike) -> list[Real]:
    text = "{ .reg .b16 x, y; mov.b32 {x, y}, $2; cvt.f32.f16 $0, x; cvt.f32.f16 $1, y; }"
    if dtype == jnp.bfloat16:
        text = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xffff0000; }"
    return asm(text, pair, results=[jnp.float32] * 2, pure=True)


def short_half_to_bfloat16(pair: Packed) -> Packed:
    """For values that were FP8, whose digits fit."""
    low, high = map(ptx.as_bits, unpack(pair, jnp.float16))
    return asm("prmt.b32 $0, $1, $2, 0x7632;", low, high, results=[jnp.int32], pure=True)[0]


def negate_chunk(address: SmemAddress) -> None:
    """Eight 16-bit numbers, in place."""
    ptx.store(address, [pair ^ _SIGNS for pair in ptx.load(address, 4, jnp.int32)])


def load_vector(source: Pointer, dtype: np.dtype) -> list[Real]:
    """Of 16 or 32 bits a channel."""
    if dtype == jnp.float32:
        return ptx.load(source, VECTOR, jnp.float32)
    return [x for pair in ptx.load(source, VECTOR // 2, jnp.int32) for x in unpack(pair, dtype)]


def store_vectors(target: Pointer, values: Sequence[Real], dtype: np.dtype) -> None:
    for i in range(len(values) // VECTOR):
        offset = i * VECTORS_APART * dtype.itemsize
        store_vector(target, values[i * VECTOR : (i + 1) * VECTOR], dtype, offset)


def store_vector(target: Pointer, values: Sequence[Real], dtype: np.dtype, offset: int = 0) -> None:
    if dtype.itemsize == 1:
        a, b, c, d = (_to_fp8(x, dtype) for x in values)
        values = [a | b << 8 | c << 16 | d << 24]
    elif dtype.itemsize == 2:
        values = [pack(values[i], values[i + 1], dtype) for i in (0, 2)]
    ptx.store(target, values, offset)


@dataclasses.dataclass(frozen=True)
class Fp8ToHalf:
    """Exact for every value, NaN and the subnormals included."""

    dtype: np.dtype
    in_hardware: bool

    @property
    def unit(self) -> float:
        """What a result must be multiplied by to be the stored value."""
        return 1.0 if self.in_hardware or self.dtype == jnp.float8_e5m2 else 256.0

    def __call__(self, four: Packed, *, interleaved: bool = False) -> list[Packed]:
        """Bytes 0 and 1, and bytes 2 and 3; or `interleaved`, 0 and 2, and 1 and 3."""
        if self.in_hardware and self.dtype == jnp.float8_e4m3fn:
            order = "prmt.b32 all, $2, 0, 0x3120;" if interleaved else "mov.b32 all, $2;"
            halves = "mov.b32 {x, y}, all; cvt.rn.f16x2.e4m3x2 $0, x; cvt.rn.f16x2.e4m3x2 $1, y;"
            text = f"{{ .reg .b32 all; .reg .b16 x, y; {order} {halves} }}"
            return asm(text, four, results=[jnp.int32] * 2, pure=True)
        # e5m2 is the high byte of a float16.
        selectors = ("0x2404", "0x3414") if interleaved else ("0x1404", "0x3424")
        rest = "mov.b32 $0, x;" if self.dtype == jnp.float8_e5m2 else _E4M3_FROM_THE_HIGH_BYTE
        texts = (f"{{ .reg .b32 x, m, n; prmt.b32 x, $1, 0, {each}; {rest} }}" for each in selectors)
        return [asm(text, four, results=[jnp.int32], pure=True)[0] for text in texts]


# The exponent moves one bit down, which leaves the value 2^8 too small. Only NaN, which is all ones, carries
# into the bit that this frees. Each `lop3` is (a & b) | c.
_E4M3_FROM_THE_HIGH_BYTE = (
    "shr.u32 m, x, 1; and.b32 m, m, 0x3f803f80; add.u32 n, m, 0x00800080;"
    " lop3.b32 m, n, 0x40004000, m, 0xea; lop3.b32 $0, x, 0x80008000, m, 0xea;"
)


def _to_fp8(x: Real, dtype: np.dtype) -> Packed:
    """Rounds to nearest even and saturates. In integers, because cards before 8.9 have no instruction."""
    info = jnp.finfo(dtype)
    dropped, rebias = 23 - info.nmant, (126 + info.minexp) << info.nmant
    magnitude = jnp.minimum(ptx.as_bits(x) & 0x7FFFFFFF, _bits(float(info.max)))
    normal = ((magnitude + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1)) >> dropped) - rebias
    # Beside this number, float32's last bit weighs what a subnormal's does, so the sum rounds it.
    anchor = float(info.smallest_subnormal) * 2**23
    subnormal = ptx.as_bits(ptx.as_real(magnitude) + anchor) - _bits(anchor)
    code = jnp.where(magnitude < _bits(float(info.smallest_normal)), subnormal, normal)
    is_nan = ptx.as_bits(x) & 0x7FFFFFFF > _bits(np.inf)
    return jnp.where(is_nan, jnp.int32(0x7F), code) | (ptx.as_bits(x) >> 24 & 0x80)


def _bits(x: float) -> int:
    return int(np.float32(x).view(np.int32))
