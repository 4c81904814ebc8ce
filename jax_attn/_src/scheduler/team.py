"""The few parallel steps that a plan is made of, so that XLA and a kernel's threads run one algorithm."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array


class Table[T](Protocol):
    """Of int32, or of dataclasses of them. An index must be within it."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Array, /) -> T: ...


class Team(Protocol):
    """Each step calls `of` with every index below `count`."""

    def table[T](self, count: int, of: Callable[[Array], T]) -> Table[T]: ...

    def bounds(self, count: int, of: Callable[[Array], Array]) -> Table[Array]:
        """The sums of the first 0, 1, ..., `count` values."""

    def least(self, count: int, of: Callable[[Array], Array]) -> Array: ...

    def order(self, count: int, of: Callable[[Array], Array]) -> Table[Array]:
        """The indices by rising value, and by index among equals."""


@dataclasses.dataclass(frozen=True)
class Columns:
    arrays: Any

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])

    def __getitem__(self, index: Array) -> Any:
        return jax.tree.map(lambda array: array[index], self.arrays)


class XLATeam:
    def table(self, count: int, of: Callable[[Array], Any]) -> Columns:
        return Columns(jax.vmap(of)(jnp.arange(count, dtype=jnp.int32)))

    def bounds(self, count: int, of: Callable[[Array], Array]) -> Columns:
        values = self.table(count, of).arrays
        return Columns(jnp.cumulative_sum(values, include_initial=True, dtype=jnp.int32))

    def least(self, count: int, of: Callable[[Array], Array]) -> Array:
        return self.table(count, of).arrays.min()

    def order(self, count: int, of: Callable[[Array], Array]) -> Columns:
        return Columns(jnp.argsort(self.table(count, of).arrays, stable=True).astype(jnp.int32))


def last(table: Table[Array]) -> Array:
    return table[jnp.int32(len(table) - 1)]


def last_where(count: int, holds: Callable[[Array], Array]) -> Array:
    """The last index below `count` for which `holds`, which is true of 0 and never turns true again."""
    found = jnp.int32(0)
    for bit in reversed(range((count - 1).bit_length())):
        later = jnp.minimum(found + (1 << bit), count - 1)
        found = jnp.where(holds(later), later, found)
    return found
