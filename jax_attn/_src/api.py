"""The public functions: check the arguments, normalise them, and hand them on."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from jax_attn._src import append, dispatch, observers
from jax_attn._src.call import Call
from jax_attn._src.checks import arguments, arrays, host_metadata, spellings
from jax_attn._src.checks.arguments import AnyArray
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams
from jax_attn._src.core.transforms import on_host
from jax_attn._src.dispatch import Implementation
from jax_attn._src.merge_states import merge

type Integers = AnyArray | Sequence[Any]
type Reals = AnyArray | Sequence[Any] | float


def paged_attention(
    q: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    scale: float | AnyArray | None = None,
    causal: bool = True,
    window_size: tuple[int | AnyArray, int | AnyArray] = (-1, -1),
    attention_chunk: int | None = None,
    key_range: Integers | None = None,
    tree_mask: AnyArray | Sequence[Any] | None = None,
    softcap: float | None = None,
    alibi_slopes: Reals | None = None,
    sinks: Reals | None = None,
    k_scale: Reals | None = None,
    v_scale: Reals | None = None,
    layer: int | AnyArray | None = None,
    layout: str = "NHD",
    v_head_dim: int | None = None,
    page_starts: Integers | None = None,
    q_offsets: Integers | None = None,
    out_dtype: DTypeLike | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    share_prefixes: bool = False,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Attends each query to the cached keys and values of its sequence.

    Arrays, `scale`, `layer` and the sides of `window_size` may be traced; the other options are static.

    Args:
        q: [total_q, q_heads, head_dim], the sequences packed end to end.
        k_cache: [pages, page_size, kv_heads, head_dim] in the default layout, in q's dtype or FP8.
        v_cache: Like `k_cache` but for its last axis, or None if `k_cache` holds V too.
        page_table: int [batch, max_pages], each sequence's pages in order.
        kv_lens: int [batch], the tokens in the cache, the query tokens included.
        cu_q_lens: int [batch + 1], where each sequence's queries start. None is one query a sequence.
        scale: Multiplies the scores. None is `head_dim ** -0.5`.
        causal: Query i of n sits at position `kv_len - n + i` and sees no later key.
        window_size: It sees keys up to (left, right) away from that position. -1 is unbounded.
        attention_chunk: It sees only keys whose `position // attention_chunk` is its own.
        key_range: int [total_q, 2]. It sees only keys at positions from the first to before the second.
        tree_mask: bool [total_q, n]. Whether it sees its sequence's j-th new token: itself and its ancestors.
            Its position is then the cached prefix's length plus its depth.
        softcap: A scaled score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: [q_heads] or [batch, q_heads]. Adds `-slope * |position - key|`, after the cap.
        sinks: [q_heads], one more logit in the denominator and in the LSE.
        k_scale: A scalar or [kv_heads]. A real key is the stored one times this.
        v_scale: The same for values. For a latent pool, None is `k_scale`.
        layer: The caches have a leading axis of layers, and this is the one to read.
        layout: The order of the caches' axes: "NHD", "HND", "HPND" or "NH2D".
        v_head_dim: With `v_cache` None, V is this many of K's first channels: MLA's latent pool.
        page_starts: int [batch]. `page_table` is then flat, and a sequence's pages begin at this index.
        q_offsets: int [batch], the first query's position, in place of `kv_len - n`.
        out_dtype: None is q's. Take float32 for parts that will be merged.
        num_splits: The KV splits of each query in the kernels, on average. None chooses.
        batch_invariant: A sequence's bits do not depend on the rest of the batch. Keys are then never split.
        share_prefixes: In decode, neighbours whose table rows begin with the same pages read those once.
        return_lse: Also return the natural log of the softmax's denominator.
        implementation: "xla", "pallas", "interpret" or a `Pallas`. None takes Pallas where it can.

    Returns:
        The output, [total_q, q_heads, V's head_dim]; with `return_lse`, also the float32 LSE of each head.
        A query that sees no key gives 0 and -inf. Invalid metadata on the device gives NaN.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype or option, or invalid metadata on the host.
        NotImplementedError: If Pallas was asked for and cannot serve the call.
    """
    options = {name: value for name, value in locals().items() if name in _DEFAULTS}
    metadata = page_table, kv_lens, cu_q_lens
    return _attend(q, (k_cache, v_cache), None, metadata, **spellings.respelt(**options))


