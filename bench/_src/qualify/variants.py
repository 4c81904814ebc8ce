"""Each risky optimisation has a plain variant, which is checked and timed beside the default."""

import dataclasses

from bench._src.backends import candidates
from bench._src.process.finding import Finding
from bench._src.qualify import checks, timed_cases
from bench._src.qualify.record import ABResult
from bench._src.shape import Shape
from jax_attn._tools import CARDS, tuning
from parity._tools import Case

HEAD_DIM = 128
# The cases on which an optimisation should matter. One that is not listed is timed on its kernel's.
TIMED_ON = {
    "narrow": (timed_cases.MIXED_STEP,),
    "prefill": (timed_cases.LONG_PREFILL,),
    "decode": (timed_cases.LAST_STEP,),
    "mla": (timed_cases.MLA_128,),
}


@dataclasses.dataclass(frozen=True)
class Variant:
    entry: str  # In the table.
    field: str

    @property
    def kernel(self) -> str:
        return "decode" if self.entry == "decode" else "mla" if self.field == "pairs" else "prefill"

    @property
    def name(self) -> str:
        return f"{self.field}=false"

    @property
    def timed_on(self) -> tuple[Shape, ...]:
        return TIMED_ON.get(self.field, TIMED_ON[self.kernel])


def of(card: str) -> list[Variant]:
    """One for each optimisation that the card's tuning turns on."""
    entries = dataclasses.asdict(tuning.look_up(card, HEAD_DIM))
    # The other cards' prefill kernel has no variant.
    own = [*["prefill"] * CARDS[card].has_wgmma, *["tcgen05"] * CARDS[card].has_tcgen05, "decode"]
    return [Variant(entry, field) for entry in own for field, on in entries[entry].items() if on is True]


def parity(variant: Variant, case: Case) -> Finding:
    """Apart from the default, so that it can pass where the default hangs."""
    return checks.parity(case, candidates.changed(variant.entry, {variant.field: False}, case.head_dim))


def compare(variant: Variant, case: Shape) -> Finding:
    default, plain = candidates.compare(case, variant.entry, {}, {variant.field: False})
    found = ABResult(variant.name, case.name, default, plain)
    return Finding(timed_cases.RESULTS[plain.status], plain.reason, found, plain.kernel)
