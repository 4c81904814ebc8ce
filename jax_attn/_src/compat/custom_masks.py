"""sglang-jax's `custom_mask`: each sequence's [q_len, width] matrix of ones and zeros, all end to end."""

import jax.numpy as jnp
from jax import Array

from jax_attn._src.compat.arguments import AnyArray

_UNBOUNDED = 2**30


def as_trees(
    custom_mask: AnyArray, widths: AnyArray, kv_lens: AnyArray, cu_q_lens: AnyArray, total_q: int, left: int
) -> tuple[Array, dict[str, Array]]:
    """The options that mean the same, and `kv_lens` with -1, which gives NaN, for a sequence where none do.

    `left` is the window's, or -1. It goes by where a node is stored, and `window_size` would go by its depth.
    """
    if jnp.ndim(custom_mask) != 1:
        raise ValueError(f"custom_mask has shape {jnp.shape(custom_mask)}; it must be flat")
    widths, kv_lens, cu_q_lens = map(jnp.asarray, (widths, kv_lens, cu_q_lens))
    if not (total_q and kv_lens.size):
        return kv_lens, {}
    shown = jnp.append(jnp.asarray(custom_mask) == 1, False)
    q_lens, rows = jnp.diff(cu_q_lens), jnp.arange(total_q, dtype=jnp.int32)
    seq = jnp.searchsorted(cu_q_lens[1:-1], rows, side="right", method="compare_all")
    node, prefix, sizes = rows - cu_q_lens[seq], (kv_lens - q_lens)[seq], q_lens * widths
    start = (jnp.cumsum(sizes, dtype=jnp.int32) - sizes)[seq] + node * widths[seq]
    tree = shown.at[(start + prefix)[:, None] + rows[None]].get(mode="clip")
    tree &= rows[None] < q_lens[seq][:, None]

    shown_before = jnp.cumulative_sum(shown, dtype=jnp.int32, include_initial=True)
    first, end = (shown_before.at[index].get(mode="clip") for index in (start, start + prefix))
    served = (end - first == prefix) & _extends_its_parent(tree, node)
    options = {"tree_mask": tree}
    if left >= 0:
        served &= node <= left  # The window then hides only keys of the prefix.
        options["key_range"] = jnp.stack([prefix + node - left, jnp.full_like(node, _UNBOUNDED)], axis=1)
    refused = jnp.zeros(kv_lens.shape, bool).at[seq].max(~served & (rows < cu_q_lens[-1]))
    return jnp.where(refused, -1, kv_lens), options


def _extends_its_parent(tree: Array, node: Array) -> Array:
    """Whether a row marks its own node, and otherwise what the last node that it marks before that does."""
    rows = columns = jnp.arange(len(tree), dtype=jnp.int32)
    parent = jnp.where(tree & (columns[None] < node[:, None]), columns[None], -1).max(axis=1)
    ancestors = tree.at[rows - node + parent].get(mode="clip") & (parent >= 0)[:, None]
    return (tree == (ancestors | (columns[None] == node[:, None]))).all(axis=1)
