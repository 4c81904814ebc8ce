"""The least that a call must move and compute. Padding, masked scores and repeated reads do not count."""

import dataclasses
import itertools

import numpy as np

from bench._src.shape import ITEM_BYTES, Shape


@dataclasses.dataclass(frozen=True)
class Work:
    bytes: int
    flops: int


def useful(shape: Shape) -> Work:
    count = _by_query if shape.attention_chunk or shape.range_block or shape.tree else _in_a_band
    count = _selected if shape.topk else count
    scores, keys = map(sum, zip(*(count(shape, *lengths) for lengths in shape.lengths), strict=True))
    queries = sum(shape.q_lens)
    keys -= _repeated_keys(shape) if shape.forks > 1 else 0
    written = queries if shape.append else 0
    head_bytes = shape.head_dim * ITEM_BYTES[shape.dtype] + shape.out_dim * ITEM_BYTES[shape.out_dtype]
    moved = queries * shape.q_heads * head_bytes + (keys + written) * shape.token_bytes
    # A score takes a multiplication and an addition for each channel, in q @ k and again in p @ v.
    channels = shape.head_dim + shape.out_dim
    if shape.backward:
        # Each array has a gradient of its size. Each product has two, and the scores are computed again.
        moved, channels = 2 * moved, 2 * channels + shape.head_dim
    return Work(moved, 2 * scores * shape.q_heads * channels)


def _in_a_band(shape: Shape, q_len: int, kv_len: int) -> tuple[int, int]:
    """One sequence's scores, and the keys that they need."""
    left, right = shape.window_size
    right, prefix = 0 if shape.causal else right, kv_len - q_len
    ahead = _triangle(q_len - 1 - right) if right >= 0 else 0
    behind = _triangle(kv_len - 1 - left) - _triangle(prefix - 1 - left) if left >= 0 else 0
    return q_len * kv_len - ahead - behind, q_len + (min(prefix, left) if left >= 0 else prefix)


def _by_query(shape: Shape, q_len: int, kv_len: int) -> tuple[int, int]:
    left, right = (kv_len if side < 0 else side for side in shape.window_size)
    token = np.arange(q_len)
    position = kv_len - q_len + (np.log2(token + 1).astype(int) if shape.tree else token)
    first = np.maximum(position - left, 0)
    end = np.minimum(position + 1 + (0 if shape.causal or shape.tree else right), kv_len)
    if chunk := shape.attention_chunk:
        first = np.maximum(first, position // chunk * chunk)
    for size in filter(None, (chunk, shape.range_block)):
        end = np.minimum(end, (position // size + 1) * size)
    return int((end - first).sum()), kv_len - int(first[0])


def _selected(shape: Shape, q_len: int, kv_len: int) -> tuple[int, int]:
    """Where several queries draw from one cached prefix, the keys are the number to be expected."""
    size = shape.topk_block_size
    earlier, within = np.divmod(np.arange(kv_len - q_len, kv_len), size)
    drawn = np.minimum(earlier, (shape.topk or 1) - 1)
    never_drawn = earlier[0] * np.prod(1 - drawn / np.maximum(earlier, 1))
    return int((drawn * size + within + 1).sum()), kv_len - round(never_drawn) * size


def _repeated_keys(shape: Shape) -> int:
    """Of the keys that forks share, all that they see but those of the fork that sees most."""
    shared, count = shape.shared_pages * shape.page_size, _by_query if shape.attention_chunk else _in_a_band
    seen = (max(0, shared - kv + count(shape, q, kv)[1]) for q, kv in shape.lengths)
    return sum(sum(own) - max(own) for own in itertools.batched(seen, shape.forks))


def _triangle(side: int) -> int:
    return max(0, side) * (side + 1) // 2
