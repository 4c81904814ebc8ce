"""What the schedulers share: the step's sequences, the search among them, and a block's work tile."""

import dataclasses
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import cdiv
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile


@dataclasses.dataclass(frozen=True)
class Sequences:
    """With `cu_q_lens`, the rows of q that belong to no sequence are one more sequence, without keys."""

    meta: Metadata
    total_q: int
    bad_bounds: Predicate  # `cu_q_lens` is invalid, and no real sequence gets a row.

    @classmethod
    def checked(cls, meta: Metadata, total_q: int, lane: Index) -> "Sequences":
        """The whole warp must call this."""
        if (bounds := meta.cu_q_lens) is None:
            return cls(meta, total_q, jnp.bool_(False))

        def check(turn: Index, bad: Predicate) -> Predicate:
            seq = jnp.minimum(turn * ptx.LANES + lane, meta.batch - 1)
            return bad | (bounds[seq] > bounds[seq + 1])

        bad = (bounds[0] != 0) | (bounds[meta.batch] > total_q)
        bad = lax.fori_loop(jnp.int32(0), jnp.int32(-(-meta.batch // ptx.LANES)), check, bad)
        return cls(meta, total_q, ptx.any_lane(bad))

    def __len__(self) -> int:
        return self.meta.batch + (self.meta.cu_q_lens is not None)

    def is_padding(self, seq: Index) -> Predicate:
        return jnp.bool_(False) if self.meta.cu_q_lens is None else seq == self.meta.batch

    def rows(self, seq: Index) -> tuple[Index, Index]:
        """The sequence's first row of q, and how many it has."""
        if (bounds := self.meta.cu_q_lens) is None:
            return seq, jnp.int32(1)
        first, end = (
            jnp.where(self.bad_bounds, jnp.int32(0), bounds[jnp.minimum(at, self.meta.batch)])
            for at in (seq, seq + 1)
        )
        return first, jnp.where(seq == self.meta.batch, jnp.int32(self.total_q), end) - first

    def owner(self, row: Index, lane: Index) -> Index:
        """The sequence that has this row of q. The whole warp must call this."""
        if (bounds := self.meta.cu_q_lens) is None:
            return row
        batch = self.meta.batch

        def count_earlier(turn: Index, count: Index) -> Index:
            seq = turn * ptx.LANES + lane
            return count + ptx.count_lanes((seq < batch) & (bounds[jnp.minimum(seq + 1, batch)] <= row))

        count = lax.fori_loop(jnp.int32(0), jnp.int32(-(-batch // ptx.LANES)), count_earlier, jnp.int32(0))
        return jnp.where(self.bad_bounds, jnp.int32(batch), count)

    def tiles(self, seq: Index, tokens: int) -> Index:
        return cdiv(self.rows(seq)[1], tokens)

    def query_tile(self, seq: Index, index: Index, tokens: int, cache: Cache, mask: Mask) -> QueryTile:
        """Its page ids are left for the reader to check."""
        meta = self.meta
        if meta.cu_q_lens is None:
            return QueryTile.of_decode(seq, meta.entries[seq], meta, cache, mask)
        (first_row, q_len), padding, done = self.rows(seq), self.is_padding(seq), index * tokens
        seq = jnp.minimum(seq, meta.batch - 1)
        entry = meta.entries[seq]
        seqlen = meta.seqlen_info(entry, q_len, mask, cache)
        return QueryTile(
            seq=seq,
            first_row=first_row + done,
            tokens=jnp.minimum(q_len - done, tokens),
            position=seqlen.position + done,
            table_start=meta.table_start(seq, entry),
            first_key=seqlen.first_key,
            end_key=jnp.where(padding, jnp.int32(0), seqlen.end_key),
            invalid=jnp.where(padding, self.bad_bounds, seqlen.invalid).astype(jnp.int32),
        )


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The sizes of a kernel's work."""

    tokens: int  # of a work tile
    heads: int  # of a work tile: a GQA group, or an equal slice of a large one
    block_kv: int
    min_tiles_per_split: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WorkTile[Split]:
    """One query tile on one KV head, and the KV tiles of theirs that fall to this block."""

    rows: PackedRows
    tiles: KVTiles
    split: Split  # where its result goes
    whole_sequence: Predicate  # The query tile is known to be its sequence's only one.

    @property
    def queries(self) -> QueryTile:
        return self.rows.queries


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
