"""Rearranges a plain pool and table into the forms that a call's options name."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ref import pool, scaled

NAN_BYTE = 0xFF  # Repeated, it is NaN in FP8, bfloat16 and float32, and -1 in int8.


def of_many_magnitudes(
    tokens: Tensor, groups: int, low: int, high: int, generator: torch.Generator
) -> Tensor:
    """Multiplies each token and head by 2^low to 2^high, and each of its groups by up to 4 times less."""

    def uniform(width: int) -> Tensor:
        return torch.rand(*tokens.shape[:-1], width, generator=generator, device=tokens.device)

    factors = 2 ** (low + (high - low) * uniform(1) - 2 * uniform(groups))
    return (tokens * scaled.per_channel(factors, tokens.shape[-1])).to(tokens.dtype)


def with_scales(cache: Tensor, dtype: torch.dtype, groups: int) -> scaled.Quantized:
    """As an append would store it, except that garbage is NaN in the values too, where they can be."""
    values, scales = scaled.quantized(cache, dtype, groups)
    values.view(torch.uint8)[scaled.per_channel(scales, cache.shape[-1]).isnan()] = NAN_BYTE
    return scaled.Quantized(values, scales)


def packed_latent(cache: Tensor) -> Tensor:
    return scaled.packed(cache).masked_fill(~cache.isfinite().any(-1, keepdim=True), NAN_BYTE)


def quantised(cache: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """As an append would store it, except that infinite garbage does not become finite."""
    if scale is None and dtype == cache.dtype:
        return cache
    stored = pool.stored(cache, scale, dtype)
    return torch.where(cache.isinf(), cache.float(), stored.float()).to(dtype)


def laid_out(pools: list[Tensor], layout: str) -> list[Tensor]:
    """The one or two arrays that hold NHD pools in that layout."""
    if layout == "NH2D":
        return [torch.stack(pools, dim=-2)]
    order = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "HPND": (2, 0, 1, 3)}[layout]
    return [cache.permute(order).contiguous() for cache in pools]


def among_layers(cache: Tensor, layer: int, layers: int) -> Tensor:
    """The other layers hold NaN, so that reading one shows in the output and writing one in its bits."""
    nan = math.nan if cache.is_floating_point() else NAN_BYTE if scaled.is_packed(cache) else -1
    stack = cache.new_full((layers, *cache.shape), nan)
    stack[layer] = cache
    return stack


def end_to_end(cache: Tensor, table: Tensor, kv_lens: Sequence[int], spare: int) -> Tensor:
    """An NHD pool's sequences in order, in pages of one token, and then `spare` of NaN. It is never empty."""
    rows = table.long().clamp(0, len(cache) - 1)
    tokens = [cache[row].flatten(0, 1)[:length] for row, length in zip(rows, kv_lens, strict=True)]
    rest = cache.new_full((max(spare, not sum(kv_lens)), *cache.shape[2:]), math.nan)
    return torch.cat([*tokens, rest])[:, None]


def flat_starts(widths: Sequence[int]) -> list[int]:
    """The sequences lie last to first, so that no start can be taken for the end of the one before."""
    return [sum(widths[sequence + 1 :]) for sequence in range(len(widths))]


def flattened(table: Tensor, widths: Sequence[int]) -> Tensor:
    """Each row's first entries, at `flat_starts`. It is never empty."""
    rows = [row[:width] for row, width in zip(table, widths, strict=True)]
    return torch.cat(rows[::-1]) if any(widths) else table[0, :1]
