"""FlashMLA's decode, dense and sparse: a batch of queries of one length on a latent pool."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn
from jax_attn._src.compat import arguments, lengths
from jax_attn._src.compat.arguments import AnyArray, Implementation, Integers, Shapes
from jax_attn._src.compat.step import Tokens
from jax_attn._src.core.kv_format import PackedLatent

_BYTES = (jnp.uint8, jnp.int8, jnp.float8_e4m3fn)
_NEEDS = {
    "attn_sink": ("indices",),
    "topk_length": ("indices",),
    "extra_k_cache": ("indices", "extra_indices_in_kvcache"),
    "extra_indices_in_kvcache": ("extra_k_cache",),
    "extra_topk_length": ("extra_k_cache",),
}


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[None, None]:
    """The kernel schedules itself, so there is no plan. This keeps a ported call site as it is."""
    return None, None


def flash_mla_with_kvcache(
    q: AnyArray,
    k_cache: AnyArray,
    block_table: Integers | None,
    cache_seqlens: Integers | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | AnyArray | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Integers | None = None,
    attn_sink: AnyArray | None = None,
    extra_k_cache: AnyArray | None = None,
    extra_indices_in_kvcache: Integers | None = None,
    topk_length: Integers | None = None,
    extra_topk_length: Integers | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Attends `q` to a pool whose first `head_dim_v` channels are also the values.

    Beyond what FlashMLA takes, a packed pool may be read densely, and a plain one sparsely.

    Args:
        q: [batch, q_len, q_heads, head_dim].
        k_cache: [num_blocks, page_block_size, kv_heads, head_dim].
        block_table: int [batch, max_blocks], each sequence's pages in order. Ignored with `indices`.
        cache_seqlens: int [batch], the tokens in the cache, the queries' own included. Likewise.
        head_dim_v: Any width up to `head_dim`. It is static.
        tile_scheduler_metadata: Ignored.
        num_splits: Ignored. In FlashMLA it is a part of the plan, and no count.
        softmax_scale: None is `head_dim ** -0.5`.
        causal: The last query lines up with the last key, and no query sees a later one. Not with `indices`.
        is_fp8_kvcache: The pools' last axis is DeepSeek-V3.2's token of 656 bytes, as uint8, int8 or e4m3:
            512 channels in e4m3, four float32 scales, and 64 channels in bfloat16.
        indices: int [batch, q_len, topk], the slots that each query sees: `page * page_block_size` plus the
            place in the page. One outside the pool selects nothing, and one given twice counts twice.
        attn_sink: [q_heads], one more logit in the denominator. It is not in the LSE.
        extra_k_cache: A second pool, with pages of any size.
        extra_indices_in_kvcache: The slots that each query also sees there.
        topk_length: int [batch]. Only this many of each query's first `indices` count.
        extra_topk_length: The same for the second pool.
        implementation: As for `paged_attention`.

    Returns:
        The output, [batch, q_len, q_heads, head_dim_v], and the float32 LSE, [batch, q_heads, q_len].
    """
    own = {"k_cache": k_cache, "indices": indices, "topk_length": topk_length}
    extra = {
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "extra_topk_length": extra_topk_length,
    }
    arguments.together(_NEEDS, **own, **extra, attn_sink=attn_sink)
    if head_dim_v is None:
        raise TypeError("head_dim_v is None; it must be a static int")
    shapes, packed = Shapes(), arguments.flag("is_fp8_kvcache", is_fp8_kvcache)
    queries = Tokens.packing(shapes.floats("q", q, "batch", "q_len", "q_heads", "head_dim"))
    options = {"v_head_dim": head_dim_v, "scale": softmax_scale, "implementation": implementation}

    with arguments.known_as(v_head_dim="head_dim_v", scale="softmax_scale"):
        if indices is None:
            pool = _pool(shapes, "k_cache", k_cache, packed)
            out, lse = _dense(shapes, queries, pool, block_table, cache_seqlens, causal=causal, **options)
        elif arguments.flag("causal", causal):
            raise ValueError("causal is True and indices is given; slots have no order, so leave it False")
        elif extra_k_cache is None and attn_sink is None:
            out, lse = _sparse(shapes, queries, own, packed, **options)
        else:
            parts = [
                _sparse(shapes, queries, each, packed, out_dtype=jnp.float32, **options)
                for each in ([own] if extra_k_cache is None else [own, extra])
            ]
            out, lse = jax_attn.merge_states(*zip(*parts, strict=True))
            if attn_sink is not None:
                out *= _share_of_the_keys(lse, shapes.floats("attn_sink", attn_sink, "q_heads"))[..., None]
            out = out.astype(q.dtype)
    return out.reshape(*q.shape[:3], out.shape[-1]), lse.reshape(q.shape[:3]).swapaxes(1, 2)


