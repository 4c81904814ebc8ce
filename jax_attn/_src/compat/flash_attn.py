"""flash-attn 2's three main calls, with its names, order and defaults."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from jax_attn._src.compat import arguments, lengths, step
from jax_attn._src.compat.arguments import AnyArray, Implementation, Integers, Shapes
from jax_attn._src.compat.rotary import Rotary
from jax_attn._src.compat.step import Tokens

_HEAD = ("kv_heads", "head_dim")
_PAGES = ("num_blocks", "page_block_size", *_HEAD)
_NO_WINDOW = (-1, -1)


def flash_attn_with_kvcache(
    q: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    k: AnyArray | None = None,
    v: AnyArray | None = None,
    rotary_cos: AnyArray | None = None,
    rotary_sin: AnyArray | None = None,
    cache_seqlens: int | Integers | None = None,
    cache_batch_idx: Integers | None = None,
    cache_leftpad: Integers | None = None,
    block_table: Integers | None = None,
    softmax_scale: float | AnyArray | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: AnyArray | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    implementation: Implementation = None,
) -> Any:
    """Appends `k` and `v` to the caches, if they are given, and attends `q` to the caches.

    The caches are returned, not changed. Under `jit` with both donated, the append is in place.

    Beyond what flash-attn takes, `q` may be float32, which runs in XLA. The caches may be FP8 with a scale of
    1, and `k` and `v` are cast to it. Metadata may be lists or of any integer dtype. The rotary dimension is
    any even number up to `head_dim`, and its tables need rows only for this step's positions, in any float
    dtype. Arrays, an int `cache_seqlens` and `softmax_scale` may be traced, and the rest is static.

    Args:
        q: [batch, q_len, q_heads, head_dim].
        k_cache: [cache_batch, max_len, kv_heads, head_dim]; with `block_table`, a pool of pages,
            [num_blocks, page_block_size, kv_heads, head_dim].
        v_cache: Like `k_cache`.
        k: [batch, new_len, kv_heads, head_dim], written from `cache_seqlens` on.
        v: Like `k`.
        rotary_cos: [positions, rotary_dim / 2]. Turns token i of `k` at `cache_seqlens + i`. Queries turn
            likewise with `causal` or a window, and otherwise all at `cache_seqlens`.
        rotary_sin: Like `rotary_cos`.
        cache_seqlens: An int or int [batch], where the keys end before the append, left padding included.
            None is a full cache.
        cache_batch_idx: int [batch], each sequence's row of an unpaged cache.
        cache_leftpad: int [batch], where the keys begin in that row.
        block_table: int [batch, max_blocks], each sequence's pages in order.
        softmax_scale: None is `head_dim ** -0.5`.
        causal: The last query lines up with the last key, and no query sees a later one.
        window_size: A query sees keys up to (left, right) away. -1 is unbounded.
        softcap: Above 0, a score becomes `softcap * tanh(score / softcap)`.
        rotary_interleaved: Pair elements 2i and 2i + 1; otherwise i and i + rotary_dim / 2.
        alibi_slopes: [q_heads] or [batch, q_heads].
        num_splits: How many blocks share one query's keys. 0 chooses.
        return_softmax_lse: Also return the float32 LSE, [batch, q_heads, q_len].
        implementation: As for `paged_attention`.

    Returns:
        The output, like `q`; then the LSE if it was asked for; then both caches if `k` and `v` were given.
        An output alone is not wrapped in a tuple.

    Raises:
        ValueError: Also for `v` without `k` and `rotary_sin` without `rotary_cos`, which flash-attn ignores,
            and for a side of `window_size` below -1 and `num_splits` below 0, which it reads as -1 and 0.
    """
    _check_combination(
        k=k,
        v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
    )
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, implementation)
    options["num_splits"] = _num_splits(num_splits)
    options["return_lse"] = arguments.flag("return_softmax_lse", return_softmax_lse)

    shapes = Shapes()
    shapes.floats("q", q, "batch", "q_len", "q_heads", "head_dim")
    axes = ("cache_batch", "max_len", *_HEAD) if block_table is None else _PAGES
    caches = shapes.floats("k_cache", k_cache, *axes), shapes.floats("v_cache", v_cache, *axes)
    if 0 in k_cache.shape[2:]:
        raise ValueError(f"k_cache has shape {k_cache.shape}; kv_heads and head_dim must be at least 1")
    new_len = 0
    if k is not None:
        shapes.floats("k", k, "batch", "new_len", *_HEAD)
        shapes.floats("v", v, "batch", "new_len", *_HEAD)
        new_len = shapes["new_len"]

    table = _table(shapes, block_table, cache_batch_idx)
    capacity = table.shape[1] * k_cache.shape[1]
    ends = _ends(shapes, capacity if cache_seqlens is None else cache_seqlens)
    room = f"as {'k_cache' if block_table is None else 'block_table'} holds {capacity} tokens a sequence"
    valid = lengths.within("cache_seqlens", ends, capacity - new_len, f"{room} and {new_len} are appended")
    if cache_batch_idx is not None:
        valid = valid & lengths.within("cache_batch_idx", table[:, 0], len(k_cache) - 1, "k_cache's last row")

    if k is not None and rotary_cos is not None:
        rotary = Rotary.checked(shapes, rotary_cos, rotary_sin, rotary_interleaved)
        q_turns = shapes["q_len"] if options["causal"] or options["window_size"] != _NO_WINDOW else 1
        rows, needed = len(rotary_cos), max(q_turns, new_len)
        reason = f"as rotary_cos has {rows} rows and this step needs {needed}"
        valid = valid & lengths.within("cache_seqlens", ends, rows - needed, reason)
        q, k = rotary.turn(q, ends, q_turns), rotary.turn(k, ends, new_len)

    tokens = (
        Tokens.packing(q),
        caches,
        None if k is None or v is None else (Tokens.packing(k), Tokens.packing(v)),
    )
    with arguments.known_as(k_new="k", v_new="v", page_table="block_table", scale="softmax_scale"):
        if cache_leftpad is None:
            result = step.on_pages(*tokens, table, lengths.unless_invalid(ends + new_len, valid), **options)
        else:
            pads = shapes.integers("cache_leftpad", cache_leftpad, "batch")
            valid = valid & lengths.within("cache_leftpad", pads, capacity, room)
            valid = valid & lengths.within("cache_leftpad", pads, ends, "its cache_seqlens")
            kv_lens = lengths.unless_invalid(ends + new_len - pads, valid)
            result = step.on_runs(*tokens, table[:, 0] * capacity + pads, kv_lens, **options)

    out = result.out.reshape(q.shape)
    lse = () if result.lse is None else (result.lse.reshape(q.shape[:3]).swapaxes(1, 2),)
    return (out, *lse, *result.caches) if lse or result.caches else out


def flash_attn_func(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    dropout_p: float = 0.0,
    softmax_scale: float | AnyArray | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: AnyArray | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    implementation: Implementation = None,
) -> Any:
    """`flash_attn_varlen_func` for sequences of one length.

    `q` is [batch, q_len, q_heads, head_dim], and `k` and `v` are [batch, kv_len, kv_heads, head_dim].
    The LSE is [batch, q_heads, q_len].
    """
    del deterministic
    _refuse_dropout(dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, implementation)
    options["return_lse"] = arguments.flag("return_attn_probs", return_attn_probs)

    shapes = Shapes()
    shapes.floats("q", q, "batch", "q_len", "q_heads", "head_dim")
    shapes.floats("k", k, "batch", "kv_len", *_HEAD)
    shapes.floats("v", v, "batch", "kv_len", *_HEAD)
    bounds = (np.arange(len(q) + 1) * shapes[axis] for axis in ("q_len", "kv_len"))
    with arguments.known_as(scale="softmax_scale"):
        result = _packed(*(Tokens.packing(x).rows for x in (q, k, v)), *bounds, **options)
    out = result.out.reshape(q.shape)
    if result.lse is None:
        return out
    return out, result.lse.reshape(q.shape[:3]).swapaxes(1, 2), jnp.zeros(0, q.dtype)


def flash_attn_varlen_func(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers,
    max_seqlen_q: int | AnyArray,
    max_seqlen_k: int | AnyArray,
    dropout_p: float = 0.0,
    softmax_scale: float | AnyArray | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: AnyArray | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Integers | None = None,
    *,
    implementation: Implementation = None,
) -> Any:
    """Attends sequences that are packed end to end. `jax.grad` works for `q`, `k` and `v`.

    Args:
        q: [total_q, q_heads, head_dim].
        k: [total_k, kv_heads, head_dim]; with `block_table`, a pool of pages,
            [num_blocks, page_block_size, kv_heads, head_dim].
        v: Like `k`.
        cu_seqlens_q: int [batch + 1], where each sequence's queries start, from 0. Rows of `q` past the last
            give 0, and an LSE of -inf.
        cu_seqlens_k: int [batch + 1], where its keys start. With `block_table` only the differences count.
        max_seqlen_q: Not needed, and may be traced: work follows the offsets.
        max_seqlen_k: Likewise.
        dropout_p: Must be 0.
        softmax_scale: None is `head_dim ** -0.5`.
        causal: The last query lines up with the last key, and no query sees a later one.
        window_size: A query sees keys up to (left, right) away. -1 is unbounded.
        softcap: Above 0, a score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: [q_heads] or [batch, q_heads].
        deterministic: Ignored, because the output and the gradients always are.
        return_attn_probs: Also return the float32 LSE, [q_heads, total_q], and the probabilities,
            which are an empty array, as flash-attn's are without dropout.
        block_table: int [batch, max_blocks], each sequence's pages in order.
        implementation: As for `paged_attention`.

    Returns:
        The output, like `q`; with `return_attn_probs`, `(out, lse, empty)`.

    Raises:
        NotImplementedError: For dropout.
        ValueError: If `cu_seqlens_q` does not start at 0. In a JAX array, that makes all output NaN.
    """
    del max_seqlen_q, max_seqlen_k, deterministic
    _refuse_dropout(dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, implementation)
    options["return_lse"] = arguments.flag("return_attn_probs", return_attn_probs)

    shapes = Shapes()
    shapes.floats("q", q, "total_q", "q_heads", "head_dim")
    axes = ("total_k", *_HEAD) if block_table is None else _PAGES
    caches = shapes.floats("k", k, *axes), shapes.floats("v", v, *axes)
    q_offsets = shapes.offsets("cu_seqlens_q", cu_seqlens_q)
    k_offsets = shapes.offsets("cu_seqlens_k", cu_seqlens_k)
    lengths.check_queries("cu_seqlens_q", q_offsets, len(q))

    with arguments.known_as(k_cache="k", v_cache="v", page_table="block_table", scale="softmax_scale"):
        if block_table is None:
            options |= _after_an_empty_sequence(shapes, q_offsets, k_offsets, alibi_slopes)
            result = _packed(q, k, v, **options)
        else:
            table = shapes.integers("block_table", block_table, "batch", "max_blocks")
            kv_lens = lengths.between("cu_seqlens_k", k_offsets)
            with arguments.known_as(kv_lens="its length in cu_seqlens_k"):
                result = step.on_pages(Tokens(q, q_offsets), caches, None, table, kv_lens, **options)
    return result.out if result.lse is None else (result.out, result.lse.T, jnp.zeros(0, q.dtype))


def _packed(*arrays: Any, **options: Any) -> step.Result:
    result = jax_attn.varlen_attention(*arrays, **options)
    out, lse = result if options["return_lse"] else (result, None)
    return step.Result(out, lse, ())


def _after_an_empty_sequence(
    shapes: Shapes, q_offsets: AnyArray, k_offsets: AnyArray, slopes: Any
) -> dict[str, Any]:
    """`varlen_attention`'s metadata. Its keys start at row 0, so one more sequence takes any before ours."""
    given: dict[str, Any] = {"cu_q_lens": q_offsets[np.r_[0, : len(q_offsets)]]}
    if slopes is not None and (slopes := jnp.asarray(slopes, jnp.float32)).ndim == 2:
        shapes.floats("alibi_slopes", slopes, "batch", "q_heads")
        given["alibi_slopes"] = jnp.pad(slopes, ((1, 0), (0, 0)))
    if not isinstance(k_offsets, jax.Array):
        lengths.between("cu_seqlens_k", k_offsets, shapes["total_k"], "rows of k")
        return given | {"cu_kv_lens": np.r_[0, k_offsets.clip(0, shapes["total_k"])]}
    bounds, first_positions = lengths.in_order(given["cu_q_lens"], k_offsets, shapes["total_k"])
    return given | {"cu_kv_lens": bounds, "q_offsets": first_positions}


