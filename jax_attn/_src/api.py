"""The public functions: check the arguments, normalise them, and hand them on."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._src import append, dispatch, observers
from jax_attn._src.call import Call
from jax_attn._src.checks import arguments, arrays, host_metadata, packed, scales
from jax_attn._src.checks.arguments import AnyArray
from jax_attn._src.core.kv_format import FP8, Quantized
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Unpaged
from jax_attn._src.core.transforms import on_host
from jax_attn._src.merge_states import merge_from_any_library
from jax_attn._src.options import (
    AppendOptions,
    Integers,
    MetadataOptions,
    Options,
    PackedOptions,
    with_options,
)

type AnyPool = AnyArray | Quantized
# A pool comes back in the type that it came in, None included, so no caller should have to test for that.
type SamePool = Array | Any


@overload
def paged_attention(
    q: AnyArray,
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Array: ...
@overload
def paged_attention(
    q: AnyArray,
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...
@overload
def paged_attention(
    q: AnyArray,
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    return_lse: bool,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]: ...
@with_options
def paged_attention(
    q: AnyArray,
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]:
    """Attends each query to the cached keys and values of its sequence.

    Query i of a sequence's n sits at position `kv_len - n + i`. It sees a key only if `causal`,
    `window_size`, `attention_chunk`, `key_range`, `tree_mask` and `topk_indices` all allow it. No mask is
    stored for the cached keys, and the kernels do not read a key that no query of a tile sees.

    Arrays, `scale`, `layer` and the sides of `window_size` may be traced. The other options are static.
    Other libraries' spellings work too: 1 and 0 for True and False, a list or an array of one element for a
    scalar, and 0 for None in `attention_chunk`, `softcap` and `num_splits`.

    A sequence's capacity, `total_q`, the table's size and the magnitude of `q_offsets` are limited to 2^29.
    A pool may pass 2^31 elements. `kv_heads` and `head_dim` must be at least 1, and any other axis may be
    empty.

    Args:
        q: [total_q, q_heads, head_dim], the sequences packed end to end. `q_heads` is a multiple of
            `kv_heads`. FP8 queries need a plain pool of their dtype. Hopper's prefill then multiplies in
            FP8, which rounds the softmax's weights to e4m3.
        k_cache: [pages, page_size, kv_heads, head_dim] in the default layout: in q's dtype, in FP8, or
            `Quantized`.
        v_cache: Like `k_cache`, but its last axis may be narrower or wider. None if `k_cache` holds V too.
        page_table: int [batch, max_pages], each sequence's pages in order.
        kv_lens: int [batch], the tokens in the cache, the query tokens included.
        cu_q_lens: int [batch + 1], where each sequence's queries start. None is one query a sequence.
        return_lse: Also return the LSE: the natural log of the softmax's denominator.
        scale: Multiplies the scores. None is `head_dim ** -0.5`.
        causal: A query sees no key after its position.
        window_size: It sees keys up to (left, right) away from its position, inclusive. -1 or None is
            unbounded, for one side or for both. The pair may be an array.
        attention_chunk: It sees only keys whose `position // attention_chunk` is its own.
        key_range: int [total_q, 2]. It sees only keys at `first <= position < end`. Any integers will do.
        tree_mask: bool [total_q, n]. Column j says whether it sees its sequence's j-th new token: itself and
            its ancestors. Columns after its own are ignored. Its position is then the cached prefix's
            length plus its depth, and the window, the chunk, the range and ALiBi go by that.
        topk_indices: int [total_q, k] or [total_q, kv_heads, k]. It sees only these blocks of its own
            sequence, given in any order, and no other key or table entry is read. An entry that is negative
            or past the length selects nothing, and one given twice counts twice.
        topk_block_size: Block b is the keys from `b * size` to before `(b + 1) * size`.
        softcap: A scaled score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: [q_heads] or [batch, q_heads]. Adds `-slope * abs(position - key)`, after the cap.
        sinks: [q_heads], one more logit in the denominator and in the LSE.
        k_scale: A scalar or [kv_heads], finite and above 0. A real key is the stored one times this.
            One that is not traced is read on the host, to check it.
        v_scale: The same for values. For a latent pool, None is `k_scale`.
        q_scale: The same for queries, with one value for all the query heads of a KV head.
        layer: The caches have a leading axis of layers, and this is the one to read.
        layout: The order of the caches' axes. "NHD" is [pages, page_size, kv_heads, head_dim], "HND" is
            [pages, kv_heads, page_size, head_dim], and "HPND" is [kv_heads, pages, page_size, head_dim].
            "NH2D" is [pages, page_size, kv_heads, 2, head_dim], K and then V, with `v_cache` None.
        v_head_dim: With `v_cache` None, V is this many of K's first channels: MLA's latent pool. Decode
            then reads each token once for both products. Not with "NH2D".
        page_starts: int [batch]. `page_table` is then flat, and a sequence's pages begin at this index.
        q_offsets: int [batch], the first query's position, in place of `kv_len - n`. It may lie outside
            the cache.
        out_dtype: bfloat16, float16 or float32. None is q's, or bfloat16 for FP8 queries. Take float32
            for parts that will be merged.
        num_splits: Into how many parts the kernels cut a query's keys, on average. Prefill cuts a whole
            call into at most about 1,024, which bounds its scratch memory. None balances the SMs.
            XLA ignores it.
        batch_invariant: A token's bits depend on neither the rest of the batch, the table's width nor its
            pages' places. They are the same in decode, in prefill, in any chunk of it and in
            `varlen_attention`. Keys are split at fixed positions, whatever `num_splits` says.
        share_prefixes: In decode, neighbouring sequences whose table rows begin with the same 64 tokens or
            more read those pages once. Under a window they must start at the same key. It changes only
            speed and rounding. It is ignored by XLA, by the interpreter, and with `key_range`,
            `topk_indices` or `batch_invariant`.
        implementation: "xla", "pallas", "interpret" or a `Pallas`. None takes the kernels where they can
            serve the call, and XLA elsewhere. On a GPU it then warns once, with the reason.

    Returns:
        The output, [total_q, q_heads, V's head_dim]. With `return_lse`, also the float32 LSE,
        [total_q, q_heads].

        A query that sees no key gives 0 and -inf, with sinks too. That is so for a `kv_len` of 0, for more
        causal queries than keys, and for a row past `cu_q_lens[-1]`.

        Invalid metadata on the device gives NaN. One sequence's output is NaN for a visible page id outside
        the pool, a length below 0 or past the table, a negative `page_starts`, `q_offsets` past its limit,
        more queries than `tree_mask` has columns, or a traced side of the window below -1. The nodes of a
        tree always count as visible. Under `topk_indices`, a bad page id spoils only the queries and KV heads
        that select it. All output is NaN if `layer` is out of range, or if `cu_q_lens` does
        not start at 0, decreases or passes `total_q`.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype or option, or invalid metadata on the host.
        NotImplementedError: If Pallas was asked for and cannot serve the call.
    """
    out, *rest = _attend(q, (k_cache, v_cache), None, (page_table, kv_lens, cu_q_lens), return_lse, options)
    return (out, *rest) if rest else out


@overload
def varlen_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray | None,
    cu_q_lens: Integers,
    cu_kv_lens: Integers | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PackedOptions],
) -> Array: ...
@overload
def varlen_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray | None,
    cu_q_lens: Integers,
    cu_kv_lens: Integers | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[PackedOptions],
) -> tuple[Array, Array]: ...
@overload
def varlen_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray | None,
    cu_q_lens: Integers,
    cu_kv_lens: Integers | None = None,
    *,
    return_lse: bool,
    **options: Unpack[PackedOptions],
) -> Array | tuple[Array, Array]: ...
@with_options
def varlen_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray | None,
    cu_q_lens: Integers,
    cu_kv_lens: Integers | None = None,
    *,
    return_lse: bool = False,
    **options: Unpack[PackedOptions],
) -> Array | tuple[Array, Array]:
    """Attention over sequences that are packed end to end, without pages, as in training.

    K and V are read as they lie. The options, the results and the edge cases are `paged_attention`'s.

    Args:
        q: [total_q, q_heads, head_dim].
        k: [total_kv, kv_heads, head_dim]. Rows past the last sequence are padding, and may hold anything.
        v: Like `k`, but its last axis may differ. None with `v_head_dim`.
        cu_q_lens: int [batch + 1], where each sequence's queries start.
        cu_kv_lens: Likewise for its keys. None is `cu_q_lens`. On the device, bounds that do not start at 0,
            that decrease or that pass `total_kv` make every sequence's output NaN.
    """
    pools = packed.as_pools(q, k, v, latent=options["v_head_dim"] is not None)
    starts, kv_lens = packed.starts_and_lengths(cu_q_lens, cu_kv_lens, len(k))
    paged = Options(**options, page_starts=starts, layer=None, layout="NHD", share_prefixes=False)
    out, *rest = _attend(q, pools, None, (Unpaged(len(k)), kv_lens, cu_q_lens), return_lse, paged)
    return (out, *rest) if rest else out


@with_options
def append_kv(
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    k_new: AnyArray,
    v_new: AnyArray | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    **options: Unpack[AppendOptions],
) -> tuple[SamePool, SamePool]:
    """Writes the last tokens of each sequence into its pages, and returns `(k_cache, v_cache)`.

    `k_new` and `v_new` are [total_q, kv_heads, head_dim]. The other arguments are those of the
    `paged_attention` call that follows, so `kv_lens` already counts the new tokens. With `v_head_dim`,
    `v_new` is None. A `v_cache` that is None going in is None coming out.

    Tokens are divided by their scales and cast to the caches' dtype. In FP8 a finite value saturates, and a
    non-finite one stays non-finite. A traced scale that is 0 or not finite gives non-finite results.
    A `Quantized` pool gets the tokens' own scales too, and nothing saturates.

    A token whose position is negative, or whose row is past `cu_q_lens[-1]`, is padding and is not written.
    Nor is one that invalid metadata on the device leaves without a place. Nothing is written if `layer` or
    `cu_q_lens` is invalid. Two tokens that go to one slot leave its content unspecified.

    With `implementation` "pallas" or a `Pallas`, one kernel writes K and V. It needs a pool of 16 bits or FP8
    and a head_dim that is a multiple of 8, and otherwise raises NotImplementedError. None, "xla" and the
    interpreter use an XLA scatter, which gives the same bits.

    Under `jit` with the caches donated, the write is in place. For an FP8 pool on a CPU, XLA still makes one
    quick pass over the pool, or in a large pool one for each 524,288 tokens' worth of pages.
    """
    cache = arrays.cache(k_cache, v_cache, options["layer"], options["layout"], options["v_head_dim"])
    new = arrays.new_tokens(k_new, v_new, cache)
    given = arrays.given_metadata(page_table, kv_lens, cu_q_lens, options["page_starts"])
    meta = arrays.metadata(given, cache, Mask(0, 0), "k_new", k_new.shape[0])
    params = scales.checked(options["k_scale"], options["v_scale"], cache)
    if not dispatch.asks_for_compiled_kernels(options["implementation"]):
        stored = append.as_stored(new, scales.as_divisors(params), formats=cache.formats)
        return _pair(append.append(cache, stored, meta).arrays)
    # As a call without query heads, the append gets attention's rules for `vmap` and its checks.
    q = np.zeros((len(k_new), 0, cache.head_dim), np.float32)
    call = Call(
        q,
        cache,
        new,
        meta,
        params,
        scale=1.0,
        mask=Mask(0, 0),
        softcap=None,
        out_dtype=q.dtype,
        with_lse=False,
        num_splits=None,
        batch_invariant=False,
    )
    return _pair(dispatch.attend(call, options["implementation"])[2])


@overload
def append_and_attend(
    q: AnyArray,
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    k_new: AnyArray,
    v_new: AnyArray | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> tuple[Array, SamePool, SamePool]: ...
@overload
def append_and_attend(
    q: AnyArray,
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    k_new: AnyArray,
    v_new: AnyArray | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Array, Array, SamePool, SamePool]: ...
@overload
def append_and_attend(
    q: AnyArray,
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    k_new: AnyArray,
    v_new: AnyArray | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    return_lse: bool,
    **options: Unpack[Options],
) -> tuple[Array, SamePool, SamePool] | tuple[Array, Array, SamePool, SamePool]: ...
@with_options
def append_and_attend(
    q: AnyArray,
    k_cache: AnyPool,
    v_cache: AnyPool | None,
    k_new: AnyArray,
    v_new: AnyArray | None,
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> tuple[Array, SamePool, SamePool] | tuple[Array, Array, SamePool, SamePool]:
    """Gives the bits of `append_kv` and then `paged_attention`, whose options it takes.

    The decode kernel does both in one launch.

    Returns:
        `(out, k_cache, v_cache)`, or with `return_lse`, `(out, lse, k_cache, v_cache)`.
    """
    metadata = page_table, kv_lens, cu_q_lens
    return _attend(q, (k_cache, v_cache), (k_new, v_new), metadata, return_lse, options)


def merge_states(
    outs: AnyArray | Sequence[AnyArray], lses: AnyArray | Sequence[AnyArray]
) -> tuple[Array, Array]:
    """Joins the results of attention over disjoint sets of keys, in float32.

    A part that saw no key has no effect, whatever its output holds. Its LSE is -inf from this library, and
    +inf from flash-attn 2 and FlashMLA. An LSE of NaN gives NaN.

    Args:
        outs: [parts, total_q, heads, head_dim], or a list of the parts.
        lses: Their natural-log LSEs, [parts, total_q, heads], or a list of them.

    Returns:
        The output in the dtype of `outs`, and the float32 LSE.
    """
    return merge_from_any_library(*arguments.parts(outs, lses))


@with_options
def check_metadata(
    page_table: Integers,
    kv_lens: Integers,
    cu_q_lens: Integers | None = None,
    *,
    num_pages: int,
    page_size: int,
    **options: Unpack[MetadataOptions],
) -> None:
    """Raises ValueError, naming the sequence and the cause, if the metadata is invalid for such a pool.

    The other arguments are `paged_attention`'s, and queries count as not causal.
    It copies device arrays to the host, so call it outside `jit`.
    """
    given = arrays.given_metadata(page_table, kv_lens, cu_q_lens, options["page_starts"])
    mask = arguments.mask(False, options["window_size"], options["attention_chunk"])
    total_q = len(given[1].kv_len) if cu_q_lens is None else None
    row_masks = arrays.row_masks(options["key_range"], options["tree_mask"], total_q)
    total_q = next((len(rows) for rows in row_masks if rows is not None), total_q)
    topk, topk_block = arrays.selection(options["topk_indices"], options["topk_block_size"], total_q, None)
    check = functools.partial(
        host_metadata.check,
        topk_block=topk_block,
        num_pages=arguments.positive("num_pages", num_pages),
        page_size=arguments.positive("page_size", page_size),
        total_q=total_q if topk is None else len(topk),
    )
    refusal = "check_metadata got traced metadata; it needs the values, so call it outside jit"
    on_host(lambda values: check(*values), (*given, mask, *row_masks, topk), refusal)


def _attend(
    q: AnyArray,
    caches: tuple[Any, Any],
    new: tuple[Any, ...] | None,
    metadata: tuple[Any, Any, Any],
    return_lse: bool,
    options: Options,
) -> tuple[Any, ...]:
    """The output, then the LSE if it is wanted, then the two caches if there was an append."""
    call = _checked_call(q, caches, new, metadata, return_lse, options)
    out, lse, appended = dispatch.attend(call, options["implementation"])
    names = "q", "k_cache", "v_cache", "page_table", "kv_lens", "cu_q_lens", "return_lse", "out", "lse"
    values = q, *(_pair(appended) if appended else caches), *metadata, return_lse, out, lse
    observers.notify({**dict(zip(names, values, strict=True)), **options})
    results = (out, lse) if call.with_lse else (out,)
    return (*results, *_pair(appended)) if appended else results


def _checked_call(
    q: AnyArray,
    caches: tuple[Any, Any],
    new: tuple[Any, ...] | None,
    metadata: tuple[Any, Any, Any],
    return_lse: bool,
    options: Options,
) -> Call:
    cache = arrays.cache(*caches, options["layer"], options["layout"], options["v_head_dim"])
    arrays.queries(q, cache)
    total_q, q_heads, head_dim = q.shape
    static_scale, traced_scale = arguments.scale(options["scale"], head_dim)
    mask = arguments.mask(options["causal"], options["window_size"], options["attention_chunk"])
    page_starts, key_range, tree_mask = options["page_starts"], options["key_range"], options["tree_mask"]
    given = arrays.given_metadata(*metadata, page_starts, options["q_offsets"])
    slopes, sinks = options["alibi_slopes"], options["sinks"]
    if slopes is not None:
        slopes = arguments.reals("alibi_slopes", slopes, [(q_heads,), (len(given[1].kv_len), q_heads)])
        slopes = slopes if slopes.ndim == 2 else slopes[None]
    params = dataclasses.replace(
        scales.checked(options["k_scale"], options["v_scale"], cache, options["q_scale"]),
        scale=traced_scale,
        slopes=slopes if given[1].kv_len.size else None,
        sinks=None if sinks is None else arguments.reals("sinks", sinks, [(q_heads,)]),
    )
    topk = options["topk_indices"], options["topk_block_size"]
    if new is not None:
        new = arrays.new_tokens(new[0], new[1], cache, rows=total_q)
        # The check below may then pass over the pages that are appended to.
        if mask.traced or any(x is not None for x in (options["q_offsets"], key_range, topk[0])):
            arrays.metadata(arrays.given_metadata(*metadata, page_starts), cache, Mask(0, 0), "q", total_q)
    out_dtype, num_splits = options["out_dtype"], options["num_splits"]
    usual_dtype = np.dtype(jnp.bfloat16) if q.dtype in FP8 else q.dtype
    return Call(
        q,
        cache,
        new,
        arrays.metadata(
            given, cache, mask, "q", total_q, key_range=key_range, tree_mask=tree_mask, topk=topk
        ),
        params,
        static_scale,
        mask,
        arguments.softcap(options["softcap"]),
        out_dtype=usual_dtype if out_dtype is None else arguments.dtype("out_dtype", out_dtype),
        with_lse=arguments.flag("return_lse", return_lse),
        num_splits=None if num_splits is None else arguments.positive("num_splits", num_splits),
        batch_invariant=arguments.flag("batch_invariant", options["batch_invariant"]),
        share_prefixes=arguments.flag("share_prefixes", options["share_prefixes"]),
    )


def _pair(pools: tuple[Any, ...]) -> tuple[SamePool, SamePool]:
    return pools[0], pools[1] if len(pools) > 1 else None
