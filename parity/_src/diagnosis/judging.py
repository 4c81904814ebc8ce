"""Applies the pass rule to chosen rows of a call of any size, in bounded memory."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from jax_attn._tools import BadInput
from parity._src import calls, rule
from torch_ref.reference import Call

SAMPLE_ABOVE = 2**28  # Scores: (query, head, key) triples.
CHUNK = 2**23  # The scores, and the elements of q, worked on at a time.
CHUNK_OF_KEYS = 2**22  # The elements of one sequence's K, unless a single head has more.

Progress = Callable[[float], None]  # Takes the fraction done.


@dataclasses.dataclass(frozen=True)
class Claim:
    """That this canonical call gives this output."""

    call: Call
    out: Tensor
    lse: Tensor | None
    heads: Tensor | None = None  # The head of `out` that each of the call's stands for, if not its own.


@dataclasses.dataclass(frozen=True)
class Shares:
    """All but `rows` are [len(rows), q_heads]."""

    rows: Tensor
    out: Tensor  # The share of the allowance that was used.
    lse: Tensor  # Zero if there is no LSE.
    error: Tensor  # The norm of the output's error.
    allowance: Tensor
    lse_error: Tensor
    max_error: Tensor
    plain_max_error: Tensor  # That of plain PyTorch in the same dtype, if `judge` was asked for it.
    defined: Tensor  # Whether the right answer is a number.

    @property
    def either(self) -> Tensor:
        return torch.maximum(self.out, self.lse)

    @property
    def passed(self) -> bool:
        return bool((self.either <= 1).all() and self.defined.all())

    def of(self, index: Tensor) -> "Shares":
        return Shares(*(column[index] for column in vars(self).values()))


def judge(
    claim: Claim,
    rows: Tensor,
    progress: Progress | None = None,
    *,
    plain: bool = False,
    give_up: bool = False,
) -> Shares:
    """With `give_up`, it stops at the first chunk whose output fails, and leaves the rest undefined."""
    columns = torch.zeros(8, len(rows), claim.out.shape[1], dtype=torch.float64)
    work = list(chunks(claim.call, rows))
    for done, (call, index, heads) in enumerate(work, 1):
        expected, own = (
            rule.expect_call(call, rows[index], plain=plain),
            heads if claim.heads is None else claim.heads[heads],
        )
        error = rule.error_of(claim.out[rows[index]][:, own], expected.out)
        lse = expected.lse if claim.lse is None else claim.lse[rows[index]][:, own]
        lse_error = rule.error_of(lse, expected.lse)
        columns[:, index, own] = torch.stack(
            [
                rule.share_of(error.norm(dim=-1), expected.out_allowance),
                rule.share_of(lse_error, expected.lse_allowance),
                error.norm(dim=-1),
                expected.out_allowance,
                lse_error,
                error.amax(-1),
                rule.error_of(expected.plain_out, expected.out).amax(-1),
                expected.out.isfinite().all(-1),
            ]
        )
        if give_up and (columns[0, index, own] > 1).any():
            break
        if progress:
            progress(done / len(work))
    return Shares(rows, *columns)


def require_defined(call: Call, shares: Shares) -> None:
    if not shares.defined.all():
        sequence = int(calls.key_ranges(call).sequence[shares.rows[shares.defined.amin(1) == 0][0]])
        raise BadInput(f"sequence {sequence} has NaN or Inf in q or in keys or values that it sees")


def chunks(call: Call, rows: Tensor) -> Iterator[tuple[Call, slice, slice]]:
    """Cuts the work by heads and rows: (those heads' call, a slice of `rows`, a slice of q's heads)."""
    (_, q_heads, head_dim), kv_heads = call.q.shape, call.k_cache.shape[2]
    group = q_heads // kv_heads
    step = min(kv_heads, max(1, CHUNK_OF_KEYS // (head_dim * max(1, int(call.kv_lens.max())))))
    cost = (_keys_held(call)[rows] + head_dim) * step * group
    counts = (cost.cumsum(0) // CHUNK).unique_consecutive(return_counts=True)[1]
    for head in range(0, kv_heads, step):
        heads = slice(head * group, (head + step) * group)
        part = calls.of_heads(call, heads, slice(head, head + step))
        for stop, count in zip(counts.cumsum(0).tolist(), counts.tolist(), strict=True):
            yield part, slice(stop - count, stop), heads


def rows_to_judge(claim: Claim) -> Tensor:
    """Every row, or where that is too much work, a sample that leans to where kernels go wrong."""
    total_q, q_heads, _ = claim.out.shape
    scores = int(calls.key_ranges(claim.call).keys.sum()) * q_heads
    if scores <= SAMPLE_ABOVE:
        return torch.arange(total_q)
    count = max(8, total_q * SAMPLE_ABOVE // scores // 2)
    bounds = calls.cu_q_lens(claim.call)
    ends = torch.cat([bounds[:-1], bounds[:-1] + 1, bounds[1:] - 1]).clamp(0, total_q - 1)
    norms = torch.cat([part.float().norm(dim=(1, 2)) for part in claim.out.split(256)])
    odd = torch.stack([norms.nan_to_num(nan=torch.inf).argmax(), norms.argmin()])
    return torch.cat([odd, some_of(ends, count // 2), some_of(torch.arange(total_q), count)]).unique()


def some_of(rows: Tensor, count: int) -> Tensor:
    """The same ones on every run."""
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]


def _keys_held(call: Call) -> Tensor:
    """For each row, how many keys a block that includes it may hold."""
    ranges = calls.key_ranges(call)
    return (call.kv_lens[ranges.sequence] * (ranges.keys > 0)).long()
