"""How many sequences hold each page, and which pages hold a known prefix."""

import collections
from collections.abc import Hashable


class Ledger:
    """A page that nobody holds is free. It keeps its prefix until it is taken for something else."""

    def __init__(self, num_pages: int) -> None:
        self.holders = [0] * num_pages
        self.free = collections.OrderedDict.fromkeys(range(num_pages))  # in the order of taking
        self.page_of: dict[Hashable, int] = {}
        self.prefix_of: dict[int, Hashable] = {}
        self.clock, self.used_at = 0, [0] * num_pages  # When each page was last given to a sequence.
        self.edits = 0  # It moves whenever any sequence gives up tokens or pages.

    def take(self) -> int:
        page = next(iter(self.free))
        self.forget(page)
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self.free.pop(page, None)
        self.holders[page] += 1
        self.clock = self.used_at[page] = self.clock + 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            self.free[page] = None
            self.free.move_to_end(page, last=page in self.prefix_of)

    def remember(self, page: int, prefix: Hashable) -> None:
        if prefix not in self.page_of and page not in self.prefix_of:
            self.page_of[prefix], self.prefix_of[page] = page, prefix

    def forget(self, page: int) -> None:
        if page in self.prefix_of:
            del self.page_of[self.prefix_of.pop(page)]

    def forget_all(self) -> None:
        self.page_of.clear()
        self.prefix_of.clear()