_DEFAULTS = dict(paged_attention.__kwdefaults__ or {})


def append_kv(
    k_cache: AnyArray,
    v_cache: AnyArray | None,
    k_new: AnyArray,
    v_new: AnyArray | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    k_scale: Reals | None = None,
    v_scale: Reals | None = None,
    layer: int | AnyArray | None = None,
    layout: str = "NHD",
    v_head_dim: int | None = None,
    page_starts: Integers | None = None,
    implementation: Implementation = None,
) -> tuple[Array, Any]:
    """Writes the last tokens of each sequence into its pages, and returns the two caches.

    `k_new` and `v_new` are [total_q, kv_heads, head_dim]. They are divided by their scales and cast to the
    caches' dtype, saturating if that is FP8. The other arguments are those of the `paged_attention` call
    which follows, so `kv_lens` already counts the new tokens.
    With `v_head_dim`, `v_cache` and `v_new` are None, and so is the second cache returned.
    Under `jit` with the caches donated, the write is in place. Every `implementation` uses an XLA scatter.
    """
    scalars = spellings.respelt(k_scale=k_scale, v_scale=v_scale, layer=layer, v_head_dim=v_head_dim)
    k_scale, v_scale, layer, v_head_dim = scalars.values()
    cache = arrays.cache(k_cache, v_cache, layer, layout, v_head_dim)
    new = arrays.new_tokens(k_new, v_new, cache)
    dispatch.parse(implementation)
    given = arrays.given_metadata(page_table, kv_lens, cu_q_lens, page_starts)
    meta = arrays.metadata(given, cache, Mask(0, 0), "k_new", k_new.shape[0])
    new = append.as_stored(new, ScoreParams(**_scales(k_scale, v_scale, cache)), dtype=cache.dtype)
    return _pair(append.append(cache, new, meta).arrays)


