"""The pass rule: each (query, head) is judged alone against float64. docs/parity.md states it."""

import dataclasses
import math

import torch
from torch import Tensor

from parity._src.calls import Arguments
from parity._src.cases.case import APPEND_OPTIONS, Case, Inputs
from torch_ref import pool, reference

# With FP8 queries the weights are rounded to e4m3, after a gain of 2^8.
FP8_WEIGHTS_ERROR, FP8_WEIGHTS_UNDERFLOW = 2.0**-4, 2.0**-18
FP8_SUMS_ERROR = 2.0**-13  # Hopper's FP8 tensor cores cut each term of a sum to 14 bits of the largest.


@dataclasses.dataclass(frozen=True)
class Worst:
    """The (query, head) that used the largest share of its allowance. A share above 1 fails."""

    share: float
    row: int
    sequence: int | None  # None for a row past cu_q_lens[-1].
    head: int


@dataclasses.dataclass(frozen=True)
class Verdict:
    out: Worst
    lse: Worst | None  # None if no LSE was given.
    max_error: float
    # flash-attn's measure: the output's error over that of plain PyTorch in the same dtype, all rows pooled.
    # It decides nothing here, and is None where plain PyTorch is exact.
    max_error_ratio: float | None
    mean_error_ratio: float | None

    @property
    def share(self) -> float:
        return max(self.out.share, self.lse.share if self.lse else 0.0)

    @property
    def passed(self) -> bool:
        return self.share <= 1


@dataclasses.dataclass(frozen=True)
class Expectation:
    """The float64 answer to one call and the error allowed around it. It can judge many outputs."""

    out: Tensor  # [total_q, q_heads, head_dim]
    lse: Tensor  # [total_q, q_heads], like both allowances
    out_allowance: Tensor
    lse_allowance: Tensor
    plain_out: Tensor  # Plain PyTorch's answer in the inputs' dtype.
    cu_q_lens: Tensor | None

    def judge(self, out: Tensor, lse: Tensor | None = None) -> Verdict:
        error, plain_error = error_of(out, self.out), error_of(self.plain_out, self.out)
        return Verdict(
            out=self._worst(error.norm(dim=-1), self.out_allowance),
            lse=None if lse is None else self._worst(error_of(lse, self.lse), self.lse_allowance),
            max_error=float(error.max()),
            max_error_ratio=_ratio(error.max(), plain_error.max()),
            mean_error_ratio=_ratio(error.mean(), plain_error.mean()),
        )

    def _worst(self, error: Tensor, allowance: Tensor) -> Worst:
        share = share_of(error, allowance)
        row, head = divmod(int(share.argmax()), share.shape[1])
        return Worst(float(share[row, head]), row, self._sequence_of(row), head)

    def _sequence_of(self, row: int) -> int | None:
        if self.cu_q_lens is None:
            return row
        return int((self.cu_q_lens[1:] <= row).sum()) if row < self.cu_q_lens[-1] else None


def expect(case: Case, inputs: Inputs) -> Expectation:
    """Works out the answer for every row. If the step appends, this first does so to `inputs`, in place."""
    return expect_call(call_of(case, inputs))


def call_of(case: Case, inputs: Inputs) -> reference.Call:
    """The step's attention. If the step appends, this first does so to `inputs`, in place."""
    options: Arguments = {**case.options, **inputs.arrays}
    if inputs.k_new is not None:
        storage = {name: options[name] for name in APPEND_OPTIONS if name in options}
        k_cache, v_cache = inputs.pools
        reference.append_kv(k_cache, v_cache, inputs.k_new, inputs.v_new, *inputs.metadata, **storage)
    options["out_dtype"] = getattr(torch, case.out_dtype or case.real_dtype)
    return reference.call_of(inputs.q, *inputs.pools, *inputs.metadata, **options)


def expect_call(call: reference.Call, only: Tensor | None = None, *, plain: bool = True) -> Expectation:
    """With `only`, ascending rows of q, the expectation holds just those, and numbers them from 0.

    Without `plain`, `plain_out` stays zero. On a CPU, 16-bit products take longer than all the rest.
    """
    q = call.q if only is None else call.q[only]
    dtype = call.dtype
    shape = len(q), *call.out_shape[1:]
    plain_out, out = (
        q.new_zeros(shape, dtype=call.out_dtype or dtype),
        q.new_zeros(shape, dtype=torch.float64),
    )
    lse = out.new_full(q.shape[:2], -math.inf)
    out_allowance, lse_allowance = torch.zeros_like(lse), torch.zeros_like(lse)
    for block in reference.blocks(call, torch.float64, only):
        rows = block.rows if only is None else torch.searchsorted(only, block.rows)
        weights, out[rows], lse[rows] = block.attend()
        out_allowance[rows], lse_allowance[rows] = _allowances(call, block, weights, out[rows], lse[rows])
        if plain:
            narrow = dataclasses.replace(block, q=block.q.to(dtype), k=block.k.to(dtype), v=block.v.to(dtype))
            plain_out[rows] = narrow.attend()[1].to(plain_out.dtype)

    # A query that sees no key must give exactly 0 and -inf, and one with invalid metadata exactly NaN.
    exact = ~lse.isfinite()
    out_allowance[exact] = lse_allowance[exact] = 0
    return Expectation(out, lse, out_allowance, lse_allowance, plain_out, call.cu_q_lens)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike ==, this tells 0 from -0 and takes a NaN to equal itself."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(bits), b.view(bits))


