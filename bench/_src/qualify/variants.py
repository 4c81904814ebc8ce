"""Each risky optimisation has a plain variant, which is checked and timed beside the default."""

import dataclasses

from bench._src.backends import candidates
from bench._src.process.finding import Finding
from bench._src.qualify import checks, timed_cases
from bench._src.qualify.record import ABResult
from bench._src.shape import Shape
from jax_attn._tools import CARDS, cli, tuning
from parity._tools import Case

HEAD_DIM = 128
# The cases on which an optimisation should matter. One that is not listed is timed on its kernel's goals.
TIMED_ON = {
    "dependent_launch": (timed_cases.LAST_STEP,),
    "fused_append": (timed_cases.LAST_STEP,),
    "narrow": (timed_cases.MIXED_STEP,),
    "prefill": (timed_cases.LONG_PREFILL,),
    "decode": (*timed_cases.DECODE_GOALS.cases, timed_cases.LAST_STEP),
}


@dataclasses.dataclass(frozen=True)
class Variant:
    kernel: str
    field: str
    plain: bool

    @property
    def name(self) -> str:
        return f"{self.field}={str(self.plain).lower()}"

    @property
    def timed_on(self) -> tuple[Shape, ...]:
        return TIMED_ON.get(self.field, TIMED_ON[self.kernel])


def of(card: str) -> list[Variant]:
    """One for each optimisation that the card's table turns on, and for the decode kernel as a whole."""
    with cli.bad_input(ValueError):
        entries = dataclasses.asdict(tuning.look_up(card, HEAD_DIM))
    # The other cards' prefill kernel has no variant.
    kernels = ("prefill", "decode") if CARDS[card].capability == (9, 0) else ("decode",)
    found = [
        Variant(kernel, field, False)
        for kernel in kernels
        for field, on in entries[kernel].items()
        if on is True and field != "plain"
    ]
    return found


def parity(variant: Variant, case: Case) -> Finding:
    """Apart from the default, so that it can pass where the default hangs."""
    return checks.parity(
        case, candidates.changed(variant.kernel, {variant.field: variant.plain}, case.head_dim)
    )


def compare(variant: Variant, case: Shape) -> Finding:
    default, plain = candidates.compare(case, variant.kernel, {}, {variant.field: variant.plain})
    found = ABResult(variant.name, case.name, default, plain)
    return Finding(timed_cases.RESULTS[plain.status], plain.reason, found)
