"""FlashMLA's dense decode: a batch of queries of one length on a latent pool."""

from typing import Any

from jax import Array

import jax_attn
from jax_attn._src.compat import arguments
from jax_attn._src.compat.arguments import AnyArray, Implementation, Integers, Shapes
from jax_attn._src.compat.step import Tokens


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[None, None]:
    """The kernel schedules itself, so there is no plan. This keeps a ported call site as it is."""
    return None, None


def flash_mla_with_kvcache(
    q: AnyArray,
    k_cache: AnyArray,
    block_table: Integers,
    cache_seqlens: Integers,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | AnyArray | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: None = None,
    attn_sink: None = None,
    extra_k_cache: None = None,
    extra_indices_in_kvcache: None = None,
    topk_length: None = None,
    extra_topk_length: None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Attends `q` to a pool whose first `head_dim_v` channels are also the values.

    Args:
        q: [batch, q_len, q_heads, head_dim].
        k_cache: [num_blocks, page_block_size, kv_heads, head_dim].
        block_table: int [batch, max_blocks], each sequence's pages in order.
        cache_seqlens: int [batch], the tokens in the cache, the queries' own included.
        head_dim_v: Any width up to `head_dim`. It is static.
        tile_scheduler_metadata: Ignored.
        num_splits: Ignored. In FlashMLA it is a part of the plan, and no count.
        softmax_scale: None is `head_dim ** -0.5`.
        causal: The last query lines up with the last key, and no query sees a later one.
        is_fp8_kvcache: This and the six after it belong to sparse attention, and are refused.
            `paged_attention` has `sinks`, and plain FP8 with `k_scale`.
        implementation: As for `paged_attention`.

    Returns:
        The output, [batch, q_len, q_heads, head_dim_v], and the float32 LSE, [batch, q_heads, q_len].
    """
    sparse = {
        "indices": indices,
        "is_fp8_kvcache": arguments.flag("is_fp8_kvcache", is_fp8_kvcache) or None,
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    for name in (name for name, value in sparse.items() if value is not None):
        raise NotImplementedError(f"{name} belongs to FlashMLA's sparse attention, and only dense is offered")
    if head_dim_v is None:
        raise TypeError("head_dim_v is None; it must be a static int")
    shapes = Shapes()
    queries = Tokens.packing(shapes.floats("q", q, "batch", "q_len", "q_heads", "head_dim"))
    shapes.floats("k_cache", k_cache, "num_blocks", "page_block_size", "kv_heads", "head_dim")
    table = shapes.integers("block_table", block_table, "batch", "max_blocks")
    kv_lens = shapes.integers("cache_seqlens", cache_seqlens, "batch")
    with arguments.known_as(
        page_table="block_table", kv_lens="cache_seqlens", v_head_dim="head_dim_v", scale="softmax_scale"
    ):
        out, lse = jax_attn.paged_attention(
            queries.rows,
            k_cache,
            None,
            table,
            kv_lens,
            queries.offsets,
            v_head_dim=head_dim_v,
            scale=softmax_scale,
            causal=causal,
            return_lse=True,
            implementation=implementation,
        )
    return out.reshape(*q.shape[:3], out.shape[-1]), lse.reshape(q.shape[:3]).swapaxes(1, 2)