def _refuse_dropout(dropout_p: Any) -> None:
    if arguments.number("dropout_p", dropout_p) != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}; there is no dropout here, so it must be 0")


def _check_combination(**values: Any) -> None:
    given = {name for name, value in values.items() if value is not None}
    needs = {
        "k": ("v", "cache_seqlens"),
        "v": ("k",),
        "rotary_cos": ("rotary_sin", "k"),
        "rotary_sin": ("rotary_cos",),
    }
    arguments.together(needs, **values)
    for name in ("cache_batch_idx", "cache_leftpad"):
        if {name, "block_table"} <= given:
            raise ValueError(f"{name} is given with block_table; it applies only to an unpaged cache")


def _options(
    scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any, implementation: Any
) -> dict[str, Any]:
    """What the calls share, in the library's terms."""
    softcap = 0 if softcap is None else arguments.number("softcap", softcap)
    return {
        "scale": scale,
        "causal": arguments.flag("causal", causal),
        "window_size": _window(window_size),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "implementation": implementation,
    }


def _window(value: Any) -> Any:
    """FlashAttention-4 leaves a side unbounded with None."""
    sides = _NO_WINDOW if value is None else arguments.static("window_size", value)
    return tuple(-1 if side is None else side for side in sides) if isinstance(sides, tuple) else sides


