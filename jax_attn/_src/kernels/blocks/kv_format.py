"""How a kernel reads and writes what a pool stores. No other part of a kernel knows the formats."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jax_attn._src.call import Call
from jax_attn._src.core.integers import rem
from jax_attn._src.core.kv_format import Format, PackedLatent, is_quantised, largest, usable_scale
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.core.softmax import MIN_SCALE
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private.primitives import Pointer, asm
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Packed, Real
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.ops.tiles import TileReader

PRODUCT = 16  # channels of one `mma`


@dataclasses.dataclass(frozen=True)
class Groups:
    """A scaled pool's channels that share a scale. In DeepSeek's, rotary ones in bfloat16 follow them."""

    count: int
    channels: int  # of each
    rotary: int = 0

    @classmethod
    def of(cls, cache: Cache) -> tuple["Groups", ...]:
        """K's and V's, or none if the pool has no scales."""

        def one(format: Format, width: int) -> "Groups":
            assert format.groups is not None
            scaled = PackedLatent.SCALED if format.packed else width
            return cls(format.groups, scaled // format.groups, width - scaled)

        widths = cache.head_dim, cache.arrays[-1].shape[-1]
        return tuple(map(one, cache.formats, widths)) if cache.is_scaled else ()

    @property
    def scaled(self) -> int:
        return self.count * self.channels

    @property
    def products(self) -> int:
        """Of each."""
        return -(-self.channels // PRODUCT)


def rotary_part(pool: Pool) -> Pool:
    return dataclasses.replace(pool, columns=slice(PackedLatent.ROTARY_OFFSET, PackedLatent.BYTES))


@dataclasses.dataclass(frozen=True)
class Reader:
    """Of a pool in q's dtype, which the tensor cores take as it lies.

    Prefill uses `widened` to fill a tile. Decode takes `operands` straight from the stored bytes, as left
    operands of `mma`, and arranges its queries and outputs to suit the order in which they come.
    """

    dtype: np.dtype
    q_dtype: np.dtype  # what `widened` gives. For an 8-bit pool it may be replaced by the other 16-bit type.
    converts: ClassVar[bool] = False
    weight_gain: ClassVar[float] = 1.0  # for the softmax's weights, to keep them in the operands' range

    @staticmethod
    def of(call: Call, card: Target) -> "Reader":
        dtypes = call.cache.dtype, call.q.dtype
        return _ByteReader(*dtypes, card.converts_fp8) if call.cache.dtype.itemsize == 1 else Reader(*dtypes)

    @property
    def unit(self) -> float:
        """What a value that was read must be multiplied by to be the stored one."""
        return 1.0

    def widened(self, words: Sequence[Packed], scale: Real | None = None) -> list[Packed]:
        """The same channels as pairs in q's dtype. With their `scale`, the real values, free of `unit`.

        Zeros under a NaN scale are NaN, so an unseen row needs a scale of 0.
        """
        return list(words)

    @property
    def operand_dtype(self) -> np.dtype:
        return self.q_dtype

    def operands(self, tile: TileReader, key: int, count: int, *, transposed: bool) -> Iterator[list[Packed]]:
        """Of 16 keys and 16 channels, each loaded as it is needed."""
        return (tile.matrices(key, 32 * i, transposed=transposed) for i in range(count))

    def query_channels(self, row: Pointer, t: Index, first: int, *, whole: bool) -> list[Packed]:
        """Of the 16 channels from `first` on, or the 8 that are left, the four of lane 4g + t."""
        low = ptx.load(row.plus(t, 4), 1, jnp.int32, 2 * first)
        return low + (ptx.load(row.plus(t, 4), 1, jnp.int32, 2 * first + 16) if whole else [jnp.int32(0)])

    def output_channels(self, g: Index) -> tuple[Index, int]:
        """Of every 16, the first of the two that lane 4g + t adds up, and how far apart they are."""
        return g, 8


@dataclasses.dataclass(frozen=True)
class RotaryReader(Reader):
    """Of a packed pool's last channels, which are bfloat16 whatever q is."""

    def operands(self, tile: TileReader, key: int, count: int, *, transposed: bool) -> Iterator[list[Packed]]:
        def converted(pair: Packed) -> Packed:
            low, high = ptx.unpack(pair, self.dtype)
            return ptx.pack(low, high, self.q_dtype)

        operands = super().operands(tile, key, count, transposed=transposed)
        return operands if self.dtype == self.q_dtype else (list(map(converted, x)) for x in operands)


