"""Split-KV: the float32 partials of a work tile's splits, and their combine.

Within a launch, the last block to finish a group of splits combines the group.
The groups form a fixed tree, and each is added up in the order of its keys, so the bits do not depend on
which block comes last. A group's result takes the place of its first member.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import cdiv
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import counter, ptx
from jax_attn._src.kernels.ops.ptx import VECTOR, VECTORS_APART
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate
from jax_attn._src.scheduler.stream_k import partial_index

_MIN_FAN_IN, _MAX_FAN_IN = 9, 27
_FEW_AT_ONCE, _MOST_AT_ONCE = 4, 9  # partials whose loads are in flight together
_MOST_VECTORS = 24  # of all those, for the registers

# Calls its argument with each row and first channel that falls to this thread.
type EachVector = Callable[[Callable[[Index, Index], None]], None]
type Store = Callable[[Index, Index, RowState], None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partials:
    """Scratch in global memory. Every thread of a row reads its statistics, so each level has its own."""

    accs: GmemRef  # float32 [partials, rows, channels]
    statistics: GmemRef  # float32 [levels, partials, rows, 2]: row_max and row_sum
    counters: GmemRef | None  # [levels, partials] of 64 bits, unless a later launch combines
    fan_in: int = dataclasses.field(metadata={"static": True})  # which a later launch ignores

    @classmethod
    def declare(cls, count: int, max_splits: int, rows: int, channels: int) -> "Partials":
        """As a kernel's output. Two levels serve up to 729 splits."""
        fan_in = min(max(math.isqrt(max_splits - 1) + 1, _MIN_FAN_IN), _MAX_FAN_IN, max_splits)
        levels = next(n for n in range(1, 32) if fan_in**n >= max_splits)
        shapes = (count, rows, channels), (levels, count, rows, 2), (levels, count, 2)
        accs, statistics, counters = (cast(GmemRef, jax.ShapeDtypeStruct(x, jnp.float32)) for x in shapes)
        return cls(accs, statistics, counters, fan_in)

    @classmethod
    def declare_for_later(cls, count: int, rows: int, channels: int) -> "Partials":
        """For a launch of its own, which combines them all on one level."""
        return dataclasses.replace(cls.declare(count, 2, rows, channels), counters=None)

    @property
    def levels(self) -> int:
        return self.statistics.shape[0]

    def counter(self, level: Index, partial: Index) -> Pointer:
        assert self.counters is not None
        return Pointer(self.counters).plus(level * len(self) + partial, counter.BYTES)

    def load(self, level: Index, partial: Index, row: Index, channel: Index, vectors: int) -> RowState:
        acc, statistics = self._pointers(level, partial, row, channel)
        row_max, row_sum = ptx.load(statistics, 2, jnp.float32)
        loaded = (ptx.load(acc, VECTOR, jnp.float32, 4 * VECTORS_APART * i) for i in range(vectors))
        return RowState(row_max, row_sum, [x for vector in loaded for x in vector])

    def store(self, level: Index, partial: Index, row: Index, channel: Index, state: RowState) -> None:
        acc, statistics = self._pointers(level, partial, row, channel)
        ptx.store_vectors(acc, state.acc, self.accs.dtype)
        pl.when(channel == 0)(lambda: ptx.store(statistics, [state.row_max, state.row_sum]))

    def __len__(self) -> int:
        return self.accs.shape[0]

    def _pointers(self, level: Index, partial: Index, row: Index, channel: Index) -> tuple[Pointer, Pointer]:
        _, rows, channels = self.accs.shape
        acc = Pointer(self.accs).plus(partial * rows + row, 4 * channels).plus(channel, 4)
        return acc, Pointer(self.statistics).plus((level * len(self) + partial) * rows + row, 8)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitInfo:
    """This block has split `index` of a work tile's `count`."""

    index: Index
    count: Index
    first_block: Index
    block_stride: Index | int  # between the blocks of consecutive splits
    stream_k: bool = dataclasses.field(default=True, metadata={"static": True})  # A block may leave two.

    def partial(self, split: Index) -> Index:
        block = self.first_block + split * self.block_stride
        return partial_index(block, split == 0) if self.stream_k else block