def _num_splits(value: Any) -> int | None:
    if type(value := arguments.scalar("num_splits", value)) is not int:
        raise TypeError(f"num_splits is {value!r}; it must be an int")
    if value < 0:
        raise ValueError(f"num_splits is {value}; it must be at least 1, or 0 to choose")
    return value or None


def _table(shapes: Shapes, block_table: Any, cache_batch_idx: Any) -> AnyArray:
    """The page table. Each row of an unpaged cache is one long page."""
    if block_table is not None:
        return shapes.integers("block_table", block_table, "batch", "max_blocks")
    if cache_batch_idx is not None:
        return shapes.integers("cache_batch_idx", cache_batch_idx, "batch")[:, None]
    if shapes["cache_batch"] < shapes["batch"]:
        raise ValueError(
            f"k_cache has {shapes['cache_batch']} rows and q has {shapes['batch']} sequences; "
            "without block_table or cache_batch_idx it needs a row for each"
        )
    return np.arange(shapes["batch"], dtype=np.int32)[:, None]


def _ends(shapes: Shapes, cache_seqlens: Any) -> AnyArray:
    ends = arguments.int32("cache_seqlens", cache_seqlens)
    if ends.ndim == 0:
        return ends + np.zeros(shapes["batch"], np.int32)
    return shapes.integers("cache_seqlens", ends, "batch")
