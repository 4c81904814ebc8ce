"""What follows from the times: rates, shares of the ceiling, and ratios."""

import dataclasses
import statistics
from collections.abc import Iterable

from bench._src.results import Ceilings, Measurement, Results, Status, Timing
from bench._src.work import Work


@dataclasses.dataclass(frozen=True)
class Rates:
    gb_per_s: float
    tflop_per_s: float
    of_ceiling: float | None  # The least time that the ceilings allow, over the time taken.


@dataclasses.dataclass(frozen=True)
class Ratio:
    """Our latency over a peer's on one case: below 1, we are faster."""

    value: float
    peer: str
    measurement: Measurement


def rates(work: Work, timing: Timing, ceilings: Ceilings | None) -> Rates:
    """From the cold time where there is one: what stays in L2 between calls never crosses the memory bus."""
    us = (timing.cold_us or timing.latency_us).median
    gb_per_s, tflop_per_s = work.bytes / us / 1e3, work.flops / us / 1e6
    share = max(gb_per_s / ceilings.gb_per_s, tflop_per_s / ceilings.tflop_per_s) if ceilings else None
    return Rates(gb_per_s, tflop_per_s, share)


@dataclasses.dataclass(frozen=True)
class PeerRatios:
    """The implementation that the ratios are about, and those that it is measured against."""

    subject: str
    peers: list[str]

    @classmethod
    def of(cls, results: Results) -> "PeerRatios":
        # On a GPU a fault of the kernels must leave a gap in the ratios, and not hand them to XLA.
        subject = (
            "pallas"
            if results.environment.on_gpu and any(map(_tried_pallas, results.measurements))
            else "xla"
        )
        return cls(subject, [each.name for each in results.backends if not (each.ours or each.obstacle)])

    def ratio(self, measurement: Measurement, peer: str | None = None) -> Ratio | None:
        """Against that peer, or else the fastest on this case."""
        ours = measurement.latency_us(self.subject)
        theirs = [
            (us, name) for name in ([peer] if peer else self.peers) if (us := measurement.latency_us(name))
        ]
        if not (ours and theirs):
            return None
        us, name = min(theirs)
        return Ratio(ours / us, name, measurement)

    def ratios(self, measurements: Iterable[Measurement], peer: str | None = None) -> list[Ratio]:
        return [ratio for each in measurements if (ratio := self.ratio(each, peer))]


def mean(ratios: Iterable[Ratio]) -> float:
    return statistics.geometric_mean(ratio.value for ratio in ratios)


def _tried_pallas(measurement: Measurement) -> bool:
    outcome = measurement.outcomes.get("pallas")
    return outcome is not None and outcome.status != Status.UNSUPPORTED
