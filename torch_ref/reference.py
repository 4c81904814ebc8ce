"""Paged attention and append, written to be checked by eye."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from torch_ref import pool, scaled
from torch_ref.scaled import Pool

MAX_SCORES = 2**25  # Held at a time: 256 MiB in float64.
MAX_Q_OFFSET = 2**29


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `jax_attn.paged_attention` that decide its answer."""

    q: Tensor  # [total_q, q_heads, head_dim]
    k_cache: Tensor  # [pages, page_size, kv_heads, head_dim], or as `layout` and `layer` say
    v_cache: Tensor | None
    page_table: Tensor  # [batch, max_pages], or flat with page_starts
    kv_lens: Tensor  # [batch]
    cu_q_lens: Tensor | None = None  # [batch + 1]
    _: dataclasses.KW_ONLY
    scale: float | Tensor | None = None
    causal: bool = True
    window_size: tuple[int | Tensor, int | Tensor] | Tensor = (-1, -1)
    attention_chunk: int | None = None
    key_range: Tensor | None = None  # [total_q, 2]
    tree_mask: Tensor | None = None  # bool [total_q, n]
    topk_indices: Tensor | None = None  # [total_q, k] or [total_q, kv_heads, k]
    topk_block_size: int = 1
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # [q_heads] or [batch, q_heads]
    sinks: Tensor | None = None  # [q_heads]
    k_scale: float | Tensor | None = None  # scalar or [kv_heads]
    v_scale: float | Tensor | None = None
    q_scale: float | Tensor | None = None
    k_cache_scales: Tensor | None = None  # Those of a `Quantized` pool, whose values are k_cache.
    v_cache_scales: Tensor | None = None
    layer: int | Tensor | None = None
    layout: str = "NHD"
    v_head_dim: int | None = None
    page_starts: Tensor | None = None  # [batch]
    q_offsets: Tensor | None = None  # [batch]
    out_dtype: torch.dtype | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The one in which plain PyTorch computes, and the output's by default."""
        return torch.bfloat16 if self.q.dtype in pool.FP8 else self.q.dtype

    @property
    def is_quantised(self) -> bool:
        return self.k_cache_scales is not None or self.k_cache.itemsize == 1

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else float(self.scale)

    @property
    def reach(self) -> tuple[float, float]:
        """How far to its left and to its right a query sees."""
        left, right = (math.inf if side == -1 else int(side) for side in self.window_size)
        return left, 0 if self.causal else right

    @property
    def out_shape(self) -> tuple[int, int, int]:
        values = self.k_cache if self.v_cache is None else self.v_cache
        return len(self.q), self.q.shape[1], self.v_head_dim or values.shape[-1]

    @property
    def pools(self) -> tuple[Tensor, Tensor] | None:
        return pool.views(self.k_cache, self.v_cache, self.layout, self.layer, self.v_head_dim)

    @property
    def pool_scales(self) -> tuple[float | Tensor | None, float | Tensor | None]:
        return self.k_scale, self.k_scale if self.v_head_dim and self.v_scale is None else self.v_scale

    @property
    def group_scales(self) -> tuple[Tensor, Tensor] | None:
        """Those of a `Quantized` K and V, as `pools` has the values. A latent pool gives K's twice."""
        if self.k_cache_scales is None:
            return None
        v_scales = self.k_cache_scales if self.v_head_dim else self.v_cache_scales
        return pool.views(self.k_cache_scales, v_scales, self.layout, self.layer)

    def real_q(self, q: Tensor, dtype: torch.dtype) -> Tensor:
        """What some rows of q stand for."""
        if not isinstance(self.q_scale, Tensor):
            return pool.real(q, self.q_scale, dtype)
        return pool.real(q, self.q_scale.repeat_interleave(q.shape[1] // self.q_scale.numel()), dtype)

    def real_kv(self, page: Tensor, slot: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """What some slots stand for: K and V, each [slots, kv_heads, channels]."""
        pools = self.pools
        assert pools is not None
        k, v = (cache[page, slot] for cache in pools)
        if scales := self.group_scales:
            wide = torch.promote_types(dtype, torch.float32)
            k = k.to(wide) * scaled.per_channel(scales[0][page, slot], k.shape[-1])
            if self.v_head_dim:
                v = k[..., : self.v_head_dim]
            else:
                v = v.to(wide) * scaled.per_channel(scales[1][page, slot], v.shape[-1])
        k_scale, v_scale = self.pool_scales
        return pool.real(k, k_scale, dtype), pool.real(v, v_scale, dtype)

    def selections(self, rows: Tensor, key: Tensor) -> Tensor | None:
        """How often each query lists each key's block in its top-k: [kv_heads or 1, queries, keys]."""
        if self.topk_indices is None:
            return None
        listed = self.topk_indices[rows].long()
        listed = (listed[None] if listed.ndim == 2 else listed.transpose(0, 1)).sort().values.contiguous()
        block = (key // self.topk_block_size).expand(*listed.shape[:2], -1).contiguous()
        return torch.searchsorted(listed, block, right=True) - torch.searchsorted(listed, block)

    def mask(self, rows: Tensor, token: Tensor, first: int, key: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each query sees each key, and the key's position less the query's: [queries, keys] both.

        `token` numbers these rows within their sequence, whose first query sits at `first`.
        """
        position, key_position = first + token[:, None], key[None]
        visible = torch.ones(len(rows), len(key), dtype=torch.bool, device=key.device)
        if self.tree_mask is not None:  # Close each path up into a chain behind the cached prefix.
            node = torch.arange(self.tree_mask.shape[1], device=key.device)
            path = self.tree_mask[rows].bool() & (node <= token[:, None])
            in_chain = first + path.cumsum(1) - path.long()
            is_new = (key >= first) & (key < first + len(node))
            position, key_position = in_chain.gather(1, token[:, None]), key.repeat(len(rows), 1)
            key_position[:, is_new] = in_chain[:, key[is_new] - first]
            visible[:, key >= first] = False
            visible[:, is_new] = path[:, key[is_new] - first]
        (left, right), ahead = self.reach, key_position - position
        visible &= (key_position >= 0) & (-left <= ahead) & (ahead <= right)
        if self.attention_chunk:
            visible &= key_position // self.attention_chunk == position // self.attention_chunk
        if self.key_range is not None:
            visible &= (self.key_range[rows, :1] <= key_position) & (key_position < self.key_range[rows, 1:])
        return visible, ahead

    def seen_keys(self, rows: Tensor, token: Tensor, first: int, kv_len: int) -> Tensor:
        """The keys that at least one of these ascending rows sees."""
        left, right = self.reach
        lowest = first + (int(token[0]) if self.tree_mask is None else 0)
        start, stop = max(0, lowest - left), min(kv_len, first + int(token[-1]) + right + 1)
        key = torch.arange(int(start), int(max(start, stop)), device=rows.device)
        if all(x is None for x in (self.tree_mask, self.key_range, self.topk_indices, self.attention_chunk)):
            return key
        return key[self.seen_by_head(rows, token, first, key).any(0)]

    def seen_by_head(self, rows: Tensor, token: Tensor, first: int, key: Tensor) -> Tensor:
        """Whether at least one of these rows sees each key: bool [kv_heads or 1, keys]."""
        heads = 1 if self.topk_indices is None else math.prod(self.topk_indices.shape[1:-1])
        seen, step = key.new_zeros(heads, len(key), dtype=torch.bool), MAX_SCORES // max(1, heads * len(key))
        for some, tokens in zip(rows.split(max(1, step)), token.split(max(1, step)), strict=True):
            visible, times = self.mask(some, tokens, first, key)[0], self.selections(some, key)
            seen |= (visible if times is None else visible & (times > 0)).any(-2)
        return seen


def call_of(q: Tensor, k_cache: Pool, v_cache: Pool | None, *metadata: Any, **options: Any) -> Call:
    """From `paged_attention`'s arguments, with pools of any format."""
    k, k_scales = scaled.split(k_cache)
    v, v_scales = (None, None) if v_cache is None else scaled.split(v_cache)
    return Call(q, k, v, *metadata, k_cache_scales=k_scales, v_cache_scales=v_scales, **options)


def paged_attention(
    q: Tensor,
    k_cache: Pool,
    v_cache: Pool | None,
    page_table: Tensor,
    kv_lens: Tensor,
    cu_q_lens: Tensor | None = None,
    *,
    return_lse: bool = False,
    **options: Any,  # The keywords of `Call`.
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends as `jax_attn.paged_attention` does, with every step in q's dtype, or in bfloat16 for FP8.

    Pass `q.double()` for a float64 answer; the caches can stay as they are. Invalid metadata gives NaN.
    """
    call = call_of(q, k_cache, v_cache, page_table, kv_lens, cu_q_lens, **options)
    out = q.new_zeros(call.out_shape, dtype=call.out_dtype or call.dtype)
    lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.promote_types(call.dtype, torch.float32))
    for block in blocks(call, call.dtype):
        _, block_out, block_lse = block.attend()
        out[block.rows], lse[block.rows] = block_out.to(out.dtype), block_lse.to(lse.dtype)
    return (out, lse) if return_lse else out


def varlen_attention(
    q: Tensor, k: Pool, v: Pool | None, cu_q_lens: Tensor, cu_kv_lens: Tensor | None = None, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends as `jax_attn.varlen_attention` does. `k` and `v` are [total_kv, kv_heads, channels]."""
    arguments, starts = as_pages(k, v, cu_q_lens, cu_kv_lens)
    return paged_attention(q, *arguments, page_starts=starts, **options)


def as_pages(
    k: Pool, v: Pool | None, cu_q_lens: Tensor, cu_kv_lens: Tensor | None
) -> tuple[tuple[Any, ...], Tensor]:
    """Packed sequences as pages of one token: `paged_attention`'s arguments after q, and `page_starts`."""

    def paged(x: Pool) -> Pool:
        return x[:, None] if isinstance(x, Tensor) else scaled.Quantized(*(part[:, None] for part in x))

    bounds = cu_q_lens if cu_kv_lens is None else cu_kv_lens
    table = torch.arange(len(k if isinstance(k, Tensor) else k.values), device=bounds.device)
    return (paged(k), None if v is None else paged(v), table, bounds.diff(), cu_q_lens), bounds[:-1]


def append_kv[P: Pool](
    k_cache: P,
    v_cache: P | None,
    k_new: Tensor,  # [total_q, kv_heads, head_dim]
    v_new: Tensor | None,
    page_table: Tensor,
    kv_lens: Tensor,
    cu_q_lens: Tensor | None = None,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    layer: int | Tensor | None = None,
    layout: str = "NHD",
    v_head_dim: int | None = None,
    page_starts: Tensor | None = None,
) -> tuple[P, P | None]:
    """Writes each sequence's last tokens in place, drops those with no valid slot, and returns the caches."""
    if (v_new is None) != (v_head_dim is not None):
        raise ValueError("v_new must be None with v_head_dim, and only then")

    def views(part: int) -> tuple[Tensor, Tensor] | None:
        """Of the values, or of the scales. Nothing is written to a latent pool's V."""
        caches: tuple[Any, Any] = k_cache, v_cache
        k, v = (x[part] if isinstance(x, tuple) else x for x in caches)
        return pool.views(k, v, layout, layer, v_head_dim and 1)

    pools, scales = views(0), views(1) if isinstance(k_cache, tuple) else None
    sequences = query_rows(cu_q_lens, len(k_new))
    if pools is None or sequences is None:
        return k_cache, v_cache
    pages, page_size = pools[0].shape[:2]
    tables = pool.table_rows(page_table, page_starts)
    for rows, table, kv_len in zip(sequences, tables, kv_lens.tolist(), strict=True):
        row = torch.arange(rows.start, rows.stop, device=k_new.device)
        position = row - rows.stop + kv_len
        in_table = (position >= 0) & (position < len(table) * page_size)
        row, position = row[in_table], position[in_table]
        page = table[position // page_size].long()
        in_pool = (page >= 0) & (page < pages)
        row, page, slot = row[in_pool], page[in_pool], position[in_pool] % page_size
        for half, (cache, new, scale) in enumerate(
            zip(pools, (k_new, v_new), (k_scale, v_scale), strict=True)
        ):
            if new is None:
                continue
            if scales:
                tokens, groups = pool.stored(new[row], scale, torch.float32), scales[half].shape[-1]
                cache[page, slot], scales[half][page, slot] = scaled.quantized(tokens, cache.dtype, groups)
            elif scaled.is_packed(cache):
                cache[page, slot] = scaled.packed(pool.stored(new[row], scale, torch.float32))
            else:
                cache[page, slot] = pool.stored(new[row], scale, cache.dtype)
    return k_cache, v_cache


@dataclasses.dataclass(frozen=True)
class Block:
    """Some queries of one sequence, with the keys and values that the sequence can see."""

    rows: Tensor  # int [queries]; of the call's q
    q: Tensor  # [queries, q_heads, head_dim]
    k: Tensor  # [kv_heads, keys, head_dim]
    v: Tensor
    visible: Tensor  # bool [queries, keys]
    ahead: Tensor  # [queries, keys]; the key's position less the query's
    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None  # [q_heads]
    sinks: Tensor | None = None  # [q_heads]
    selections: Tensor | None = None  # [kv_heads or 1, queries, keys]; how often a top-k lists each key
    slots: tuple[Tensor, Tensor] | None = None  # The keys' pages and slots. None if the metadata is invalid.

    @property
    def times(self) -> Tensor:
        """How often each query counts each key: [kv_heads, queries, keys]. Only a top-k goes past 1."""
        times = self.visible if self.selections is None else self.visible * self.selections
        return times.expand(len(self.k), -1, -1)

    @property
    def finite_v(self) -> Tensor:
        return self.v.nan_to_num(0, 0, 0)

    def without_garbage(self) -> Self:
        """With 0 for all that is not finite. A hidden key's weight is 0, and 0 times NaN is NaN."""
        return dataclasses.replace(
            self, q=self.q.nan_to_num(0, 0, 0), k=self.k.nan_to_num(0, 0, 0), v=self.finite_v
        )

    def products(self) -> Tensor:
        """The scaled products of q and k: [kv_heads, queries, group, keys]."""
        return torch.einsum("qhgd,hkd->hqgk", self.q.unflatten(1, (len(self.k), -1)) * self.scale, self.k)

    def capped(self, products: Tensor) -> Tensor:
        return self.softcap * torch.tanh(products / self.softcap) if self.softcap else products

    def attend(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the weights [kv_heads, queries, group, keys], and the output and LSE of these rows."""
        kv_heads, keys, _ = self.k.shape
        times = self.visible[:, None] if self.selections is None else self.times[:, :, None]
        hidden, scores = times == 0, self.capped(self.products())
        if self.selections is not None:
            scores = scores + times.double().log().to(scores.dtype)
        if self.slopes is not None:
            slopes = self.slopes.double().reshape(kv_heads, 1, -1, 1)
            scores = scores - (slopes * self.ahead.abs()[:, None]).to(scores.dtype)
        scores = scores.masked_fill(hidden, -math.inf)
        if self.sinks is not None:  # One more key, with no value, for the queries that see any other.
            sinks = self.sinks.to(scores.dtype).reshape(kv_heads, 1, -1, 1)
            scores = torch.cat([scores, torch.where(hidden.all(-1, keepdim=True), -math.inf, sinks)], -1)
        weights = scores.softmax(-1)[..., :keys].masked_fill(hidden, 0)  # The softmax of no keys is NaN.
        out = torch.einsum("hqgk,hkd->hqgd", weights, self.finite_v)
        if not self.v.isfinite().all():  # A weight of 0 would not hide such a value.
            for end in math.inf, -math.inf:
                seen = self.times.float() @ ((self.v == end) | self.v.isnan()).float()
                out = torch.where(seen[:, :, None] > 0, out + end, out)
        return weights, by_query(out), by_query(scores.logsumexp(-1))


def by_query(x: Tensor) -> Tensor:
    """[kv_heads, queries, group, ...] -> [queries, q_heads, ...]"""
    return x.transpose(0, 1).flatten(1, 2)


def by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """The inverse of `by_query`."""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1)


def blocks(
    call: Call, dtype: torch.dtype, only: Tensor | None = None, max_scores: int | None = None
) -> Iterator[Block]:
    """Cuts a call, or `only` some of its rows in ascending order, into blocks of bounded size in `dtype`.

    Rows that are in no block see no key.
    """
    q, pools = call.q, call.pools
    wanted = torch.arange(len(q), device=q.device) if only is None else only
    sequences = query_rows(call.cu_q_lens, len(q))
    if pools is None or sequences is None:
        yield _invalid(call, wanted, dtype)
        return
    pages, page_size = pools[0].shape[:2]
    tables, kv_lens = pool.table_rows(call.page_table, call.page_starts), call.kv_lens.tolist()

    for sequence, (span, table, kv_len) in enumerate(zip(sequences, tables, kv_lens, strict=True)):
        rows = wanted[(span.start <= wanted) & (wanted < span.stop)]
        if len(rows) == 0:
            continue
        first = kv_len - len(span) if call.q_offsets is None else int(call.q_offsets[sequence])
        bad_mask = min(call.reach) < 0 or (call.tree_mask is not None and len(span) > call.tree_mask.shape[1])
        if not 0 <= kv_len <= len(table) * page_size or abs(first) > MAX_Q_OFFSET or bad_mask:
            yield _invalid(call, rows, dtype)
            continue
        key = call.seen_keys(rows, rows - span.start, first, kv_len)
        if len(key) == 0:
            continue
        page, slot = table[key // page_size].long(), key % page_size
        outside, page = (page < 0) | (page >= pages), page.clamp(0, pages - 1)
        if outside.any() and call.topk_indices is None:
            yield _invalid(call, rows, dtype)
            continue
        k, v = (x.transpose(0, 1).contiguous() for x in call.real_kv(page, slot, dtype))
        k[:, outside] = math.nan  # With a top-k, such a page spoils only the queries that select it.
        slopes = None if call.alibi_slopes is None else call.alibi_slopes.expand(len(tables), -1)[sequence]
        scoring = call.softmax_scale, call.softcap, slopes, call.sinks

        step = max(1, (max_scores or MAX_SCORES) // (q.shape[1] * len(key)))
        for some in rows.split(step):
            visible, ahead = call.mask(some, some - span.start, first, key)
            queries, selections = call.real_q(q[some], dtype), call.selections(some, key)
            yield Block(some, queries, k, v, visible, ahead, *scoring, selections, (page, slot))


def query_rows(cu_q_lens: Tensor | None, total_q: int) -> list[range] | None:
    """Each sequence's rows, or None if `cu_q_lens` is invalid."""
    edges = list(range(total_q + 1)) if cu_q_lens is None else cu_q_lens.tolist()
    if edges[0] != 0 or edges != sorted(edges) or edges[-1] > total_q:
        return None
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def _invalid(call: Call, rows: Tensor, dtype: torch.dtype) -> Block:
    """Shows the rows one key of NaN, which makes their output and LSE NaN."""
    q = call.q
    k, v = (q.new_full((1, 1, width), math.nan, dtype=dtype) for width in (q.shape[-1], call.out_shape[-1]))
    ahead = q.new_zeros((len(rows), 1), dtype=dtype)
    return Block(rows, q[rows].to(dtype), k, v, ahead == 0, ahead, 1.0)
