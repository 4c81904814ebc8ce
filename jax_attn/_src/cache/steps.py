"""One step's metadata, padded to a few sizes so that few programs are compiled."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jax_attn._src.cache.allocator import PageAllocator
from jax_attn._src.cache.counts import count

_FIELDS = "page_table", "kv_lens", "cu_q_lens", "tokens", "positions", "last_rows", "tree_mask"


@jax.tree_util.register_pytree_with_keys_class
class Step:
    """One step of a model: a pytree of int32 arrays, which unpacks and has `_replace` like a named tuple.

    Its padding is never appended, and gives an output of 0.

    A step counts as run once it is passed to `jit` or to `attend`, or its `page_table` is read. That raises
    ValueError if a copy or an earlier step that it needs is missing, or if it is out of date.

    Attributes:
        page_table: [batch, max_pages], or [groups, batch, max_pages] with groups of layers.
        kv_lens: [batch].
        cu_q_lens: [batch + 1], or None if every sequence has one token.
        tokens: [rows], the token ids of the sequences, packed end to end.
        positions: [rows], each token's position in its sequence.
        last_rows: [batch], the row of each sequence's last token, in the order given; then padding.
        tree_mask: bool [rows, nodes] from `build_tree`. Otherwise it is None, and is not unpacked.
    """

    def __init__(
        self,
        page_table: Any,
        kv_lens: Any,
        cu_q_lens: Any,
        tokens: Any,
        positions: Any,
        last_rows: Any,
        tree_mask: Any = None,
        *,
        _ticket: Callable[[], None] | None = None,
    ) -> None:
        self._table, self.kv_lens, self.cu_q_lens, self.tokens = page_table, kv_lens, cu_q_lens, tokens
        self.positions, self.last_rows, self.tree_mask = positions, last_rows, tree_mask
        self._ticket = _ticket

    @property
    def page_table(self) -> Any:
        if self._ticket:
            self._ticket()
        return self._table

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._unchecked() | changes, _ticket=self._ticket)

    def _asdict(self) -> dict[str, Any]:
        return self._unchecked() | {"page_table": self.page_table}

    def _unchecked(self) -> dict[str, Any]:
        names = _FIELDS[1 : -1 if self.tree_mask is None else None]
        return {"page_table": self._table} | {name: getattr(self, name) for name in names}

    def __iter__(self) -> Iterator[Any]:
        return iter(self._asdict().values())

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self)

    def __repr__(self) -> str:
        return f"Step({', '.join(f'{name}={value!r}' for name, value in self._unchecked().items())})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Sequence[Any]) -> Self:
        return cls(*fields)


@dataclasses.dataclass(frozen=True)
class StepBuilder:
    """Makes each step's metadata, padded to a few sizes. A step that fits none is a ValueError.

    Without trees, its steps have at most `len(batch_sizes) + len(token_counts)` shapes.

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
        """Makes a step from `{sequence: new token ids}`, in that order. `grow` each by as many first.

        Tokens that are cached already may be given again, to score them. Raises ValueError if the step would
        leave a gap or overwrite other tokens, or if a copy that the allocator asked for was dropped.
        """
        step = self._build(allocator, tokens, decode=all(len(own) == 1 for own in tokens.values()))
        return _ticketed(step, allocator, tokens, {})

    def build_tree[S: Hashable](
        self,
        allocator: PageAllocator,
        tokens: Mapping[S, Sequence[int]],
        parents: Mapping[S, Sequence[int]],
    ) -> Step:
        """`build` for new tokens that are the nodes of trees.

        `parents[seq]` has each node's parent, an earlier node or -1 for the cached tokens. A sequence that
        it leaves out is a chain. The width of `tree_mask` is padded to one of `token_counts` too.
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
        return _ticketed(step._replace(tree_mask=tree_mask), allocator, tokens, parents)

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


def _ticketed[S: Hashable](
    step: Step,
    allocator: PageAllocator,
    tokens: Mapping[S, Sequence[int]],
    parents: Mapping[S, Sequence[int]],
) -> Step:
    ids = iter(step.tokens.tolist())
    parts = {seq: ([next(ids) for _ in range(len(own))], parents.get(seq, ())) for seq, own in tokens.items()}
    step._ticket = allocator._ticket(parts)
    return step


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
