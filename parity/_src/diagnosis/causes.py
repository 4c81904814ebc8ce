"""Tries the usual mistakes on an output that fails, and keeps those that reproduce it."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from parity._src import calls
from parity._src.diagnosis import judging, rounding, unknown_names
from parity._src.diagnosis.judging import Claim, Progress, Shares
from parity._src.diagnosis.mistakes import MISTAKES

PROBE_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Cause:
    name: str
    explanation: str


def find(
    claim: Claim, shares: Shares, unknown: Mapping[str, object], progress: Progress | None = None
) -> list[Cause]:
    """In the order of precedence. `unknown` holds the arguments that were ignored."""
    if _garbage_leaks(claim, shares):
        return [
            Cause("unseen_garbage", "NaN or Inf in cache slots that no query sees has reached the output")
        ]
    out = claim.out[calls.key_ranges(claim.call).keys > 0]
    constant = _constant(out) if (shares.out > 1).any() else []
    if constant and not out.nan_to_num(0, 0, 0).any():  # Any mistake that hides every key would match zeros.
        return constant
    probe = _probe(claim, shares)
    named = sorted(_fitting("", unknown_names.guesses(claim, unknown), probe, shares, progress))[-1:]
    first = [Cause("unknown_name", f"the output matches attention with {phrase}") for _, phrase in named]
    whole, in_part = [], []
    for name, guesses in MISTAKES.items():
        for fits_lse, phrase in sorted(_fitting(name, guesses(claim, probe), probe, shares, progress))[-1:]:
            if fits_lse:
                whole.append(Cause(name, f"the output matches attention with {phrase}"))
            else:
                in_part.append(
                    Cause(name, f"the output, though not the LSE, matches attention with {phrase}")
                )
    if not (first or whole or in_part) and rounding.explains(claim, shares):
        size = "the error has the size and spread of scores or sums held in 16 bits"
        return [Cause("precision", f"{size}: rounding, not a wrong formula")]
    return first + (whole or in_part) or constant


def _constant(out: Tensor) -> list[Cause]:
    """Of the rows that see a key."""

    def repeats(part: Tensor) -> bool:
        return part.numel() < out.numel() and bool(((out == part) | (out.isnan() & part.isnan())).all())

    if not out.numel():
        return []
    if not out.any():
        what = "all zeros"
    elif repeats(out[0, 0, 0]):
        what = f"constant, {float(out[0, 0, 0]):.5g} everywhere"
    elif repeats(out[0, 0]) or repeats(out[0]):
        what = "constant from row to row"
    else:
        return []
    return [Cause("constant", f"the output is {what}: it was never written, or was saved too early")]


def _fitting(
    name: str, guesses: Iterator[tuple[str, Claim]], probe: Tensor, shares: Shares, progress: Progress | None
) -> Iterator[tuple[bool, str]]:
    """The first guess that fits the output, and the first that fits the LSE too, each with which it is."""
    # The output decides if it is wrong. The scale is fitted, so it must improve the rows that passed as well.
    part = "out" if (shares.out > 1).any() else "lse"
    before = getattr(shares, part)
    where = before > (-1 if name == "scale" else 1)
    fitted = False
    for phrase, guess in guesses:
        tried = judging.judge(guess, probe, give_up=True)
        if not _fits(tried, part) or (fitted and not tried.passed):
            continue
        after = judging.judge(guess, shares.rows, progress, give_up=True)
        # An error just past the allowance can be nudged under it by a change that has nothing to do with it.
        if (
            _fits(after, part)
            and getattr(after, part)[where].square().sum() <= before[where].square().sum() / 2
        ):
            yield after.passed, phrase
            if after.passed:
                return
            fitted = True


def _fits(shares: Shares, part: str) -> bool:
    return bool(shares.defined.all() and (shares.out <= 1).all() and (getattr(shares, part) <= 1).all())


def _probe(claim: Claim, shares: Shares) -> Tensor:
    """The worst row and a few more, which dispose of most wrong guesses at little cost."""
    keys = calls.key_ranges(claim.call).keys[shares.rows]
    worst = shares.either.amax(1)
    telling = torch.stack([worst.argmax(), (worst.clamp(max=1e30) * (keys > 1)).argmax()])
    return torch.cat([shares.rows[telling], judging.some_of(shares.rows[keys > 1], PROBE_ROWS)]).unique()


def _garbage_leaks(claim: Claim, shares: Shares) -> bool:
    """Whether all that is wrong is NaN or Inf, in sequences whose own pages hold some out of sight."""
    call, wrong = claim.call, shares.out > 1
    rows = wrong.any(1)
    if not rows.any() or not shares.out[wrong].isinf().all():
        return False
    if claim.out[shares.rows[rows]].isfinite().all(-1)[wrong[rows]].any():
        return False
    counts = calls.page_counts(call)
    for sequence in calls.key_ranges(call).sequence[shares.rows[rows]].unique().tolist():
        pages = call.page_table[sequence, : counts[sequence]]
        pages = pages[(pages >= 0) & (pages < len(call.k_cache))]
        arrays = *calls.pools(call), *(call.group_scales or ())
        if sequence < 0 or all(array[pages].float().isfinite().all() for array in arrays):
            return False
    return True
