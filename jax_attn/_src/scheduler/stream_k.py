"""Stream-K: gives every block the same number of KV tiles, and splits a work tile's keys where it must.

A work tile is one tile of queries on one KV head, and its cost is the number of KV tiles that it visits. Laid
end to end, those form the tile space, and a block takes the range between two split points. So a block leaves
at most two partials, and the memory for partials follows the number of blocks, not the batch.

Integer arithmetic only. The functions run on arrays under XLA and on scalars inside a kernel.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.core.integers import cdiv, div

MAX_TILES = 2**30  # so that places in the tile space fit int32
MAX_SHARES = 1024  # of a prefill under `num_splits`. Each has partials of a whole query tile.
UNSPLIT = -1  # In place of a partial's index: the result goes straight to the output.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVSplit:
    """The KV tiles first <= t < stop of a work tile, counted from its first. `stop` may pass its end."""

    work_tile: Array
    first: Array
    stop: Array
    partial: Array  # where its result goes

    @classmethod
    def whole(cls, work_tile: Array) -> "KVSplit":
        return cls(work_tile, jnp.int32(0), jnp.int32(MAX_TILES), jnp.int32(UNSPLIT))


def partial_index(block: Array, is_first: Array) -> Array:
    """Where a block leaves a partial: that of a work tile's first split, or that of a later one."""
    return 2 * block + is_first.astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitPoint:
    """The place in the tile space before KV tile `offset` of a work tile."""

    work_tile: Array
    offset: Array
    splits: Array  # that the work tile has from here on

    @classmethod
    def near(cls, work_tile: Array, offset: Array, cost: Array, slack: Array, splits: Array) -> "SplitPoint":
        """Moves up to `slack` tiles to an end of the work tile, which saves a split."""
        back = (offset <= slack) & (2 * offset <= cost)
        ahead = ~back & (cost - offset <= slack)
        return cls(work_tile + ahead.astype(jnp.int32), jnp.where(back | ahead, jnp.int32(0), offset), splits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WorkRange:
    """One block's range of the tile space."""

    start: SplitPoint
    end: SplitPoint

    @property
    def count(self) -> Array:
        """Of the work tiles that it touches."""
        return self.end.work_tile - self.start.work_tile + (self.end.offset > 0).astype(jnp.int32)

    @property
    def opened_splits(self) -> Array:
        """The splits of the work tile that this range begins and leaves unfinished, or 0."""
        start, end = self.start, self.end
        opens = (end.offset > 0) & ((end.work_tile > start.work_tile) | (start.offset == 0))
        return jnp.where(opens, 1 + end.splits, jnp.int32(0))

    def split(self, index: Array, block: Array) -> KVSplit:
        work_tile = self.start.work_tile + index
        first = jnp.where(index == 0, self.start.offset, jnp.int32(0))
        unfinished = work_tile == self.end.work_tile
        stop = jnp.where(unfinished, self.end.offset, jnp.int32(MAX_TILES))
        partial = jnp.where((first > 0) | unfinished, partial_index(block, first == 0), jnp.int32(UNSPLIT))
        return KVSplit(work_tile, first, stop, partial)


@dataclasses.dataclass(frozen=True)
class Quota:
    """How many KV tiles a block should get."""

    tiles: Array
    slack: Array

    @classmethod
    def balanced(cls, total: Array, blocks: int, least: int) -> "Quota":
        tiles = jnp.maximum(cdiv(total, blocks), least)
        return cls(tiles, 1 + div(tiles, 64))

    @classmethod
    def exact(cls, total: Array, blocks: Array) -> "Quota":
        return cls(jnp.maximum(_ceiling(total, blocks), 1), jnp.int32(0))

    def ranges_of(self, start: Array, cost: Array) -> tuple[Array, Array]:
        """The first of the ranges that share the work tile at `start`, and their number.

        Range r starts at r * tiles, unless that is within `slack` of an end of the work tile.
        """
        first = lax.div(start + jnp.minimum(self.slack, cost - 1), self.tiles)
        last = lax.div(jnp.maximum(start + cost - self.slack - 1, 0), self.tiles)
        return first, jnp.maximum(last - first, 0) + 1


def _ceiling(x: Array, y: Array) -> Array:
    return lax.div(x + y - 1, y)
