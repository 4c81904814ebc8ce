"""One step's metadata on the device, where bad values cannot raise and must be contained."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.core.integers import cdiv, div
from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.pool import Cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Entry:
    """What the user says of a sequence: int32 for one, or [batch] for all."""

    kv_len: Any
    page_start: Any = None
    q_offset: Any = None

    def __getitem__(self, seq: Any) -> "Entry":
        return jax.tree.map(lambda field: field[seq], self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SeqlenInfo:
    """What a sequence sees. No other slot reaches a result, and no other table entry is followed."""

    position: Array  # of the first query
    first_key: Array
    end_key: Array  # 0 if they see nothing or the sequence is invalid, so that neither reads the pool
    invalid: Array  # The metadata is invalid, and the output must be NaN. Page ids are not checked here.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unpaged:
    """The flat table of packed keys, which are pages of one token in their own order."""

    size: int

    @property
    def shape(self) -> tuple[int]:
        return (self.size,)

    def __getitem__(self, index: Array) -> Array:
        return index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metadata:
    page_table: Any  # int32 [batch, max_pages], or flat, or `Unpaged`
    entries: Entry
    cu_q_lens: Any  # int32 [batch + 1]; None is one query a sequence
    key_range: Any = None  # int32 [total_q, 2]
    tree: Any = None  # int32 [total_q, n], from `rows.encode_tree`
    topk: Any = None  # int32 [total_q, 1 or kv_heads, k]
    topk_block: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def is_packed(self) -> bool:
        """No two sequences then share a key, and no page is outside the pool."""
        return isinstance(self.page_table, Unpaged)

    @property
    def selection(self) -> int:
        """The places in a query's selection, one for each key of each of its blocks."""
        return self.topk.shape[2] * self.topk_block

    @property
    def has_row_masks(self) -> bool:
        return self.key_range is not None or self.tree is not None

    @property
    def batch(self) -> int:
        return self.entries.kv_len.shape[0]

    @property
    def max_pages(self) -> int:
        """Of one sequence."""
        return self.page_table.shape[-1]

    def capacity(self, cache: Cache) -> int:
        """The most tokens that a sequence can have."""
        return min(self.max_pages * cache.page_size, MAX_POSITION)

    def table_start(self, seq: Array, entry: Entry) -> Array:
        """What `page` needs to know of a sequence: its row, or its first index in a flat table."""
        return seq if entry.page_start is None else entry.page_start

    def page(self, table_start: Array, column: Array) -> Array:
        flat = self.entries.page_start is not None
        return self.page_table[table_start + column] if flat else self.page_table[table_start, column]

    def lacks_place(self, entry: Entry, position: Array, cache: Cache) -> Array:
        """Whether the table misses a token. Mosaic GPU cannot negate a vector of one boolean a thread."""
        outside = (position < 0) | (position >= self.capacity(cache))
        if entry.page_start is None:
            return outside
        column = div(jnp.maximum(position, 0), cache.page_size)
        return outside | (entry.page_start < 0) | (entry.page_start >= self.max_pages - column)

    def seqlen_info(self, entry: Entry, q_len: Array | int, mask: Mask, cache: Cache) -> SeqlenInfo:
        """It does not depend on the layer, so that all layers can share what is built from it."""
        invalid = (entry.kv_len != 0) & self.lacks_place(entry, entry.kv_len - 1, cache)
        if entry.q_offset is not None:
            invalid |= (entry.q_offset < -MAX_POSITION) | (entry.q_offset > MAX_POSITION)
        if self.tree is not None:
            invalid |= q_len > self.tree.shape[1]
        for side in mask.traced:
            invalid |= side[0] < -1
        zero = jnp.int32(0)
        kv_len = jnp.where(invalid, zero, entry.kv_len)
        if entry.q_offset is None:
            return SeqlenInfo(kv_len - q_len, mask.first_key(kv_len - q_len), kv_len, invalid)
        position = jnp.where(invalid, zero, entry.q_offset)
        first, end = mask.first_key(position), mask.end_key(position + (q_len - 1), kv_len)
        return SeqlenInfo(position, first, jnp.where(first < end, end, zero), invalid)

    def row_bounds(self, total_q: int) -> tuple[Array, Array]:
        """`cu_q_lens` and whether it is valid. If it is not, no sequence gets a row."""
        if self.cu_q_lens is None:
            return jnp.arange(self.batch + 1, dtype=jnp.int32), jnp.array(True)
        bounds = self.cu_q_lens
        valid = (bounds[0] == 0) & (bounds[-1] <= total_q) & jnp.all(bounds[:-1] <= bounds[1:])
        return jnp.where(valid, bounds, 0), valid

    def has_bad_page(self, seqlens: SeqlenInfo, cache: Cache) -> Array:
        """Per sequence, whether a page that it sees is outside the pool."""
        first, end = div(seqlens.first_key, cache.page_size), cdiv(seqlens.end_key, cache.page_size)
        outside = ~cache.holds(self.page_table)
        if (start := self.entries.page_start) is None:
            column = jnp.arange(self.max_pages, dtype=jnp.int32)[None]
            seen = (column >= first[:, None]) & (column < end[:, None])
            return jnp.any(seen & outside, axis=1)
        earlier = jnp.cumulative_sum(outside, include_initial=True, dtype=jnp.int32)
        return (first < end) & (earlier[start + end] > earlier[start + first])
