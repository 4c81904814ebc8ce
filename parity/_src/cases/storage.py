"""Rearranges a plain pool and table into the forms that a call's options name."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ref import pool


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
    stack = cache.new_full((layers, *cache.shape), math.nan)
    stack[layer] = cache
    return stack


def flat_starts(widths: Sequence[int]) -> list[int]:
    """The sequences lie last to first, so that no start can be taken for the end of the one before."""
    return [sum(widths[sequence + 1 :]) for sequence in range(len(widths))]


def flattened(table: Tensor, widths: Sequence[int]) -> Tensor:
    """Each row's first entries, at `flat_starts`. It is never empty."""
    rows = [row[:width] for row, width in zip(table, widths, strict=True)]
    return torch.cat(rows[::-1]) if any(widths) else table[0, :1]
