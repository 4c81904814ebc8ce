"""The least that a call must move and compute. Padding, masked scores and repeated reads do not count."""

import dataclasses
import itertools

from bench._src.shape import ITEM_BYTES, Shape


@dataclasses.dataclass(frozen=True)
class Work:
    bytes: int
    flops: int


def useful(shape: Shape) -> Work:
    left, right = shape.window_size
    right = 0 if shape.causal else right
    scores = keys = 0
    for q_len, kv_len in shape.lengths:
        prefix = kv_len - q_len
        ahead = _triangle(q_len - 1 - right) if right >= 0 else 0
        behind = _triangle(kv_len - 1 - left) - _triangle(prefix - 1 - left) if left >= 0 else 0
        scores += q_len * kv_len - ahead - behind
        keys += q_len + (min(prefix, left) if left >= 0 else prefix)
    keys -= _repeated_keys(shape) if shape.forks > 1 else 0

    queries = sum(shape.q_lens)
    written = queries if shape.append else 0
    q_and_out = 2 * queries * shape.q_heads * ITEM_BYTES[shape.dtype]
    k_and_v = 2 * (keys + written) * shape.kv_heads * ITEM_BYTES[shape.cache_dtype]
    # A score takes a multiplication and an addition for each element, in q @ k and again in p @ v.
    return Work((q_and_out + k_and_v) * shape.head_dim, 4 * scores * shape.q_heads * shape.head_dim)


def _repeated_keys(shape: Shape) -> int:
    """Of the keys that forks share, all that they see but those of the fork that sees most."""
    shared, left = shape.shared_pages * shape.page_size, shape.window_size[0]
    seen = (min(shared, max(0, shared - (kv - q - left))) if left >= 0 else shared for q, kv in shape.lengths)
    return sum(sum(own) - max(own) for own in itertools.batched(seen, shape.forks))


def _triangle(side: int) -> int:
    return max(0, side) * (side + 1) // 2
