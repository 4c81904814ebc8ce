"""Each risky optimisation has a plain variant, which is checked and timed beside the default."""

import dataclasses

from bench._src.backends import candidates
from bench._src.process.finding import Finding
from bench._src.qualify import checks, timed_cases
from bench._src.qualify.record import ABResult
from bench._src.shape import Shape
from parity._tools import Case


@dataclasses.dataclass(frozen=True)
class Variant:
    kernel: str
    field: str
    plain: int
    timed_on: Shape  # A case on which the optimisation should matter.

    @property
    def name(self) -> str:
        return f"{self.field}={str(self.plain).lower()}"


VARIANTS = (
    Variant("prefill", "overlap", False, timed_cases.LONG_PREFILL),
    Variant("decode", "cluster", 1, timed_cases.LAST_STEP),
    Variant("prefill", "ping_pong", False, timed_cases.LONG_PREFILL),
    Variant("decode", "fused_append", False, timed_cases.LAST_STEP),
    Variant("prefill", "narrow", False, timed_cases.MIXED_STEP),
)


def of(hopper: bool) -> tuple[Variant, ...]:
    """On other cards the rest are the default."""
    return tuple(each for each in VARIANTS if hopper or each.field in ("fused_append", "narrow"))


def parity(variant: Variant, case: Case) -> Finding:
    """Apart from the default, so that it can pass where the default hangs."""
    return checks.parity(
        case, candidates.changed(variant.kernel, {variant.field: variant.plain}, case.head_dim)
    )


def compare(variant: Variant) -> Finding:
    case = variant.timed_on
    default, plain = candidates.compare(case, variant.kernel, {}, {variant.field: variant.plain})
    found = ABResult(variant.name, case.name, default, plain)
    return Finding(timed_cases.RESULTS[plain.status], plain.reason, found)
