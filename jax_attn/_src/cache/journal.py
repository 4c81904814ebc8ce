"""The copies that the allocator has asked for, and which of them are still to be made.

A program may hand its copies to the cache, put them in an array for `jit`, or make them in a pool of its
own. Each way reads the two numbers of a pair, so a pair that was never read is a copy that was not made.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Literal, Self

import jax

type Unit = Literal["page", "slot"]
type Pair = tuple[int, int]

REMEDY = "`cache = cache.copy(allocator.pending_copies)` makes all that are left"


@dataclasses.dataclass(eq=False)
class Entry:
    journal: "Journal"
    unit: Unit
    pair: Pair
    handles: int = 0  # How many `Copy` objects the program still has for it.
    needed: bool = True  # False once nothing can read its target.
    pools: tuple[Hashable, ...] = ()  # The kinds of pool that it was made in.
    repeatable_at: int | None = None  # Until the journal's clock moves on, a second time changes nothing.

    def __str__(self) -> str:
        return f"the copy of {self.unit} {self.pair[0]} to {self.unit} {self.pair[1]}"

    @property
    def pending(self) -> bool:
        return self in self.journal.pending

    @property
    def pages(self) -> Pair:
        size = 1 if self.unit == "page" else self.journal.page_size
        return self.pair[0] // size, self.pair[1] // size

    def collides(self, other: "Entry") -> bool:
        """Whether their order matters."""
        own, others = (self.pair, other.pair) if self.unit == other.unit else (self.pages, other.pages)
        return own[1] in others or others[1] in own


class Copy(tuple[int, int]):
    """A (source, target) pair that tells its journal when it is read, and when it is dropped."""

    entry: Entry

    def __new__(cls, entry: Entry) -> Self:
        self = super().__new__(cls, entry.pair)
        self.entry = entry
        entry.handles += 1
        return self

    def __del__(self) -> None:
        self.entry.handles -= 1

    def __iter__(self) -> Iterator[int]:
        return iter(self.read())

    def __getitem__(self, index: Any) -> Any:
        return self.read()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.read(),)

    def read(self) -> Pair:
        self.entry.journal.pending.pop(self.entry, None)
        return self.entry.pair


def _plain(_: None, pair: Iterable[Any]) -> Any:
    return tuple(pair)


jax.tree_util.register_pytree_node(Copy, lambda copy: (copy.read(), None), _plain)


class Journal:
    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.pending: dict[Entry, None] = {}  # in the order in which they must be made
        self.clock = 0  # It moves whenever the pool is written.

    def ask(self, unit: Unit, pairs: Iterable[Pair]) -> list[Pair]:
        entries = [Entry(self, unit, pair) for pair in pairs]
        self.pending |= dict.fromkeys(entries)
        return [Copy(entry) for entry in entries]

    def cancel_unless(self, is_read: Callable[[int], bool]) -> None:
        """Cancels the copies to pages that neither `is_read` nor a later copy has a use for."""
        sources = set()
        for entry in reversed(list(self.pending)):
            source, target = entry.pages
            if is_read(target) or target in sources:
                sources.add(source)
            else:
                entry.needed = False
                del self.pending[entry]


def check(entries: list[Entry], pool: Hashable) -> None:
    """Raises ValueError unless making them in this order, in this kind of pool, is right."""
    waiting = {journal: dict(journal.pending) for journal in {entry.journal for entry in entries}}
    seen = set()
    for entry in entries:
        if entry in seen or (pool in entry.pools and entry.repeatable_at != entry.journal.clock):
            raise ValueError(
                f"{entry} was made already, and a second time would overwrite newer tokens; "
                "for another cache of the same shape, pass the copies as a NumPy array"
            )
        seen.add(entry)
        queue = waiting[entry.journal]
        for earlier in queue if entry.pending else ():
            if earlier is entry:
                break
            if earlier.collides(entry):
                raise ValueError(f"{earlier} must be made before {entry}; {REMEDY}")
        queue.pop(entry, None)


def pairs(run: list[Any]) -> list[Any]:
    """The numbers of entries and of plain pairs. Slots are copied at once, so each reads its first origin."""
    origins: dict[int, int] = {}
    others = []
    for each in run:
        if isinstance(each, Entry) and each.unit == "slot":
            origins[each.pair[1]] = origins.get(each.pair[0], each.pair[0])
        else:
            others.append(each.pair if isinstance(each, Entry) else each)
    return others + [(source, target) for target, source in origins.items()]


def record(entries: list[Entry], pool: Hashable) -> None:
    """Notes that they were made."""
    pages = [entry.pages for entry in entries]
    ends = [entry.pair for entry in entries] if len({entry.unit for entry in entries}) == 1 else pages
    repeatable = {source for source, _ in ends}.isdisjoint(target for _, target in ends)
    for journal in {entry.journal for entry in entries}:
        journal.clock += 1
    for entry in entries:
        entry.journal.pending.pop(entry, None)
        entry.pools += (pool,)
        entry.repeatable_at = entry.journal.clock if repeatable else None
