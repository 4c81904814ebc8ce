"""Views and measures of a call whose shapes and metadata are valid.

A canonical call has NHD pools of one layer, and a row of the table for each sequence.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_ref import pool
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

    @property
    def keys(self) -> Tensor:
        return self.stop - self.start


def keywords(call: Call) -> Arguments:
    """The call's arguments, less the options that are at their defaults."""
    given = ((field, getattr(call, field.name)) for field in dataclasses.fields(call))
    return {
        field.name: value for field, value in given if isinstance(value, Tensor) or value != field.default
    }


def pools(call: Call) -> tuple[Tensor, Tensor]:
    views = pool.views(call.k_cache, call.v_cache, call.layout, call.layer)
    assert views is not None
    return views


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
    position = first_positions(call)[sequence] + token
    left, right = (int(min(side, 2**40)) for side in call.reach)
    start = (position - left).clamp(min=0)
    stop = torch.minimum(position + right + 1, call.kv_lens[sequence] * live)
    return KeyRanges(sequence, token, position, start, torch.maximum(start, stop))


def canonical(call: Call) -> Call:
    """It copies no pool."""
    (k, v), table = pools(call), call.page_table
    kv_lens = call.kv_lens * (cu_q_lens(call).diff() > 0)  # A sequence with no queries may have any length.
    call = dataclasses.replace(call, k_cache=k, v_cache=v, kv_lens=kv_lens, layout="NHD", layer=None)
    if call.page_starts is not None:
        index = call.page_starts[:, None] + torch.arange(int(page_counts(call).max()) + 1)
        table = torch.cat([table, table.new_full((1,), -1)])[index.clamp(-1, len(table))]
    return dataclasses.replace(call, page_table=table, page_starts=None)


def of_heads(call: Call, q_heads: Tensor | slice, kv_heads: slice) -> Call:
    """Some heads of a canonical call."""

    def some[T](option: T | Tensor, heads: Tensor | slice) -> T | Tensor:
        return option[..., heads] if isinstance(option, Tensor) and option.ndim else option

    k, v = pools(call)
    return dataclasses.replace(
        call,
        q=call.q[:, q_heads],
        k_cache=k[:, :, kv_heads],
        v_cache=v[:, :, kv_heads],
        alibi_slopes=some(call.alibi_slopes, q_heads),
        sinks=some(call.sinks, q_heads),
        k_scale=some(call.k_scale, kv_heads),
        v_scale=some(call.v_scale, kv_heads),
    )


def compacted(call: Call) -> Call:
    """One layer in NHD, with only the pages that the table names. Entries outside the pool become -1."""
    (k, v), table = pools(call), call.page_table.long()
    inside = (table >= 0) & (table < len(k))
    kept = table[inside].unique() if inside.any() else table.new_zeros(1)
    table = torch.where(inside, torch.searchsorted(kept, table.contiguous()), -1).int()
    return dataclasses.replace(
        call, k_cache=k[kept], v_cache=v[kept], page_table=table, layout="NHD", layer=None
    )
