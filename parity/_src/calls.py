"""Views and measures of a call whose shapes and metadata are valid.

A canonical call has NHD pools of one layer, and a row of the table for each sequence.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ref import scaled
from torch_ref.backward import Gradients
from torch_ref.reference import Call

# A call's arguments by name. Each name has a type of its own.
type Arguments = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class KeyRanges:
    """For each row of q. A row past the last sequence has sequence -1 and sees nothing."""

    sequence: Tensor
    token: Tensor  # Its place among the sequence's queries.
    position: Tensor
    start: Tensor  # It sees the keys from start up to stop.
    stop: Tensor
    end_index: (
        Tensor  # In a tree, those two are positions on its path, and it sees no key from this index on.
    )

    @property
    def keys(self) -> Tensor:
        return self.stop - self.start


def keywords(call: Call) -> Arguments:
    """The call's arguments, less the options that are at their defaults."""
    given = ((field, getattr(call, field.name)) for field in dataclasses.fields(call))
    return {
        field.name: value for field, value in given if isinstance(value, Tensor) or value != field.default
    }


def arguments(call: Call) -> Arguments:
    """Its `keywords` as `paged_attention` takes them, with a pool's values and scales in one."""
    named = keywords(call)
    for name in (name for name in ("k_cache", "v_cache") if named[name] is not None):
        named[name] = scaled.joined(named[name], named.pop(f"{name}_scales", None))
    return named


def pools(call: Call) -> tuple[Tensor, Tensor]:
    views = call.pools
    assert views is not None
    return views


def _with_pools(call: Call, change: Callable[[Tensor], Tensor], **changes: Any) -> Call:
    """`change` gets the values and the scales in NHD, and of one layer. A latent pool stays one."""
    for suffix, (k, v) in {"": pools(call), "_scales": call.group_scales or (None, None)}.items():
        if k is not None and v is not None:
            changes |= {
                f"k_cache{suffix}": change(k),
                f"v_cache{suffix}": None if call.v_head_dim else change(v),
            }
    return dataclasses.replace(call, layout="NHD", layer=None, **changes)


def of_rows(call: Call, rows: Tensor) -> Call:
    """Leaves `cu_q_lens` to the caller."""
    arrays = {name: getattr(call, name) for name in ("q", "key_range", "tree_mask", "topk_indices")}
    return dataclasses.replace(call, **{name: x[rows] for name, x in arrays.items() if x is not None})


def cu_q_lens(call: Call) -> Tensor:
    return torch.arange(len(call.q) + 1) if call.cu_q_lens is None else call.cu_q_lens.long()


def first_positions(call: Call) -> Tensor:
    return (call.kv_lens - cu_q_lens(call).diff() if call.q_offsets is None else call.q_offsets).long()


def page_counts(call: Call) -> Tensor:
    return -(-call.kv_lens.long() // pools(call)[0].shape[1])


def key_ranges(call: Call) -> KeyRanges:
    row, bounds = torch.arange(len(call.q)), cu_q_lens(call)
    live = row < bounds[-1]
    sequence = torch.where(live, torch.searchsorted(bounds, row, right=True) - 1, -1)
    token = row - bounds[sequence]
    first, depth = first_positions(call)[sequence], token
    if call.tree_mask is not None:
        depth = (call.tree_mask & (torch.arange(call.tree_mask.shape[1]) < token[:, None])).sum(1)
    position, kv_len = first + depth, call.kv_lens[sequence] * live
    left, right = (int(min(side, 2**40)) for side in call.reach)
    start = (position - left).clamp(min=0)
    stop = torch.minimum(position + (right if call.tree_mask is None else 0) + 1, kv_len)
    if chunk := call.attention_chunk:
        start, stop = start.maximum(position // chunk * chunk), stop.minimum((position // chunk + 1) * chunk)
    if call.key_range is not None:
        start, stop = start.maximum(call.key_range[:, 0]), stop.minimum(call.key_range[:, 1])
    end = stop = stop.maximum(start)
    if call.tree_mask is not None:
        end = torch.where((stop > first) & (stop > start), kv_len.minimum(first + token + 1), stop)
    return KeyRanges(sequence, token, position, start, stop, end)


def spans(call: Call) -> tuple[Tensor, Tensor]:
    """The starts and ends of the keys that each entry of a top-k shows: [total_q, 1 or kv_heads, k or 1]."""
    ranges = key_ranges(call)
    start, end = (x[:, None, None] for x in (ranges.start, ranges.end_index))
    if call.topk_indices is None:
        return start, end
    first = (
        call.topk_indices.long().reshape(len(start), -1, call.topk_indices.shape[-1]) * call.topk_block_size
    )
    return first.clamp(start, end), (first + call.topk_block_size).clamp(start, end)


def canonical(call: Call) -> Call:
    """It copies no pool."""
    table = call.page_table
    kv_lens = call.kv_lens * (cu_q_lens(call).diff() > 0)  # A sequence with no queries may have any length.
    call = _with_pools(call, lambda x: x, kv_lens=kv_lens, window_size=tuple(map(int, call.window_size)))
    if call.page_starts is not None:
        index = call.page_starts[:, None] + torch.arange(int(page_counts(call).max()) + 1)
        table = torch.cat([table, table.new_full((1,), -1)])[index.clamp(-1, len(table))]
    return dataclasses.replace(call, page_table=table, page_starts=None)


def of_heads(call: Call, q_heads: Tensor | slice, kv_heads: slice) -> Call:
    """Some heads of a canonical call."""

    def some[T](option: T | Tensor, heads: Tensor | slice) -> T | Tensor:
        return option[..., heads] if isinstance(option, Tensor) and option.ndim else option

    topk = call.topk_indices
    return _with_pools(
        call,
        lambda x: x[:, :, kv_heads],
        topk_indices=topk[:, kv_heads] if topk is not None and topk.ndim == 3 else topk,
        q_scale=some(call.q_scale, kv_heads),
        q=call.q[:, q_heads],
        alibi_slopes=some(call.alibi_slopes, q_heads),
        sinks=some(call.sinks, q_heads),
        k_scale=some(call.k_scale, kv_heads),
        v_scale=some(call.v_scale, kv_heads),
    )


def compacted(call: Call) -> Call:
    """One layer in NHD, with only the pages that the table names. Entries outside the pool become -1."""
    (k, _), table = pools(call), call.page_table.long()
    inside = (table >= 0) & (table < len(k))
    kept = table[inside].unique() if inside.any() else table.new_zeros(1)
    table = torch.where(inside, torch.searchsorted(kept, table.contiguous()), -1).int()
    return _with_pools(call, lambda x: x[kept], page_table=table)


def holding(call: Call, gradients: Gradients) -> Call:
    """The call with its gradients in place of q, the pools and the sinks, where it has them."""
    given = zip(("q", "k_cache", "v_cache", "sinks"), gradients, strict=True)
    arrays: Arguments = {name: x for name, x in given if x is not None}
    return dataclasses.replace(call, **arrays)


def rearranged(gradients: Gradients, call: Call, change: Callable[[Call], Call]) -> Gradients:
    """A call's gradients, as those of `change(call)`."""
    changed, (dq, dk, dv, dsinks) = change(holding(call, gradients)), gradients
    has = dq, dk, dk if call.v_cache is None else dv, dsinks  # K's array may have held V too.
    arrays = changed.q, changed.k_cache, changed.v_cache, changed.sinks
    return Gradients(*(None if given is None else x for given, x in zip(has, arrays, strict=True)))
