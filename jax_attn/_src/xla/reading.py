"""The keys and values that one turn of the XLA path reads: a stretch of a sequence, or of a selection."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.scheduler.tiles import QueryTile


class Keys(NamedTuple):
    """The axes are lane, KV head, row and key, and all but the first and the last may have length 1."""

    k: Array  # float32 [lanes, kv_heads, keys, channels]
    v: Array
    position: Array
    visible: Array
    page: Array  # [lanes, keys, 1 or kv_heads]
    slot: Array
    bad_page: Array | None = None  # under top-k, whether a row selects one


def places(call: Call, tiles: QueryTile) -> Array:
    """How many places the longest of these tiles has to go through."""
    if call.meta.topk is not None:
        return jnp.int32(call.meta.selection)
    first, end = tiles.key_range(call.mask)
    return jnp.max(end - first, initial=0)


def keys(call: Call, tiles: QueryTile, query: QueryRow, place: Array) -> Keys:
    """At [1, keys] places. Under top-k, a tile is one token."""
    cache, meta, start = call.cache, call.meta, tiles.table_start[:, None, None]
    if meta.topk is None:
        first, end = tiles.key_range(call.mask)
        key = (first[:, None] + place)[:, None, None]
        # Past the end, read the last visible key again: an unused slot may hold NaN, and 0 * NaN is NaN.
        read = jnp.minimum(key, end[:, None, None, None] - 1)
    else:
        own: dict[str, Any] = {name: x[:, :, :1] for name, x in vars(query).items() if isinstance(x, Array)}
        kv_head = jnp.arange(cache.kv_heads, dtype=jnp.int32)[None, :, None, None]
        read = key = dataclasses.replace(query, **own).selected(kv_head, place[:, None, None])
    read = jnp.maximum(read[:, :, 0].swapaxes(1, 2), 0)
    page, slot = meta.page(start, div(read, cache.page_size)), rem(read, cache.page_size)
    found = (
        cache.read(page, slot, each_head=True)
        if read.shape[2] > 1
        else cache.read(page[..., 0], slot[..., 0])
    )
    k, v = (x.swapaxes(1, 2).astype(jnp.float32) for x in found)
    position = query.key_position(key)
    visible, bad_page = query.sees(position), None
    if meta.topk is not None:
        bad_page = (visible & ~cache.holds(page).swapaxes(1, 2)[:, :, None]).any(axis=-1)
    if meta.has_row_masks or meta.topk is not None:  # There may be unused slots between the seen keys too.
        v = jnp.where(visible.any(axis=2)[..., None], v, 0)
    return Keys(k, v, position, visible, page, slot, bad_page)
