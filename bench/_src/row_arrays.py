"""A case's options that have an entry for each query, by their keywords in `paged_attention`."""

import numpy as np

from bench._src.shape import Shape


def of(shape: Shape) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    token = depth = np.concatenate([np.arange(q_len) for q_len in shape.q_lens])
    if shape.tree:
        nodes = np.eye(max(shape.q_lens), dtype=bool)
        for node in range(1, len(nodes)):
            nodes[node] |= nodes[(node - 1) // 2]
        arrays["tree_mask"] = nodes[token]
        depth = nodes[token].sum(1) - 1
    position = np.repeat(np.subtract(shape.kv_lens, shape.q_lens), shape.q_lens) + depth
    if block := shape.range_block:
        end = (position // block + 1) * block
        arrays["key_range"] = np.stack([0 * end, end], 1).astype(np.int32)
    if shape.topk:
        arrays["topk_indices"] = _selection(position[:, None] // shape.topk_block_size, shape.topk)
    return arrays


def _selection(own: np.ndarray, count: int) -> np.ndarray:
    """Each query's own block, and one from each of `count - 1` equal runs of those before it.

    As from an indexer, they are distinct and unsorted, and a query with too few blocks has -1 last.
    """
    rng = np.random.default_rng(0)
    edges = own * np.arange(count) // max(1, count - 1)
    starts, widths = edges[:, :-1], np.diff(edges)
    drawn = np.where(widths > 0, starts + rng.integers(np.maximum(widths, 1)), -1)
    blocks = np.hstack([own, drawn])[:, rng.permutation(count)].astype(np.int32)
    return np.take_along_axis(blocks, np.argsort(blocks < 0, axis=1, kind="stable"), axis=1)
