"""Checks of the values of metadata that is on the host. Nothing here waits for the device."""

import math
from typing import Any

import jax
import numpy as np

from jax_attn._src.checks.arguments import AnyArray
from jax_attn._src.core.mask import MAX_POSITION, Mask, Side
from jax_attn._src.core.metadata import Entry, Unpaged


def check(
    page_table: AnyArray,
    entries: Entry,
    cu_q_lens: AnyArray | None,
    mask: Mask,
    key_range: AnyArray | None = None,
    tree_mask: AnyArray | None = None,
    topk: AnyArray | None = None,
    *,
    num_pages: int,
    page_size: int,
    total_q: int | None = None,
    topk_block: int = 1,
) -> None:
    """Raises ValueError for the first fault that the NumPy arrays among the arguments can show."""
    if cu_q_lens is None:
        q_lens = np.ones(entries.kv_len.shape, np.int64)
    elif isinstance(cu_q_lens, np.ndarray):
        q_lens = _query_lengths(_wide(cu_q_lens), total_q)
    else:
        return
    if tree_mask is not None:
        for seq in np.flatnonzero(q_lens > tree_mask.shape[1]):
            raise ValueError(
                f"sequence {seq}: it has {q_lens[seq]} queries and tree_mask has {tree_mask.shape[1]} "
                "columns; every query needs one"
            )
    if not _on_host(entries):
        return
    entries = jax.tree.map(lambda field: np.where(q_lens > 0, _wide(field), 0), entries)
    _check_entries(entries, page_table.shape[-1], page_size)
    if topk is not None and key_range is None:  # The stretches must be one a query.
        key_range = np.broadcast_to([0, MAX_POSITION], (len(topk), 2))
    row_masks = (None, None) if key_range is None else (key_range, tree_mask)
    if page_size and not isinstance(page_table, Unpaged) and _on_host(page_table, mask, row_masks, topk):
        owners, first, end = _seen_keys(entries, q_lens, mask, *row_masks)
        if topk is not None:
            blocks = _wide(np.asarray(topk[: len(owners)])).reshape(len(owners), math.prod(topk.shape[1:]))
            first = np.maximum(first[:, None], blocks * topk_block).ravel()
            end = np.minimum(end[:, None], (blocks + 1) * topk_block).ravel()
            owners = np.repeat(owners, blocks.shape[1])
        columns = first // page_size, np.where(first < end, -(-end // page_size), 0)
        _check_pages(page_table, entries.page_start, owners, *columns, num_pages)


def _on_host(*trees: Any) -> bool:
    return all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(trees))


def _seen_keys(
    entries: Entry, q_lens: np.ndarray, mask: Mask, key_range: Any, tree_mask: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stretches of seen keys, as (sequence, first, end): one a sequence, or under `key_range` one a query."""
    start = entries.kv_len - q_lens if entries.q_offset is None else entries.q_offset
    if key_range is None:
        seq, lowest, highest = np.arange(len(q_lens)), start, start + q_lens - 1
    else:
        seq = np.repeat(np.arange(len(q_lens)), q_lens)
        depth = token = np.arange(len(seq)) - (np.cumsum(q_lens) - q_lens)[seq]
        if tree_mask is not None:
            depth = (tree_mask[: len(seq)] & (np.arange(tree_mask.shape[1]) < token[:, None])).sum(axis=1)
        lowest = highest = start[seq] + depth
    first = np.maximum(lowest - _distance(mask.left), 0)
    end = np.minimum(highest + _distance(mask.right) + 1, entries.kv_len[seq])
    if mask.chunk is not None:
        first = np.maximum(first, lowest // mask.chunk * mask.chunk)
        end = np.minimum(end, (highest // mask.chunk + 1) * mask.chunk)
    if key_range is not None:
        first, end = np.maximum(first, key_range[: len(seq), 0]), np.minimum(end, key_range[: len(seq), 1])
        if tree_mask is not None:  # A node's keys lie anywhere up to its own index.
            in_tree = (first < end) & (end > start[seq])
            end = np.where(in_tree, np.minimum(start[seq] + token + 1, entries.kv_len[seq]), end)
    return seq, first, end


def _distance(side: Side) -> int:
    distance = -1 if side is None else np.asarray(side).item()
    if distance < -1:
        raise ValueError(f"a side of window_size is {distance}; it must be 0 or more, or -1 for unbounded")
    return 2 * MAX_POSITION if distance == -1 else distance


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
    table: AnyArray,
    starts: np.ndarray | None,
    seqs: np.ndarray,
    first: np.ndarray,
    end: np.ndarray,
    num_pages: int,
) -> None:
    """Each of `seqs` sees its columns from `first` to before `end`."""
    starts = seqs * table.shape[-1] if starts is None else starts[seqs]
    outside = np.append(np.flatnonzero((table < 0) | (table >= num_pages)), table.size)
    nearest = outside[np.searchsorted(outside, np.minimum(starts + first, table.size))]
    for bad in np.flatnonzero((first < end) & (nearest < starts + end)):
        index = np.unravel_index(nearest[bad], table.shape)
        need = f"a page id must be from 0 to {num_pages - 1}" if num_pages else "no query may see a key"
        raise ValueError(
            f"sequence {seqs[bad]}: page_table[{', '.join(map(str, index))}] is {table[index]}, "
            f"outside the pool; with {num_pages} pages, {need}"
        )
