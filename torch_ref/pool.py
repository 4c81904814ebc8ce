"""How a pool stores tokens: the order of its axes, its layers, its scales and its page table."""

import torch
from torch import Tensor

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
LAYOUTS = ("NHD", "HND", "HPND", "NH2D")


def views(
    k_cache: Tensor,
    v_cache: Tensor | None,
    layout: str,
    layer: int | Tensor | None,
    v_head_dim: int | None = None,
) -> tuple[Tensor, Tensor] | None:
    """K and V as [pages, page_size, kv_heads, head_dim], with no copy; None if there is no such layer."""
    if v_head_dim is not None:
        if v_cache is not None or layout == "NH2D" or not 0 < v_head_dim <= k_cache.shape[-1]:
            raise ValueError(f"v_head_dim is {v_head_dim}; it needs so many channels in a pool without V")
        v_cache = k_cache[..., :v_head_dim]
    if layout not in LAYOUTS or (v_cache is None) != (layout == "NH2D"):
        raise ValueError(
            f"layout is {layout!r}; it must be one of {LAYOUTS}, with v_cache None for NH2D only"
        )
    k, v = k_cache.unbind(-2) if v_cache is None else (k_cache, v_cache)
    if layer is not None:
        if not 0 <= layer < len(k):
            return None
        k, v = k[int(layer)], v[int(layer)]
    order = {"HND": (0, 2, 1, 3), "HPND": (1, 2, 0, 3)}.get(layout, (0, 1, 2, 3))
    return k.permute(order), v.permute(order)


def table_rows(page_table: Tensor, page_starts: Tensor | None) -> list[Tensor]:
    """The entries that each sequence may use. In a flat table that is all from its start on."""
    if page_starts is None:
        return list(page_table)
    return [page_table[start:] if start >= 0 else page_table[:0] for start in page_starts.tolist()]


def real(stored: Tensor, scale: float | Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values that stored tokens, [..., kv_heads, head_dim], stand for."""
    if scale is None:
        return stored.to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    return (stored.to(wide) * _by_head(scale, wide, stored.device)).to(dtype)


def stored(tokens: Tensor, scale: float | Tensor | None, dtype: torch.dtype) -> Tensor:
    """The inverse of `real`. In FP8 a finite value saturates, and any other stays non-finite."""
    if scale is not None:
        tokens = tokens.float() / _by_head(scale, torch.float32, tokens.device)
    if dtype in FP8:
        tokens, largest = tokens.float(), torch.finfo(dtype).max
        beyond = tokens if dtype == torch.float8_e5m2 else torch.full_like(tokens, torch.nan).copysign(tokens)
        tokens = torch.where(tokens.isfinite(), tokens.clamp(-largest, largest), beyond)
    return tokens.to(dtype)


def _by_head(scale: float | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.as_tensor(scale, dtype=dtype, device=device).reshape(-1, 1)
