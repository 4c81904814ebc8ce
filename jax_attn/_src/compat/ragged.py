"""The calls of the TPU's ragged paged attention kernels: JAX's own, and the third version in two stacks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn
from jax_attn._src.compat import arguments, custom_masks
from jax_attn._src.compat.arguments import AnyArray, Implementation, Integers, Shapes

type BlockSizes = tuple[int, int, int, int] | None

# Added to a score, anything up to this leaves the key a weight of exactly 0.
HIDES = -1e9
_NAMES = {"softcap": "soft_cap", "page_table": "page_indices", "sinks": "attention_sink"}


def ragged_paged_attention(
    q: AnyArray,
    kv_pages: AnyArray,
    kv_lens: Integers,
    page_indices: Integers,
    cu_q_lens: Integers,
    num_seqs: Integers,
    *,
    sm_scale: float | AnyArray = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    k_scale: float | AnyArray | None = None,
    v_scale: float | AnyArray | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
    implementation: Implementation = None,
) -> Array:
    """`jax.experimental.pallas.ops.tpu.ragged_paged_attention`. docs/stacks.md lists what differs.

    `kv_pages` is [pages, page_size, 2 * kv_heads, head_dim], with K in the even heads and V in the odd.
    Metadata past the first `num_seqs` sequences may hold anything, and rows of `q` past theirs give 0.
    The same holds in the stacks' versions for the last entry of `distribution`. `sm_scale` may be traced.
    """
    shapes = Shapes()
    shapes.floats("q", q, "total_q", "q_heads", "head_dim")
    shapes.floats("kv_pages", kv_pages, "num_pages", "page_size", "2 * kv_heads", "head_dim")
    kv_lens = shapes.integers("kv_lens", kv_lens, "batch")
    page_indices = shapes.integers("page_indices", page_indices, "batch", "pages_per_seq")
    cu_q_lens = _cut(shapes.offsets("cu_q_lens", cu_q_lens), "num_seqs", num_seqs, entries=1)
    options = _options(sm_scale, sliding_window, soft_cap, mask_value, k_scale, v_scale, implementation)
    pool = _pairs("kv_pages", kv_pages, q.shape[2])
    with arguments.known_as(k_cache="kv_pages", **_NAMES):
        return jax_attn.paged_attention(q, pool, None, page_indices, kv_lens, cu_q_lens, **options)


def sglang_jax_ragged_paged_attention(
    queries: AnyArray,
    keys: AnyArray,
    values: AnyArray,
    kv_cache_fused: AnyArray,
    kv_lens: Integers,
    page_indices: Integers,
    cu_q_lens: Integers,
    cu_kv_lens: Integers,
    distribution: Integers,
    custom_mask: AnyArray | None,
    attention_sink: float | AnyArray | None = None,
    *,
    causal: int = 1,
    sm_scale: float | AnyArray = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    q_scale: float | None = None,
    k_scale: float | AnyArray | None = None,
    v_scale: float | AnyArray | None = None,
    xai_temperature_len: float | None = None,
    softmax_dtype: Any = None,
    chunk_prefill_size: int | None = None,
    d_block_sizes: BlockSizes = None,
    p_block_sizes: BlockSizes = None,
    m_block_sizes: BlockSizes = None,
    vmem_limit_bytes: int | None = None,
    out_dtype: Any = None,
    skip_kv_mask: bool = False,
    disable_semaphore_checks: bool = True,
    debug_mode: bool = False,
    mask_aligned_to_cu_kv: bool = False,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """sglang-jax's `ragged_paged_attention_v3`. Appends, attends, and returns the output and the pool.

    With `causal=0`, `custom_mask` must show each sequence its whole prefix and a tree of its new tokens, no
    more of them than `sliding_window`. Any other mask gives NaN for that sequence. A mask takes temporaries
    of `total_q ** 2` elements. docs/stacks.md lists what else differs.
    """
    _refuse(q_scale=q_scale, xai_temperature_len=xai_temperature_len, debug_mode=debug_mode or None)
    if softmax_dtype is not None and jnp.dtype(softmax_dtype) != jnp.float32:
        raise NotImplementedError(f"softmax_dtype is {jnp.dtype(softmax_dtype)}; the softmax is in float32")
    shapes, tokens = Shapes(), (queries, keys, values)
    kv_lens, cu_q_lens = _step(shapes, tokens, kv_lens, cu_q_lens, distribution)
    shapes.floats("kv_cache_fused", kv_cache_fused, *_PACKED)
    cu_kv_lens = shapes.offsets("cu_kv_lens", cu_kv_lens)
    options = _options(sm_scale, sliding_window, soft_cap, mask_value, k_scale, v_scale, implementation)
    options |= {"causal": arguments.flag("causal", causal), "sinks": attention_sink, "out_dtype": out_dtype}
    options["page_starts"] = -(-cu_kv_lens[:-1] // shapes["page_size"])
    if custom_mask is not None and not options["causal"]:
        aligned = arguments.flag("mask_aligned_to_cu_kv", mask_aligned_to_cu_kv)
        widths = cu_kv_lens[1:] - cu_kv_lens[:-1] if aligned else kv_lens
        left, _ = options.pop("window_size")
        kv_lens, masks = custom_masks.as_trees(custom_mask, widths, kv_lens, cu_q_lens, len(queries), left)
        options |= masks
    metadata = shapes.integers("page_indices", page_indices, "entries"), kv_lens, cu_q_lens
    return _fused("kv_cache_fused", kv_cache_fused, shapes["width"], tokens, metadata, options)


def tpu_inference_ragged_paged_attention(
    queries: AnyArray,
    keys: AnyArray,
    values: AnyArray,
    kv_cache: AnyArray,
    kv_lens: Integers,
    page_indices: Integers,
    cu_q_lens: Integers,
    distribution: Integers,
    *,
    use_causal_mask: bool = True,
    update_kv_cache: bool = True,
    skip_kv_mask: bool = False,
    sm_scale: float | AnyArray = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    out_dtype: Any = None,
    mask_value: float | None = None,
    q_scale: float | None = None,
    k_scale: float | AnyArray | None = None,
    v_scale: float | AnyArray | None = None,
    chunk_prefill_size: int | None = None,
    d_block_sizes: BlockSizes = None,
    p_block_sizes: BlockSizes = None,
    m_block_sizes: BlockSizes = None,
    vmem_limit_bytes: int | None = None,
    debug_mode: bool = False,
    disable_bounds_checks: bool = True,
    disable_semaphore_checks: bool = True,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """tpu-inference's `ragged_paged_attention`, version 3. Returns the output and the pool.

    With `update_kv_cache=False` the pool already holds the step's tokens, and `keys` and `values` are unused.
    tpu-inference passes its `attention_chunk_size` as `sliding_window`; for true chunks, `paged_attention`
    has `attention_chunk`. docs/stacks.md lists what differs.
    """
    _refuse(q_scale=q_scale, debug_mode=debug_mode or None)
    shapes, tokens = Shapes(), (queries, keys, values)
    kv_lens, cu_q_lens = _step(shapes, tokens, kv_lens, cu_q_lens, distribution)
    shapes.floats("kv_cache", kv_cache, *_PACKED)
    options = _options(sm_scale, sliding_window, soft_cap, mask_value, k_scale, v_scale, implementation)
    options |= {"causal": arguments.flag("use_causal_mask", use_causal_mask), "out_dtype": out_dtype}
    metadata = _rows(shapes, page_indices), kv_lens, cu_q_lens
    append = arguments.flag("update_kv_cache", update_kv_cache)
    return _fused("kv_cache", kv_cache, shapes["width"], tokens, metadata, options, append=append)


def tpu_inference_ragged_paged_attention_hd64(
    queries: AnyArray,
    keys: AnyArray,
    values: AnyArray,
    kv_cache: AnyArray,
    kv_lens: Integers,
    page_indices: Integers,
    cu_q_lens: Integers,
    distribution: Integers,
    attention_sink: AnyArray | None = None,
    *,
    sm_scale: float | AnyArray = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    q_scale: float | None = None,
    k_scale: float | AnyArray | None = None,
    v_scale: float | AnyArray | None = None,
    chunk_prefill_size: int | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
    debug_mode: bool = False,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """tpu-inference's `ragged_paged_attention_hd64`, whose pool has K beside V in 128 channels."""
    _refuse(q_scale=q_scale, debug_mode=debug_mode or None)
    shapes, tokens = Shapes(), (queries, keys, values)
    kv_lens, cu_q_lens = _step(shapes, tokens, kv_lens, cu_q_lens, distribution)
    shapes.floats("kv_cache", kv_cache, *_PACKED)
    if (sizes := (shapes["head_dim"], shapes["width"])) != (64, 128):
        raise ValueError(f"the last axes of queries and kv_cache are {sizes}; they must be (64, 128)")
    options = _options(sm_scale, sliding_window, soft_cap, mask_value, k_scale, v_scale, implementation)
    metadata = _rows(shapes, page_indices), kv_lens, cu_q_lens
    return _fused("kv_cache", kv_cache, 64, tokens, metadata, options | {"sinks": attention_sink})


