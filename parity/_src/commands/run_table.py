"""Results as text, a row at a time so that they appear as they come."""

import collections
from collections.abc import Sequence

from parity._src.result import Result

ROW = "{:<42} {:<11} {:>6} {:>6} {:>5} {:>7}  {:<25} {}"
HEADER = ROW.format("case", "result", "output", "LSE", "ratio", "cache", "worst at", "scaled")
LEGEND = """\
output, LSE: the largest share of the allowed error that any (query, head) used; over 100% fails.
ratio: maximum error over that of plain PyTorch in the same dtype, which flash-attn's tests keep under 2.
cache: both caches after the append, compared bit for bit."""


def row(result: Result) -> str:
    if result.status == "unsupported":
        return f"{result.case.name:<42} unsupported: {result.reason}"
    step = result.steps[result.decisive_step]
    verdict = step.verdict
    assert verdict.lse is not None
    worst = max(verdict.out, verdict.lse, key=lambda worst: worst.share)
    sequence = "padding" if worst.sequence is None else f"seq {worst.sequence}"
    line = ROW.format(
        result.case.name,
        "passed" if step.passed else "MISMATCH",
        f"{verdict.out.share:.1%}",
        f"{verdict.lse.share:.2%}",
        "-" if verdict.max_error_ratio is None else f"{verdict.max_error_ratio:.2f}",
        {None: "-", True: "same", False: "DIFFERS"}[step.cache_matches],
        f"{sequence} row {worst.row} head {worst.head}" if worst.share else "exact",
        result.case.scaled,
    ).rstrip()
    return line if len(result.steps) == 1 else f"{line}\n{_steps(result)}"


def summary(results: Sequence[Result]) -> str:
    counts = collections.Counter(result.status for result in results)
    return f"{counts['passed']} passed, {counts['mismatch']} mismatched, {counts['unsupported']} unsupported"


def _steps(result: Result) -> str:
    """The worst share in each eighth of a run of steps."""
    shares = [step.verdict.share for step in result.steps]
    span = -(-len(shares) // 8)
    worst = " ".join(f"{max(shares[start : start + span]):.0%}" for start in range(0, len(shares), span))
    agreeing = sum(step.passed for step in result.steps)
    return (
        f"  {agreeing} of {len(shares)} steps agree, and the row shows step index {result.decisive_step}."
        f" Worst share {'by step' if span == 1 else f'in each {span} steps'}: {worst}"
    )
