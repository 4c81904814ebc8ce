"""Tells whether an error is what holding scores or sums in 16 bits would cause.

That cannot be reproduced bit for bit. Instead, each way of rounding predicts a typical error for every
(query, head), and the errors must be of that size, all over the output, and point the way it predicts.
"""

import itertools

import torch
from torch import Tensor

from parity._src.diagnosis import judging
from parity._src.diagnosis.judging import Claim, Shares
from parity._src.diagnosis.rounded_pairs import Pairs, score_noise
from torch_ref import reference

TYPICAL = 0.21  # The root mean square of one rounding's relative error, in machine epsilons.
KEYS_PER_SUM = (torch.inf, 1024, 128, 16, 4, 1)  # How often a running sum is rounded; inf is only at a split.
WEIGHTS_AND_OUTPUT = ((1, 1), (0, 1), (0, 0))  # Whether each of them is rounded too.
PARTS = 16  # The running sum is measured at this many points.
MAX_SCORES = 2**24  # Past this, the worst row and a sample are looked at.
RMS_RANGE = (0.3, 2.5)  # Of the errors, in units of the prediction.
MAX_OVER_RMS = 6.0
LSE_MAX = 10.0  # In units of the prediction.


def explains(claim: Claim, shares: Shares) -> bool:
    if not shares.either.isfinite().all():  # As it is where any error meets no allowance.
        return False
    count = max(8, MAX_SCORES // (claim.out.shape[1] * int(claim.call.kv_lens.max())))
    some = judging.some_of(torch.arange(len(shares.rows)), count)
    shares = shares.of(torch.cat([some, shares.either.amax(1).argmax()[None]]).unique())
    live = shares.allowance > 0
    pairs = Pairs.worst(claim, shares) if (shares.out > 1).any() else None
    if pairs and pairs.show_stalled_sums():
        return True
    *in_out, in_lse, lse, keys = _sensitivities(claim, shares.rows)[:, live]
    ordinary = TYPICAL * shares.allowance[live]  # What a right kernel's own rounding leaves.
    own = (TYPICAL * torch.finfo(claim.call.dtype).eps) ** 2 * torch.tensor([0, 0, 1, 1])
    sums = [0 * keys, *((keys / count).clamp(min=2) for count in KEYS_PER_SUM)]
    for dtype, scores, roundings, rest in itertools.product(
        (torch.bfloat16, torch.float16), (1, 0), sums, WEIGHTS_AND_OUTPUT
    ):
        unit = TYPICAL * torch.finfo(dtype).eps
        variance = sum(map(torch.mul, in_out, (scores, roundings, *rest)), 0 * keys)
        out = torch.hypot(unit * variance.sqrt(), ordinary)
        lse_off = shares.lse_error[live] / (unit * (scores * in_lse + roundings / 3 + lse + 1).sqrt())
        off = shares.error[live] / out if pairs else lse_off
        rms = float(off.square().mean().sqrt())
        variances = unit**2 * torch.tensor([scores, roundings.mean(), *rest], dtype=torch.float64) + own
        if (
            RMS_RANGE[0] <= rms <= RMS_RANGE[1]
            and off.max() <= MAX_OVER_RMS * min(rms, 1.5)
            and not (lse_off[shares.lse[live] > 1] > LSE_MAX).any()
            and (pairs is None or pairs.point_as_predicted(variances))
        ):
            return True
    return False


def _sensitivities(claim: Claim, rows: Tensor) -> Tensor:
    result = torch.zeros(7, len(rows), claim.out.shape[1], dtype=torch.float64)
    for call, index, heads in judging.chunks(claim.call, rows):
        for block in reference.blocks(call, torch.float64, rows[index]):
            result[:, torch.searchsorted(rows, block.rows), heads] = _of_block(block)
    return result


def _of_block(block: reference.Block) -> Tensor:
    """The squared errors that a relative error of 1 causes, each [queries, q_heads], then the count of keys.

    In order: on the output, from the scores, the running sums (once), the weights and the output itself; on
    the LSE, from the scores and the LSE itself.
    """
    block = block.without_garbage()
    p, out, lse = block.attend()
    kv_heads = len(block.k)

    def grouped(x: Tensor) -> Tensor:
        return reference.by_kv_head(x, kv_heads)

    def per_key(x: Tensor) -> Tensor:
        return x.square().sum(-1)[:, None, None]

    out_squared = grouped(out).square().sum(-1)
    noise = score_noise(block, p, grouped(lse)[..., None])
    to_out = (
        per_key(block.v) - 2 * torch.einsum("hqgd,hkd->hqgk", grouped(out), block.v) + out_squared[..., None]
    )

    total, running = torch.zeros_like(grouped(out)), out_squared / 3  # The denominator's share.
    parts = list(zip(p.chunk(PARTS, -1), block.v.chunk(PARTS, 1), strict=True))
    for weights, values in parts:
        total += torch.einsum("hqgk,hkd->hqgd", weights, values)
        running += total.square().sum(-1) / len(parts)

    columns = (
        (noise * to_out.clamp(min=0)).sum(-1),
        running,
        (p.square() * per_key(block.v)).sum(-1),
        out_squared,
        noise.sum(-1),
        grouped(lse).square(),
        block.times.sum(-1, keepdim=True).double().expand_as(running),
    )
    return torch.stack([reference.by_query(column) for column in columns])
