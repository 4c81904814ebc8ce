"""The speed goals for an H100, and how a run stands against each."""

import dataclasses
import enum
import statistics
from collections.abc import Callable, Sequence

from bench._src.qualify import timed_cases
from bench._src.report import figures
from bench._src.results import Measurement, Results, Timing
from bench._src.shape import Shape
from bench._src.suites import rollouts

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
    PAGE_SPEED = "times the speed with pages of 64"
    SHARED_SPEED = "times the speed without share_prefixes"

    def of(self, value: float) -> str:
        return f"{value:.2f} {self}" if self in (Unit.SPEED, *_USUAL) else f"{value:,g} {self}"


# For a speed beside our own on the usual case: what the case's name adds to that one's, and how that differs.
_USUAL = {
    Unit.PAGE_SPEED: (timed_cases.PAGE_1, "with pages of 64"),
    Unit.SHARED_SPEED: (rollouts.ONCE, "without share_prefixes"),
}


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
        return f"{self.goal}, {self.unit.of(self.target)}: {self.state}: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Goal:
    name: str
    target: float
    unit: Unit
    suite: str
    over_cases: Callable[[Sequence[float]], float] = min
    covers: Callable[[Shape], bool] = lambda case: (
        not case.fp8
    )  # A published table has FP8 rows, which few peers take.


def _large(case: Shape) -> bool:
    return case.kv_bytes >= 2**30 and not case.fp8


def _last_step(case: Shape) -> bool:
    return case.kv_lens == (1024,) * 4


def _long_prefill(case: Shape) -> bool:
    return (case.q_lens, case.kv_lens, case.q_heads, case.kv_heads) == ((16384,), (16384,), 32, 8)


def _is(named: Shape) -> Callable[[Shape], bool]:
    return lambda case: case.name == named.name


def _in_pages_of_1(case: Shape) -> bool:
    return case.page_size == 1


_DECODE, _PREFILL, _US = timed_cases.DECODE_GOALS.name, timed_cases.PREFILL_GOALS.name, Unit.MICROSECONDS
_MLA, _MEAN = timed_cases.MLA_GOALS.name, statistics.geometric_mean
GOALS = (
    Goal("Decode of 1 GiB or more, worst case", 3150, Unit.GB_PER_S, "decode-grid", covers=_large),
    Goal("Decode of 1 GiB or more, worst case", 1, Unit.SPEED, "decode-grid", covers=_large),
    Goal("Decode of 64 x 4,096 from an FP8 pool", 180, _US, _DECODE, covers=_is(timed_cases.FP8_POOL)),
    Goal("Decode of 64 x 4,096 in pages of 1", 0.9, Unit.PAGE_SPEED, _DECODE, covers=_in_pages_of_1),
    Goal("kvcache-steps at 1,024 tokens", 8, _US, "kvcache-steps", max, _last_step),
    Goal("That step with a table of 2,048 pages", 8, _US, _DECODE, covers=_is(timed_cases.WIDE_TABLE)),
    Goal("Decode of 1 x 131,072, 8/1 heads", 30, _US, _DECODE, covers=_is(timed_cases.LONG_DECODE)),
    Goal("Decode grid, geometric mean", 1.1, Unit.SPEED, "decode-grid", _MEAN),
    Goal("Decode grid, worst case", 0.9, Unit.SPEED, "decode-grid"),
    Goal("MLA decode with 16 heads", 3000, Unit.GB_PER_S, _MLA, covers=_is(timed_cases.MLA_16)),
    Goal("MLA decode with 128 heads", 660, Unit.TFLOP_PER_S, _MLA, covers=_is(timed_cases.MLA_128)),
    Goal("Causal prefill at 16k", 700, Unit.TFLOP_PER_S, "prefill-grid", covers=_long_prefill),
    Goal("flashinfer-prefill, geometric mean", 1.05, Unit.SPEED, "flashinfer-prefill", _MEAN),
    Goal("trace, geometric mean", 1.05, Unit.SPEED, "trace", _MEAN),
    Goal("Prefill at 8k in pages of 1", 0.8, Unit.PAGE_SPEED, _PREFILL, covers=_in_pages_of_1),
    Goal("Prefill at 8k, head_dim 256", 1, Unit.SPEED, _PREFILL, covers=_is(timed_cases.HEAD_DIM_256)),
    Goal("Prefill at 8k with softcap", 1, Unit.SPEED, _PREFILL, covers=_is(timed_cases.SOFTCAP)),
    Goal("16 forks of 8,192 tokens", 4, Unit.SHARED_SPEED, rollouts.NAME, covers=_is(timed_cases.FORKS)),
    Goal(
        "As many sequences that share nothing",
        1 / 1.05,
        Unit.SHARED_SPEED,
        rollouts.NAME,
        covers=_is(timed_cases.LONERS),
    ),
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
    values, peers, by_events = {}, set(), False
    for each in covered:
        ours = each.outcomes.get(SUBJECT)
        if not (ours and ours.timing):  # The other cases alone could meet a goal that this one breaks.
            why = f"{ours.status}: {ours.reason}" if ours else each.fault or "they took no part"
            return unmeasured(f"the kernels have no time on {each.case.name} ({why})")
        by_events |= bool(ours.timing.by_events)
        if goal.unit in _USUAL:
            suffix, how = _USUAL[goal.unit]
            if not ((usual := _usual(results, each, suffix)) and usual.same_clock(ours.timing)):
                return unmeasured(f"the kernels have no time {how} by the same clock")
            values[each.case.name] = usual.latency_us.median / ours.timing.latency_us.median
        elif goal.unit != Unit.SPEED:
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
    detail += ", by CUDA events" if by_events else ""
    if CARD not in results.environment.device_kind:
        state, detail = State.UNMEASURED, f"it is for an {CARD}; this card gave {detail}"
    elif shortfall > 0:
        state, detail = State.MISSED, f"by {shortfall:.1%}, with {detail}"
    else:
        state = State.MET
    return Standing(goal.name, goal.target, goal.unit, state, value, list(values), detail)


def _usual(results: Results, other: Measurement, suffix: str) -> Timing | None:
    usual = (each for each in results.of(other.suite) if each.case.name + suffix == other.case.name)
    return next((each.outcomes[SUBJECT].timing for each in usual if SUBJECT in each.outcomes), None)


def _figure(unit: Unit, measurement: Measurement, timing: Timing) -> float:
    if unit == Unit.MICROSECONDS:
        return timing.latency_us.median
    rates = figures.rates(measurement.work, timing, None)
    return rates.gb_per_s if unit == Unit.GB_PER_S else rates.tflop_per_s
