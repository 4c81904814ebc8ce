"""The verdict on one output: whether it passes, and if not, where and why."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from parity._src import calls
from parity._src.diagnosis import causes, gradient_finding, judging, pattern
from parity._src.diagnosis.causes import Cause
from parity._src.diagnosis.gradient_finding import Gradient
from parity._src.diagnosis.judging import Claim, Progress
from parity._src.diagnosis.place import Place
from parity._src.dumps.dump import Dump


@dataclasses.dataclass(frozen=True)
class Finding:
    rows: Tensor  # Those judged.
    shares: Tensor  # [len(rows), q_heads]; the larger of the output's and the LSE's
    total_rows: int
    out_share: float
    lse_share: float | None
    max_error: float
    max_error_ratio: float | None
    worst: Place | None  # None if q has no rows.
    pattern: list[str]
    causes: list[Cause]
    notes: tuple[str, ...]
    ignored: tuple[str, ...] = ()  # The names that were not understood.
    gradients: dict[str, Gradient] = dataclasses.field(default_factory=dict)

    @property
    def forward_share(self) -> float:
        return max(self.out_share, self.lse_share or 0)

    @property
    def share(self) -> float:
        return max([self.forward_share, *(gradient.share for gradient in self.gradients.values())])

    @property
    def passed(self) -> bool:
        return self.share <= 1

    @property
    def cause(self) -> str | None:
        return self.causes[0].name if self.causes else None

    @property
    def sampled(self) -> bool:
        return len(self.rows) < self.total_rows

    @property
    def headline(self) -> str:
        verdict = "passed" if self.passed else "MISMATCH"
        doubt = ""
        if self.ignored and not self.passed and self.cause != "constant":
            doubt = f", which an unknown name could explain ({', '.join(self.ignored)})"
        sample = f" on a sample of {len(self.rows):,} of {self.total_rows:,} rows" if self.sampled else ""
        lse = "" if self.lse_share is None else f" and the LSE {percent(self.lse_share)}"
        uses = f"the output uses {percent(self.out_share)} of its allowance{lse}"
        gradients = ", ".join(f"{name} {percent(x.share)}" for name, x in self.gradients.items())
        return f"{verdict}{sample}{doubt}; {uses}" + f"; {gradients}" * bool(gradients)

    @property
    def details(self) -> list[tuple[str, str]]:
        notes = [("note", note) for note in self.notes]
        if self.passed:
            return notes
        why = [f"{cause.name}: {cause.explanation}" for cause in self.causes]
        ratio = "" if self.max_error_ratio is None else f", {self.max_error_ratio:.3g} times plain PyTorch's"
        failing = f"{int((self.shares > 1).sum()):,} of {self.shares.numel():,} (query, head) pairs fail"
        forward = [
            ("where", f"{failing}: {'; '.join(self.pattern)}"),
            ("worst", str(self.worst)),
            ("error", f"at most {self.max_error:.3g}{ratio}"),
        ] * (self.forward_share > 1)
        what = "this output" if forward else "these gradients"
        return [
            ("cause", why[0] if why else f"unknown: none of the usual mistakes reproduces {what}"),
            *(("also", other) for other in why[1:]),
            *forward,
            *(
                (name, f"{int((x.shares > 1).sum()):,} of {x.shares.numel():,} fail, the worst at {x.worst}")
                for name, x in self.gradients.items()
                if x.share > 1
            ),
            *notes,
        ]

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"  {label + ':':<6} {text}" for label, text in self.details)])

    def record(self) -> dict[str, object]:
        gradients = {name: gradient.record() for name, gradient in self.gradients.items()}
        return {
            "passed": self.passed,
            "cause": self.cause,
            "explanation": self.causes[0].explanation if self.causes else None,
            "other_causes": [cause.name for cause in self.causes[1:]],
            **{
                name: getattr(self, name)
                for name in ("out_share", "lse_share", "max_error", "max_error_ratio")
            },
            "worst": self.worst and dataclasses.asdict(self.worst),
            "pattern": self.pattern,
            "sampled": self.sampled,
            "rows_judged": len(self.rows),
            "rows": self.total_rows,
            "notes": list(self.notes),
            "ignored": list(self.ignored),
            **({"gradients": gradients} if gradients else {}),
        }


def percent(share: float) -> str:
    return f"{share:,.0%}" if share < 1e6 else "over 100,000,000%"


def claim_of(dump: Dump) -> Claim:
    assert dump.out is not None
    return Claim(calls.canonical(dump.call), dump.out, dump.lse)


def examine(dump: Dump, *, sample: bool = True, progress: Progress | None = None) -> Finding:
    claim = claim_of(dump)
    if not len(claim.out):
        return Finding(torch.arange(0), torch.zeros(0, 1), 0, 0.0, None, 0.0, None, None, [], [], dump.notes)
    rows = judging.rows_to_judge(claim) if sample else torch.arange(len(claim.out))
    if dump.gradients:
        rows = gradient_finding.rows_to_judge(dump, rows)
    whole = len(rows) == len(claim.out)  # flash-attn's ratio pools all rows.
    shares = judging.judge(claim, rows, progress, plain=whole)
    judging.require_defined(claim.call, shares)
    index, head = divmod(int(shares.either.argmax()), shares.out.shape[1])
    max_error, plain_error = float(shares.max_error.max()), float(shares.plain_max_error.max())
    gradients: dict[str, Gradient] = {}
    found = [] if shares.passed else causes.find(claim, shares, dump.unknown, progress)
    if dump.gradients:
        gradients, more = gradient_finding.examine(dump, rows, progress, explain=shares.passed)
        found += more
    return Finding(
        rows=rows,
        shares=shares.either.float(),
        total_rows=len(claim.out),
        out_share=float(shares.out.max()),
        lse_share=None if claim.lse is None else float(shares.lse.max()),
        max_error=max_error,
        max_error_ratio=max_error / plain_error
        if whole and plain_error and max_error + plain_error < torch.inf
        else None,
        worst=Place.of(claim.call, int(rows[index]), head),
        pattern=pattern.describe(claim, shares),
        causes=found,
        notes=dump.notes if shares.passed else (*dump.notes, *_widened(claim)),
        ignored=tuple(dump.unknown),
        gradients=gradients,
    )


def examine_readings(
    dumps: Sequence[Dump], *, sample: bool = True, progress: Progress | None = None
) -> Finding:
    """The first reading that passes; failing that, the first that has a cause; failing that, the first."""
    unexplained = []
    for dump in likeliest_first(dumps):
        finding = examine(dump, sample=sample, progress=progress)
        if finding.passed or finding.cause:
            return finding
        unexplained.append(finding)
    return unexplained[0]


def likeliest_first(dumps: Sequence[Dump]) -> Sequence[Dump]:
    return sorted(dumps, key=_fails_a_few_rows) if len(dumps) > 1 else dumps


def _fails_a_few_rows(dump: Dump) -> bool:
    claim = claim_of(dump)
    rows = judging.some_of(torch.arange(len(claim.out)), 32).sort().values
    return not judging.judge(claim, rows, give_up=True).passed


def _widened(claim: Claim) -> list[str]:
    q = claim.call.q
    for name in ("bfloat16", "float16") if q.itemsize > 2 else ():
        if torch.equal(q.to(getattr(torch, name)).to(q.dtype), q) and q.any():
            return [f"q holds only {name} values; if it was widened for saving, give dtype={name}"]
    return []