@dataclasses.dataclass(frozen=True)
class _ByteReader(Reader):
    """Of FP8 or int8, by way of float16, which is exact for every value, NaN and the subnormals included."""

    in_hardware: bool
    converts = True
    weight_gain = 2.0**14  # This takes the weights' underflow down to 2^-38.

    @property
    def unit(self) -> float:
        return 256.0 if self.dtype == jnp.float8_e4m3fn and not self.in_hardware else 1.0

    def widened(self, words: Sequence[Packed], scale: Real | None = None) -> list[Packed]:
        pairs = [pair for word in words for pair in self._halves(word)]
        if scale is not None:
            factor = scale if self.unit == 1 else scale * self.unit
            reals = (ptx.unpack(pair, jnp.float16) for pair in pairs)
            return [ptx.pack(x * factor, y * factor, self.q_dtype) for x, y in reals]
        return list(map(_short_half_to_bfloat16, pairs)) if self.q_dtype == jnp.bfloat16 else pairs

    @property
    def operand_dtype(self) -> np.dtype:
        return np.dtype(jnp.float16)

    def operands(self, tile: TileReader, key: int, count: int, *, transposed: bool) -> Iterator[list[Packed]]:
        """One load holds two operands. Transposed, a lane's bytes alternate between two channels."""
        matrices: list[Packed] = []
        for i in range(count):
            matrices = matrices[2:] or tile.matrices(key, 16 * i, transposed=transposed)
            (a, c), (b, d) = (self._halves(each, interleaved=transposed) for each in matrices[:2])
            yield [a, c, b, d] if transposed else [a, b, c, d]

    def query_channels(self, row: Pointer, t: Index, first: int, *, whole: bool) -> list[Packed]:
        """`ldmatrix` gives a lane four adjacent channels of K, so it takes the same ones of q."""
        pairs = ptx.load(row.plus(t if whole else rem(t, 2), 8), 2, jnp.int32, 2 * first)
        return pairs if whole else [jnp.where(t < 2, pair, jnp.int32(0)) for pair in pairs]

    def output_channels(self, g: Index) -> tuple[Index, int]:
        return 2 * g, 1

    def _halves(self, four: Packed, *, interleaved: bool = False) -> list[Packed]:
        """Bytes 0 and 1, and bytes 2 and 3; or `interleaved`, 0 and 2, and 1 and 3."""
        if self.dtype == jnp.int8:
            biased, selectors = four ^ _BYTE_SIGNS, (0x4240, 0x4341) if interleaved else (0x4140, 0x4342)
            texts = (_HALVES_FROM_BIASED_BYTES.format(selector=each) for each in selectors)
            return [asm(text, biased, results=[jnp.int32], pure=True)[0] for text in texts]
        if self.in_hardware and self.dtype == jnp.float8_e4m3fn:
            order = "prmt.b32 all, $2, 0, 0x3120;" if interleaved else "mov.b32 all, $2;"
            halves = "mov.b32 {x, y}, all; cvt.rn.f16x2.e4m3x2 $0, x; cvt.rn.f16x2.e4m3x2 $1, y;"
            text = f"{{ .reg .b32 all; .reg .b16 x, y; {order} {halves} }}"
            return asm(text, four, results=[jnp.int32] * 2, pure=True)
        # e5m2 is the high byte of a float16.
        selectors = (0x2404, 0x3414) if interleaved else (0x1404, 0x3424)
        rest = "mov.b32 $0, x;" if self.dtype == jnp.float8_e5m2 else _E4M3_FROM_THE_HIGH_BYTE
        texts = (f"{{ .reg .b32 x, m, n; prmt.b32 x, $1, 0, {each:#x}; {rest} }}" for each in selectors)
        return [asm(text, four, results=[jnp.int32], pure=True)[0] for text in texts]


def write_vector(target: Pointer, values: Sequence[Real], dtype: np.dtype) -> None:
    """Four channels into a pool."""
    if is_quantised(dtype):
        ptx.store(target, [_word([_to_fp8(x, dtype) for x in values])])
    else:
        ptx.store_vectors(target, values, dtype)


