"""Which sequence has which pages. It runs on the host, and never touches a pool."""

import collections
import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from jax_attn._src.cache.counts import count
from jax_attn._src.cache.groups import LayerGroups, checked, members
from jax_attn._src.cache.journal import Copy, Journal
from jax_attn._src.cache.ledger import Ledger
from jax_attn._src.cache.sequences import RELEASED, Held
from jax_attn._src.cache.tickets import Row, Ticket


class OutOfPages(Exception):
    """The pool lacks the pages for a request. The allocator is as it was before."""


class PageAllocator:
    """Hands the pages of a pool to sequences, which are named by any hashable value.

    It runs on the host, and a call that raises changes nothing. `num_pages`, `page_size` and `groups` are
    the cache's. `seq in allocator` tells whether a sequence exists.
    """

    def __init__(self, num_pages: int, page_size: int, groups: LayerGroups | None = None) -> None:
        self.num_pages, self.page_size = count("num_pages", num_pages), count("page_size", page_size)
        self.groups = checked(groups)
        self._windows = [groups.windows[layers[0]] for layers in members(groups)] if groups else [None]
        self._ledger, self._journal = Ledger(self.num_pages), Journal(self.page_size)
        self._sequences: dict[Hashable, Held] = {}

    def __contains__(self, seq: Hashable) -> bool:
        return seq in self._sequences

    @property
    def free_pages(self) -> int:
        """How many pages `grow` can take, counting those that only keep a published prefix."""
        return len(self._ledger.free)

    @property
    def pending_copies(self) -> list[tuple[int, int]]:
        """The copies that `grow` and `accept` asked for and that are not made yet, for `PagedKVCache.copy`.

        No step runs before they are made. If you read a copy's source and target yourself, it counts as made
        by you.
        """
        return [Copy(entry) for entry in self._journal.pending]

    def length(self, seq: Hashable) -> int:
        """How many tokens the sequence has, counting those that it has been grown by for the next step."""
        return self._live(seq).length

    def pages(self, seq: Hashable, group: int = 0) -> list[int]:
        """The sequence's row of that group's page table, with -1 for a released page."""
        if count("group", group, 0) >= len(self._windows):
            raise ValueError(f"group is {group}, and the allocator has {len(self._windows)} group(s)")
        return list(self._live(seq).rows[group])

    def add(self, seq: Hashable, prompt: Sequence[int] = (), *, salt: Hashable = None) -> int:
        """Starts a sequence on the published pages that `prompt` begins with, and returns its length.

        The prompt's last token is always left to be computed, because its logits are needed. Only pages
        published under an equal `salt` are reused: it stands for whatever else the keys depend on. With
        `groups`, it reuses the longest prefix whose last window is still cached.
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
        ids = np.asarray(prompt[:length]).tolist()
        self._start(seq, Held(rows, released, prefixes, ids, length, length, salt))
        return length

    def grow(self, seq: Hashable, tokens: int = 1) -> list[tuple[int, int]]:
        """`grow_all` for one sequence."""
        return self.grow_all({seq: tokens})

    def grow_all[S: Hashable](self, tokens: Mapping[S, int]) -> list[tuple[int, int]]:
        """Makes room for `tokens[seq]` more tokens in each sequence, or raises `OutOfPages` and grows none.

        Returns the (source, target) pages that it adds to `pending_copies`: a last page that is shared is
        copied, and not written to.
        """
        ledger, needed = self._ledger, 0
        growth = [(self._live(seq), count("tokens", more, 0)) for seq, more in tokens.items()]
        growth = [(own, more) for own, more in growth if more]
        writers: collections.Counter[int] = collections.Counter()
        for own, more in growth:
            needed += (self._pages_for(own.length + more) - self._pages_for(own.length)) * len(own.rows)
            writers.update(row[-1] for row in self._begun(own))
        # The last holder of a page keeps it.
        needed += sum(min(many, ledger.holders[page] - 1) for page, many in writers.items())
        if needed > self.free_pages:
            who = f"sequence {next(iter(tokens))!r}" if len(tokens) == 1 else "the step"
            raise OutOfPages(
                f"{who} needs {needed} more page(s), and {self.free_pages} of {self.num_pages} are free"
            )
        copies = []
        for own, more in growth:
            for row in self._begun(own):
                if ledger.holders[row[-1]] > 1:
                    copies.append((row[-1], ledger.take()))
                    ledger.release(row[-1])
                    row[-1] = copies[-1][1]
                    own.edits += 1
                    ledger.edits += 1
                else:  # It may have been published before a rollback.
                    ledger.forget(row[-1])
            own.length += more
            for row in own.rows:
                row += [ledger.take() for _ in range(self._pages_for(own.length) - len(row))]
        return self._journal.ask("page", copies)

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Starts `child` on the pages of `parent`, and with its salt. Neither sees what the other appends.

        Raises ValueError if `parent` has grown by tokens whose step has not run.
        """
        own = self._live(parent)
        self._vacant(child)
        _need_written(parent, own, "fork")
        self._start(child, own.forked())

    def roll_back(self, seq: Hashable, tokens: int) -> None:
        """Drops the last tokens, such as the rejected part of a draft, or those of an abandoned step.

        With `groups`, it refuses to go so far that a window would reach a released page.
        """
        own = self._droppable(seq, tokens)
        own.cut(own.length - int(tokens))
        self._release(own, self._pages_for(own.length))
        del own.prefixes[own.length // self.page_size :]

    def accept(self, seq: Hashable, tokens: int, path: Sequence[int]) -> list[tuple[int, int]]:
        """Of the last `tokens`, which are the nodes of a tree, keeps those numbered in `path`.

        Returns the (source, target) slots that it adds to `pending_copies`.
        """
        own, size = self._droppable(seq, tokens), self.page_size
        path = [count("a node of path", node, 0) for node in path]
        if path != sorted(set(path)) or max(path, default=-1) >= tokens:
            raise ValueError(f"path is {path}; its nodes must increase, and be less than tokens, {tokens}")
        root = own.length - int(tokens)
        if path:
            _need_written(seq, own, "accept")
        for parent, node in zip([-1, *path], path, strict=False):
            if own.ids[root + node] is not None and own.parent(root + node) != root + parent:
                raise ValueError(
                    f"path is {path}, and in the step that wrote the last {tokens} tokens of sequence "
                    f"{seq!r}, the parent of node {node} is {own.parent(root + node) - root}"
                )
        moves = [(root + node, root + depth) for depth, node in enumerate(path) if node != depth]
        written = [row[target // size] for row in own.rows for _, target in moves]
        if any(self._ledger.holders[page] > 1 for page in written):
            raise ValueError(f"sequence {seq!r} shares the pages of its tree; `accept` before you `fork`")

        def slot(row: list[int], position: int) -> int:
            return row[position // size] * size + position % size

        copies = [(slot(row, source), slot(row, target)) for row in own.rows for source, target in moves]
        asked = self._journal.ask("slot", copies)
        for page in written:
            self._ledger.forget(page)
        for source, target in moves:
            own.ids[target] = own.ids[source]
            own.branches.pop(target, None)
        del own.prefixes[root // size :]
        self.roll_back(seq, tokens - len(path))
        return asked

    def release_behind(self, seq: Hashable, window: int | None = None) -> None:
        """Frees the pages that no later query sees. Call it after a step, and after any `publish`.

        With `groups`, each has its own window. Without, `window` is the left side of every layer's
        `window_size`, plus as many tokens as you may roll back. A query that reaches a freed page is
        invalid metadata: an error on the host, and NaN under `jit`.
        """
        own = self._live(seq)
        if self.groups and window is not None:
            raise TypeError(f"window is {window!r}; leave it out, because each of the groups has its own")
        windows = self._windows if window is None else [count("window", window, 0)]
        if not own.built and any(self._behind(own.length, each) for each in windows):
            _need_written(seq, own, "release_behind")  # It would free nothing.
        freed = []
        for group, (row, first) in enumerate(zip(own.rows, own.released, strict=True)):
            own.released[group] = max(self._behind(own.settled, windows[group]), first)
            for column in reversed(range(first, own.released[group])):
                freed.append(row[column])
                row[column] = RELEASED
        own.edits += bool(freed)
        self._give_up(freed)

    def publish(self, seq: Hashable, tokens: Sequence[int]) -> None:
        """Lets `add` reuse the sequence's full pages, which hold `tokens` from the first on.

        It stops at the first token whose step has not run, that a step wrote with another id, or that is on a
        branch of a tree.
        """
        own = self._live(seq)
        known = len(own.prefixes) * self.page_size
        end = known + own.agreeing(known, np.asarray(tokens[known : own.settled]).tolist())
        for prefix in list(self._prefixes(tokens[:end], own.prefixes)):
            for group, row in enumerate(own.rows):
                if (page := row[len(own.prefixes)]) != RELEASED and not own.stale:
                    self._ledger.remember(page, (own.salt, group, prefix))
            own.prefixes.append(prefix)

    def mark_written(self, seq: Hashable) -> None:
        """Declares all the sequence's tokens cached, if you wrote them without a step of `StepBuilder`."""
        own = self._live(seq)
        own.ids += [None] * (own.length - len(own.ids))
        own.built = own.length

    def reset_prefix_cache(self) -> None:
        """Forgets all that was published, as new weights require.

        Sequences that hold tokens go on with their old keys, but they and their forks publish nothing more.
        """
        self._ledger.forget_all()
        for own in self._sequences.values():
            own.stale = own.length > 0

    def free(self, seq: Hashable) -> None:
        """Ends a sequence. Its published pages stay reusable until the pool needs them, the oldest first."""
        self._release(self._live(seq), 0)
        del self._sequences[seq]

    def _ticket[S: Hashable](self, parts: Mapping[S, tuple[list[int], Sequence[int]]]) -> Ticket:
        """For `StepBuilder`: a step of each sequence's last token ids, with their parents if it is a tree."""
        rows = []
        for seq, (ids, parents) in parts.items():
            own = self._live(seq)
            if (start := own.length - len(ids)) < self._earliest(own):
                raise ValueError(f"the step's first token of sequence {seq!r} would see a released page")
            branches = {start + node: start + int(up) for node, up in enumerate(parents) if up != node - 1}
            rows.append(Row(seq, own, start, ids, branches))
        return Ticket(rows, self._sequences, self._ledger, self._journal)

    def _begun(self, own: Held) -> list[list[int]]:
        """Its rows, if their last pages are partly filled."""
        return own.rows if own.length % self.page_size else []

    def _start(self, seq: Hashable, own: Held) -> None:
        for row, first in zip(own.rows, own.released, strict=True):
            for page in row[first:]:
                self._ledger.hold(page)
        self._sequences[seq] = own

    def _release(self, own: Held, kept: int) -> None:
        """The last pages go first, so that a prefix is evicted from its end."""
        pages = [row.pop() for _ in range(kept, len(own.rows[0])) for row in own.rows]
        self._give_up([page for page in pages if page != RELEASED])

    def _give_up(self, pages: list[int]) -> None:
        ledger = self._ledger
        ledger.edits += 1
        for page in pages:
            ledger.release(page)
        if pages:
            self._journal.cancel_unless(lambda page: ledger.holders[page] > 0 or page in ledger.prefix_of)

    def _earliest(self, own: Held) -> int:
        """The first position at which a query still finds all of its window."""
        return max(
            first * self.page_size + (window or 0) if first else 0
            for first, window in zip(own.released, self._windows, strict=True)
        )

    def _droppable(self, seq: Hashable, tokens: int) -> Held:
        least = self._earliest(own := self._live(seq))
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

    def _live(self, seq: Hashable) -> Held:
        if seq not in self:
            raise KeyError(f"there is no sequence {seq!r}; `add` or `fork` starts one")
        return self._sequences[seq]

    def _vacant(self, seq: Hashable) -> None:
        if seq in self:
            raise ValueError(f"sequence {seq!r} exists already; `free` it first")


def _need_written(seq: Hashable, own: Held, call: str) -> None:
    if missing := own.length - len(own.ids):
        raise ValueError(
            f"no step has run for the last {missing} token(s) of sequence {seq!r}; run it before you "
            f"`{call}`, or call `mark_written` if you wrote them in another way"
        )


def _hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
