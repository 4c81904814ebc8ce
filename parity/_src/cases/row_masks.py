"""Seeded values of the two masks that have a row for each query."""

import random
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

# "blocks": each query sees up to itself, or to the end of its block, as an image's tokens do.
# "scattered": short ranges anywhere, with gaps between them. Some are empty or pass an end of the cache.
type RangeKind = Literal["blocks", "scattered"]
BLOCK = 7


def key_range(
    kind: RangeKind, firsts: Sequence[int], q_lens: Sequence[int], padded_rows: int, rng: random.Random
) -> Tensor:
    def of_query(position: int) -> tuple[int, int]:
        if kind == "blocks":
            block = position // BLOCK
            return 0, (block + 1) * BLOCK if block % 2 else position + 1
        first = rng.choice((-9, position // 2, position - 12)) + rng.randrange(8)
        return first, first + rng.randint(-2, 20)

    rows = [of_query(first + n) for first, q_len in zip(firsts, q_lens, strict=True) for n in range(q_len)]
    return torch.tensor(rows + [(0, 2**31 - 1)] * padded_rows, dtype=torch.int32).reshape(-1, 2)


def tree_mask(columns: int, q_lens: Sequence[int], padded_rows: int, rng: random.Random) -> Tensor:
    """A node's parent is the one before it, any earlier one, or the cached prefix."""
    trees = []
    for q_len in q_lens:
        sees = torch.eye(q_len, max(q_len, columns), dtype=torch.bool)
        for node in range(1, q_len):
            if (parent := rng.choice((node - 1, rng.randrange(-1, node)))) >= 0:
                sees[node] |= sees[parent]
        trees.append(sees[:, :columns])
    return torch.cat([*trees, torch.ones(padded_rows, columns, dtype=torch.bool)])
