"""What the schedulers share: a block's work tile, and the search for the sequence that holds it."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.mask import Mask
from jax_attn._src.kernels.blocks.mask import narrowed
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.blocks.paged_kv import sees_bad_page, warps_share
from jax_attn._src.kernels.blocks.segments import Piece, Segments
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The sizes of a kernel's work."""

    tokens: int  # of a work tile
    heads: int  # of a work tile: a GQA group, or an equal slice of a large one
    block_kv: int
    min_tiles_per_split: int

    @classmethod
    def of(cls, rows: int, group: int, block_kv: int, min_tiles_per_split: int) -> "Tiling":
        heads = pl.cdiv(group, pl.cdiv(group, rows))
        return cls(rows // heads, heads, block_kv, min_tiles_per_split)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WorkTile[Split]:
    """One query tile on one KV head, and the KV tiles of theirs that fall to this block.

    A weight of 0 still multiplies its value, so a non-finite value spoils the tile's queries that the mask
    hides it from. A kernel that finds such a result does the tile again for each token in turn, with zeros in
    place of all that this token cannot see. The arithmetic is the same, and so are the bits of a clean row.
    """

    rows: PackedRows
    tiles: KVTiles
    split: Split  # where its result goes
    whole_sequence: Predicate  # The query tile is known to be its sequence's only one.

    @property
    def queries(self) -> QueryTile:
        return self.rows.queries

    def only(self, token: Index) -> "WorkTile[Split]":
        """For one token, or for all if it is negative."""
        return dataclasses.replace(self, rows=dataclasses.replace(self.rows, only=token))

    def in_segments(
        self, segments: Segments, mask: Mask, block_kv: int, is_split: Predicate
    ) -> "WorkTile[Piece]":
        piece = segments.piece(self.queries.kv_tiles(mask, block_kv), self.tiles, is_split)
        tiles = dataclasses.replace(self.tiles, start=piece.start, stop=piece.stop)
        return WorkTile(self.rows, tiles, piece, self.whole_sequence)

    def segment(self: "WorkTile[Piece]", segments: Segments, tile: Index) -> "WorkTile[Piece]":
        """The one that begins at this KV tile."""
        return dataclasses.replace(self, tiles=segments.beginning_at(tile, self.tiles, self.split))

    def readers(self, call: Call) -> QueryTile:
        """The queries whose keys are to be loaded."""
        only = self.rows.only
        return self.queries if only is None else narrowed(call.meta, call.mask, self.queries, only)

    def key_range(self, call: Call, block_kv: int) -> tuple[Index, Index]:
        """No key outside it is to be loaded."""
        first, end = self.readers(call).key_range(call.mask)
        return first, jnp.minimum(end, self.tiles.stop * block_kv)

    def checked(self, call: Call, block_kv: int, thread: Index, warps: int) -> "WorkTile[Split]":
        """A bad page spoils all of a sequence. If it is one query tile, each split checks its own keys.

        Also a barrier of the block, which has so many warps.
        """
        queries, (first, end) = self.queries, self.key_range(call, block_kv)
        first = jnp.maximum(first, self.tiles.start * block_kv)
        first = jnp.where(self.whole_sequence, first, queries.first_key)
        end = jnp.where(self.whole_sequence, end, queries.end_key)
        share = warps_share(queries, first, end, div(thread, ptx.LANES), warps)
        invalid = sees_bad_page(call.meta, call.cache, call.mask, share, rem(thread, ptx.LANES))
        invalid = ptx.any_thread(invalid | (queries.invalid != 0) | call.cache.lacks_layer())
        queries = dataclasses.replace(queries, invalid=invalid.astype(jnp.int32))
        return dataclasses.replace(self, rows=dataclasses.replace(self.rows, queries=queries))

    def next_token(self, call: Call, states: Iterable[RowState]) -> Index:
        """For `only`, and negative once the work tile is done. Also a barrier of the block."""
        return self.token_after(
            call, functools.reduce(operator.or_, (state.met_a_bad_value for state in states))
        )

    def token_after(
        self, call: Call, met_a_bad_value: Predicate, meeting: ptx.Meeting | None = None
    ) -> Index:
        """Likewise."""
        only, tokens = self.rows.only, self.queries.tokens
        assert only is not None
        spoiled = ptx.any_thread(met_a_bad_value, meeting)
        spoiled = ptx.any_lane(spoiled)  # ptxas then knows that the lanes agree, and need not rejoin them.
        if call.meta.tree is None:  # Or else even one token is blind to some keys in its range.
            spoiled &= tokens > 1
        return jnp.where(only < 0, jnp.where(spoiled, tokens, jnp.int32(0)), only) - 1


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
