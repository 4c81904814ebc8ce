"""Changes that turn a case's Gaussian inputs into the ones that expose a particular fault."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from parity._src.cases.case import Case, Inputs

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


def loud_new_values(_: Case, inputs: Inputs) -> Inputs:
    """Appends values that pass FP8's range, one of them infinite."""
    assert inputs.v_new is not None
    inputs.v_new.mul_(100)[0, 0, 0] = math.inf
    return inputs


def fill_unseen_slots(value: float) -> Edit:
    """Overwrites every slot of the pool that no query can see."""

    def edit(case: Case, inputs: Inputs) -> Inputs:
        unseen = inputs.k_cache.new_ones(inputs.k_cache.shape[:2], dtype=torch.bool)
        for sequence, keys in enumerate(_seen_keys(case)):
            unseen[_slots(case, inputs, sequence, keys)] = False
        for cache in inputs.caches:
            cache[unseen] = value
        return inputs

    return edit


def fill_unseen_table_entries(page: int) -> Edit:
    """Overwrites the entries past each sequence's end and wholly behind its window."""

    def edit(case: Case, inputs: Inputs) -> Inputs:
        for row, keys in zip(inputs.page_table, _seen_keys(case), strict=True):
            if keys:
                row[: keys[0] // case.page_size] = row[keys[-1] // case.page_size + 1 :] = page
            else:
                row[:] = page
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


def _seen_keys(case: Case) -> list[range]:
    """For each sequence, the positions that at least one of its queries can see."""
    left, right = (math.inf if side == -1 else side for side in case.window_size)
    right = 0 if case.causal else right
    seen = []
    for sequence, (q_len, kv_len) in enumerate(zip(case.query_counts, case.kv_lens, strict=True)):
        first = kv_len - q_len if case.q_offsets is None else case.q_offsets[sequence]
        stop = min(kv_len, first + q_len + right) if q_len else 0
        seen.append(range(int(max(0, first - left)), int(stop)))
    return seen


def _slots(case: Case, inputs: Inputs, sequence: int, keys: range) -> tuple[Tensor, Tensor]:
    position = keys.start + torch.arange(len(keys), device=inputs.q.device)
    return inputs.page_table[sequence, position // case.page_size].long(), position % case.page_size


def _map_values(case: Case, inputs: Inputs, function: Callable[[Tensor, Tensor, int], Tensor]) -> Inputs:
    """Replaces each sequence's V by function(V, position, kv_len)."""
    _, v_cache = inputs.caches
    for sequence, kv_len in enumerate(case.kv_lens):
        slots = _slots(case, inputs, sequence, range(kv_len))
        position = torch.arange(kv_len, device=inputs.q.device)[:, None, None]
        v_cache[slots] = function(v_cache[slots], position, kv_len).to(v_cache.dtype)
    return inputs
