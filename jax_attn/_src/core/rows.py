"""Which keys one query sees, with its own `key_range` and its place in a tree. For XLA and the kernels alike.

In a tree, a key's position is no longer its index. The new keys that a node sees are its path, in order, so
the position of each is the prefix's length plus the number of earlier ones that the node sees.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.core.integers import cdiv, div, owner, rem
from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.metadata import Metadata, SeqlenInfo
from jax_attn._src.core.pool import Cache


@jax.jit
def encode_tree(tree_mask: Array) -> Array:
    """From bool [total_q, n] to `Metadata.tree`: the count of earlier seen columns, or its complement."""
    seen = tree_mask.astype(jnp.int32)
    earlier = jnp.cumsum(seen, axis=1, dtype=jnp.int32) - seen
    return jnp.where(tree_mask, earlier, ~earlier)


@dataclasses.dataclass(frozen=True)
class QueryRow:
    """Every field is int32: scalars in a kernel, and arrays of one shape under XLA."""

    meta: Metadata
    row: Array  # in q
    position: Array
    first: Array  # It sees only keys at positions from here to before `end`.
    end: Array
    prefix: Array | None = None  # with a tree: the index of the sequence's first new key
    node: Array | None = None  # and this query's number among the new tokens

    @classmethod
    def of(
        cls, meta: Metadata, mask: Mask, seq: Array, row: Array, position: Array, kv_len: Array
    ) -> "QueryRow":
        """`position` is the query's if its sequence were a chain. `row` must be one of q's."""
        prefix = node = None
        if meta.tree is not None:
            node = 0 * row if meta.cu_q_lens is None else row - meta.cu_q_lens[seq]
            prefix, node = position - node, jnp.clip(node, 0, meta.tree.shape[1] - 1)
            position = prefix + jnp.maximum(meta.tree[row, node], -1 - meta.tree[row, node])
        first, end = mask.first_key(position), mask.end_key(position, kv_len)
        if meta.key_range is not None:
            first = jnp.clip(meta.key_range[row, 0], first, jnp.maximum(first, end))
            end = jnp.clip(meta.key_range[row, 1], 0, end)
        if (
            prefix is not None and node is not None
        ):  # A key past the cache's end has a position below its index.
            node = jnp.minimum(node, kv_len - 1 - prefix)
        return cls(meta, row, position, first, end, prefix, node)

    def key_position(self, key: Array) -> Array:
        """That of the key with this index, or -1 if it is not on the query's path."""
        if self.prefix is None or self.node is None:
            return key
        new = key - self.prefix
        depth = self.meta.tree[self.row, jnp.clip(new, 0, self.meta.tree.shape[1] - 1)]
        on_path = (new <= self.node) & (depth >= 0)
        return jnp.where(new < 0, key, jnp.where(on_path, self.prefix + depth, jnp.int32(-1)))

    def sees(self, key_position: Array) -> Array:
        return (key_position >= self.first) & (key_position < self.end)

    def selected(self, kv_head: Array, place: Array) -> Array:
        """Under top-k, the index of the key at this place of the selection, or -1 if it is not seen."""
        return self.selected_key(self.selected_block(kv_head, place), place)

    def selected_block(self, kv_head: Array, place: Array) -> Array:
        """The entry of `topk_indices` that holds this place, as the user gave it."""
        topk = self.meta.topk
        entry = jnp.minimum(div(place, self.meta.topk_block), topk.shape[2] - 1)
        return topk[self.row, kv_head if topk.shape[1] > 1 else 0, entry]

    def selected_key(self, block: Array, place: Array) -> Array:
        size = self.meta.topk_block
        key = jnp.clip(block, -1, MAX_POSITION // size + 1) * size + rem(place, size)
        seen = (place < self.meta.selection) & (key < self.end_index) & self.sees(self.key_position(key))
        return jnp.where(seen, key, jnp.int32(-1))

    @property
    def end_index(self) -> Array:
        """No key from this index on is seen, nor one before `first`."""
        if self.prefix is None or self.node is None:
            return self.end
        return jnp.where(
            (self.end > self.prefix) & (self.first < self.end), self.prefix + self.node + 1, self.end
        )

    @property
    def plain_end(self) -> Array:
        """From `first` to before this index, every key is seen."""
        return self.end if self.prefix is None else jnp.minimum(self.end, self.prefix)


def has_bad_page_in_range(
    meta: Metadata, mask: Mask, cache: Cache, seqlens: SeqlenInfo, bounds: Array
) -> Array:
    """`Metadata.has_bad_page` under `key_range`, where the pages between two queries' ranges are not seen."""
    row = jnp.arange(len(meta.key_range), dtype=jnp.int32)
    seq = jnp.minimum(owner(bounds, row), meta.batch - 1)
    query = QueryRow.of(meta, mask, seq, row, seqlens.position[seq] + row - bounds[seq], seqlens.end_key[seq])
    start = seq * meta.max_pages if meta.entries.page_start is None else meta.entries.page_start[seq]
    earlier = jnp.cumulative_sum(~cache.holds(meta.page_table).ravel(), include_initial=True, dtype=jnp.int32)
    first, end = start + div(query.first, cache.page_size), start + cdiv(query.end_index, cache.page_size)
    bad = (row < bounds[-1]) & (query.first < query.end_index) & (earlier[end] > earlier[first])
    return jnp.zeros_like(seqlens.invalid).at[seq].max(bad)
