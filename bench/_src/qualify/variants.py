"""Each risky optimisation has a plain variant, which is checked and timed beside the default."""

import dataclasses

from bench._src import candidates
from bench._src.finding import Finding
from bench._src.qualify import checks, timing
from bench._src.qualify.record import Duel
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
    Variant("prefill", "overlap", False, timing.LONG_PREFILL),
    Variant("decode", "cluster", 1, timing.LAST_STEP),
    Variant("prefill", "ping_pong", False, timing.LONG_PREFILL),
    Variant("decode", "fused_append", False, timing.LAST_STEP),
    Variant("prefill", "narrow", False, timing.MIXED_STEP),
)


def of(hopper: bool) -> tuple[Variant, ...]:
    """On other cards the rest are the default."""
    return tuple(each for each in VARIANTS if hopper or each.field in ("fused_append", "narrow"))


def parity(variant: Variant, case: Case) -> Finding:
    """Apart from the default, so that it can pass where the default hangs."""
    return checks.parity(
        case, candidates.changed(variant.kernel, {variant.field: variant.plain}, case.head_dim)
    )


def duel(variant: Variant) -> Finding:
    case = variant.timed_on
    default, plain = candidates.race(case, variant.kernel, {}, {variant.field: variant.plain})
    found = Duel(variant.name, case.name, default, plain)
    return Finding(timing.RESULTS[plain.status], plain.reason, found)
