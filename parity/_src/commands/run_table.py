"""Results as text, a row at a time so that they appear as they come."""

import collections
from collections.abc import Sequence

from rich.console import Console, JustifyMethod
from rich.table import Column, Table

from parity._src.result import Result

# Each column's heading, side and width. The widths are fixed, because a row is shown before the next exists.
COLUMNS: tuple[tuple[str, JustifyMethod, int | None], ...] = (
    ("case", "left", 44),
    ("result", "left", 11),
    ("kernel", "left", 12),
    ("output", "right", 8),
    ("LSE", "right", 8),
    ("ratio", "right", 6),
    ("cache", "right", 7),
    ("worst at", "left", 27),
    ("scaled", "left", None),
)
LEGEND = """\
output, LSE: the largest share of the allowed error that any (query, head) used; over 100% fails.
ratio: maximum error over that of plain PyTorch in the same dtype, which flash-attn's tests keep under 2.
cache: both caches after the append, compared bit for bit.
dq, dk, dv, dsinks: likewise the largest share that any one vector of that gradient used."""


def header() -> str:
    return _line(*(heading for heading, *_ in COLUMNS))


def row(result: Result) -> str:
    if result.status == "unsupported":
        return f"{_line(result.case.name, 'unsupported')}: {result.reason}"
    step = result.steps[result.decisive_step]
    verdict = step.verdict
    assert verdict.lse is not None
    worst = max(verdict.out, verdict.lse, key=lambda worst: worst.share)
    sequence = "padding" if worst.sequence is None else f"seq {worst.sequence}"
    line = _line(
        result.case.name,
        "passed" if step.passed else "MISMATCH",
        result.kernel or "",
        f"{verdict.out.share:.1%}",
        f"{verdict.lse.share:.2%}",
        "-" if verdict.max_error_ratio is None else f"{verdict.max_error_ratio:.2f}",
        {None: "-", True: "same", False: "DIFFERS"}[step.cache_matches],
        f"{sequence} row {worst.row} head {worst.head}" if worst.share else "exact",
        result.case.scaled,
    )
    gradients = ", ".join(
        f"{name} {x.share:.1%}" + f" at {list(x.index)}" * (x.share > 1) for name, x in step.gradients.items()
    )
    lines = line, gradients and f"  {gradients}", _steps(result) if len(result.steps) > 1 else ""
    return "\n".join(filter(None, lines))


def summary(results: Sequence[Result]) -> str:
    counts = collections.Counter(result.status for result in results)
    return f"{counts['passed']} passed, {counts['mismatch']} mismatched, {counts['unsupported']} unsupported"


def _line(*cells: str) -> str:
    table = Table.grid(
        *(Column(justify=side, min_width=width, no_wrap=True) for _, side, width in COLUMNS), padding=(0, 1)
    )
    table.add_row(*cells)
    console = Console(width=10_000, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        console.print(table)
    return captured.get().rstrip()


def _steps(result: Result) -> str:
    """The worst share in each eighth of a run of steps."""
    shares = [step.share for step in result.steps]
    span = -(-len(shares) // 8)
    worst = " ".join(f"{max(shares[start : start + span]):.0%}" for start in range(0, len(shares), span))
    agreeing = sum(step.passed for step in result.steps)
    return (
        f"  {agreeing} of {len(shares)} steps agree, and the row shows step index {result.decisive_step}."
        f" Worst share {'by step' if span == 1 else f'in each {span} steps'}: {worst}"
    )
