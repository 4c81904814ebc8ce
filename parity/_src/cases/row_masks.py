"""Seeded values of the masks that have a row for each query."""

import math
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


def topk_indices(
    shape: tuple[int, ...],
    block_size: int,
    kv_lens: Sequence[int],
    firsts: Sequence[int],
    q_lens: Sequence[int],
    padded_rows: int,
    generator: torch.Generator,
) -> Tensor:
    """[total_q, *shape]: blocks up to the query's own in any order, as an indexer chooses them.

    A fifth of the entries are then made odd: -1, a repeat, any block, the first past the length, or huge.
    """
    lists, k = [], shape[-1]
    for kv_len, first, q_len in zip(kv_lens, firsts, q_lens, strict=True):
        blocks, size = max(0, -(-kv_len // block_size)), (q_len, math.prod(shape[:-1]))
        own = ((first + torch.arange(q_len)) // block_size).clamp(0, max(0, blocks - 1))[:, None, None]
        merit = torch.rand(*size, max(blocks, k), generator=generator)
        chosen = (merit - (torch.arange(merit.shape[-1]) > own).float()).topk(k).indices
        chosen = torch.where(chosen > own, -1, chosen)
        chosen = chosen.gather(-1, torch.rand(*size, k, generator=generator).argsort())
        anywhere = torch.randint(blocks + 1, chosen.shape, generator=generator)
        odd: list[Tensor | int] = [-1, -1, chosen.roll(1, -1), chosen.roll(k // 2, -1), anywhere]
        odd += [blocks, 2**31 - 1, -(2**31)]
        kind = torch.randint(5 * len(odd), chosen.shape, generator=generator)
        for number, entry in enumerate(odd):
            chosen = torch.where(kind == number, entry, chosen)
        lists.append(chosen.reshape(q_len, *shape))
    return torch.cat([*lists, torch.zeros(padded_rows, *shape, dtype=torch.long)]).int()
