"""One step's metadata, padded to a few sizes so that few programs are compiled."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_attn._src.cache.allocator import PageAllocator
from jax_attn._src.cache.counts import count


class Step(NamedTuple):
    """int32 arrays. The padding is valid: it is never appended, and its attention is 0."""

    page_table: Any  # [batch, max_pages], or [groups, batch, max_pages] with groups of layers
    kv_lens: Any  # [batch]
    cu_q_lens: Any  # [batch + 1], or None if every sequence has one token
    tokens: Any  # [rows], the sequences packed end to end
    positions: Any  # [rows]
    last_rows: Any  # [batch], where each sequence's last token is among the rows


class TreeStep(NamedTuple):
    """A `Step` and a mask. It is a type of its own, so that a `Step` always unpacks into six."""

    page_table: Any
    kv_lens: Any
    cu_q_lens: Any
    tokens: Any
    positions: Any
    last_rows: Any
    tree_mask: Any  # bool [rows, nodes]


type AnyStep = Step | TreeStep


@dataclasses.dataclass(frozen=True)
class StepBuilder:
    """Without trees, its steps have at most `len(batch_sizes) + len(token_counts)` shapes.

    Attributes:
        max_pages: The table's width. Attention's time follows the live tokens, and not this.
        batch_sizes: Decode is padded to the least of these that holds it.
        token_counts: The same for any other step, by its tokens.
    """

    max_pages: int
    batch_sizes: Sequence[int] = (1, 4, 16, 64, 256)
    token_counts: Sequence[int] = (32, 128, 512, 2048)

    def __post_init__(self) -> None:
        count("max_pages", self.max_pages)
        for name in ("batch_sizes", "token_counts"):
            if not [count(f"one of {name}", size) for size in getattr(self, name)]:
                raise ValueError(f"{name} is empty; it needs at least one size")

    def build[S: Hashable](self, allocator: PageAllocator, tokens: Mapping[S, Sequence[int]]) -> Step:
        """For the new token ids of each sequence, in this order, by which the allocator has grown it."""
        return self._build(allocator, tokens, decode=all(len(own) == 1 for own in tokens.values()))

    def build_tree[S: Hashable](
        self,
        allocator: PageAllocator,
        tokens: Mapping[S, Sequence[int]],
        parents: Mapping[S, Sequence[int]],
    ) -> TreeStep:
        """`build` for new tokens that are the nodes of trees.

        `parents` has each node's parent, an earlier node or -1 for the cached tokens. A sequence that it
        leaves out is a chain.
        """
        for seq in parents.keys() - tokens.keys():
            raise ValueError(f"parents has sequence {seq!r}, and tokens does not")
        step = self._build(allocator, tokens, decode=False)
        width = _bucket(max(map(len, tokens.values()), default=0), self.token_counts, "nodes", "token_counts")
        tree_mask = np.zeros((len(step.tokens), width), bool)
        for (seq, own), first in zip(tokens.items(), step.cu_q_lens, strict=False):
            paths = _paths(seq, len(own), parents.get(seq, range(-1, len(own) - 1)))
            tree_mask[first : first + len(own), : len(own)] = paths
            step.positions[first : first + len(own)] = step.positions[first] + paths.sum(axis=1) - 1
        return TreeStep(*step, tree_mask)

    def _build[S: Hashable](
        self, allocator: PageAllocator, tokens: Mapping[S, Sequence[int]], *, decode: bool
    ) -> Step:
        q_lens = [len(own) for own in tokens.values()]
        rows = batch = _bucket(len(q_lens), self.batch_sizes, "sequences", "batch_sizes")
        if not decode:
            rows = _bucket(sum(q_lens), self.token_counts, "tokens", "token_counts")
            batch = min(rows, max(self.batch_sizes))

        tables = np.full((len(allocator.groups or [None]), batch, self.max_pages), -1, np.int32)
        kv_lens, last_rows, ids, positions = (np.zeros(size, np.int32) for size in (batch, batch, rows, rows))
        bounds = np.cumsum([0, *q_lens, *[0] * (batch - len(q_lens))], dtype=np.int32)
        for index, (seq, own) in enumerate(tokens.items()):
            pages = [allocator.pages(seq, group) for group in range(len(tables))]
            length, columns = allocator.length(seq), len(pages[0])
            if not 0 < len(own) <= length:
                raise ValueError(
                    f"sequence {seq!r} has {len(own)} new token(s) and a length of {length}; "
                    "it needs at least one, and the allocator must `grow` it by as many first"
                )
            if columns > self.max_pages:
                raise ValueError(f"sequence {seq!r} has {columns} pages, and max_pages is {self.max_pages}")
            first, end = bounds[index : index + 2]
            tables[:, index, :columns], kv_lens[index], last_rows[index] = pages, length, end - 1
            ids[first:end], positions[first:end] = own, np.arange(length - len(own), length)
        page_table = tables if allocator.groups else tables[0]
        return Step(page_table, kv_lens, None if decode else bounds, ids, positions, last_rows)


def _paths(seq: Hashable, nodes: int, parents: Sequence[int]) -> np.ndarray:
    """Row i is true at node i and at its ancestors."""
    if len(parents) != nodes:
        raise ValueError(f"sequence {seq!r} has {nodes} new token(s) and {len(parents)} parent(s)")
    paths = np.eye(nodes, dtype=bool)
    for node, parent in enumerate(parents):
        if count(name := f"the parent of node {node} of sequence {seq!r}", parent, -1) >= node:
            raise ValueError(f"{name} is {parent}; it must be an earlier node, or -1")
        if parent >= 0:
            paths[node] |= paths[parent]
    return paths


def _bucket(needed: int, sizes: Sequence[int], what: str, name: str) -> int:
    if needed > max(sizes):
        raise ValueError(f"the step has {needed} {what}, and the largest of {name} is {max(sizes)}")
    return min(size for size in sizes if size >= needed)
