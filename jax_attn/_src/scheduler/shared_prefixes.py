"""Finds the neighbouring sequences whose table rows begin with the same pages. Integer arithmetic under XLA.

It depends only on the metadata, so XLA computes it once for all the layers of a step.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.core.integers import div
from jax_attn._src.core.metadata import Metadata, SeqlenInfo
from jax_attn._src.core.pool import Cache

_MIN_TOKENS = 64  # A shorter prefix is not worth its partials.
_MAX_ENTRIES = 2**22  # of a flat table that are compared, over all sequences


@dataclasses.dataclass(frozen=True)
class Groups:
    """Runs of sequences, each with one prefix that lies before all their queries. int32 [batch]."""

    first: Array  # the first sequence of this one's group
    end: Array  # and one past the last
    tokens: Array  # in the prefix; 0 for a sequence that is alone

    @classmethod
    def find(cls, meta: Metadata, cache: Cache, seqlens: SeqlenInfo, may_join: Array) -> "Groups":
        """`may_join` says of each sequence but the first whether it and the one before can be a group."""
        pages = jnp.where(may_join, _common_pages(meta, cache, seqlens), 0)
        # One level of sharing must do. So a short system prompt does not bind groups that share far more.
        padded = jnp.pad(pages, 1)
        joins = (pages * cache.page_size >= _MIN_TOKENS) & (2 * pages >= jnp.maximum(padded[:-2], padded[2:]))
        seq = jnp.arange(meta.batch, dtype=jnp.int32)
        first = lax.cummax(jnp.where(jnp.pad(joins, (1, 0)), 0, seq))
        end = lax.cummin(jnp.where(jnp.pad(joins, (0, 1)), meta.batch, seq + 1), reverse=True)
        least = jax.ops.segment_min(pages, jnp.where(joins, first[1:], meta.batch), meta.batch)
        return cls(first, end, jnp.where(end - first > 1, least[first], 0) * cache.page_size)


def _common_pages(meta: Metadata, cache: Cache, seqlens: SeqlenInfo) -> Array:
    """For each pair of neighbours. A bad page that either can see ends the prefix, and spoils only them."""
    table = meta.page_table
    if (starts := meta.entries.page_start) is not None:
        width = max(min(len(table), _MAX_ENTRIES // meta.batch), 1)
        table = table.at[starts[:, None] + jnp.arange(width, dtype=jnp.int32)[None]].get(mode="clip")
    column = jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    before_queries = div(jnp.clip(seqlens.position, 0, seqlens.end_key), cache.page_size)
    harmless = cache.holds(table) | (column < div(seqlens.first_key, cache.page_size)[:, None])
    usable = harmless & (column < before_queries[:, None])
    common = usable[1:] & usable[:-1] & (table[1:] == table[:-1])
    return jnp.min(jnp.where(common, table.shape[1], column), axis=1)
