"""FlashInfer-Bench's paged GQA definitions: CSR page lists in, a base-2 LSE out."""

import math
from typing import Any

from jax import Array

import jax_attn
from jax_attn._src.compat import arguments, lengths
from jax_attn._src.compat.arguments import AnyArray, Implementation, Integers, Shapes

_POOL = ("num_pages", "page_size", "num_kv_heads", "head_dim")


def flashinfer_paged_prefill(
    q: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    qo_indptr: Integers,
    kv_indptr: Integers,
    kv_indices: Integers,
    kv_last_page_len: Integers | None,
    sm_scale: float | AnyArray | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """Causal attention of packed queries, which are the last tokens of their sequences, to a paged cache.

    Args:
        q: [total_q, num_qo_heads, head_dim].
        k_cache: [num_pages, page_size, num_kv_heads, head_dim].
        v_cache: Like `k_cache`.
        qo_indptr: int [batch + 1], where each sequence's queries start. Rows of `q` past the last give 0 and
            -inf, as do queries that see no key.
        kv_indptr: int [batch + 1], where its pages start in `kv_indices`.
        kv_indices: int [num_kv_indices], page ids. It may be longer than `kv_indptr[-1]`.
        kv_last_page_len: int [batch], the tokens in each sequence's last page. That of a sequence
            without pages is ignored, and so is one further entry. May be None if a page holds one token.
        sm_scale: None is `head_dim ** -0.5`.
        implementation: As for `paged_attention`.

    Returns:
        The output, like `q`, and the float32 LSE in base 2, [total_q, num_qo_heads].
    """
    shapes = Shapes()
    shapes.floats("q", q, "total_q", "num_qo_heads", "head_dim")
    offsets = shapes.offsets("qo_indptr", qo_indptr)
    lengths.check_queries("qo_indptr", offsets, len(q))
    pages = kv_indptr, kv_indices, kv_last_page_len
    return _attend(shapes, q, k_cache, v_cache, offsets, pages, sm_scale, implementation)


def flashinfer_paged_decode(
    q: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    kv_indptr: Integers,
    kv_indices: Integers,
    kv_last_page_len: Integers | None,
    sm_scale: float | AnyArray | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """`flashinfer_paged_prefill` with one query a sequence: `q` is [batch, num_qo_heads, head_dim]."""
    shapes = Shapes()
    shapes.floats("q", q, "batch", "num_qo_heads", "head_dim")
    pages = kv_indptr, kv_indices, kv_last_page_len
    return _attend(shapes, q, k_cache, v_cache, None, pages, sm_scale, implementation)


def _attend(
    shapes: Shapes,
    q: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    q_offsets: AnyArray | None,
    pages: tuple[Any, Any, Any],
    sm_scale: Any,
    implementation: Implementation,
) -> tuple[Array, Array]:
    kv_indptr, kv_indices, kv_last_page_len = pages
    shapes.floats("k_cache", k_cache, *_POOL)
    shapes.floats("v_cache", v_cache, *_POOL)
    kv_indptr = shapes.offsets("kv_indptr", kv_indptr)
    kv_indices = shapes.integers("kv_indices", kv_indices, "num_kv_indices")
    counts = lengths.between("kv_indptr", kv_indptr, len(kv_indices), "entries of kv_indices")
    kv_lens = _tokens(shapes, counts, kv_last_page_len)
    with arguments.known_as(page_table="kv_indices", scale="sm_scale"):
        out, lse = jax_attn.paged_attention(
            q,
            k_cache,
            v_cache,
            kv_indices,
            kv_lens,
            q_offsets,
            page_starts=kv_indptr[:-1],
            scale=sm_scale,
            return_lse=True,
            implementation=implementation,
        )
    return out, lse * math.log2(math.e)


def _tokens(shapes: Shapes, counts: AnyArray, kv_last_page_len: Any) -> AnyArray:
    """The length of each sequence, from how many pages it has."""
    batch, page_size = shapes["batch"], shapes["page_size"]
    if kv_last_page_len is None:
        if page_size != 1:
            raise ValueError(f"kv_last_page_len is None; with pages of {page_size} tokens it must be given")
        return counts
    last = arguments.int32("kv_last_page_len", kv_last_page_len)
    if last.shape not in ((batch,), (batch + 1,)):
        raise ValueError(
            f"kv_last_page_len has shape {last.shape}; {batch} sequences need {(batch,)} or {(batch + 1,)}"
        )
    last = lengths.where(counts > 0, last[:batch], page_size)  # No pages then come to no tokens.
    valid = lengths.within("kv_last_page_len", last, page_size, "the page size") & (counts >= 0)
    return lengths.unless_invalid((counts - 1) * page_size + last, valid)