class _Group(NamedTuple):
    """Splits that are combined in one step. On level n they are fan_in ** n apart."""

    level: Index
    first: Index
    apart: Index
    members: Index


@dataclasses.dataclass(frozen=True)
class Split:
    """The partials of a work tile."""

    partials: Partials
    info: SplitInfo

    def store_partial(self, row: Index, channel: Index, state: RowState) -> None:
        self.partials.store(jnp.int32(0), self.info.partial(self.info.index), row, channel, state)

    def all_combined(self, row: Index, channel: Index, usual_splits: int) -> RowState:
        """In a later launch. Loads in flight cost registers, and so blocks on an SM."""
        every = _Group(jnp.int32(0), jnp.int32(0), jnp.int32(1), self.info.count)
        return self._total(every, row, channel, min(max(usual_splits, _FEW_AT_ONCE), _MOST_AT_ONCE))

    def _total(self, group: _Group, row: Index, channel: Index, at_once: int, vectors: int = 1) -> RowState:
        """Of its members, in their order, with the loads of so many in flight together."""

        def weightless_if_absent(member: Index) -> RowState:
            split = group.first + jnp.minimum(member, group.members - 1) * group.apart
            state = self.partials.load(group.level, self.info.partial(split), row, channel, vectors)
            row_max = jnp.where(member < group.members, state.row_max, jnp.float32(-jnp.inf))
            return dataclasses.replace(state, row_max=row_max)

        def add(turn: Index, state: RowState) -> RowState:
            return state.combined(*(weightless_if_absent(turn * at_once + i) for i in range(at_once)))

        turns = cdiv(group.members, at_once)
        return lax.fori_loop(jnp.int32(0), turns, add, RowState.empty(vectors * VECTOR))


@dataclasses.dataclass(frozen=True)
class Combine(Split):
    """Within the launch. The whole block calls `prepare` and `run`."""

    thread: Index
    meeting: ptx.Meeting | None = None  # if only some of its warps `run`

    def prepare(self) -> None:
        """Readies the counters on this split's way to the root, a thread for each."""
        apart = jnp.int32(1)
        for level in range(1, self.partials.levels):
            apart = jnp.where(self.thread == level, jnp.int32(self.partials.fan_in**level), apart)

        @pl.when((self.thread < self.partials.levels) & (apart < self.info.count))
        def _() -> None:
            counter.prepare(self.partials.counter(self.thread, self.info.partial(self._group(apart)[0])))

    def run(self, each_vector: EachVector, store_output: Store, vectors: int = 1) -> None:
        """After `store_partial`. Climbs the tree for as long as this block is the last of its group."""
        at_once = min(self.partials.fan_in, _MOST_AT_ONCE, _MOST_VECTORS // vectors)

        def climb(state: tuple[Index, Index, Predicate]) -> tuple[Index, Index, Predicate]:
            level, apart, _ = state
            first, members = self._group(apart)
            at_root = apart * self.partials.fan_in >= self.info.count

            def combine(row: Index, channel: Index) -> None:
                combined = self._total(_Group(level, first, apart, members), row, channel, at_once, vectors)
                lax.cond(
                    at_root,
                    lambda: store_output(row, channel, combined),
                    lambda: self.partials.store(level + 1, self.info.partial(first), row, channel, combined),
                )

            last = self._arrive(self.partials.counter(level, self.info.partial(first)), members)
            pl.when(last)(lambda: each_vector(combine))
            return level + 1, apart * self.partials.fan_in, last & ~at_root

        lax.while_loop(lambda state: state[2], climb, (jnp.int32(0), jnp.int32(1), self.info.count > 1))

    def _group(self, apart: Index) -> tuple[Index, Index]:
        """The first split of this block's group, and the number of its members."""
        first = self.info.index - lax.rem(self.info.index, apart * self.partials.fan_in)
        return first, jnp.minimum(lax.div(self.info.count - first + apart - 1, apart), self.partials.fan_in)

    def _arrive(self, pointer: Pointer, members: Index) -> Predicate:
        ptx.sync_block(self.meeting)  # One thread's release then covers the stores of all.
        return ptx.any_thread(counter.arrive(pointer, members, self.thread == 0), self.meeting)
