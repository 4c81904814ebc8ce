"""Changes that turn a case's Gaussian inputs into the ones that expose a particular fault."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parity._src.calls import Arguments
from parity._src.cases.case import Case, Inputs
from torch_ref.reference import Call

Edit = Callable[[Case, Inputs], Inputs]


def times_q(factor: float) -> Edit:
    return lambda _, inputs: dataclasses.replace(inputs, q=inputs.q * factor)


def ramp(case: Case, inputs: Inputs) -> Inputs:
    """q = 0 and V[t] = t, so that the output is the mean position of the visible keys."""
    inputs = _map_values(case, inputs, lambda v, position, _: position.expand_as(v))
    return dataclasses.replace(inputs, q=torch.zeros_like(inputs.q))


def opposed_halves(case: Case, inputs: Inputs) -> Inputs:
    """Adds 4 to the first half of V and -4 to the second: large partial sums that cancel."""
    return _map_values(case, inputs, lambda v, position, n: v + torch.where(position < n // 2, 4, -4))


def loud_last_value(case: Case, inputs: Inputs) -> Inputs:
    return _map_values(case, inputs, lambda v, position, n: torch.where(position == n - 1, v * 1000, v))


def last_value_nan(case: Case, inputs: Inputs) -> Inputs:
    """In one channel. The causal mask hides it from all but the last query."""
    first = torch.arange(inputs.caches[-1].shape[-1], device=inputs.q.device) == 0
    return _map_values(case, inputs, lambda v, at, n: torch.where((at == n - 1) & first, math.nan, v))


def one_table_row(_: Case, inputs: Inputs) -> Inputs:
    """Every sequence has the first one's pages, and so sees what the shorter ones append."""
    inputs.page_table[1:] = inputs.page_table[0]
    return inputs


def shared_prefix(pages: int) -> Edit:
    """Makes the sequences forks of the first, with so many pages in common."""

    def edit(_: Case, inputs: Inputs) -> Inputs:
        inputs.page_table[1:, :pages] = inputs.page_table[0, :pages]
        return inputs

    return edit


def loud_new_values(_: Case, inputs: Inputs) -> Inputs:
    """Appends values that pass FP8's range, one of them infinite."""
    assert inputs.v_new is not None
    inputs.v_new.mul_(100)[0, 0, 0] = math.inf
    return inputs


def fill_unseen_slots(value: float) -> Edit:
    """Overwrites every slot of the pool that no query can see, or under a top-k selects on that KV head."""

    def edit(case: Case, inputs: Inputs) -> Inputs:
        unseen = inputs.k_cache.new_ones(inputs.k_cache.shape[:3], dtype=torch.bool)
        for sequence, (keys, by_head) in enumerate(_seen_keys(case, inputs)):
            unseen[_slots(case, inputs, sequence, keys)] &= ~by_head.T
        for cache in inputs.caches:
            cache[unseen] = value
        return inputs

    return edit


def fill_unseen_table_entries(page: int) -> Edit:
    """Overwrites the entries whose pages hold no key that a query can see."""

    def edit(case: Case, inputs: Inputs) -> Inputs:
        for row, (keys, _) in zip(inputs.page_table, _seen_keys(case, inputs), strict=True):
            row[~torch.isin(torch.arange(len(row), device=row.device), keys // case.page_size)] = page
        return inputs

    return edit


def nan_first_and_last_pages(_: Case, inputs: Inputs) -> Inputs:
    """Adds a page of NaN at each end of the pool, where a clamped or wrapped index lands."""
    nan = torch.full_like(inputs.k_cache[:1], math.nan)
    k_cache, v_cache = (torch.cat([nan, cache, nan]) for cache in inputs.caches)
    return dataclasses.replace(inputs, k_cache=k_cache, v_cache=v_cache, page_table=inputs.page_table + 1)


def move_to_end_of_pool(pages: int) -> Edit:
    """Grows the pool from the front. Page 0, where a 32-bit offset wraps to, is NaN."""

    def grow(cache: Tensor) -> Tensor:
        pool = cache.new_empty(pages, *cache.shape[1:])  # Untouched pages take no host memory.
        pool[0], pool[-len(cache) :] = math.nan, cache
        return pool

    return lambda _, inputs: dataclasses.replace(
        inputs,
        k_cache=grow(inputs.k_cache),
        v_cache=grow(inputs.caches[1]),
        page_table=inputs.page_table + pages - len(inputs.k_cache),
    )


def overwrite(array: str, index: int | tuple[int, ...], value: float) -> Edit:
    """Sets one element of the metadata or of an option, valid or not."""

    def edit(_: Case, inputs: Inputs) -> Inputs:
        (vars(inputs) | inputs.arrays)[array][index] = value
        return inputs

    return edit


def _seen_keys(case: Case, inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    """For each sequence, the keys that its queries can see, and on which heads: [kv_heads or 1, keys].

    They include all the nodes of its tree. Under a top-k they include what it appends, on no head.
    """
    masks: Arguments = {name: inputs.arrays.get(name) for name in ("key_range", "tree_mask", "topk_indices")}
    masks |= {name: getattr(case, name) for name in ("causal", "window_size", "attention_chunk")}
    masks["topk_block_size"] = case.topk_block_size
    call, row = Call(inputs.q, inputs.k_cache, inputs.v_cache, *inputs.metadata, **masks), 0
    for first, q_len, kv_len in zip(case.first_positions, case.query_counts, case.kv_lens, strict=True):
        token = torch.arange(q_len, device=inputs.q.device)
        keys = call.seen_keys(row + token, token, first, kv_len) if q_len else token
        if case.append if case.topk else case.tree_columns:
            own = token + (kv_len - q_len if case.topk else first)
            keys = torch.cat([keys, own[(own >= 0) & (own < kv_len)]]).unique()
        everywhere = torch.ones_like(keys, dtype=torch.bool)[None]
        yield keys, call.seen_by_head(row + token, token, first, keys) if case.topk else everywhere
        row += q_len


def _slots(case: Case, inputs: Inputs, sequence: int, keys: Tensor) -> tuple[Tensor, Tensor]:
    return inputs.page_table[sequence, keys // case.page_size].long(), keys % case.page_size


def _map_values(case: Case, inputs: Inputs, function: Callable[[Tensor, Tensor, int], Tensor]) -> Inputs:
    """Replaces each sequence's V by function(V, position, kv_len)."""
    _, v_cache = inputs.caches
    for sequence, kv_len in enumerate(case.kv_lens):
        key = torch.arange(kv_len, device=inputs.q.device)
        slots, position = _slots(case, inputs, sequence, key), key[:, None, None]
        v_cache[slots] = function(v_cache[slots], position, kv_len).to(v_cache.dtype)
    return inputs
