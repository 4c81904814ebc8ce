"""Stream-K: gives every block the same number of KV tiles, and splits a work tile's keys where it must.

A work tile is one tile of queries on one KV head, and its cost is the number of KV tiles that it visits. Laid
end to end, those form the tile space, and a block takes the range between two split points. So a block leaves
at most two partials, and the memory for partials follows the number of blocks, not the batch.

Integer arithmetic only. The functions run on arrays under XLA and on scalars inside a kernel.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.core.integers import cdiv, div, owner, rem

MAX_TILES = 2**30  # so that places in the tile space fit int32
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


@dataclasses.dataclass(frozen=True)
class TileSpace:
    """`runs` runs of `repeats` equally costly work tiles, in which a block can find its own range."""

    runs: int
    repeats: int
    cost: Callable[[Array], Array]  # of each work tile in a run
    before: Callable[[Array], Array]  # the sum of `cost` over all earlier runs

    def split_point(self, place: Array, quota: Quota) -> SplitPoint:
        """The one near `place`, at most the space's length, where the next ones follow a quota apart."""
        steps = (self.runs - 1).bit_length()

        def halve(step: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            run = jnp.minimum(found[0] + (jnp.int32(1 << steps) >> (step + 1)), self.runs - 1)
            start = self.before(run) * self.repeats
            return jnp.where(start <= place, run, found[0]), jnp.where(start <= place, start, found[1])

        run, start = lax.fori_loop(jnp.int32(0), jnp.int32(steps), halve, (jnp.int32(0), jnp.int32(0)))
        cost = self.cost(run)
        work_tile, offset = run * self.repeats + lax.div(place - start, cost), lax.rem(place - start, cost)
        splits = _ceiling(jnp.maximum(cost - quota.slack - offset, 0), quota.tiles)
        return SplitPoint.near(work_tile, offset, cost, quota.slack, splits)

    def work_range(self, block: Array, length: Array, quota: Quota) -> WorkRange:
        ends = block, block + 1
        return WorkRange(*(self.split_point(jnp.minimum(at * quota.tiles, length), quota) for at in ends))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockSchedule:
    """What a persistent block does of a sorted list: whole work tiles for some waves, then a range."""

    waves: Array
    rest: WorkRange

    @property
    def count(self) -> Array:
        return self.waves + self.rest.count

    def split(self, index: Array, block: Array, blocks: int) -> KVSplit:
        whole = KVSplit.whole(_in_wave(block, index, blocks))
        later = self.rest.split(index - self.waves, block)
        return jax.tree.map(lambda a, b: jnp.where(index < self.waves, a, b), whole, later)


def longest_first(costs: Array, quota: Quota | None, coarseness: int) -> Array:
    """An order of the work tiles. Those too costly to take whole, and then the unused, of cost 0, come last.

    Costs within `coarseness` count as equal, so that neighbours in a sequence run at the same time and
    find one another's keys in L2.
    """
    rank = -cdiv(costs, coarseness)
    if quota is not None:
        rank = jnp.where(costs > _limit(quota), 0, rank)
    return jnp.argsort(jnp.where(costs > 0, rank, 1), stable=True).astype(jnp.int32)


def data_parallel(count: Array, blocks: int) -> BlockSchedule:
    """Splits none of `count` work tiles. No block then exceeds the mean by more than the costliest."""
    block = jnp.arange(blocks, dtype=jnp.int32)
    nowhere = SplitPoint(0 * block, 0 * block, 0 * block)
    return BlockSchedule(_waves(block, count, blocks), WorkRange(nowhere, nowhere))


def hybrid(costs: Array, repeats: int, quota: Quota, blocks: int, *, whole_waves: bool) -> BlockSchedule:
    """Data-parallel waves while no block passes the quota by much, then stream-K to fill each up to it.

    Work tile i costs `costs[i // repeats]`, in the order of `longest_first`.
    """
    block = jnp.arange(blocks, dtype=jnp.int32)
    wave = jnp.arange(-(-len(costs) * repeats // blocks) if whole_waves else 0, dtype=jnp.int32)[:, None]
    by_wave = costs.at[div(_in_wave(block, wave, blocks), repeats)].get(mode="fill", fill_value=0)
    taken = jnp.all(by_wave.cumsum(0) <= _limit(quota), axis=1, keepdims=True)
    loads = jnp.where(taken, by_wave, 0).sum(0, dtype=jnp.int32)
    waves = (taken & (by_wave > 0)).sum(0, dtype=jnp.int32)

    bounds = _bounds(costs * repeats)
    places = jnp.minimum(
        loads.sum(dtype=jnp.int32) + _bounds(jnp.maximum(quota.tiles - loads, 0)), bounds[-1]
    )
    run = jnp.minimum(owner(bounds, places), jnp.count_nonzero(costs).astype(jnp.int32) - 1)
    repeat, offset = jnp.divmod(places - bounds[run], costs[run])
    last_inside = places - offset + costs[run] - quota.slack - 1
    splits = owner(places, last_inside) + 1 - jnp.arange(blocks + 1, dtype=jnp.int32)
    points = SplitPoint.near(run * repeats + repeat, offset, costs[run], quota.slack, splits)
    start, end = (jax.tree.map(lambda x, at=at: x[at], points) for at in (block, block + 1))
    return BlockSchedule(waves, WorkRange(start, end))


def _limit(quota: Quota) -> Array:
    """Up to this load, another whole work tile costs less than writing and combining partials."""
    return quota.tiles + div(quota.tiles, 32) + 3


def _in_wave(block: Array, wave: Array, blocks: int) -> Array:
    """The work tile that a block takes in a wave. Going back and forth evens out a longest-first list."""
    return wave * blocks + jnp.where(rem(wave, 2) == 0, block, blocks - 1 - block)


def _waves(block: Array, work_tiles: Array, blocks: int) -> Array:
    full = div(work_tiles, blocks)
    return full + (_in_wave(block, full, blocks) < work_tiles).astype(jnp.int32)


def _bounds(lengths: Array) -> Array:
    return jnp.cumulative_sum(lengths, include_initial=True, dtype=jnp.int32)


def _ceiling(x: Array, y: Array) -> Array:
    return lax.div(x + y - 1, y)
