"""Pools that keep a scale for each group of a token's channels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

SMALLEST_SCALE = 2.0**-126
# DeepSeek-V3.2's token: 512 channels in e4m3, a float32 scale for each 128 of them, and 64 in bfloat16.
PACKED_BYTES, PACKED_CHANNELS, PACKED_GROUPS, ROTARY_CHANNELS = 656, 512, 4, 64


class Quantized(NamedTuple):
    """As `jax_attn.Quantized`: a real value is the stored one times the scale of its group of channels."""

    values: Tensor  # int8 or FP8, of the pool's shape
    scales: Tensor  # float32; its last axis counts the groups


type Pool = Tensor | Quantized  # A uint8 tensor holds DeepSeek's packed tokens.


def is_packed(cache: Pool | None) -> bool:
    return isinstance(cache, Tensor) and cache.dtype == torch.uint8


def split(cache: Pool) -> tuple[Tensor, Tensor | None]:
    """A pool's values, and its scales if it has any. Only a packed pool is copied."""
    if not isinstance(cache, Tensor):
        return cache.values, cache.scales
    if not is_packed(cache):
        return cache, None
    if cache.shape[-1] != PACKED_BYTES:
        raise ValueError(f"a uint8 pool has {cache.shape[-1]} bytes a token; it needs {PACKED_BYTES}")
    parts = cache.split([PACKED_CHANNELS, 4 * PACKED_GROUPS, 2 * ROTARY_CHANNELS], -1)
    dtypes = torch.float8_e4m3fn, torch.float32, torch.bfloat16
    values, scales, rotary = (x.contiguous().view(dtype) for x, dtype in zip(parts, dtypes, strict=True))
    # The rotary channels are one more group.
    scales = per_channel(scales, PACKED_CHANNELS // ROTARY_CHANNELS)
    return torch.cat([values.bfloat16(), rotary], -1), torch.cat(
        [scales, torch.ones_like(scales[..., :1])], -1
    )


def joined(values: Tensor, scales: Tensor | None) -> Pool:
    """The inverse of `split`."""
    if scales is None or values.itemsize == 1:
        return values if scales is None else Quantized(values, scales)
    latent, rotary = values.split([PACKED_CHANNELS, ROTARY_CHANNELS], -1)
    return _bytes(
        latent.to(torch.float8_e4m3fn), scales[..., :-1].unflatten(-1, (PACKED_GROUPS, -1))[..., 0], rotary
    )


def per_channel(scales: Tensor, channels: int) -> Tensor:
    return scales.repeat_interleave(channels // scales.shape[-1], -1)


def quantized(tokens: Tensor, dtype: torch.dtype, groups: int) -> Quantized:
    """Each group's largest magnitude becomes the type's. A group that is not all finite gets a NaN scale."""
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    grouped = tokens.float().unflatten(-1, (groups, -1))
    top = grouped.abs().amax(-1, keepdim=True)
    # A GPU would multiply by the reciprocal of a Python number, which rounds differently.
    scales = (top / top.new_full((1,), largest)).clamp(min=SMALLEST_SCALE)
    values = torch.where(top.isfinite(), grouped / scales, 0).flatten(-2)
    values = values if dtype.is_floating_point else values.round()
    return Quantized(values.to(dtype), torch.where(top.isfinite(), scales, math.nan)[..., 0])


def packed(tokens: Tensor) -> Tensor:
    """[..., 576] -> uint8 [..., 656]"""
    latent, rotary = tokens.split([PACKED_CHANNELS, ROTARY_CHANNELS], -1)
    return _bytes(*quantized(latent, torch.float8_e4m3fn, PACKED_GROUPS), rotary.bfloat16())


def _bytes(*parts: Tensor) -> Tensor:
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
