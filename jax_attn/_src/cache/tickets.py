"""Holds a step to the state that it was built for, and records its tokens when it runs."""

import dataclasses
from collections.abc import Hashable

from jax_attn._src.cache.journal import REMEDY, Journal
from jax_attn._src.cache.ledger import Ledger
from jax_attn._src.cache.sequences import Held


@dataclasses.dataclass
class Row:
    """One sequence's part of a step."""

    seq: Hashable
    own: Held
    start: int
    ids: list[int]
    branches: dict[int, int]

    def check(self, available: int) -> None:
        """Its tokens must come straight after the `available` ones, or repeat the last of those."""
        seq, own, start = self.seq, self.own, self.start
        if start > available:
            raise ValueError(
                f"the step's tokens for sequence {seq!r} start at {start}, and no step has run for those "
                f"from {available} on; put them in the step too, or `roll_back` what was grown for nothing"
            )
        if own.branches and start > own.settled:
            raise ValueError(f"sequence {seq!r} ends in a tree; `accept` a path of it before the next step")
        again = range(start, min(len(own.ids), start + len(self.ids)))
        if own.agreeing(start, self.ids) < len(again) or any(
            own.ids[at] is not None and own.parent(at) != self.branches.get(at, at - 1) for at in again
        ):
            raise ValueError(
                f"the step would overwrite tokens of sequence {seq!r} from {start} on with others; "
                f"the allocator must `grow` it by all {len(self.ids)} first"
            )


class Ticket:
    """Made when a step is built, and called whenever the step's page table is read."""

    def __init__(self, rows: list[Row], live: dict[Hashable, Held], ledger: Ledger, journal: Journal) -> None:
        for row in rows:
            row.check(row.own.built)
        # One that the program still has may yet be made before the step runs.
        for entry in (entry for entry in journal.pending if not entry.handles):
            raise ValueError(f"{entry}, which the allocator asked for, was dropped; {REMEDY}")
        self._rows, self._live, self._ledger, self._journal = rows, live, ledger, journal
        self._copies, self._edits = list(journal.pending), [row.own.edits for row in rows]
        self._written = [
            [page for pages in row.own.rows for page in pages[row.start // journal.page_size :]]
            for row in rows
        ]
        self._built_at, self._has_run = ledger.clock, False
        self._repeatable_at: int | None = None  # Until the ledger's edits move on, it may run again.
        for row in rows:
            row.own.built = row.own.length

    def __call__(self) -> None:
        if self._repeatable_at != self._ledger.edits:
            self._check()
            self._repeatable_at = self._ledger.edits if self._has_run else None
        self._journal.clock += 1
        for row in () if self._has_run else self._rows:
            row.own.ids[row.start : row.start + len(row.ids)] = row.ids
            row.own.branches |= row.branches
        self._has_run = True

    def _check(self) -> None:
        for entry in (entry for entry in self._copies if entry.pending):
            raise ValueError(f"{entry} must be made before this step; {REMEDY}")
        for row, edits, pages in zip(self._rows, self._edits, self._written, strict=True):
            # A request that is aborted in flight does no harm, until its pages serve another.
            lost = self._live.get(row.seq) is not row.own and (
                self._has_run or any(self._ledger.used_at[page] > self._built_at for page in pages)
            )
            if lost or row.own.edits != edits:
                raise ValueError(
                    f"the step is out of date: sequence {row.seq!r} has given up tokens or pages since "
                    "it was built; build another"
                )
            if not self._has_run:
                row.check(len(row.own.ids))
