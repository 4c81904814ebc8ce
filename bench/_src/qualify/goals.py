"""The speed goals for an H100, and how a run stands against each."""

import dataclasses
import enum
import statistics
from collections.abc import Callable, Sequence

from bench._src.report import figures
from bench._src.results import Measurement, Results, Timing
from bench._src.shape import Shape

CARD = "H100"
SUBJECT = "pallas"


class State(enum.StrEnum):
    MET = "met"
    MISSED = "missed"
    UNMEASURED = "unmeasured"


class Unit(enum.StrEnum):
    MICROSECONDS = "µs"  # The only one of which less is better.
    GB_PER_S = "GB/s"
    TFLOP_PER_S = "TFLOP/s"
    SPEED = "times the fastest peer's speed"


@dataclasses.dataclass(frozen=True)
class Standing:
    goal: str
    target: float
    unit: Unit
    state: State
    value: float | None  # Measured on a GPU, though perhaps not on the goals' card.
    cases: list[str]  # That the value rests on.
    detail: str

    def __str__(self) -> str:
        return f"{self.goal}, {self.target:,g} {self.unit}: {self.state}: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Goal:
    name: str
    target: float
    unit: Unit
    suite: str
    over_cases: Callable[[Sequence[float]], float] = min
    covers: Callable[[Shape], bool] = lambda _: True


def _large(case: Shape) -> bool:
    return case.kv_bytes >= 2**30


def _last_step(case: Shape) -> bool:
    return case.kv_lens == (1024,) * 4


def _long_prefill(case: Shape) -> bool:
    return (case.q_lens, case.kv_lens, case.q_heads, case.kv_heads) == ((16384,), (16384,), 32, 8)


GOALS = (
    Goal("Decode of 1 GiB or more, worst case", 3100, Unit.GB_PER_S, "decode-grid", covers=_large),
    Goal("Decode of 1 GiB or more, worst case", 1, Unit.SPEED, "decode-grid", covers=_large),
    Goal("Decode grid, geometric mean", 1.1, Unit.SPEED, "decode-grid", statistics.geometric_mean),
    Goal("Decode grid, worst case", 0.9, Unit.SPEED, "decode-grid"),
    Goal("kvcache-steps at 1,024 tokens", 8, Unit.MICROSECONDS, "kvcache-steps", max, _last_step),
    Goal("Causal prefill at 16k", 680, Unit.TFLOP_PER_S, "prefill-grid", covers=_long_prefill),
    Goal(
        "flashinfer-prefill, geometric mean",
        1.05,
        Unit.SPEED,
        "flashinfer-prefill",
        statistics.geometric_mean,
    ),
    Goal("trace, geometric mean", 1.05, Unit.SPEED, "trace", statistics.geometric_mean),
)


def standings(results: Results) -> list[Standing]:
    return [_standing(goal, results) for goal in GOALS]


def _standing(goal: Goal, results: Results) -> Standing:
    def unmeasured(why: str) -> Standing:
        return Standing(goal.name, goal.target, goal.unit, State.UNMEASURED, None, [], why)

    if not results.environment.on_gpu:
        return unmeasured("this ran on a CPU")
    covered = [each for each in results.of(goal.suite) if goal.covers(each.case)]
    if not covered:
        return unmeasured("none of its cases was reached")
    versus = dataclasses.replace(figures.PeerRatios.of(results), subject=SUBJECT)
    values, peers = {}, set()
    for each in covered:
        ours = each.outcomes.get(SUBJECT)
        if not (ours and ours.timing):  # The other cases alone could meet a goal that this one breaks.
            why = f"{ours.status}: {ours.reason}" if ours else each.fault or "they took no part"
            return unmeasured(f"the kernels have no time on {each.case.name} ({why})")
        if goal.unit != Unit.SPEED:
            values[each.case.name] = _figure(goal.unit, each, ours.timing)
        elif ratio := versus.ratio(each):
            values[each.case.name] = 1 / ratio.value
            peers |= {peer for peer in versus.peers if each.latency_us(peer)}
    if not values:
        return unmeasured("no peer has a time on its cases")

    value = goal.over_cases(list(values.values()))
    shortfall = (value / goal.target - 1) * (1 if goal.unit == Unit.MICROSECONDS else -1)
    detail = f"{value:,.4g} on {next(iter(values)) if len(values) == 1 else f'{len(values)} cases'}"
    detail += f", against {', '.join(sorted(peers))}" if peers else ""
    if CARD not in results.environment.device_kind:
        state, detail = State.UNMEASURED, f"it is for an {CARD}; this card gave {detail}"
    elif shortfall > 0:
        state, detail = State.MISSED, f"by {shortfall:.1%}, with {detail}"
    else:
        state = State.MET
    return Standing(goal.name, goal.target, goal.unit, state, value, list(values), detail)


def _figure(unit: Unit, measurement: Measurement, timing: Timing) -> float:
    if unit == Unit.MICROSECONDS:
        return timing.latency_us.median
    rates = figures.rates(measurement.work, timing, None)
    return rates.gb_per_s if unit == Unit.GB_PER_S else rates.tflop_per_s
