"""Estimates the softmax scale that an output was computed with."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parity._src.diagnosis import judging
from parity._src.diagnosis.judging import Claim
from torch_ref import reference

# Multiples of 1 / sqrt(head_dim) from which to start.
STARTS = [2.0**power for power in range(-10, 11)]


def estimates(claim: Claim, rows: Tensor) -> Iterator[float]:
    """From the LSE, which pins it closer, if there is one; then from the output."""
    call, _, heads = next(judging.chunks(claim.call, rows))
    blocks = list(reference.blocks(call, torch.float64, rows))
    if not blocks:
        return
    seen = torch.cat([block.rows for block in blocks])
    usual = call.q.shape[-1] ** -0.5
    starts = [-call.softmax_scale, call.softmax_scale, *(usual * factor for factor in STARTS)]
    for part, given in ((2, claim.lse), (1, claim.out)):
        if given is not None:
            target = given[seen, heads].double()

            def residual(scale: float, part: int = part, target: Tensor = target) -> Tensor:
                answer = torch.cat(
                    [dataclasses.replace(block, scale=scale).attend()[part] for block in blocks]
                )
                return (answer - target).nan_to_num(0, 0, 0).flatten()

            yield _least_squares(residual, min(starts, key=lambda scale: float(residual(scale).norm())))


def _least_squares(residual: Callable[[float], Tensor], scale: float) -> float:
    """Gauss-Newton, with each step kept within half of the value."""
    for _ in range(12):
        here = residual(scale)
        slope = (residual(scale * (1 + 1e-6)) - here) / 1e-6
        step = float((-(slope @ here) / (slope @ slope)).nan_to_num(0).clamp(-0.5, 0.5))
        scale *= 1 + step
        if abs(step) < 1e-9:
            break
    return scale
