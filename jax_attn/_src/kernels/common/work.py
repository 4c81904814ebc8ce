"""What the tile schedulers share: a block's work tile, and the search for the sequence that holds it."""

import dataclasses
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.kernels.common import ptx
from jax_attn._src.kernels.common.combine import SplitInfo
from jax_attn._src.kernels.common.epilogue import PackedRows
from jax_attn._src.kernels.refs import Index, Predicate
from jax_attn._src.scheduler.tiles import KVTiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WorkTile:
    """One query tile on one KV head, and the KV tiles of theirs that fall to this block."""

    rows: PackedRows
    tiles: KVTiles
    split: SplitInfo
    whole_sequence: Predicate  # The query tile is its sequence's only one.


@dataclasses.dataclass(frozen=True)
class Search:
    """A warp's search of the sequences from `first` to before `end`, each lane adding up a run of them."""

    cost: Callable[[Index], Index]
    lane: Index
    first: Index
    end: Index
    run: int
    before: Index  # this lane's run, in the tile space
    after: Index

    @classmethod
    def over(
        cls,
        count: int,
        cost: Callable[[Index], Index],
        lane: Index,
        within: tuple[Index, Index, Index] | None = None,
    ) -> "Search":
        first, end, start = within or (jnp.int32(0), jnp.int32(count), jnp.int32(0))
        run = pl.cdiv(count, ptx.LANES)
        return cls.of(
            cost, lane, first, end, run, sum_of_run(cost, jnp.int32(0), lane, run, first, end), start
        )

    @classmethod
    def of(
        cls,
        cost: Callable[[Index], Index],
        lane: Index,
        first: Index,
        end: Index,
        run: int,
        own: Index,
        start: Index,
    ) -> "Search":
        """From what this lane's run costs."""
        after = start + ptx.prefix_sum(own)
        return cls(cost, lane, first, end, run, after - own, after)

    @property
    def total(self) -> Index:
        return ptx.shuffle(self.after, jnp.int32(ptx.LANES - 1))

    def locate(self, place: Index) -> tuple[Index, Index]:
        """The sequence that holds this place, and where it starts. They are arbitrary if none does."""
        lane = ptx.count_lanes(self.after <= place)
        first, start = self.first + lane * self.run, ptx.shuffle(self.before, lane)
        if self.run == 1:
            return first, start
        within = first, jnp.minimum(first + self.run, self.end), start
        return Search.over(self.run, self.cost, self.lane, within).locate(place)


def sum_of_run[T](term: Callable[[Index], T], zero: T, lane: Index, run: int, first: Index, end: Index) -> T:
    """Over this lane's `run` of the sequences from `first` to before `end`."""
    own = first + lane * run
    return lax.fori_loop(
        own, jnp.minimum(own + run, end), lambda seq, sum: jax.tree.map(operator.add, sum, term(seq)), zero
    )
