"""Which sequence has which pages. It runs on the host, and never touches a pool."""

import copy
import dataclasses
import hashlib
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from jax_attn._src.cache.counts import count
from jax_attn._src.cache.groups import LayerGroups, checked, members
from jax_attn._src.cache.ledger import Ledger

RELEASED = -1


class OutOfPages(Exception):
    """The pool lacks the pages for a request. The allocator is as it was before."""


@dataclasses.dataclass
class _Sequence:
    rows: list[list[int]]  # Its pages in each group of layers. All rows are equally long.
    released: list[int]  # How many of each row's first pages are behind a window.
    prefixes: list[bytes]  # Of the tokens up to each page's end.
    length: int
    salt: Hashable
    stale: bool = False  # It holds tokens from before a reset.


class PageAllocator:
    """Hands the pages of a pool to sequences, which are named by any hashable value.

    A call that raises changes nothing. Run the step that writes a sequence's new tokens before you `fork` or
    `publish` it. `groups` is the cache's.
    """

    def __init__(self, num_pages: int, page_size: int, groups: LayerGroups | None = None) -> None:
        self.num_pages, self.page_size = count("num_pages", num_pages), count("page_size", page_size)
        self.groups = checked(groups)
        self._windows = [groups.windows[layers[0]] for layers in members(groups)] if groups else [None]
        self._ledger = Ledger(self.num_pages)
        self._sequences: dict[Hashable, _Sequence] = {}

    def __contains__(self, seq: Hashable) -> bool:
        return seq in self._sequences

    @property
    def free_pages(self) -> int:
        """Those that only keep a published prefix are among them."""
        return len(self._ledger.free)

    def length(self, seq: Hashable) -> int:
        return self._live(seq).length

    def pages(self, seq: Hashable, group: int = 0) -> list[int]:
        """Its row of that group's page table, with -1 for a released page."""
        if count("group", group, 0) >= len(self._windows):
            raise ValueError(f"group is {group}, and the allocator has {len(self._windows)} group(s)")
        return list(self._live(seq).rows[group])

    def add(self, seq: Hashable, prompt: Sequence[int] = (), *, salt: Hashable = None) -> int:
        """Starts a sequence on the published pages that `prompt` begins with, and returns its length.

        The prompt's last token is always left to be computed, because its logits are needed. Only pages
        published under an equal `salt` are reused: it stands for whatever else the keys depend on.
        """
        self._vacant(seq)
        if not _hashable(salt):
            raise TypeError(f"salt is a {type(salt).__name__}; it must be hashable, such as str or bytes")
        prefixes = self._reusable(prompt[:-1], salt)
        length = len(prefixes) * self.page_size
        released = [self._behind(length, window) for window in self._windows]
        rows = [
            [RELEASED] * first + [self._ledger.page_of[salt, group, prefix] for prefix in prefixes[first:]]
            for group, first in enumerate(released)
        ]
        self._start(seq, _Sequence(rows, released, prefixes, length, salt))
        return length

    def grow(self, seq: Hashable, tokens: int = 1) -> list[tuple[int, int]]:
        """Makes room for more tokens, or raises `OutOfPages`.

        Returns the (source, target) pages to pass to `PagedKVCache.copy_pages` before the step: a last page
        that is shared is copied, and not written to.
        """
        own, ledger = self._live(seq), self._ledger
        length = own.length + count("tokens", tokens, 0)
        begun = own.rows if tokens > 0 and own.length % self.page_size > 0 else []
        fresh = self._pages_for(length) - self._pages_for(own.length)
        needed = fresh * len(own.rows) + sum(ledger.holders[row[-1]] > 1 for row in begun)
        if needed > self.free_pages:
            raise OutOfPages(
                f"sequence {seq!r} needs {needed} more page(s) to reach {length} tokens, "
                f"and {self.free_pages} of {self.num_pages} are free"
            )
        copies = []
        for row in begun:
            if ledger.holders[row[-1]] > 1:
                copies.append((row[-1], ledger.take()))
                ledger.release(row[-1])
                row[-1] = copies[-1][1]
            else:  # It may have been published before a rollback.
                ledger.forget(row[-1])
        for row in own.rows:
            row += [ledger.take() for _ in range(fresh)]
        own.length = length
        return copies

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Starts `child` on the pages of `parent`, and with its salt. Neither sees what the other appends."""
        own = copy.copy(self._live(parent))
        self._vacant(child)
        own.rows, own.released, own.prefixes = [row[:] for row in own.rows], own.released[:], own.prefixes[:]
        self._start(child, own)

    def roll_back(self, seq: Hashable, tokens: int) -> None:
        """Drops the last tokens, such as the rejected part of a draft."""
        own = self._droppable(seq, tokens)
        own.length -= int(tokens)
        self._release(own, self._pages_for(own.length))
        del own.prefixes[own.length // self.page_size :]

    def accept(self, seq: Hashable, tokens: int, path: Sequence[int]) -> list[tuple[int, int]]:
        """Of the last `tokens`, which are the nodes of a tree, keeps those numbered in `path`.

        Returns the (source, target) slots to pass to `PagedKVCache.copy_slots` before any sequence grows.
        """
        own, size = self._droppable(seq, tokens), self.page_size
        path = [count("a node of path", node, 0) for node in path]
        if path != sorted(set(path)) or max(path, default=-1) >= tokens:
            raise ValueError(f"path is {path}; its nodes must increase, and be less than tokens, {tokens}")
        root = own.length - int(tokens)
        moves = [(root + node, root + depth) for depth, node in enumerate(path) if node != depth]
        written = [row[target // size] for row in own.rows for _, target in moves]
        if any(self._ledger.holders[page] > 1 for page in written):
            raise ValueError(f"sequence {seq!r} shares the pages of its tree; `accept` before you `fork`")

        def slot(row: list[int], position: int) -> int:
            return row[position // size] * size + position % size

        copies = [(slot(row, source), slot(row, target)) for row in own.rows for source, target in moves]
        for page in written:
            self._ledger.forget(page)
        del own.prefixes[root // size :]
        self.roll_back(seq, tokens - len(path))
        return copies

    def release_behind(self, seq: Hashable, window: int | None = None) -> None:
        """Frees the pages that no later query sees. Call it after a step, and after any `publish`.

        With `groups`, each has its own window. Without, `window` is the left side of every layer's.
        """
        own = self._live(seq)
        if self.groups and window is not None:
            raise TypeError(f"window is {window!r}; leave it out, because each of the groups has its own")
        windows = self._windows if window is None else [count("window", window, 0)]
        for group, (row, first) in enumerate(zip(own.rows, own.released, strict=True)):
            own.released[group] = max(self._behind(own.length, windows[group]), first)
            for column in reversed(range(first, own.released[group])):
                self._ledger.release(row[column])
                row[column] = RELEASED

    def publish(self, seq: Hashable, tokens: Sequence[int]) -> None:
        """Lets `add` reuse the sequence's full pages, which hold `tokens` from the first on."""
        own = self._live(seq)
        for prefix in list(self._prefixes(tokens[: own.length], own.prefixes)):
            for group, row in enumerate(own.rows):
                if (page := row[len(own.prefixes)]) != RELEASED and not own.stale:
                    self._ledger.remember(page, (own.salt, group, prefix))
            own.prefixes.append(prefix)

    def reset_prefix_cache(self) -> None:
        """Forgets all that was published, as new weights require.

        Sequences that hold tokens go on with their old keys, but they and their forks publish nothing more.
        """
        self._ledger.forget_all()
        for own in self._sequences.values():
            own.stale = own.length > 0

    def free(self, seq: Hashable) -> None:
        """Ends a sequence. Its published pages can be reused until they are needed for something else."""
        self._release(self._live(seq), 0)
        del self._sequences[seq]

    def _start(self, seq: Hashable, own: _Sequence) -> None:
        for row, first in zip(own.rows, own.released, strict=True):
            for page in row[first:]:
                self._ledger.hold(page)
        self._sequences[seq] = own

    def _release(self, own: _Sequence, kept: int) -> None:
        """The last pages go first, so that a prefix is evicted from its end."""
        while len(own.rows[0]) > kept:
            for row in own.rows:
                if (page := row.pop()) != RELEASED:
                    self._ledger.release(page)

    def _droppable(self, seq: Hashable, tokens: int) -> _Sequence:
        """The query that follows a rollback must still find all of its window."""
        own = self._live(seq)
        least = max(
            first * self.page_size + (window or 0) if first else 0
            for first, window in zip(own.released, self._windows, strict=True)
        )
        if count("tokens", tokens, 0) > own.length - least:
            why = " beyond the window that its next query needs" if least and self.groups else ""
            raise ValueError(f"tokens is {tokens}, and sequence {seq!r} holds only {own.length - least}{why}")
        return own

    def _reusable(self, tokens: Sequence[int], salt: Hashable) -> list[bytes]:
        """The longest prefix after which every group has all the pages that the next query sees."""
        prefixes, longest = [], 0
        whole_from = [0] * len(self._windows)  # The column after each group's last missing page.
        for end, prefix in enumerate(self._prefixes(tokens, []), 1):
            prefixes.append(prefix)
            for group, window in enumerate(self._windows):
                if (salt, group, prefix) not in self._ledger.page_of:
                    if window is None:
                        return prefixes[:longest]
                    whole_from[group] = end
            needed_from = (self._behind(end * self.page_size, window) for window in self._windows)
            if all(have <= need for have, need in zip(whole_from, needed_from, strict=True)):
                longest = end
        return prefixes[:longest]

    def _prefixes(self, tokens: Sequence[int], known: list[bytes]) -> Iterator[bytes]:
        """For each full page after those `known`, a digest of all the tokens up to its end."""
        prefix = known[-1] if known else b""
        for page in range(len(known), len(tokens) // self.page_size):
            own = np.asarray(tokens[page * self.page_size : (page + 1) * self.page_size])
            prefix = hashlib.sha256(prefix + own.astype(np.int64, casting="same_kind").tobytes()).digest()
            yield prefix

    def _behind(self, position: int, window: int | None) -> int:
        """How many pages lie wholly before the window of a query at this position."""
        return 0 if window is None else max(position - window, 0) // self.page_size

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _live(self, seq: Hashable) -> _Sequence:
        if seq not in self:
            raise KeyError(f"there is no sequence {seq!r}; `add` or `fork` starts one")
        return self._sequences[seq]

    def _vacant(self, seq: Hashable) -> None:
        if seq in self:
            raise ValueError(f"sequence {seq!r} exists already; `free` it first")


def _hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
