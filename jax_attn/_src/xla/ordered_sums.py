"""Adds tokens into their slots in a fixed order. On a GPU, a scatter adds repeated indices in any order."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def added[T](totals: T, pages: Array, slots: Array, tokens: T) -> T:
    """Adds [count, kv_heads, dim] `tokens` to [pages, page_size, kv_heads, dim] `totals`.

    `pages` and `slots` are [count, 1 or kv_heads]. A token whose page is negative is dropped.
    """
    index = lax.broadcasted_iota(jnp.int32, pages.shape, 0)
    pages, slots, order = lax.sort((pages, slots, index), dimension=0, num_keys=3)

    def same_as(distance: Array | int) -> Array:
        """Whether the token so far back goes to the same slot."""
        same = (jnp.roll(pages, distance, 0) == pages) & (jnp.roll(slots, distance, 0) == slots)
        return same & (index >= distance) & (pages >= 0)

    def doubled(state: tuple[Array, T]) -> tuple[Array, T]:
        """Each token holds the sum of the last `distance` of its run, and then of twice as many."""
        distance, sums = state
        same = same_as(distance)[..., None]
        return 2 * distance, jax.tree.map(lambda x: x + jnp.where(same, jnp.roll(x, distance, 0), 0), sums)

    in_order = jax.tree.map(lambda x: jnp.take_along_axis(x, order[..., None], 0, mode="clip"), tokens)
    _, sums = lax.while_loop(lambda state: same_as(state[0]).any(), doubled, (jnp.int32(1), in_order))
    last_pages = jnp.where(jnp.roll(same_as(1), -1, 0), -1, pages)

    def add(total: Array, x: Array) -> Array:
        heads = lax.broadcasted_iota(jnp.int32, x.shape[:2], 1)
        place = (last_pages[:, 0], slots[:, 0]) if pages.shape[1] == 1 else (last_pages, slots, heads)
        return total.at[place].add(x, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(add, totals, sums)
