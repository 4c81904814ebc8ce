"""Restates an SDPA mask as padding, a causal edge and a window."""

import math
from typing import Any

import torch
from torch import Tensor

from jax_attn._tools import BadInput

HIDING = -1e4  # Models hide a key with this, with the dtype's minimum or with -inf.


def as_arguments(mask: Tensor, batch: int, queries: int, keys: int) -> dict[str, Any]:
    visible = _visible(mask, batch, queries, keys)
    key, query = torch.arange(keys), torch.arange(queries)
    live = visible.any(-1)
    start = visible.byte().argmax(-1)  # [batch, queries]
    stop = start + visible.sum(-1)
    ends = stop.amax(1)
    pads = torch.where(live, start, keys).amin(1).minimum(ends)
    in_sequence = ((pads[:, None] <= key) & (key < ends[:, None]))[:, None]
    padding = {"cache_leftpad": pads.int(), "kv_lens": ends.int()}
    if torch.equal(visible, in_sequence.expand_as(visible)):
        return padding | {"causal": False}

    first = torch.where(live, stop - 1 - query, -queries).amax(1)
    position = first[:, None] + query
    windowed = (live & (start > pads[:, None])).any()
    left = int(((position - start) * live).max()) if windowed else -1
    band = in_sequence & (key <= position[..., None])
    if not torch.equal(visible, band & (key >= position[..., None] - left) if windowed else band):
        raise BadInput("attn_mask is not made of padding, a causal edge and a window")
    return padding | {"causal": True, "window_size": (left, -1), "q_offsets": (first - pads).int()}


def _visible(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    try:
        mask = mask.expand(batch, mask.shape[-3] if mask.ndim > 2 else 1, queries, keys)
    except RuntimeError as error:
        needs = f"[{batch}, heads, {queries}, {keys}]"
        raise BadInput(f"attn_mask has shape {list(mask.shape)} and must broadcast to {needs}") from error
    if not (mask == mask[:, :1]).all():
        raise BadInput("attn_mask differs between heads, which is not supported")
    mask = mask[:, 0]
    if mask.dtype == torch.bool:
        return mask
    visible = mask == 0
    # A row that is finite and hidden throughout attends to every key.
    if not (visible | (mask == -math.inf) | ((mask <= HIDING) & visible.any(-1, keepdim=True))).all():
        raise BadInput(
            "attn_mask adds a bias, or hides a whole row with finite numbers; neither is supported"
        )
    return visible
