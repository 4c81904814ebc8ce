"""The pass rule for gradients: each vector of dq, dk and dv, and each of dsinks, is judged alone.

A flash backward recomputes the weights p from the LSE, and rounds p and ds = p * (dp - D) to 16 bits for the
tensor cores, where dp = d_out . v and D = d_out . out - d_lse. Each gradient is a sum of such terms, whose
errors are independent. D comes from the rounded output, and its error is common to a row.
docs/parity.md states the rule.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from parity._src import rule
from torch_ref import backward, reference
from torch_ref.backward import Cotangents, Gradients
from torch_ref.reference import Block, Call


@dataclasses.dataclass(frozen=True)
class Worst:
    """The vector of one gradient that used the largest share of its allowance. A share above 1 fails."""

    share: float
    index: tuple[int, ...]  # In the array, without its channels.


type Verdicts = dict[str, Worst]  # By the gradient's name.


@dataclasses.dataclass(frozen=True)
class Expectation:
    """The float64 gradients of one call, and the error allowed around them."""

    gradients: Gradients
    allowances: Gradients  # Without the axis of channels. Zero where no query reaches.

    def shares(self, got: Gradients) -> dict[str, Tensor]:
        """Of those that were given. A gradient that is undefined uses none of its allowance."""
        shares = {}
        for name, x, want, allowance in zip(got._fields, got, self.gradients, self.allowances, strict=True):
            if x is None:
                continue
            if want is None or allowance is None:
                raise ValueError(f"{name} is given, and the call has no such gradient")
            error = rule.error_of(x, want).masked_fill(want.isnan(), 0)
            shares[name] = rule.share_of(error if name == "dsinks" else error.norm(dim=-1), allowance)
        return shares

    def judge(self, got: Gradients) -> Verdicts:
        return {name: worst_of(share) for name, share in self.shares(got).items() if share.numel()}


def worst_of(share: Tensor) -> Worst:
    return Worst(float(share.max()), tuple(map(int, np.unravel_index(int(share.argmax()), share.shape))))


def expect(call: Call, cotangents: Cotangents, blocks: Iterable[Block] | None = None) -> Expectation:
    """With `blocks`, only their rows add to the gradients."""
    total, variances = backward.zeros(call), backward.zeros(call, width=2)
    (eps, tiny), eta = rule.precision(call), 0.0
    # The variances are those of the real values. `add` multiplies by a fixed scale, and they need its square.
    fixed = {
        name: x**2 for name in ("q_scale", "k_scale", "v_scale") if (x := getattr(call, name)) is not None
    }
    squared = dataclasses.replace(call, **fixed)
    for block in backward.blocks(call) if blocks is None else blocks:
        backward.add(total, call, block, backward.of_block(block, cotangents))
        terms = _Terms.of(call, clean := block.without_garbage(), cotangents)
        backward.add(variances, squared, block, terms.variances(clean, tiny))
        eta = max(eta, float(terms.eta.max()))

    def allowance(name: str, gradient: Tensor | None, sums: Tensor | None) -> Tensor | None:
        if gradient is None or sums is None:
            return None
        vectors = gradient[:, None] if name == "dsinks" else gradient
        variance, lost = sums.unbind(-1)
        own = (eps + eta) * vectors.norm(dim=-1)
        underflow = torch.where(variance > 0, tiny * math.sqrt(vectors.shape[-1]), 0)
        return (own.square() + variance).sqrt() + lost + underflow

    return Expectation(total, Gradients(*map(allowance, total._fields, total, variances)))


def _slope(block: Block) -> Tensor:
    """The softcap's derivative at each score."""
    with torch.enable_grad():
        products = block.products().detach().requires_grad_()
        return torch.autograd.grad(block.capped(products).sum(), products)[0]


@dataclasses.dataclass(frozen=True)
class _Terms:
    """What the backward sums, and the error allowed to each: [kv_heads, queries, group, keys or 1]."""

    p: Tensor
    p_error: Tensor
    ds: Tensor
    ds_error: Tensor  # Its own.
    ds_by_row: Tensor  # What D's error does to it.
    sink_error: Tensor
    eta: Tensor
    d_out: Tensor  # [kv_heads, queries, group, channels]

    @classmethod
    def of(cls, call: Call, block: Block, cotangents: Cotangents) -> "_Terms":
        def grouped(x: Tensor) -> Tensor:
            return reference.by_kv_head(x if x.ndim == 3 else x[..., None], len(block.k))

        p, out, lse = block.attend()
        eta = grouped(torch.where(lse.isfinite(), rule.float32_error(block, lse), 0))
        out, d_out, d_lse = map(grouped, (out, *cotangents.of(block.rows)))
        eps, delta = rule.precision(call)[0], rule.score_error(call, block)
        relative = eps + eta if delta is None else eps + eta + delta

        dp = torch.einsum("hqgd,hkd->hqgk", d_out, block.v)
        dp_terms = torch.einsum("hqgd,hkd->hqgk", d_out.square(), block.v.square())
        row_sum = (d_out * out).sum(-1, keepdim=True) - d_lse
        # From rounding the output, and the weights that made it. It is one number, so it gets twice the room.
        rounded = (eps + eta) * (d_out * out).norm(dim=-1, keepdim=True)
        row_error = 2 * torch.hypot(rounded, (relative * p * dp).norm(dim=-1, keepdim=True))

        slope = _slope(block) if block.softcap else 1.0
        size = p * ((dp - row_sum).square() + dp_terms).sqrt()
        logit = -math.inf if block.sinks is None else block.sinks
        sink = grouped(torch.where(lse.isfinite(), (logit - lse).exp(), 0))
        sink_error = sink * torch.hypot(row_error, (eta + (p * relative).sum(-1, keepdim=True)) * row_sum)
        # The softcap's slope is a difference from 1, so its error is not relative.
        ds_error = (relative * slope + eta * bool(block.softcap)) * size
        ds = p * (dp - row_sum) * slope
        return cls(p, relative * p, ds, ds_error, p * slope * row_error, sink_error, eta, d_out)

    def variances(self, block: Block, tiny: float) -> Gradients:
        """For each vector, the sum of its terms' squared errors, and the size of the terms that underflow."""
        q, k = reference.by_kv_head(block.q, len(block.k)), block.k
        seen, scale = (block.times > 0)[:, :, None], abs(block.scale)
        tiny_ds = tiny * max(1.0, scale)  # A kernel may round ds with or without the scale.

        def sums(term: Tensor, error: Tensor, floor: float, norms: Tensor, equation: str) -> Tensor:
            parts: Iterator[Tensor] = (
                torch.einsum(equation, x, norms**power)
                for x, power in (((error + floor * seen).square(), 2), (term.abs() * (term.abs() < floor), 1))
            )
            return torch.stack(list(parts), -1)

        ds, ds_error, by_row = (scale * x for x in (self.ds, self.ds_error, self.ds_by_row))
        dq = sums(ds, ds_error, tiny_ds, k.norm(dim=-1), "hqgk,hk->hqg")
        dq[..., 0] += torch.einsum("hqgk,hkd->hqgd", by_row, k).square().sum(-1)
        dk = sums(ds, torch.hypot(ds_error, by_row), tiny_ds, q.norm(dim=-1), "hqgk,hqg->hk")
        dv = sums(self.p, self.p_error, tiny, self.d_out.norm(dim=-1), "hqgk,hqg->hk")
        dsinks = reference.by_query(self.sink_error).square().sum(0)
        return Gradients(reference.by_query(dq), dk, dv, torch.cat([dsinks, 0 * dsinks], -1))
