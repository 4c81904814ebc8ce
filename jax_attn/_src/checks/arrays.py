"""Checks the arrays of a call against one another, and gathers them into the library's own types."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._src.checks import arguments, host_metadata
from jax_attn._src.checks.arguments import FLOATS, AnyArray
from jax_attn._src.core.kv_format import FP8
from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.metadata import Entry, Metadata
from jax_attn._src.core.pool import KV, LAYOUTS, Cache
from jax_attn._src.core.rows import encode_tree


def cache(k_cache: Any, v_cache: Any, layer: Any, layout: Any, v_head_dim: Any = None) -> Cache:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; it must be one of {', '.join(LAYOUTS)}")
    axes = LAYOUTS[layout] if layer is None else ("layers", *LAYOUTS[layout])
    arguments.floats("k_cache", k_cache, axes, FLOATS + FP8)
    arguments.fixed("k_cache", k_cache, axes, but=("pages",))
    if 0 in (k_cache.shape[axes.index("kv_heads")], k_cache.shape[-1]):
        raise ValueError(f"k_cache has shape {k_cache.shape}; kv_heads and head_dim must be at least 1")
    latent = None if v_head_dim is None else arguments.positive("v_head_dim", v_head_dim)
    if latent is not None:
        if v_cache is not None or KV in axes:
            given = "v_cache is given" if v_cache is not None else f"layout {layout!r} has its own V"
            raise ValueError(f"v_head_dim takes V from K's first channels, and {given}; leave one out")
        if latent > k_cache.shape[-1]:
            raise ValueError(f"v_head_dim is {latent}; k_cache has only {k_cache.shape[-1]} channels")
    elif KV in axes:
        if v_cache is not None:
            raise ValueError(
                f"v_cache is given; with layout {layout!r} k_cache holds V too, so it must be None"
            )
        if k_cache.shape[-2] != 2:
            raise ValueError(f"k_cache has shape {k_cache.shape}; it must be [{', '.join(axes)}]")
    else:
        arguments.floats("v_cache", v_cache, axes, FLOATS + FP8)
        if v_cache.shape[:-1] != k_cache.shape[:-1] or not v_cache.shape[-1]:
            raise ValueError(
                f"v_cache has shape {v_cache.shape} and k_cache has {k_cache.shape}; "
                "they must match but for the last axis, which must not be empty"
            )
        if v_cache.dtype != k_cache.dtype:
            raise TypeError(
                f"v_cache has dtype {v_cache.dtype} and k_cache has {k_cache.dtype}; they must match"
            )
    if layer is not None:
        layer = arguments.integers("layer", layer, ())
        if isinstance(layer, np.ndarray) and not 0 <= layer < len(k_cache):
            raise ValueError(
                f"layer is {layer}; k_cache has {len(k_cache)}, so it must be from 0 to {len(k_cache) - 1}"
            )
        layer = arguments.int32(layer.reshape(1))
    return Cache((k_cache,) if v_cache is None else (k_cache, v_cache), layer, layout, latent)


def queries(q: AnyArray, cache: Cache) -> None:
    axes = "total_q", "q_heads", "head_dim"
    arguments.floats("q", q, axes)
    arguments.fixed("q", q, axes)
    _, q_heads, head_dim = q.shape
    if cache.dtype not in (q.dtype, *FP8):
        raise TypeError(
            f"q has dtype {q.dtype} and k_cache has {cache.dtype}; they must match, or k_cache be FP8"
        )
    if head_dim != cache.head_dim:
        raise ValueError(f"q has head_dim {head_dim} and k_cache has {cache.head_dim}; they must match")
    if q_heads % cache.kv_heads:
        raise ValueError(
            f"q has {q_heads} heads and k_cache has {cache.kv_heads}; q_heads must be a multiple of kv_heads"
        )


def new_tokens(k_new: AnyArray, v_new: Any, cache: Cache, rows: int | None = None) -> tuple[AnyArray, ...]:
    axes = "total_q", "kv_heads", "head_dim"
    arguments.floats("k_new", k_new, axes, FLOATS + FP8)
    arguments.fixed("k_new", k_new, axes)
    if k_new.shape[1:] != (token := (cache.kv_heads, cache.head_dim)):
        raise ValueError(f"k_new has shape {k_new.shape}; k_cache needs kv_heads and head_dim to be {token}")
    if rows not in (None, k_new.shape[0]):
        raise ValueError(f"k_new has {k_new.shape[0]} rows and q has {rows}; they must match")
    if cache.latent is not None:
        if v_new is not None:
            raise ValueError("v_new is given; with v_head_dim k_new holds V too, so it must be None")
        return (k_new,)
    arguments.floats("v_new", v_new, axes, FLOATS + FP8)
    if v_new.shape != (shape := (*k_new.shape[:2], cache.v_head_dim)):
        raise ValueError(f"v_new has shape {v_new.shape} and k_new has {k_new.shape}; it must be {shape}")
    return k_new, v_new


def given_metadata(
    page_table: Any, kv_lens: Any, cu_q_lens: Any, page_starts: Any, q_offsets: Any = None
) -> tuple[AnyArray, Entry, AnyArray | None]:
    """With ranks and lengths checked, but in the user's dtypes and wherever it lies."""
    flat = page_starts is not None
    page_table = arguments.integers(
        "page_table", page_table, ("entries",) if flat else ("batch", "max_pages")
    )
    kv_lens = arguments.integers("kv_lens", kv_lens, ("batch",))
    batch = len(kv_lens)
    if not flat and len(page_table) != batch:
        raise ValueError(
            f"kv_lens has {batch} entries and page_table has {len(page_table)} rows; they must match"
        )

    def optional(name: str, x: Any, extra: int = 0) -> AnyArray | None:
        if x is None:
            return None
        x = arguments.integers(name, x, ("batch + 1" if extra else "batch",))
        if len(x) != batch + extra:
            raise ValueError(f"{name} has {len(x)} entries; {batch} sequences need {batch + extra}")
        return x

    entries = Entry(kv_lens, optional("page_starts", page_starts), optional("q_offsets", q_offsets))
    return page_table, entries, optional("cu_q_lens", cu_q_lens, 1)


