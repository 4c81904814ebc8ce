"""Prefill's schedule: whole work tiles in waves, the costliest first, and then stream-K to even out the rest.

Work tile i is query tile `i // heads` on KV head `i % heads`. The tile space is measured in costs.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.scheduler.costs import CostModel
from jax_attn._src.scheduler.stream_k import MAX_TILES, KVSplit, Quota, SplitPoint, WorkRange
from jax_attn._src.scheduler.team import Table, Team, last, last_where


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Work:
    """Of one query tile on one KV head."""

    cost: Array  # 0 if the query tile is not in use
    kv_tiles: Array  # at least 1


@dataclasses.dataclass(frozen=True)
class Hybrid:
    heads: int
    blocks: int
    model: CostModel
    # Costs within this count as equal, so that neighbours in a sequence run at the same time and find one
    # another's keys in L2.
    coarseness: int
    least_quota: int | None = None  # in KV tiles, if the blocks are to be balanced by splitting
    splits: int | None = None  # for work tiles of equal cost, if the caller chose it

    @property
    def split_kv(self) -> bool:
        return self.least_quota is not None or self.splits is not None

    def words(self, query_tiles: int) -> int:
        """A bound on what `plan` keeps in tables, and on the table that it is given."""
        return 9 * (query_tiles + 16) + 5 * (self.blocks + 8)

    def plan(
        self, team: Team, work: Table[Work], used: Array
    ) -> tuple[Table[Array], Callable[[Array], BlockSchedule]]:
        """The order of the query tiles, of which `used` are in use, and each block's schedule."""
        quota = self._quota(team, work, used) if self.split_kv else None

        def rank(index: Array) -> Array:
            """Those too costly to take whole, and then the unused, come last."""
            cost = work[index].cost
            rank = -cdiv(cost, self.coarseness)
            if quota is not None:
                rank = jnp.where(cost > self._limit(quota), jnp.int32(0), rank)
            return jnp.where(cost > 0, rank, jnp.int32(1))

        order = team.order(len(work), rank)
        if quota is None:  # No block then exceeds the mean by more than the costliest work tile.
            nowhere = SplitPoint(*[jnp.int32(0)] * 3)
            return order, lambda block: BlockSchedule(
                self._waves(block, used * self.heads), WorkRange(nowhere, nowhere)
            )
        return order, self._with_splits(team, team.table(len(work), lambda i: work[order[i]]), used, quota)

    def _quota(self, team: Team, work: Table[Work], used: Array) -> Quota:
        total = last(team.bounds(len(work), lambda index: work[index].cost)) * self.heads
        if self.least_quota is not None:
            return Quota.balanced(total, self.blocks, self.least_quota * self.model.tile)
        return Quota.exact(total, jnp.minimum(used * self.heads * (self.splits or 1), self.blocks))

    def _limit(self, quota: Quota) -> Array:
        """Up to this load, another whole work tile costs less than a split's ends and its partials."""
        return quota.tiles + div(quota.tiles, 32) + (self.model.ends + self.model.tile)

    def _with_splits(
        self, team: Team, work: Table[Work], used: Array, quota: Quota
    ) -> Callable[[Array], BlockSchedule]:
        """Waves while no block passes the quota by much, then ranges that fill each up to it."""
        heads, blocks, most_waves = self.heads, self.blocks, -(-len(work) * self.heads // self.blocks)

        def cost(block: Array, wave: Array) -> Array:
            index = div(_in_wave(block, wave, blocks), heads)
            return jnp.where(index < used, work[jnp.minimum(index, len(work) - 1)].cost, jnp.int32(0))

        def waves_that_fit(block: Array) -> Array:
            def add(wave: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                load = state[0] + cost(block, wave)
                return load, state[1] + (load <= self._limit(quota)).astype(jnp.int32)

            return lax.fori_loop(jnp.int32(0), jnp.int32(most_waves), add, (0 * block, 0 * block))[1]

        def room(block: Array) -> Array:
            left = lax.fori_loop(jnp.int32(0), waves, lambda wave, x: x - cost(block, wave), quota.tiles)
            return jnp.maximum(left, 0)

        waves = jnp.int32(0) if self.splits else team.least(blocks, waves_that_fit)
        whole = jnp.minimum(waves * blocks, used * heads)
        rooms, bounds = team.bounds(blocks, room), team.bounds(len(work), lambda i: work[i].cost * heads)
        first = jnp.minimum(div(whole, heads), used - 1)
        start = bounds[first] + (whole - first * heads) * work[first].cost

        def point(block: Array) -> tuple[Array, Array]:
            place = jnp.minimum(start + rooms[block], last(bounds))
            index = jnp.minimum(last_where(len(work), lambda i: bounds[i] <= place), used - 1)
            near = self._near(index, work[index], place - bounds[index], quota)
            return near.work_tile, near.offset

        points = team.table(blocks + 1, point)

        def with_splits(block: Array) -> SplitPoint:
            work_tile, offset = points[block]
            last_block = last_where(blocks + 1, lambda later: points[later][0] <= work_tile)
            return SplitPoint(work_tile, offset, last_block + 1 - block)

        return lambda block: BlockSchedule(
            self._waves(block, whole), WorkRange(with_splits(block), with_splits(block + 1))
        )

    def _near(self, index: Array, work: Work, place: Array, quota: Quota) -> SplitPoint:
        """The split point for a place among one query tile's work tiles. Its `splits` is not yet known."""
        head, into = lax.div(place, work.cost), lax.rem(place, work.cost)
        each = jnp.maximum(lax.div(work.cost - self.model.ends, work.kv_tiles), 1)
        offset = lax.div(jnp.maximum(into - self.model.ends, 0) + div(each, 2), each)
        offset, slack = jnp.minimum(offset, work.kv_tiles), lax.div(quota.slack, each)
        return SplitPoint.near(index * self.heads + head, offset, work.kv_tiles, slack, jnp.int32(0))

    def _waves(self, block: Array, work_tiles: Array) -> Array:
        full = div(work_tiles, self.blocks)
        return full + (_in_wave(block, full, self.blocks) < work_tiles).astype(jnp.int32)


def fits_int32(model: CostModel, work_tiles: int, kv_tiles: int) -> bool:
    return work_tiles * model.most(kv_tiles) < MAX_TILES


def _in_wave(block: Array, wave: Array, blocks: int) -> Array:
    """The work tile that a block takes in a wave. Going back and forth evens out a longest-first list."""
    return wave * blocks + jnp.where(rem(wave, 2) == 0, block, blocks - 1 - block)