def append_and_attend(
    q: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray | None,
    k_new: AnyArray,
    v_new: AnyArray | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """`append_kv` and then `paged_attention`, whose options it takes. Decode does both in one kernel.

    In decode, no sequence may see a slot that another one appends to in the same call.

    Returns:
        `(out, k_cache, v_cache)`, or with `return_lse`, `(out, lse, k_cache, v_cache)`.
    """
    for name in options.keys() - _DEFAULTS.keys():
        raise TypeError(f"append_and_attend() got an unexpected keyword argument {name!r}")
    options = spellings.respelt(**_DEFAULTS | options)
    return _attend(q, (k_cache, v_cache), (k_new, v_new), (page_table, kv_lens, cu_q_lens), **options)


def merge_states(
    outs: AnyArray | Sequence[AnyArray], lses: AnyArray | Sequence[AnyArray]
) -> tuple[Array, Array]:
    """Joins the results of attention over disjoint sets of keys.

    Takes [parts, total_q, heads, head_dim] outputs and their [parts, total_q, heads] natural-log LSEs.
    Returns the output in the dtype of `outs`, and the float32 LSE. A part whose LSE is -inf has no effect.
    """
    outs, lses = arguments.parts(outs, lses)
    out, lse = merge(outs, lses)
    return out.astype(outs.dtype), lse


def check_metadata(
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    num_pages: int,
    page_size: int,
    window_size: tuple[int | AnyArray, int | AnyArray] = (-1, -1),
    attention_chunk: int | None = None,
    key_range: Integers | None = None,
    tree_mask: AnyArray | Sequence[Any] | None = None,
    page_starts: Integers | None = None,
) -> None:
    """Raises ValueError, naming the sequence and the cause, if the metadata is invalid for such a pool.

    Copies device arrays to the host, so call it outside `jit`.
    """
    given = arrays.given_metadata(page_table, kv_lens, cu_q_lens, page_starts)
    options = spellings.respelt(
        num_pages=num_pages, page_size=page_size, window_size=window_size, attention_chunk=attention_chunk
    )
    mask = arguments.mask(False, options["window_size"], options["attention_chunk"])
    row_masks = arrays.row_masks(key_range, tree_mask, len(given[1].kv_len) if cu_q_lens is None else None)
    check = functools.partial(
        host_metadata.check,
        num_pages=arguments.positive("num_pages", options["num_pages"]),
        page_size=arguments.positive("page_size", options["page_size"]),
        total_q=next((len(rows) for rows in row_masks if rows is not None), None),
    )
    refusal = "check_metadata got traced metadata; it needs the values, so call it outside jit"
    on_host(lambda values: check(*values), (*given, mask, *row_masks), refusal)


def _attend(
    q: AnyArray,
    caches: tuple[Any, Any],
    new: tuple[Any, ...] | None,
    metadata: tuple[Any, Any, Any],
    *,
    scale: Any,
    causal: Any,
    window_size: Any,
    attention_chunk: Any,
    key_range: Any,
    tree_mask: Any,
    v_head_dim: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    k_scale: Any,
    v_scale: Any,
    layer: Any,
    layout: Any,
    page_starts: Any,
    q_offsets: Any,
    out_dtype: Any,
    num_splits: Any,
    batch_invariant: Any,
    share_prefixes: Any,
    return_lse: Any,
    implementation: Any,
) -> Any:
    options = {name: value for name, value in locals().items() if name in _DEFAULTS}
    cache = arrays.cache(*caches, layer, layout, v_head_dim)
    arrays.queries(q, cache)
    total_q, q_heads, head_dim = q.shape
    static_scale, traced_scale = arguments.scale(scale, head_dim)
    mask = arguments.mask(causal, window_size, attention_chunk)
    given = arrays.given_metadata(*metadata, page_starts, q_offsets)
    if alibi_slopes is not None:
        shapes = [(q_heads,), (len(given[1].kv_len), q_heads)]
        alibi_slopes = arguments.reals("alibi_slopes", alibi_slopes, shapes)
        alibi_slopes = alibi_slopes if alibi_slopes.ndim == 2 else alibi_slopes[None]
    params = ScoreParams(
        scale=traced_scale,
        slopes=alibi_slopes if given[1].kv_len.size else None,
        sinks=None if sinks is None else arguments.reals("sinks", sinks, [(q_heads,)]),
        **_scales(k_scale, v_scale, cache),
    )
    if new is not None:
        new = arrays.new_tokens(new[0], new[1], cache, rows=total_q)
        # The check below may then pass over the pages that are appended to.
        if q_offsets is not None or key_range is not None or mask.traced:
            arrays.metadata(arrays.given_metadata(*metadata, page_starts), cache, Mask(0, 0), "q", total_q)
    call = Call(
        q,
        cache,
        new,
        arrays.metadata(given, cache, mask, "q", total_q, key_range=key_range, tree_mask=tree_mask),
        params,
        static_scale,
        mask,
        arguments.softcap(softcap),
        out_dtype=q.dtype if out_dtype is None else arguments.dtype("out_dtype", out_dtype),
        with_lse=arguments.flag("return_lse", return_lse),
        num_splits=None if num_splits is None else arguments.positive("num_splits", num_splits),
        batch_invariant=arguments.flag("batch_invariant", batch_invariant),
        share_prefixes=arguments.flag("share_prefixes", share_prefixes),
    )
    out, lse, appended = dispatch.attend(call, implementation)
    names = "q", "k_cache", "v_cache", "page_table", "kv_lens", "cu_q_lens", "out", "lse"
    values = q, *(_pair(appended) if appended else caches), *metadata, out, lse
    observers.notify(dict(zip(names, values, strict=True)) | options)
    results = (out, lse) if call.with_lse else (out,)
    if appended:
        return *results, *_pair(appended)
    return results if call.with_lse else out


def _scales(k_scale: Any, v_scale: Any, cache: Cache) -> dict[str, AnyArray]:
    scales = {"k_scale": k_scale, "v_scale": k_scale if cache.latent and v_scale is None else v_scale}
    shapes = [(), (cache.kv_heads,)]
    return {name: arguments.reals(name, x, shapes).reshape(-1) for name, x in scales.items() if x is not None}


def _pair(pools: tuple[Array, ...]) -> tuple[Array, Any]:
    return pools[0], pools[1] if len(pools) > 1 else None