def _pool(shapes: Shapes, name: str, pool: Any, packed: bool) -> Any:
    pages = ("num_blocks", "page_block_size") if name == "k_cache" else ("extra_blocks", "extra_block_size")
    if not packed:
        if np.shape(pool)[-1:] == (PackedLatent.BYTES,) and shapes["head_dim"] == PackedLatent.CHANNELS:
            raise ValueError(f"{name} has shape {pool.shape}, like a packed pool; pass is_fp8_kvcache=True")
        return shapes.floats(name, pool, *pages, "kv_heads", "head_dim")
    if not isinstance(pool, jax.Array | np.ndarray) or pool.dtype not in _BYTES:
        found = getattr(pool, "dtype", type(pool).__name__)
        raise TypeError(f"{name} is {found}; with is_fp8_kvcache it must be an array of uint8, int8 or e4m3")
    if pool.shape[2:] != (1, PackedLatent.BYTES) or shapes["head_dim"] != PackedLatent.CHANNELS:
        raise ValueError(
            f"{name} has shape {pool.shape} and q has head_dim {shapes['head_dim']}; is_fp8_kvcache takes "
            f"only DeepSeek-V3.2's [{', '.join(pages)}, 1, 656], with head_dim 576"
        )
    return PackedLatent(pool if pool.dtype == jnp.uint8 else pool.view(jnp.uint8))


def _dense(
    shapes: Shapes, q: Tokens, pool: Any, block_table: Any, cache_seqlens: Any, **options: Any
) -> tuple[Array, Array]:
    if block_table is None or cache_seqlens is None:
        raise ValueError("indices is None, so block_table and cache_seqlens must both be given")
    table = shapes.integers("block_table", block_table, "batch", "max_blocks")
    kv_lens = shapes.integers("cache_seqlens", cache_seqlens, "batch")
    with arguments.known_as(page_table="block_table", kv_lens="cache_seqlens"):
        return jax_attn.paged_attention(
            q.rows, pool, None, table, kv_lens, q.offsets, return_lse=True, **options
        )


def _sparse(
    shapes: Shapes, q: Tokens, given: dict[str, Any], packed: bool, **options: Any
) -> tuple[Array, Array]:
    """Every sequence has the whole pool in order, so that a slot is a position."""
    (pool_name, pool), (slots_name, slots), (counts_name, counts) = given.items()
    pool = _pool(shapes, pool_name, pool, packed)
    slots = shapes.integers(slots_name, slots, "batch", "q_len", counts_name.removesuffix("_length"))
    (num_blocks, block_size), (batch, _, topk) = pool.shape[:2], slots.shape
    if counts is not None:
        counts = shapes.integers(counts_name, counts, "batch")
        slots = lengths.where(np.arange(topk, dtype=np.int32)[None, None] < counts[:, None, None], slots, -1)
    with arguments.known_as(k_cache=pool_name, topk_indices=slots_name):
        return jax_attn.paged_attention(
            q.rows,
            pool,
            None,
            jnp.arange(num_blocks, dtype=jnp.int32),
            np.full(batch, num_blocks * block_size),
            q.offsets,
            page_starts=np.zeros(batch, np.int32),
            topk_indices=slots.reshape(len(q.rows), topk),
            causal=False,
            return_lse=True,
            **options,
        )


def _share_of_the_keys(lse: Array, sinks: AnyArray) -> Array:
    """Of the softmax's denominator. `sinks=` would put the sink in the LSE, and +inf would give NaN."""
    return jnp.where(lse == -jnp.inf, 0, jax.nn.sigmoid(lse - sinks.astype(jnp.float32)[None]))
