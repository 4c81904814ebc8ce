"""What changed between two runs."""

import dataclasses
import math
import statistics
from collections import defaultdict

from bench._src.results import Measurement, Outcome, Results, Spread, Status
from bench._src.shape import Shape
from jax_attn._tools import BadInput

THRESHOLD = 1.05


@dataclasses.dataclass(frozen=True)
class Change:
    measurement: Measurement  # Of the later run.
    backend: str
    before: Outcome
    after: Outcome

    @property
    def ratio(self) -> float | None:
        before, after = self.before.timing, self.after.timing
        return (
            after.latency_us.median / before.latency_us.median
            if before and after and before.same_clock(after)
            else None
        )

    @property
    def regressed(self) -> bool:
        return _worse(self.after, self.before)

    @property
    def improved(self) -> bool:
        return _worse(self.before, self.after)


@dataclasses.dataclass(frozen=True)
class Comparison:
    earlier: Results
    changes: list[Change]  # Of every backend on every case that both runs have.

    @property
    def regressions(self) -> list[Change]:
        """Ours before the peers'. Within each, lost answers and then the largest slowdowns."""
        ours = {each.name for each in self.earlier.backends if each.ours}
        regressed = (change for change in self.changes if change.regressed)
        return sorted(regressed, key=lambda each: (each.backend not in ours, -(each.ratio or math.inf)))

    def control(self, change: Change) -> float | None:
        """The geometric mean of later over earlier for those that took turns with it on that case."""
        others = (
            each for each in self.changes if each.measurement is change.measurement and each is not change
        )
        ratios = [each.ratio for each in others if each.ratio]
        return statistics.geometric_mean(ratios) if ratios else None

    @property
    def drift(self) -> dict[str, float]:
        """Each backend's geometric mean of later over earlier. If the peers moved, so did the machine."""
        ratios = defaultdict(list)
        for change in self.changes:
            if change.ratio:
                ratios[change.backend].append(change.ratio)
        return {name: statistics.geometric_mean(own) for name, own in ratios.items()}


def compare(earlier: Results, later: Results) -> Comparison:
    if earlier.environment.on_gpu != later.environment.on_gpu:
        raise BadInput(
            "one run was timed on a CPU and the other on a GPU, by different clocks; report each alone"
        )
    before = defaultdict(list)
    for measurement in earlier.measurements:
        before[_key(measurement)].append(measurement)
    changes = []
    for measurement in later.measurements:
        if alike := before.get(_key(measurement)):
            old = max(alike, key=lambda each: each.case.name == measurement.case.name).outcomes
            new = measurement.outcomes or dict.fromkeys(old, Outcome(Status.ERROR, measurement.fault))
            changes += [Change(measurement, name, old[name], new[name]) for name in new if name in old]
    return Comparison(earlier, changes)


def _key(measurement: Measurement) -> Shape:
    """The sizes that ran. A name may stand for other sizes in another run, which scaled it differently."""
    return dataclasses.replace(measurement.case, name="", published=None)


def _worse(outcome: Outcome, other: Outcome) -> bool:
    if outcome.timing and other.timing:
        return outcome.timing.same_clock(other.timing) and _slower(
            outcome.timing.latency_us, other.timing.latency_us
        )
    return other.status == Status.OK and outcome.status != Status.OK


def _slower(us: Spread, other: Spread) -> bool:
    return us.median > THRESHOLD * other.median and us.p10 > other.p90