def group_scale(values: Sequence[Real], lanes: int, dtype: np.dtype) -> Real:
    """As `core.kv_format.stored`, of a group whose values so many neighbouring lanes hold."""
    # As integers, magnitudes keep their order, and NaN comes last.
    magnitude = functools.reduce(jnp.maximum, (ptx.as_bits(x) & 0x7FFFFFFF for x in values))
    for bit in range(lanes.bit_length() - 1):
        magnitude = jnp.maximum(magnitude, ptx.shuffle_xor(magnitude, 1 << bit))
    scale = ptx.divide(ptx.as_real(jnp.minimum(magnitude, _bits(np.inf))), jnp.float32(largest(dtype)))
    return usable_scale(ptx.maximum(scale, jnp.float32(MIN_SCALE)))


def write_scaled_vector(
    target: Pointer, values: Sequence[Real], scale: Real, dtype: np.dtype, card: Target
) -> None:
    """Four channels of a group, under its `group_scale`. So each quotient is finite, and within the range."""
    values = [ptx.divide(x, scale) for x in values]
    if dtype == jnp.int8:  # Beside this number, float32's last bit weighs 1, so the sum rounds.
        word = _word([ptx.as_bits(x + 1.5 * 2**23) & 0xFF for x in values])
    elif card.converts_fp8:
        convert = f"cvt.rn.satfinite.{'e5m2' if dtype == jnp.float8_e5m2 else 'e4m3'}x2.f32"
        text = f"{{ .reg .b16 x, y; {convert} x, $2, $1; {convert} y, $4, $3; mov.b32 $0, {{x, y}}; }}"
        (word,) = asm(text, *values, results=[jnp.int32], pure=True)
    else:
        word = _word([_to_fp8(x, dtype) for x in values])
    ptx.store(target, [jnp.where(scale < jnp.inf, word, jnp.int32(0))])


def _word(codes: Sequence[Packed]) -> Packed:
    a, b, c, d = codes
    return a | b << 8 | c << 16 | d << 24


def _short_half_to_bfloat16(pair: Packed) -> Packed:
    """For values that had 8 bits, whose digits fit."""
    low, high = map(ptx.as_bits, ptx.unpack(pair, jnp.float16))
    return asm("prmt.b32 $0, $1, $2, 0x7632;", low, high, results=[jnp.int32], pure=True)[0]


_BYTE_SIGNS = -0x7F7F7F80
# Under the high byte 0x64, a float16 is 1024 plus its low byte. 0x6480 is 1024 plus the bias of 128.
_HALVES_FROM_BIASED_BYTES = (
    "{{ .reg .b32 x, bias; prmt.b32 x, $1, 0x64, {selector:#x}; mov.b32 bias, 0x64806480;"
    " sub.f16x2 $0, x, bias; }}"
)

# The exponent moves one bit down, which leaves the value 2^8 too small. Only NaN, which is all ones, carries
# into the bit that this frees. Each `lop3` is (a & b) | c.
_E4M3_FROM_THE_HIGH_BYTE = (
    "shr.u32 m, x, 1; and.b32 m, m, 0x3f803f80; add.u32 n, m, 0x00800080;"
    " lop3.b32 m, n, 0x40004000, m, 0xea; lop3.b32 $0, x, 0x80008000, m, 0xea;"
)


def _to_fp8(x: Real, dtype: np.dtype) -> Packed:
    """As `core.kv_format.stored`. In integers, because cards before 8.9 have no instruction."""
    info = jnp.finfo(dtype)
    dropped, rebias = 23 - info.nmant, (126 + info.minexp) << info.nmant
    magnitude = jnp.minimum(ptx.as_bits(x) & 0x7FFFFFFF, _bits(float(info.max)))
    normal = ((magnitude + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1)) >> dropped) - rebias
    # Beside this number, float32's last bit weighs what a subnormal's does, so the sum rounds it.
    anchor = float(info.smallest_subnormal) * 2**23
    subnormal = ptx.as_bits(ptx.as_real(magnitude) + anchor) - _bits(anchor)
    code = jnp.where(magnitude < _bits(float(info.smallest_normal)), subnormal, normal)
    magnitude, infinity = ptx.as_bits(x) & 0x7FFFFFFF, _bits(np.inf)
    code = jnp.where(magnitude >= infinity, jnp.int32(0x7F), code)
    if dtype == jnp.float8_e5m2:
        code = jnp.where(magnitude == infinity, jnp.int32(0x7C), code)
    return code | (ptx.as_bits(x) >> 24 & 0x80)


def _bits(x: float) -> int:
    return int(np.float32(x).view(np.int32))
