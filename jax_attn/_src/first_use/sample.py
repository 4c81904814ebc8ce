"""A small call with made-up data, which takes the same kernel and the same options as a given one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_attn._src.call import Call
from jax_attn._src.core import kv_format
from jax_attn._src.core.kv_format import Format
from jax_attn._src.core.metadata import Entry, Metadata, Unpaged
from jax_attn._src.core.pool import LAYOUTS, Cache
from jax_attn._src.core.rows import encode_tree
from jax_attn._src.core.scores import ScoreParams

# The second is for a step of decode that is large enough to hold a prompt, and the third for long prompts.
_SEQUENCES = 8, 72, 2
_QUERIES = 200  # More than one tile's, and the last tile is partial.
_KEYS = 2304  # Enough whole tiles for every kernel to split them.
_MAX_WINDOW = 8192  # A window or a chunk up to this gets so many more keys, so that its edge is met.
_PERIOD = 65537  # The random values repeat after a prime number, so no two vectors of a call are alike.


def without_data(call: Call) -> Call:
    """Its arrays' shapes and dtypes, in arrays that take no memory."""
    return jax.tree.map(lambda x: _blank(x, *x.shape), call)


def shrunk(call: Call, kernel_of: Callable[[Call], object]) -> Call:
    """Still without data. Calls that differ only in how large they are shrink to the same one."""
    total_q, wanted = len(call.q), kernel_of(call)
    for batch in (min(call.meta.batch, most) for most in _SEQUENCES):
        as_many_each = _cdiv(total_q, call.meta.batch) * batch
        for queries in min(as_many_each, total_q, _QUERIES), min(total_q, _QUERIES):
            if kernel_of(small := _resized(call, batch, queries)) == wanted:
                return small
    return _resized(call, call.meta.batch, total_q)


def for_gradients(call: Call) -> Call:
    """Likewise, with forks, and with queries enough for a step that needs no mask."""
    batch = min(call.meta.batch, _SEQUENCES[0])
    queries = batch if call.meta.cu_q_lens is None else min(len(call.q), _QUERIES)
    return _resized(dataclasses.replace(call, share_prefixes=True), batch, queries)


