"""The step's sequences and their query tiles, worked out from the metadata inside a kernel."""

import dataclasses
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jax_attn._src.core.integers import cdiv
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.scheduler.tiles import QueryTile


@dataclasses.dataclass(frozen=True)
class Sequences:
    """With `cu_q_lens`, the rows of q that belong to no sequence are one more sequence, without keys."""

    meta: Metadata
    total_q: int
    bad_bounds: Predicate  # `cu_q_lens` is invalid, and no real sequence gets a row.
    # Whether a sequence gets tiles, by whether it is the padding, and by its number of queries.
    serves: Callable[[Predicate, Index], Predicate] | None = None

    @classmethod
    def checked(cls, meta: Metadata, total_q: int, lane: Index) -> "Sequences":
        """The whole warp must call this."""
        if meta.cu_q_lens is None:
            return cls(meta, total_q, jnp.bool_(False))
        return cls.by_length(meta, total_q, lane, total_q)[0]

    @classmethod
    def by_length(
        cls, meta: Metadata, total_q: int, lane: Index, most: int
    ) -> tuple["Sequences", Predicate, Predicate]:
        """As `checked`, with whether any has up to `most` queries, and whether any has more."""

        def check(turn: Index, found: list[Predicate]) -> list[Predicate]:
            seq = jnp.minimum(turn * ptx.LANES + lane, meta.batch - 1)
            first, end = bounds[seq], bounds[seq + 1]
            kinds = first > end, (first < end) & (end - first <= most), end - first > most
            return list(map(operator.or_, found, kinds))

        bounds, no = meta.cu_q_lens, jnp.bool_(False)
        found = [(bounds[0] != 0) | (bounds[meta.batch] > total_q), no, no]
        found = lax.fori_loop(jnp.int32(0), jnp.int32(-(-meta.batch // ptx.LANES)), check, found)
        bad, short, long = map(ptx.any_lane, found) if most < total_q else (ptx.any_lane(found[0]), ~no, no)
        return cls(meta, total_q, bad), short, long & ~bad

    def only(self, serves: Callable[[Predicate, Index], Predicate]) -> "Sequences":
        return dataclasses.replace(self, serves=serves)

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
        queries = self.rows(seq)[1]
        if self.serves is not None:
            queries = jnp.where(self.serves(self.is_padding(seq), queries), queries, jnp.int32(0))
        return cdiv(queries, tokens)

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
