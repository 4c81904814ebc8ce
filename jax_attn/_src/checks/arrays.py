"""Checks the arrays of a call against one another, and gathers them into the library's own types."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._src.checks import arguments, host_metadata
from jax_attn._src.checks.arguments import FLOATS, AnyArray
from jax_attn._src.core.kv_format import EIGHT_BITS, FP8, PackedLatent, Quantized
from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.metadata import Entry, Metadata, Unpaged
from jax_attn._src.core.pool import KV, LAYOUTS, Cache
from jax_attn._src.core.rows import encode_tree


def cache(k_cache: Any, v_cache: Any, layer: Any, layout: Any, v_head_dim: Any = None) -> Cache:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; it must be one of {', '.join(LAYOUTS)}")
    axes = LAYOUTS[layout] if layer is None else ("layers", *LAYOUTS[layout])
    _pool("k_cache", k_cache, axes)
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
        _pool("v_cache", v_cache, axes)
        if isinstance(k_cache, Quantized) != isinstance(v_cache, Quantized):
            raise TypeError("only one of k_cache and v_cache is Quantized; both or neither must be")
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


def _pool(name: str, pool: Any, axes: tuple[str, ...]) -> None:
    if isinstance(pool, PackedLatent):
        arguments.floats(name, pool.bytes, axes, (jnp.uint8,))
    elif isinstance(pool, Quantized):
        arguments.floats(f"{name}.values", pool.values, axes, EIGHT_BITS)
        arguments.floats(f"{name}.scales", pool.scales, (*axes[:-1], "groups"), (jnp.float32,))
        *places, groups = pool.scales.shape
        if tuple(places) != pool.shape[:-1] or not groups or pool.shape[-1] % groups:
            raise ValueError(
                f"{name}.scales has shape {pool.scales.shape} and its values have {pool.shape}; they must "
                "match but for the last axis, where the groups must divide the channels"
            )
    elif getattr(pool, "dtype", None) == np.int8:
        raise TypeError(f"{name} has dtype int8, which needs scales; pass jax_attn.Quantized(values, scales)")
    else:
        arguments.floats(name, pool, axes, FLOATS + FP8)


def queries(q: AnyArray, cache: Cache) -> None:
    axes = "total_q", "q_heads", "head_dim"
    arguments.floats("q", q, axes, FLOATS + FP8)
    arguments.fixed("q", q, axes)
    _, q_heads, head_dim = q.shape
    if q.dtype in FP8 and (cache.dtype != q.dtype or cache.is_scaled):
        raise TypeError(
            f"q has dtype {q.dtype} and k_cache is {'Quantized' if cache.is_scaled else cache.dtype}; "
            "FP8 queries need a plain pool of their own dtype"
        )
    if cache.dtype not in (q.dtype, *EIGHT_BITS):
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
    if not isinstance(page_table, Unpaged):
        axes = ("entries",) if flat else ("batch", "max_pages")
        page_table = arguments.integers("page_table", page_table, axes)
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
    topk: tuple[Any, Any] = (None, 1),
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
    indices, size = selection(*topk, total_q, cache.kv_heads)
    sizes = {"num_pages": num_pages, "page_size": cache.page_size, "total_q": total_q, "topk_block": size}
    host_metadata.check(page_table, entries, cu_q_lens, mask, key_range, tree_mask, indices, **sizes)

    page_table, entries, cu_q_lens = jax.tree.map(arguments.int32, given)
    if batch == 0:  # Stands for one sequence with no queries.
        entries = jax.tree.map(lambda _: np.zeros(1, np.int32), entries)
        cu_q_lens = np.zeros(2, np.int32) if cu_q_lens is None else jnp.repeat(cu_q_lens, 2)
    if page_table.size == 0:
        page_table = np.full([max(size, 1) for size in page_table.shape], -1, np.int32)
    tree = None if tree_mask is None else encode_tree(tree_mask)
    return Metadata(page_table, entries, cu_q_lens, key_range, tree, indices, size)


def selection(indices: Any, size: Any, total_q: int | None, kv_heads: int | None) -> tuple[Any, int]:
    """`topk_indices` as [total_q, 1 or kv_heads, k], with k at least 1, and `topk_block_size`."""
    size = arguments.positive("topk_block_size", size)
    if indices is None:
        if size != 1:
            raise ValueError(f"topk_block_size is {size} and topk_indices is None; give both or neither")
        return None, 1
    indices = arguments.array("topk_indices", indices, "[total_q, k]; pad short rows with -1")
    axes = ("total_q", "kv_heads", "k") if indices.ndim > 2 else ("total_q", "k")
    shape, indices = indices.shape, arguments.int32(arguments.integers("topk_indices", indices, axes))
    indices = indices if indices.ndim == 3 else indices[:, None]
    if total_q not in (None, len(indices)) or (kv_heads and indices.shape[1] not in (1, kv_heads)):
        raise ValueError(
            f"topk_indices has shape {shape}; it must be [{total_q}, k] or [{total_q}, {kv_heads}, k]"
        )
    if max(shape[-1], 1) * size > MAX_POSITION or indices.size > 2 * MAX_POSITION:
        raise ValueError(
            f"topk_indices has shape {shape} and topk_block_size is {size}; a query may select up to "
            f"{MAX_POSITION} keys, and there may be {2 * MAX_POSITION} indices"
        )
    return indices if shape[-1] else np.full((*indices.shape[:2], 1), -1, np.int32), size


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
