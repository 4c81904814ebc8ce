"""The step's sequences and their query tiles, worked out from the metadata inside a kernel."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from jax_attn._src.core.integers import cdiv
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels.common import ptx
from jax_attn._src.kernels.refs import Index, Predicate
from jax_attn._src.scheduler.tiles import QueryTile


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