def precision(call: reference.Call) -> tuple[float, float]:
    """The rule's `eps` and `tiny`."""
    dtypes = call.dtype, call.out_dtype or call.dtype
    return max(torch.finfo(dtype).eps for dtype in dtypes), 2.0**-24 if torch.float16 in dtypes else 2.0**-126


def float32_error(block: reference.Block, lse: Tensor) -> Tensor:
    """The rule's `eta`: [queries, q_heads]."""
    n = _per_q_head(block, block.times.sum(-1).double())
    max_k = _per_q_head(block, _visible_norms(block, block.k).amax(-1))
    return 2.0**-24 * n + 2.0**-20 * (1 + lse.abs() + abs(block.scale) * block.q.norm(dim=-1) * max_k)


def score_error(call: reference.Call, block: reference.Block) -> Tensor | None:
    """What the call's formats let a kernel add to each score: [kv_heads, queries, group, keys]."""
    if call.q.dtype not in pool.FP8 and call.k_cache_scales is None:
        return None
    q, k = reference.by_kv_head(block.q, len(block.k)) * block.scale, block.k.nan_to_num(0, 0, 0)
    if call.q.dtype in pool.FP8:
        # Terms of mixed signs lose at random. Those that make up a large score all lose in one direction.
        head_dim, sizes = q.shape[-1], q.norm(dim=-1, keepdim=True) * k.norm(dim=-1)[:, None, None]
        products = torch.einsum("hqgd,hkd->hqgk", q, k)
        return FP8_SUMS_ERROR * (math.sqrt(head_dim) * sizes + head_dim / 2 * products.abs())
    # Each real element of K is rounded by at most eps / 2, so this is 7 standard deviations or more.
    return 2 * torch.finfo(call.dtype).eps * torch.einsum("hqgd,hkd->hqgk", q.square(), k.square()).sqrt()


def _allowances(
    call: reference.Call, block: reference.Block, p: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor]:
    """The error allowed to the output and to the LSE, each [queries, q_heads]."""

    def weighted_sum(weights: Tensor, per_key: Tensor) -> Tensor:
        return reference.by_query(torch.einsum("hqgk,hk->hqg", weights, per_key))

    out, v_norm = out.nan_to_num(0, 0, 0), block.finite_v.norm(dim=-1)
    sum_v = _per_q_head(block, _visible_norms(block, block.finite_v).sum(-1))
    max_p = reference.by_query(p.amax(-1))
    spread = weighted_sum(p.square(), v_norm.square())

    (eps, tiny), eta = precision(call), float32_error(block, lse)
    tiny_weight = tiny
    if call.q.dtype in pool.FP8:
        eps, tiny_weight = eps + FP8_WEIGHTS_ERROR, FP8_WEIGHTS_UNDERFLOW
    size = torch.maximum((out.square().sum(-1) + spread).sqrt(), weighted_sum(p, v_norm) / 64)
    on_out = (eps + eta) * size + tiny * math.sqrt(out.shape[-1]) + tiny_weight * max_p * sum_v
    on_lse = eps / 2 + eta
    if (delta := score_error(call, block)) is None:
        return on_out, on_lse

    o = reference.by_kv_head(out, len(block.k))
    to_v = torch.cdist(o.flatten(1, 2), block.finite_v).view_as(p)
    moved = (p * delta.expm1()).nan_to_num(0).clamp(max=2)  # A weight moves by 1 at most; the rest is room.
    on_out = on_out + reference.by_query((moved * to_v).norm(dim=-1))
    if call.k_cache_scales is not None:  # V is rounded as K is.
        on_out = on_out + torch.finfo(call.dtype).eps / 2 * spread.sqrt()
    return on_out, on_lse + reference.by_query((p * delta).sum(-1))


def _visible_norms(block: reference.Block, tokens: Tensor) -> Tensor:
    return torch.where(block.times > 0, tokens.norm(dim=-1)[:, None], 0)  # [kv_heads, queries, keys]


def _per_q_head(block: reference.Block, x: Tensor) -> Tensor:
    """[kv_heads, queries] -> [queries, q_heads]"""
    return x.T.repeat_interleave(block.q.shape[1] // len(block.k), dim=1)


def error_of(got: Tensor, want: Tensor) -> Tensor:
    """|got - want|, where a NaN or an infinity is infinitely wrong unless it is the answer."""
    if got.shape != want.shape:
        raise ValueError(f"the result has shape {tuple(got.shape)} and needs {tuple(want.shape)}")
    error = (got.double() - want).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return error.masked_fill((got == want) | (got.isnan() & want.isnan()), 0)


def share_of(error: Tensor, allowance: Tensor) -> Tensor:
    return torch.where(error == 0, 0, error / allowance).nan_to_num(nan=math.inf, posinf=math.inf)


def _ratio(error: Tensor, plain_error: Tensor) -> float | None:
    return float(error / plain_error) if plain_error > 0 else None
