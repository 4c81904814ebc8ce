"""Writes each sequence's newest tokens into its pages, as one in-place scatter a pool."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._src.core import kv_format
from jax_attn._src.core.integers import owner
from jax_attn._src.core.kv_format import Format
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams
from jax_attn._src.core.transforms import inference_only


@inference_only
def as_stored(new: tuple[Array, ...], params: ScoreParams, *, formats: tuple[Format, ...]) -> tuple[Any, ...]:
    def stored(tokens: Array, scale: Array | None, format: Format) -> Any:
        if scale is not None:
            divisor = jnp.broadcast_to(scale[:, None], tokens.shape)
            tokens = kv_format.divided(tokens.astype(jnp.float32), divisor)
        return kv_format.stored(tokens, format)

    return tuple(map(stored, new, (params.k_scale, params.v_scale), formats))


@inference_only
def append(cache: Cache, new: tuple[Any, ...], meta: Metadata) -> Cache:
    if cache.is_empty or not len(new[0]):
        return cache
    return cache.write(*destinations(meta, cache, total_q=new[0].shape[0]), new)


def destinations(meta: Metadata, cache: Cache, total_q: int) -> tuple[Array, Array]:
    """The page and slot of every new token; page -1 for a token that has no place."""
    row = jnp.arange(total_q, dtype=jnp.int32)
    bounds, _ = meta.row_bounds(total_q)
    seq = row if meta.cu_q_lens is None else jnp.minimum(owner(bounds, row), meta.batch - 1)
    entry = meta.entries[seq]
    position = jnp.maximum(entry.kv_len, 0) - (bounds[seq + 1] - row)
    placed = (row < bounds[-1]) & ~meta.lacks_place(entry, position, cache) & ~cache.lacks_layer()
    column, slot = jnp.divmod(jnp.where(placed, position, 0), cache.page_size)
    return jnp.where(placed, meta.page(meta.table_start(seq, entry), column), -1), slot
