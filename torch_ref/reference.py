"""Paged attention and append, written to be checked by eye."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_ref import pool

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
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # [q_heads] or [batch, q_heads]
    sinks: Tensor | None = None  # [q_heads]
    k_scale: float | Tensor | None = None  # scalar or [kv_heads]
    v_scale: float | Tensor | None = None
    layer: int | Tensor | None = None
    layout: str = "NHD"
    v_head_dim: int | None = None
    page_starts: Tensor | None = None  # [batch]
    q_offsets: Tensor | None = None  # [batch]
    out_dtype: torch.dtype | None = None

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
        if self.tree_mask is None and self.key_range is None and not self.attention_chunk:
            return key
        seen, step = torch.zeros_like(key, dtype=torch.bool), max(1, MAX_SCORES // max(1, len(key)))
        for some in zip(rows.split(step), token.split(step), strict=True):
            seen |= self.mask(*some, first, key)[0].any(0)
        return key[seen]


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    page_table: Tensor,
    kv_lens: Tensor,
    cu_q_lens: Tensor | None = None,
    *,
    return_lse: bool = False,
    **options: Any,  # The keywords of `Call`.
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends as `jax_attn.paged_attention` does, with every step in q's dtype.

    Pass `q.double()` for a float64 answer; the caches can stay as they are. Invalid metadata gives NaN.
    """
    call = Call(q, k_cache, v_cache, page_table, kv_lens, cu_q_lens, **options)
    out = q.new_zeros(call.out_shape, dtype=call.out_dtype)
    lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    for block in blocks(call, q.dtype):
        _, block_out, block_lse = block.attend()
        out[block.rows], lse[block.rows] = block_out.to(out.dtype), block_lse.to(lse.dtype)
    return (out, lse) if return_lse else out


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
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
) -> tuple[Tensor, Tensor | None]:
    """Writes each sequence's last tokens in place, drops those with no valid slot, and returns the caches."""
    if (v_new is None) != (v_head_dim is not None):
        raise ValueError("v_new must be None with v_head_dim, and only then")
    pools = pool.views(k_cache, v_cache, layout, layer, v_head_dim)
    sequences = query_rows(cu_q_lens, len(k_new))
    if pools is None or sequences is None:
        return k_cache, v_cache
    pages, page_size = pools[0].shape[:2]
    tables = pool.table_rows(page_table, page_starts)
    for rows, table, kv_len in zip(sequences, tables, kv_lens.tolist(), strict=True):
        row = torch.arange(rows.start, rows.stop, device=k_cache.device)
        position = row - rows.stop + kv_len
        in_table = (position >= 0) & (position < len(table) * page_size)
        row, position = row[in_table], position[in_table]
        page = table[position // page_size].long()
        in_pool = (page >= 0) & (page < pages)
        row, page, slot = row[in_pool], page[in_pool], position[in_pool] % page_size
        for cache, new, scale in zip(pools, (k_new, v_new), (k_scale, v_scale), strict=True):
            if new is not None:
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

    @property
    def finite_v(self) -> Tensor:
        return self.v.nan_to_num(0, 0, 0)

    def attend(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the weights [kv_heads, queries, group, keys], and the output and LSE of these rows."""
        kv_heads, keys, _ = self.k.shape
        hidden = ~self.visible[:, None]
        scores = torch.einsum("qhgd,hkd->hqgk", self.q.unflatten(1, (kv_heads, -1)) * self.scale, self.k)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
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
                seen = self.visible.float() @ ((self.v == end) | self.v.isnan()).float()
                out = torch.where(seen[:, :, None] > 0, out + end, out)
        return weights, by_query(out), by_query(scores.logsumexp(-1))


def by_query(x: Tensor) -> Tensor:
    """[kv_heads, queries, group, ...] -> [queries, q_heads, ...]"""
    return x.transpose(0, 1).flatten(1, 2)


def blocks(call: Call, dtype: torch.dtype, only: Tensor | None = None) -> Iterator[Block]:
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
        if ((page < 0) | (page >= pages)).any():
            yield _invalid(call, rows, dtype)
            continue
        k, v = (
            pool.real(cache[page, slot], scale, dtype).transpose(0, 1).contiguous()
            for cache, scale in zip(pools, call.pool_scales, strict=True)
        )
        slopes = None if call.alibi_slopes is None else call.alibi_slopes.expand(len(tables), -1)[sequence]
        scoring = call.softmax_scale, call.softcap, slopes, call.sinks

        step = max(1, MAX_SCORES // (q.shape[1] * len(key)))
        for some in rows.split(step):
            visible, ahead = call.mask(some, some - span.start, first, key)
            yield Block(some, q[some].to(dtype), k, v, visible, ahead, *scoring)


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
    ahead = q.new_zeros((len(rows), 1))
    return Block(rows, q[rows].to(dtype), k, v, ahead == 0, ahead, 1.0)