def metadata(
    given: tuple[AnyArray, Entry, AnyArray | None],
    cache: Cache,
    mask: Mask,
    rows_of: str,
    total_q: int,
    *,
    key_range: Any = None,
    tree_mask: Any = None,
) -> Metadata:
    """Checks what the host can see and converts to int32, with at least one sequence and one column."""
    page_table, entries, cu_q_lens = given
    batch = len(entries.kv_len)
    if cu_q_lens is None and total_q != batch:
        raise ValueError(
            f"{rows_of} has {total_q} rows and kv_lens has {batch}; "
            "without cu_q_lens there must be one row a sequence"
        )
    if entries.page_start is None and page_table.shape[1] * cache.page_size > MAX_POSITION:
        raise ValueError(
            f"page_table holds {page_table.shape[1] * cache.page_size} tokens a sequence; "
            f"the limit is {MAX_POSITION}"
        )
    if total_q >= MAX_POSITION or page_table.size >= MAX_POSITION:
        raise ValueError(
            f"{rows_of} has {total_q} rows and page_table has {page_table.size} entries; "
            f"each must stay below {MAX_POSITION}"
        )
    num_pages = np.iinfo(np.int32).max if jax.export.is_symbolic_dim(cache.num_pages) else cache.num_pages
    key_range, tree_mask = row_masks(key_range, tree_mask, total_q)
    host_metadata.check(
        *given, mask, key_range, tree_mask, num_pages=num_pages, page_size=cache.page_size, total_q=total_q
    )

    page_table, entries, cu_q_lens = jax.tree.map(arguments.int32, given)
    if batch == 0:  # Stands for one sequence with no queries.
        entries = jax.tree.map(lambda _: np.zeros(1, np.int32), entries)
        cu_q_lens = np.zeros(2, np.int32) if cu_q_lens is None else jnp.repeat(cu_q_lens, 2)
    if page_table.size == 0:
        page_table = np.full([max(size, 1) for size in page_table.shape], -1, np.int32)
    return Metadata(
        page_table, entries, cu_q_lens, key_range, None if tree_mask is None else encode_tree(tree_mask)
    )


def row_masks(key_range: Any, tree_mask: Any, total_q: int | None) -> tuple[AnyArray | None, AnyArray | None]:
    """Each has `total_q` rows. If that is None, they have as many as each other."""
    if key_range is not None:
        key_range = arguments.integers("key_range", key_range, ("total_q", "2"))
        total_q = len(key_range) if total_q is None else total_q
        if key_range.shape != (total_q, 2):
            raise ValueError(
                f"key_range has shape {key_range.shape}; it must be {(total_q, 2)}, a pair a query"
            )
        key_range = arguments.int32(key_range)
    if tree_mask is not None:
        tree_mask = arguments.booleans("tree_mask", tree_mask, ("total_q", "n"))
        arguments.fixed("tree_mask", tree_mask, ("total_q", "n"))
        total_q = len(tree_mask) if total_q is None else total_q
        if len(tree_mask) != total_q or (total_q and not tree_mask.shape[1]):
            raise ValueError(
                f"tree_mask has shape {tree_mask.shape}; it needs {total_q} rows, one a query, and a column"
            )
    return key_range, tree_mask