def filled(call: Call) -> Call:
    """A long sequence, for whole tiles and a split, and shorter ones down to none, for the masked tiles."""
    rng, cache = np.random.default_rng(0), call.cache

    def normal(x: Any) -> np.ndarray:
        return _normal(rng, x.shape, x.dtype)

    def pool(x: Any) -> Any:
        if not cache.is_scaled:
            return normal(x)
        # Of many magnitudes, so that a neighbour's scale is far off.
        format, tokens = Format.of(x), _normal(rng, x.shape, np.float32)
        sizes = rng.uniform(0.25, 2, (*x.shape[:-1], format.groups or 1))
        tokens *= sizes.astype(np.float32).repeat(x.shape[-1] // sizes.shape[-1], axis=-1)
        return jax.jit(kv_format.stored, static_argnums=1)(tokens, format)

    def uniform(x: Any, low: float, high: float) -> np.ndarray | None:
        return None if x is None else rng.uniform(low, high, x.shape).astype(x.dtype)

    given, usual_scale = call.params, cache.head_dim**-0.5
    params = ScoreParams(
        scale=uniform(given.scale, -2 * usual_scale, -usual_scale),  # A negative one takes more of the code.
        k_scale=uniform(given.k_scale, 0.5, 2),
        v_scale=uniform(given.v_scale, 0.5, 2),
        q_scale=uniform(given.q_scale, 0.5, 2),
        slopes=uniform(given.slopes, 0.001, 0.01),
        sinks=uniform(given.sinks, 2, 6),
    )
    layer = None if cache.layer is None else np.array([len(cache.arrays[0]) - 1], np.int32)
    (q, new), pools = jax.tree.map(normal, (call.q, call.new)), tuple(map(pool, cache.arrays))
    return dataclasses.replace(
        call,
        q=q,
        cache=dataclasses.replace(cache, arrays=pools, layer=layer),
        new=new,
        meta=_metadata(call, rng),
        params=params,
        mask=jax.tree.map(lambda _: np.array([2 * _longest(call) // 3], np.int32), call.mask),
    )


def cotangents(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """Of the output and of the LSE."""
    rng, rows = np.random.default_rng(1), call.q.shape[:2]
    return _normal(rng, (*rows, call.cache.v_head_dim), call.out_dtype), _normal(rng, rows, np.float32)


def _normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.resize(rng.normal(size=_PERIOD).astype(dtype), shape)


def _resized(call: Call, batch: int, queries: int) -> Call:
    cache, meta, slopes = call.cache, call.meta, call.params.slopes
    width, pages = _cdiv(_keys(call), cache.page_size), _cdiv(2 * _keys(call), cache.page_size) + 1
    table: Any
    if meta.is_packed:
        table = Unpaged(pages := min(meta.max_pages, pages))
    elif meta.entries.page_start is None:
        table = _blank(meta.page_table, batch, min(meta.max_pages, width))
    else:
        table = _blank(meta.page_table, min(meta.max_pages, batch * width))

    def pool(x: Any) -> np.ndarray:
        shape, axes = list(x.shape), LAYOUTS[cache.layout]
        shape[axes.index("pages") - len(axes)] = pages
        return _blank(x, *shape) if cache.layer is None else _blank(x, min(len(x), 2), *shape[1:])

    def rows[T](tree: T, count: int) -> T:
        return jax.tree.map(lambda x: _blank(x, count, *x.shape[1:]), tree)

    row_masks = rows((meta.key_range, meta.tree, meta.topk), queries)
    return dataclasses.replace(
        call.with_pools(jax.tree.map(pool, cache.arrays)),
        q=rows(call.q, queries),
        new=rows(call.new, queries),
        meta=Metadata(
            table, rows(meta.entries, batch), rows(meta.cu_q_lens, batch + 1), *row_masks, meta.topk_block
        ),
        params=dataclasses.replace(
            call.params, slopes=slopes if slopes is None or len(slopes) == 1 else rows(slopes, batch)
        ),
    )


def _metadata(call: Call, rng: np.random.Generator) -> Metadata:
    meta, total_q, longest = call.meta, len(call.q), _longest(call)
    q_lens = _query_lengths(call)
    kv_lens = np.resize([longest - 3, longest // 2, 200, 65, 64, 17, 1, 0], meta.batch)
    table, kv_lens = _table(call.cache, np.maximum(kv_lens, q_lens * (kv_lens > 0)).clip(0, longest), rng)
    if call.share_prefixes and meta.batch > 1:  # But for the pages that are appended to.
        shared = max(min(kv_lens[:2] - q_lens[:2]), 0) // call.cache.page_size
        table[1, :shared] = table[0, :shared]

    page_table, starts = np.full(meta.page_table.shape, -1), None
    if meta.entries.page_start is None:
        page_table[:, : table.shape[1]] = table
    else:
        pages, counts = table[table >= 0][: len(page_table)], (table >= 0).sum(axis=1)
        page_table[: len(pages)], starts = pages, (np.cumsum(counts) - counts).clip(max=len(pages))
        kv_lens = np.minimum(kv_lens, (len(pages) - starts) * call.cache.page_size)

    bounds = np.append(0, np.cumsum(q_lens))
    seq = np.minimum(np.searchsorted(bounds, np.arange(total_q), "right") - 1, meta.batch - 1)
    key_range = kv_lens[seq, None] * rng.uniform([-0.1, 0.8], [0.2, 1.1], (total_q, 2))
    made = Metadata(
        meta.page_table if meta.is_packed else page_table,
        Entry(kv_lens, starts, None if meta.entries.q_offset is None else kv_lens - q_lens - 1),
        None if meta.cu_q_lens is None else bounds,
        None if meta.key_range is None else key_range,
        None if meta.tree is None else _tree(np.arange(total_q) - bounds[seq], meta.tree.shape[1]),
        None if meta.topk is None else _selection(_cdiv(kv_lens[seq], meta.topk_block), meta.topk.shape, rng),
        meta.topk_block,
    )
    return jax.tree.map(lambda x: np.asarray(x, np.int32), made)


def _query_lengths(call: Call) -> np.ndarray:
    """Each sequence has half of those that are left, so a row or so is padding."""
    meta, total_q = call.meta, len(call.q)
    if meta.cu_q_lens is None:
        return np.ones(meta.batch, int)
    left = total_q >> np.arange(meta.batch + 1)
    return np.minimum(left[:-1] - left[1:], total_q if meta.tree is None else meta.tree.shape[1])


def _table(cache: Cache, kv_lens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Pages in any order, and the lengths as far as the pool has room."""
    ends = np.minimum(np.cumsum(_cdiv(kv_lens, cache.page_size)), cache.num_pages)
    counts = np.diff(ends, prepend=0)
    table = np.full((len(kv_lens), counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = rng.permutation(cache.num_pages)[: ends[-1]]
    return table, np.minimum(kv_lens, counts * cache.page_size)


def _selection(blocks: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Of so many blocks for each query, with repeats, and with some entries that select nothing."""
    return np.floor(rng.uniform(-0.1, 1.1, shape) * blocks[:, None, None])


def _tree(nodes: np.ndarray, columns: int) -> Any:
    """A binary tree, in which node n, counted from 1, is the child of n // 2."""
    path = (nodes[:, None] + 1) >> np.arange(32)
    return encode_tree((path[:, :, None] == np.arange(1, columns + 1)).any(axis=1))


def _keys(call: Call) -> int:
    edges = [side for side in (call.mask.left, call.mask.chunk) if isinstance(side, int)]
    return _KEYS + max((side for side in edges if side <= _MAX_WINDOW), default=0)


def _longest(call: Call) -> int:
    return min(_keys(call), call.meta.capacity(call.cache))


def _blank(like: Any, *shape: int) -> np.ndarray:
    return np.broadcast_to(np.zeros((), like.dtype), shape)


def _cdiv(count: Any, size: int) -> Any:
    return -(-count // size)
