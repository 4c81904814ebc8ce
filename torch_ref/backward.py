"""The gradients of attention, by autograd in float64."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ref import pool, reference
from torch_ref.reference import Block, Call
from torch_ref.scaled import Pool

MAX_SCORES = 2**22  # Autograd keeps about ten arrays of this size.


class Gradients(NamedTuple):
    """Each has the shape of its argument. It is None where that is absent, or is a quantised pool."""

    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    dsinks: Tensor | None = None


class Cotangents(NamedTuple):
    d_out: Tensor  # [total_q, q_heads, v_head_dim]
    d_lse: Tensor | None = None  # [total_q, q_heads]

    def of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        d_out = self.d_out[rows].double()
        return d_out, torch.zeros_like(d_out[..., 0]) if self.d_lse is None else self.d_lse[rows].double()


def paged_attention_gradients(
    d_out: Tensor,
    q: Tensor,
    k_cache: Pool,
    v_cache: Pool | None,
    *metadata: Tensor | None,
    d_lse: Tensor | None = None,
    **options: Any,
) -> Gradients:
    """The gradients of `sum(d_out * out) + sum(d_lse * lse)`, with `paged_attention`'s other arguments.

    They are NaN wherever invalid metadata, or a non-finite value that a query sees, leaves them undefined.
    """
    return gradients(reference.call_of(q, k_cache, v_cache, *metadata, **options), Cotangents(d_out, d_lse))


def varlen_attention_gradients(
    d_out: Tensor,
    q: Tensor,
    k: Pool,
    v: Pool | None,
    cu_q_lens: Tensor,
    cu_kv_lens: Tensor | None = None,
    **options: Any,
) -> Gradients:
    """As `paged_attention_gradients`, with `varlen_attention`'s arguments."""
    arguments, starts = reference.as_pages(k, v, cu_q_lens, cu_kv_lens)
    dq, dk, dv, dsinks = paged_attention_gradients(d_out, q, *arguments, page_starts=starts, **options)
    return Gradients(dq, None if dk is None else dk[:, 0], None if dv is None else dv[:, 0], dsinks)


def gradients(call: Call, cotangents: Cotangents) -> Gradients:
    total = zeros(call)
    for block in blocks(call):
        add(total, call, block, of_block(block, cotangents))
    return total


def blocks(call: Call, only: Tensor | None = None) -> Iterator[Block]:
    return reference.blocks(call, torch.float64, only, MAX_SCORES)


def zeros(call: Call, width: int | None = None) -> Gradients:
    """With `width`, each head's vector is replaced by so many numbers, and so is each sink."""

    def like(x: Tensor | None) -> Tensor | None:
        return None if x is None else x.new_zeros(*x.shape[:-1], width or x.shape[-1], dtype=torch.float64)

    dk, dv = (None, None) if call.is_quantised else map(like, (call.k_cache, call.v_cache))
    sinks = call.sinks[:, None] if width and call.sinks is not None else call.sinks
    return Gradients(like(call.q), dk, dv, like(sinks))


def of_block(block: Block, cotangents: Cotangents) -> Gradients:
    """With respect to the block's own q, k, v and sinks."""
    d_out, d_lse = cotangents.of(block.rows)
    names = ["q", "k", "v"] + ["sinks"] * (block.sinks is not None)
    clean = block.without_garbage()
    leaves = {name: getattr(clean, name).detach().double() for name in names}
    with torch.enable_grad():
        _, out, lse = dataclasses.replace(
            block, **{n: x.requires_grad_() for n, x in leaves.items()}
        ).attend()
        dq, dk, dv, *dsinks = torch.autograd.grad((out, lse), list(leaves.values()), (d_out, d_lse))

    sees = block.times > 0  # [kv_heads, queries, keys]
    bad_key = ~(block.k.isfinite().all(-1) & block.v.isfinite().all(-1))
    bad_q = ~block.q.isfinite().all(-1).unflatten(1, (len(block.k), -1)).all(-1).T
    spoiled = (sees & (bad_key[:, None] | bad_q[..., None])).any(-1)  # [kv_heads, queries]
    rows = spoiled.T.repeat_interleave(dq.shape[1] // len(block.k), 1)
    dq[rows] = dk[(sees & spoiled[..., None]).any(1)] = dv[(sees & spoiled[..., None]).any(1)] = math.nan
    return Gradients(dq, dk, dv, dsinks[0].masked_fill(rows.any(0), math.nan) if dsinks else None)


def add(total: Gradients, call: Call, block: Block, part: Gradients) -> None:
    """Adds a block's gradients to the call's, in place. A slot that several blocks read gets their sum."""
    assert total.dq is not None and part.dq is not None
    total.dq[block.rows] = call.real_q(part.dq, torch.float64)
    if block.slots is None:  # Nothing says which slots invalid metadata stands for.
        for gradient in (x for x in total[1:] if x is not None):
            gradient.fill_(math.nan)
        return
    if total.dsinks is not None and part.dsinks is not None:
        total.dsinks.add_(part.dsinks)
    if total.dk is not None and part.dk is not None and part.dv is not None:
        width = call.v_head_dim and part.dv.shape[-1]
        views = pool.views(total.dk, total.dv, call.layout, call.layer, width) or ()
        for view, tokens, scale in zip(views, (part.dk, part.dv), call.pool_scales, strict=True):
            view.index_put_(
                block.slots, pool.real(tokens.transpose(0, 1), scale, view.dtype), accumulate=True
            )
