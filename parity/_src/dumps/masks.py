"""Restates the masks of SDPA, transformers and `jax.nn` as padding, and a band or each query's range."""

import math

import torch
from torch import Tensor

from jax_attn._tools import BadInput
from parity._src.calls import Arguments
from parity._src.dumps.shapes import take

NAMES = ("attn_mask", "attention_mask", "mask", "bias")
HIDING = -1e4  # Models hide a key with this, with the dtype's minimum or with -inf.


def settle_causal(given: Arguments, notes: list[str], *, default: bool) -> None:
    """Sets `causal`, and `top_left` if query i sits at position i."""
    convention = given.get("convention")
    if "causal" not in given:
        if "is_causal" in given or convention == "jax.nn":
            given["causal"] = given.get("is_causal", False)
            given["top_left"] = convention == "jax.nn" or (given["causal"] and convention != "transformers")
        elif any(name in given and not _is_padding(name, given[name]) for name in NAMES):
            given["causal"] = False  # The mask says it all.
        else:
            given["causal"] = default
            if "cu_q_lens" in given:
                notes.append(
                    f"causal was not given; taken as {'true' if default else 'false, as in flash-attn'}"
                )


def restate(given: Arguments, batch: int, queries: int, keys: int) -> None:
    """Replaces the masks by the arguments that hide the same keys."""
    masks = {name: given.pop(name) for name in NAMES if name in given}
    if "attention_mask" in masks and _is_padding("attention_mask", tokens := masks["attention_mask"]):
        tokens = take(masks, "attention_mask", batch, keys).bool()
        masks["attention_mask"] = tokens[:, None, None]
        if queries == keys or (given["causal"] and queries < keys):
            given["judged"] = tokens[:, keys - queries :].flatten()
        if tokens.all():
            del masks["attention_mask"]
    if not masks:
        return
    # Only SDPA defines the output of a query whose keys are all masked: zeros, unless a number masks them.
    given["needs_keys"] = any(
        name != "attn_mask" or (mask.is_floating_point() and (mask.isfinite() & (mask != 0)).any())
        for name, mask in masks.items()
    )
    visible = torch.ones(batch, queries, keys, dtype=torch.bool)
    for name, mask in masks.items():
        visible &= _visible(name, mask, batch, queries, keys)
    if "kv_lens" in given:
        visible &= torch.arange(keys) < take(given, "kv_lens", batch)[:, None, None]
    for name in (
        name for name in ("attention_chunk", "key_range", "tree_mask") if given.get(name) is not None
    ):
        raise BadInput(f"{name} is given beside {' and '.join(masks)}; give one mask that says it all")
    given |= _as_arguments(" and ".join(masks), _within_window(visible, given))
    given["top_left"] = False


def _is_padding(name: str, mask: Tensor) -> bool:
    """A tokenizer's [batch, keys], with 1 for each real token."""
    return name == "attention_mask" and mask.ndim == 2 and bool((mask >= 0).all() and mask.any())


def _visible(name: str, mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    try:
        mask = mask.expand(batch, mask.shape[-3] if mask.ndim > 2 else 1, queries, keys)
    except RuntimeError as error:
        needs = f"[{batch}, heads, {queries}, {keys}]"
        raise BadInput(f"{name} has shape {list(mask.shape)} and must broadcast to {needs}") from error
    if mask.is_floating_point() and not ((mask == 0) | (mask <= HIDING)).all():
        raise BadInput(f"{name} adds a bias, which is not supported")
    visible = mask == 0 if mask.is_floating_point() else mask
    if not (visible == visible[:, :1]).all():
        raise BadInput(f"{name} differs between heads, which is not supported")
    return visible[:, 0]


def _within_window(visible: Tensor, given: Arguments) -> Tensor:
    _, queries, keys = visible.shape
    left, right = (math.inf if side == -1 else side for side in given.get("window_size", (-1, -1)))
    # A static cache ends in keys that no query sees.
    end = max(int((visible.any(0).any(0) * torch.arange(1, keys + 1)).max()), min(queries, keys))
    position = torch.arange(queries, dtype=torch.float64)[:, None] + (
        0 if given.get("top_left") else end - queries
    )
    key = torch.arange(keys)
    return visible & (key >= position - left) & (key <= position + (0 if given["causal"] else right))


def _as_arguments(name: str, visible: Tensor) -> Arguments:
    _, queries, keys = visible.shape
    key, query = torch.arange(keys), torch.arange(queries)
    live = visible.any(-1)
    start = visible.byte().argmax(-1)  # [batch, queries]
    stop = start + visible.sum(-1)
    ends = stop.amax(1)
    pads = torch.where(live, start, keys).amin(1).minimum(ends)
    in_sequence = ((pads[:, None] <= key) & (key < ends[:, None]))[:, None]
    padding = {"cache_leftpad": pads.int(), "kv_lens": ends.int()}
    if torch.equal(visible, in_sequence.expand_as(visible)):
        return padding | {"causal": False, "window_size": (-1, -1)}

    # A window with two sides is a causal one whose queries sit further right.
    own = torch.where(live, stop - 1 - query, -queries).amax(1)
    windowed = (live & (start > pads[:, None])).any()
    for first in (own, own.max().expand_as(own)):  # A short sequence may never show its right edge.
        position = first[:, None] + query
        left = int(((position - start) * live).max()) if windowed else -1
        band = in_sequence & (key <= position[..., None])
        if torch.equal(visible, band & (key >= position[..., None] - left) if windowed else band):
            return padding | {"causal": True, "window_size": (left, -1), "q_offsets": (first - pads).int()}
    if torch.equal(visible, (key >= start[..., None]) & (key < stop[..., None])):  # as chunks and images are
        key_range = (torch.stack([start, stop], -1) - pads[:, None, None]).flatten(0, 1).int()
        return padding | {"causal": False, "window_size": (-1, -1), "key_range": key_range}
    raise BadInput(f"{name} is not made of padding and one range of keys for each query")
