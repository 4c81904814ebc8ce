"""How a pool stores a token: in the queries' dtype, in FP8, or in 8 bits with scales of its own.

`kernels/blocks/kv_format.py` reads each in a kernel.
"""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._src.core.softmax import MIN_SCALE

FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)
EIGHT_BITS = (jnp.int8, *FP8)


class _LikeAnArray:
    shape: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized(_LikeAnArray):
    """A pool of 8 bits with its own scales. It is a pytree, and stands wherever `k_cache` or `v_cache` does.

    A real value is the stored one times its scale. The append sets each scale to its group's largest
    magnitude over the dtype's, so nothing saturates. A group that holds a non-finite value becomes NaN.
    The scale of an unused slot may be anything.

    Attributes:
        values: int8, float8_e4m3fn or float8_e5m2, in the pool's shape.
        scales: float32, in that shape but for the last axis, which counts equal groups of channels.
            1 gives a scale for each token and head.
    """

    values: Any
    scales: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `values`."""
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        """That of `values`."""
        return self.values.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedLatent(_LikeAnArray):
    """DeepSeek-V3.2's token: 512 channels in e4m3, a float32 scale for each 128, and 64 in bfloat16."""

    bytes: Any  # uint8 [..., BYTES]
    SCALED: ClassVar[int] = 512
    GROUPS: ClassVar[int] = 4
    ROTARY_OFFSET: ClassVar[int] = 528
    BYTES: ClassVar[int] = 656
    CHANNELS: ClassVar[int] = 576

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.bytes.shape[:-1], self.CHANNELS

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.float8_e4m3fn)


@dataclasses.dataclass(frozen=True)
class Format:
    dtype: np.dtype
    groups: int | None = None  # of channels, each with a scale
    packed: bool = False

    @classmethod
    def of(cls, pool: Any) -> "Format":
        if isinstance(pool, PackedLatent):
            return cls(pool.dtype, PackedLatent.GROUPS, packed=True)
        return cls(pool.dtype, pool.scales.shape[-1] if isinstance(pool, Quantized) else None)


def is_quantised(dtype: Any) -> bool:
    """Whether stored values must be converted before any arithmetic."""
    return dtype in EIGHT_BITS


def largest(dtype: Any) -> float:
    return 127.0 if dtype == jnp.int8 else float(jnp.finfo(dtype).max)


def usable_scale(scale: Array) -> Array:
    """NaN in place of a divisor that would lose the tokens. A negative one loses nothing."""
    return jnp.where((jnp.abs(scale) >= MIN_SCALE) & (jnp.abs(scale) < jnp.inf), scale, jnp.float32(jnp.nan))


def stored(tokens: Array, format: Format) -> Any:
    """[..., channels] as a pool of that format holds them."""
    if format.groups is None:
        return _cast(tokens, format.dtype)
    if format.packed:
        own = stored(tokens[..., : PackedLatent.SCALED], dataclasses.replace(format, packed=False))
        parts = own.values, own.scales, tokens[..., PackedLatent.SCALED :].astype(jnp.bfloat16)
        return PackedLatent(jnp.concatenate([part.view(jnp.uint8) for part in parts], axis=-1))
    groups = _grouped(tokens.astype(jnp.float32), format.groups)
    magnitude = jnp.where(jnp.isnan(groups), jnp.inf, jnp.abs(groups)).max(axis=-1)
    scales = divided(magnitude, jnp.full_like(magnitude, largest(format.dtype)))
    scales = usable_scale(jnp.maximum(scales, MIN_SCALE))
    values = divided(groups, jnp.broadcast_to(scales[..., None], groups.shape))
    values = jnp.where(jnp.isnan(scales)[..., None], 0, values)
    return Quantized(_cast(values, format.dtype).reshape(tokens.shape), scales)


def real(tokens: Any) -> Array:
    """What stored tokens stand for: in float32 if they have scales."""
    if isinstance(tokens, PackedLatent):
        values, scales, rotary = jnp.split(tokens.bytes, [tokens.SCALED, tokens.ROTARY_OFFSET], axis=-1)
        scaled = real(Quantized(values.view(tokens.dtype), scales.view(jnp.float32)))
        return jnp.concatenate([scaled, rotary.view(jnp.bfloat16).astype(jnp.float32)], axis=-1)
    if isinstance(tokens, Quantized):
        groups = _grouped(tokens.values.astype(jnp.float32), tokens.scales.shape[-1])
        return (groups * tokens.scales[..., None]).reshape(tokens.shape)
    return tokens


def divided(x: Array, divisor: Array) -> Array:
    """Rounded as the kernels and PyTorch do. XLA multiplies by a reciprocal, which moves ties of the cast."""

    def hidden() -> Array:
        return x / lax.optimization_barrier(divisor)

    def corrected() -> Array:  # On a GPU the barrier would cost a launch, and the remainder is one exact FMA.
        quotient = x / divisor
        step = (x - quotient * divisor) / divisor
        return jnp.where(jnp.isfinite(step) & (step != 0), quotient + step, quotient)

    return lax.platform_dependent(cpu=hidden, cuda=corrected, default=lambda: x / divisor)


def _grouped(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


def _cast(values: Array, dtype: Any) -> Array:
    """A finite value saturates in 8 bits. An infinite one stays so, or becomes NaN in e4m3fn."""
    if is_quantised(dtype):
        values = values.astype(jnp.float32)
        values = jnp.where(jnp.isfinite(values), jnp.clip(values, -largest(dtype), largest(dtype)), values)
    return (jnp.round(values) if dtype == jnp.int8 else values).astype(dtype)
