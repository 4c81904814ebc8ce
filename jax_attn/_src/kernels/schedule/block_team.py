"""Tables of int32 records in global and shared memory, and a block's threads as the team that plans."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import Index, SmemRef, Subscript
from jax_attn._src.kernels.schedule.work import sum_of_run

WARPGROUPS = 4
THREADS = WARPGROUPS * 128
_WORD = 4  # bytes
_VECTOR = 4  # words in one load
_RUN = 64  # entries that are sorted by counting, before the merges
_LARGEST = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Records[T]:
    """Dataclasses of int32 fields as the rows of one array, which one launch fills and another reads."""

    data: Any  # [count, fields]: an array, or inside a kernel its ref
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, columns: T) -> "Records[T]":
        fields, structure = jax.tree.flatten(columns)
        return cls(jnp.stack(jnp.broadcast_arrays(*fields), axis=1), structure)

    @classmethod
    def declare(cls, count: int, like: T) -> "Records[T]":
        """As a kernel's output."""
        fields, structure = jax.tree.flatten(like)
        return cls(jax.ShapeDtypeStruct((count, len(fields)), jnp.int32), structure)

    def __len__(self) -> int:
        return self.data.shape[0]

    def __getitem__(self, index: Subscript) -> T:
        return self.structure.unflatten([self.data[index, field] for field in range(self.data.shape[1])])


@dataclasses.dataclass(frozen=True)
class SharedTable:
    address: SmemAddress
    count: int
    structure: jax.tree_util.PyTreeDef

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Index) -> Any:
        row, fields = self._row(index), range(self.structure.num_leaves)
        return self.structure.unflatten([ptx.load(row, 1, jnp.int32, _WORD * i)[0] for i in fields])

    def __setitem__(self, index: Index, record: Any) -> None:
        _store(self._row(index), record)

    def _row(self, index: Index) -> SmemAddress:
        return self.address + index * (_WORD * self.structure.num_leaves)


class BlockTeam:
    """A `scheduler.team.Team`. All of the block's threads must take each step, which ends at a barrier."""

    def __init__(self, words: SmemRef) -> None:
        self.thread = ptx.thread()
        self.lane = rem(self.thread, ptx.LANES)
        self._address, self._words, self._taken = ptx.shared_address(words), words.shape[0], 0

    def table(self, count: int, of: Callable[[Index], Any]) -> SharedTable:
        table = self._allocate(count, jax.eval_shape(of, jnp.int32(0)))
        self._each(count, lambda index: table.__setitem__(index, of(index)))
        ptx.sync_block()
        return table

    def bounds(self, count: int, of: Callable[[Index], Index]) -> SharedTable:
        table, run = self._allocate(count + 1, 0), pl.cdiv(count + 1, ptx.LANES) | 1  # odd, for the banks
        self._each(count, lambda index: table.__setitem__(index, of(index)))
        pl.when(self.thread == 0)(lambda: table.__setitem__(jnp.int32(count), jnp.int32(0)))
        ptx.sync_block()

        def replace(index: Index, before: Index) -> Index:
            value, table[index] = table[index], before
            return before + value

        @pl.when(self.thread < ptx.LANES)
        def _() -> None:
            zero, first = jnp.int32(0), self.lane * run
            own = sum_of_run(table.__getitem__, zero, self.lane, run, zero, jnp.int32(count + 1))
            lax.fori_loop(first, jnp.minimum(first + run, count + 1), replace, ptx.prefix_sum(own) - own)

        ptx.sync_block()
        return table

    def least(self, count: int, of: Callable[[Index], Index]) -> Index:
        table = self.table(count, of)

        def lower(turn: Index, least: Index) -> Index:
            return jnp.minimum(least, table[jnp.minimum(turn * ptx.LANES + self.lane, count - 1)])

        least = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(count, ptx.LANES)), lower, jnp.int32(_LARGEST))
        for bit in 1, 2, 4, 8, 16:
            least = jnp.minimum(least, ptx.shuffle_xor(least, bit))
        return least

    def order(self, count: int, of: Callable[[Index], Index]) -> SharedTable:
        """A merge sort, in which each thread finds the place of its own entries in the merged run."""
        padded = pl.cdiv(count, _RUN) * _RUN
        keys = self.table(
            padded,
            lambda index: jnp.where(index < count, of(jnp.minimum(index, count - 1)), jnp.int32(_LARGEST)),
        )
        order, spare = self._allocate(count, 0), self._allocate(count, 0)

        def place_in_its_run(index: Index) -> None:
            own, first = keys[index], index - rem(index, _RUN)
            place = first
            for at in range(0, _RUN, _VECTOR):
                vector = ptx.load(keys.address + _WORD * first, _VECTOR, jnp.int32, _WORD * at)
                for i, key in enumerate(vector, at):
                    place += (key < jnp.where(index - first > i, own + 1, own)).astype(jnp.int32)
            order[place] = index

        def merge(run: int, source: SharedTable, target: SharedTable, place: Index) -> None:
            index, first = source[place], place - rem(place, run)
            other, bound = first ^ run, keys[index] + (div(first, run) & 1)  # Equals keep their order.
            earlier = jnp.int32(0)
            for step in (*(1 << bit for bit in reversed(range(run.bit_length() - 1))), 1):
                probe = other + earlier + (step - 1)
                precedes = (probe < count) & (keys[source[jnp.minimum(probe, count - 1)]] < bound)
                earlier += jnp.where(precedes, jnp.int32(step), jnp.int32(0))
            target[(first & ~run) + (place - first) + earlier] = index

        self._each(count, place_in_its_run)
        ptx.sync_block()
        for run in (_RUN << level for level in range((padded // _RUN - 1).bit_length())):
            self._each(count, functools.partial(merge, run, order, spare))
            ptx.sync_block()
            order, spare = spare, order
        return order

    def write(self, records: Records[Any], of: Callable[[Index], Any]) -> None:
        """To global memory, without a barrier."""
        rows, stride = Pointer(records.data), _WORD * records.data.shape[1]
        self._each(len(records), lambda index: _store(rows.plus(index, stride), of(index)))

    def _each(self, count: int, body: Callable[[Index], None]) -> None:
        turns = cdiv(jnp.maximum(count - self.thread, 0), THREADS)
        pl.loop(jnp.int32(0), turns)(lambda turn: body(turn * THREADS + self.thread))

    def _allocate(self, count: int, like: Any) -> SharedTable:
        table = SharedTable(self._address + _WORD * self._taken, count, jax.tree.structure(like))
        self._taken += pl.cdiv(count * table.structure.num_leaves, _VECTOR) * _VECTOR
        assert self._taken <= self._words
        return table


def _store(row: Pointer | SmemAddress, record: Any) -> None:
    for index, field in enumerate(jax.tree.leaves(record)):
        ptx.store(row, [field], _WORD * index)
