"""Checks of the values of metadata that is on the host. Nothing here waits for the device."""

import jax
import numpy as np

from jax_attn._src.checks.arguments import AnyArray
from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.metadata import Entry


def check(
    page_table: AnyArray,
    entries: Entry,
    cu_q_lens: AnyArray | None,
    *,
    num_pages: int,
    page_size: int,
    mask: Mask,
    total_q: int | None = None,
) -> None:
    """Raises ValueError for the first fault that the NumPy arrays among the arguments can show."""
    if cu_q_lens is None:
        q_lens = np.ones(entries.kv_len.shape, np.int64)
    elif isinstance(cu_q_lens, np.ndarray):
        q_lens = _query_lengths(_wide(cu_q_lens), total_q)
    else:
        return
    if not all(isinstance(field, np.ndarray) for field in jax.tree.leaves(entries)):
        return
    entries = jax.tree.map(lambda field: np.where(q_lens > 0, _wide(field), 0), entries)
    _check_entries(entries, page_table.shape[-1], page_size)
    if isinstance(page_table, np.ndarray) and page_size:
        position = entries.kv_len - q_lens if entries.q_offset is None else entries.q_offset
        first = np.maximum(position - (2 * MAX_POSITION if mask.left is None else mask.left), 0)
        end = (
            entries.kv_len
            if mask.right is None
            else np.minimum(position + q_lens + mask.right, entries.kv_len)
        )
        columns = first // page_size, np.where(first < end, -(-end // page_size), 0)
        _check_pages(page_table, entries.page_start, *columns, num_pages)


def _wide(x: np.ndarray) -> np.ndarray:
    return (np.minimum(x, 2**62) if x.dtype == np.uint64 else x).astype(np.int64)


def _query_lengths(cu_q_lens: np.ndarray, total_q: int | None) -> np.ndarray:
    if cu_q_lens[0] != 0:
        raise ValueError(f"sequence 0: cu_q_lens starts at {cu_q_lens[0]}; it must start at 0")
    q_lens = np.diff(cu_q_lens)
    for seq in np.flatnonzero(q_lens < 0):
        raise ValueError(f"sequence {seq}: cu_q_lens decreases from {cu_q_lens[seq]} to {cu_q_lens[seq + 1]}")
    if total_q is not None:
        for seq in np.flatnonzero(cu_q_lens[1:] > total_q):
            raise ValueError(
                f"sequence {seq}: cu_q_lens reaches {cu_q_lens[seq + 1]}, past the {total_q} rows given"
            )
    return q_lens


def _check_entries(entries: Entry, width: int, page_size: int) -> None:
    kv_lens, starts, offsets = entries.kv_len, entries.page_start, entries.q_offset
    for seq in np.flatnonzero(kv_lens < 0):
        raise ValueError(f"sequence {seq}: kv_lens is {kv_lens[seq]}; a length cannot be negative")
    pages = np.full_like(kv_lens, width)
    if starts is not None:
        for seq in np.flatnonzero((kv_lens > 0) & ((starts < 0) | (starts >= width))):
            raise ValueError(f"sequence {seq}: page_starts is {starts[seq]}; page_table has {width} entries")
        pages -= starts.clip(0, width)
    capacity = np.minimum(pages * page_size, MAX_POSITION)
    for seq in np.flatnonzero(kv_lens > capacity):
        raise ValueError(
            f"sequence {seq}: kv_lens is {kv_lens[seq]}, above the capacity of page_table, "
            f"{capacity[seq]} tokens in {pages[seq]} pages of {page_size}"
        )
    if offsets is not None:
        for seq in np.flatnonzero((offsets < -MAX_POSITION) | (offsets > MAX_POSITION)):
            raise ValueError(
                f"sequence {seq}: q_offsets is {offsets[seq]}; it must be within +-{MAX_POSITION}"
            )


def _check_pages(
    table: np.ndarray, starts: np.ndarray | None, first: np.ndarray, end: np.ndarray, num_pages: int
) -> None:
    """Each sequence sees its columns from `first` to before `end`."""
    starts = np.arange(len(first)) * table.shape[-1] if starts is None else starts
    outside = np.append(np.flatnonzero((table < 0) | (table >= num_pages)), table.size)
    nearest = outside[np.searchsorted(outside, np.minimum(starts + first, table.size))]
    for seq in np.flatnonzero((first < end) & (nearest < starts + end)):
        index = np.unravel_index(nearest[seq], table.shape)
        need = f"a page id must be from 0 to {num_pages - 1}" if num_pages else "no query may see a key"
        raise ValueError(
            f"sequence {seq}: page_table[{', '.join(map(str, index))}] is {table[index]}, outside the pool; "
            f"with {num_pages} pages, {need}"
        )