_PACKED = "num_pages", "page_size", "heads / packing", "packing", "width"


def _refuse(**given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise NotImplementedError(f"{name} is {value}; it changes the answer, and jax_attn lacks it")


def _options(
    sm_scale: Any,
    sliding_window: Any,
    soft_cap: Any,
    mask_value: Any,
    k_scale: Any,
    v_scale: Any,
    implementation: Implementation,
) -> dict[str, Any]:
    """What all the kernels take, in `paged_attention`'s terms."""
    if mask_value is not None and not arguments.scalar("mask_value", mask_value) <= HIDES:
        raise NotImplementedError(
            f"mask_value is {mask_value}; a masked key has no weight here, so it must be {HIDES:g} or less"
        )
    window = arguments.scalar("sliding_window", sliding_window)
    if window is not None and not (isinstance(window, int) and window > 0):
        raise ValueError(f"sliding_window is {window!r}; it must be None or a positive integer")
    return {
        "layout": "NH2D",
        "scale": sm_scale,
        "window_size": (-1 if window is None else window - 1, -1),
        "softcap": soft_cap,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "implementation": implementation,
    }


def _cut(cu_q_lens: AnyArray, name: str, counts: Any, *, entries: int) -> AnyArray:
    """Leaves no query to the sequences past the last of `counts`. The library then ignores their metadata."""
    counts, batch = arguments.int32(name, counts), len(cu_q_lens) - 1
    if counts.size != entries:
        raise ValueError(f"{name} has shape {counts.shape}; it must be ({entries},)")
    num_seqs = counts.reshape(-1)[-1]
    valid = (num_seqs >= 0) & (num_seqs <= batch)
    if not isinstance(counts, jax.Array) and not valid:
        raise ValueError(f"{name} counts {num_seqs} sequences, and kv_lens has room for {batch}")
    xp: Any = jnp if isinstance(cu_q_lens, jax.Array) or isinstance(counts, jax.Array) else np
    entry = xp.clip(xp.arange(batch + 1, dtype=np.int32), 0, xp.maximum(num_seqs, 0))
    return xp.where(valid, xp.asarray(cu_q_lens)[entry], -1)


def _step(
    shapes: Shapes, tokens: tuple[Any, ...], kv_lens: Any, cu_q_lens: Any, distribution: Any
) -> tuple[AnyArray, AnyArray]:
    heads = {"queries": "q_heads", "keys": "kv_heads", "values": "kv_heads"}
    for (name, axis), x in zip(heads.items(), tokens, strict=True):
        shapes.floats(name, x, "total_q", axis, "head_dim")
    kv_lens = shapes.integers("kv_lens", kv_lens, "batch")
    return kv_lens, _cut(shapes.offsets("cu_q_lens", cu_q_lens), "distribution", distribution, entries=3)


def _rows(shapes: Shapes, page_indices: Any) -> AnyArray:
    flat, batch = shapes.integers("page_indices", page_indices, "entries"), shapes["batch"]
    width = flat.size // max(batch, 1)
    if width * batch != flat.size:
        raise ValueError(f"page_indices has {flat.size} entries; each of {batch} sequences needs as many")
    return flat.reshape(batch, width)


def _pairs(name: str, pool: AnyArray, width: int) -> AnyArray:
    """The pool in the layout "NH2D", which is the order that it has in memory."""
    pairs, rest = divmod(int(np.prod(pool.shape[2:])), 2 * max(width, 1))
    if rest:
        raise ValueError(f"{name} has shape {pool.shape}; it must hold a V for each K")
    return pool.reshape(*pool.shape[:2], pairs, 2, width)


def _fused(
    name: str,
    packed: AnyArray,
    width: int,
    tokens: tuple[Any, ...],
    metadata: tuple[Any, Any, Any],
    options: dict[str, Any],
    *,
    append: bool = True,
) -> tuple[Array, Array]:
    """The pool has spare heads and channels to fill the TPU's tiles, so the tokens are padded to match."""
    pool = _pairs(name, packed, width)
    (_, q_heads, head_dim), kv_heads = tokens[0].shape, tokens[1].shape[1]
    if not kv_heads or q_heads % kv_heads:
        raise ValueError(f"queries has {q_heads} heads; that must be a multiple of the {kv_heads} of keys")
    if (spare := pool.shape[2] - kv_heads) < 0 or width < head_dim:
        raise ValueError(f"{name} has shape {packed.shape}, too small for keys of shape {tokens[1].shape}")
    scaled = options["k_scale"] is not None or options["v_scale"] is not None
    for own, x in zip(("keys", "values"), tokens[1:], strict=True):
        if append and scaled and x.dtype != packed.dtype:
            raise TypeError(
                f"{own} has dtype {x.dtype}; with k_scale or v_scale it is stored as it comes, so divide it "
                f"by its scale and cast it to {name}'s {packed.dtype}"
            )
    q, k, v = (
        jnp.pad(x, ((0, 0), (0, spare * x.shape[1] // kv_heads), (0, width - head_dim))) for x in tokens
    )
    if (sinks := options.get("sinks")) is not None:
        if (sinks := jnp.asarray(sinks, jnp.float32)).shape not in ((), (q_heads,)):
            raise ValueError(f"attention_sink has shape {sinks.shape}; it must be () or ({q_heads},)")
        options["sinks"] = jnp.pad(jnp.broadcast_to(sinks, q_heads), (0, q.shape[1] - q_heads))
    with arguments.known_as(q="queries", k_new="keys", v_new="values", k_cache=name, **_NAMES):
        if append and not scaled:
            out, pool, _ = jax_attn.append_and_attend(q, pool, None, k, v, *metadata, **options)
        else:
            if append:  # The tokens come quantised, so the append must not divide them by the scales.
                starts = options.get("page_starts")
                pool, _ = jax_attn.append_kv(pool, None, k, v, *metadata, layout="NH2D", page_starts=starts)
            out = jax_attn.paged_attention(q, pool, None, *metadata, **options)
    return out[:, :q_heads, :head_dim], jnp.reshape(pool, packed.shape)
