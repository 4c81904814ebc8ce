"""What the allocator knows of one sequence: its pages, and the tokens that steps have written to them."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Self

RELEASED = -1


@dataclasses.dataclass(eq=False)
class Held:
    rows: list[list[int]]  # Its pages in each group of layers. All rows are equally long.
    released: list[int]  # How many of each row's first pages are behind a window.
    prefixes: list[bytes]  # Of the tokens up to each page's end.
    ids: list[int | None]  # Of the tokens that are written. None stands for one that no step has shown.
    length: int  # With those that it has grown by since.
    built: int  # Up to where steps have been built.
    salt: Hashable
    stale: bool = False  # It holds tokens from before a reset.
    # The position of a node's parent, wherever that is not the position before the node's.
    branches: dict[int, int] = dataclasses.field(default_factory=dict)
    edits: int = 0  # It counts the changes after which an earlier step is out of date.

    @property
    def settled(self) -> int:
        """How many of its first tokens are written, and follow each other."""
        return min(self.branches, default=len(self.ids))

    def forked(self) -> Self:
        return dataclasses.replace(
            self,
            rows=[row[:] for row in self.rows],
            released=self.released[:],
            prefixes=self.prefixes[:],
            ids=self.ids[:],
            branches=dict(self.branches),
        )

    def parent(self, position: int) -> int:
        return self.branches.get(position, position - 1)

    def agreeing(self, start: int, tokens: Sequence[int]) -> int:
        """How many of `tokens` are the ones that are written from `start` on."""
        pairs = list(zip(self.ids[start : start + len(tokens)], tokens, strict=False))
        return next((i for i, (own, given) in enumerate(pairs) if own not in (None, given)), len(pairs))

    def cut(self, length: int) -> None:
        self.edits += length < self.built
        self.length, self.built = length, min(self.built, length)
        self.branches = {node: parent for node, parent in self.branches.items() if node < length}
        del self.ids[length:]
