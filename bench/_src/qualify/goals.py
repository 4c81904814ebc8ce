"""The goals for an H100 and for a B200, and how a run stands against each."""

import dataclasses
import enum
import statistics
from collections.abc import Callable, Iterable, Sequence

from bench._src.qualify import timed_cases
from bench._src.report import figures
from bench._src.results import Measurement, Outcome, Results, Timing
from bench._src.shape import ITEM_BYTES, Shape
from bench._src.suites.suite import Field, Suite

CARD = "H100"
SUBJECT = "pallas"


class State(enum.StrEnum):
    MET = "met"
    MISSED = "missed"
    UNMEASURED = "unmeasured"


class Unit(enum.StrEnum):
    MICROSECONDS = "µs"
    GB_PER_S = "GB/s"
    TFLOP_PER_S = "TFLOP/s"
    SPEED = "times the fastest peer's speed"
    PAGE_SPEED = "times the speed with pages of 64"
    SHARED_SPEED = "times the speed without share_prefixes"
    INVARIANT_SPEED = "times the speed without batch_invariant"
    NARROW_SPEED = "times the speed in bfloat16"
    MASKED_SPEED = "times the speed with only the causal mask"
    MEMORY = "times the memory at a tenth of the tokens"

    def of(self, value: float) -> str:
        return f"{value:.2f} {self}" if self in (Unit.SPEED, *_USUAL) else f"{value:,g} {self}"

    @property
    def less_is_better(self) -> bool:
        return self in (Unit.MICROSECONDS, Unit.MEMORY)


# For a speed beside our own on the usual case: how that one differs.
_USUAL: dict[Unit, dict[str, Field]] = {
    Unit.PAGE_SPEED: {"page_size": 64},
    Unit.SHARED_SPEED: {"share_prefixes": False},
    Unit.INVARIANT_SPEED: {"batch_invariant": False},
    Unit.NARROW_SPEED: {"kv_dtype": None, "token_scales": False},
    Unit.MASKED_SPEED: {"causal": True, "range_block": None, "tree": False},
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


def _in_16_bits(case: Shape) -> bool:
    """A published table has FP8 rows, which few peers take."""
    return ITEM_BYTES[case.cache_dtype] == 2


@dataclasses.dataclass(frozen=True)
class Goal:
    name: str
    target: float
    unit: Unit
    suite: str
    over_cases: Callable[[Sequence[float]], float] = min
    covers: Callable[[Shape], bool] = _in_16_bits
    card: str = CARD

    def usual(self, case: Shape, among: Iterable[Shape]) -> Shape | None:
        """The case beside which this one is judged, if the goal needs one."""
        if self.unit == Unit.MEMORY:
            tenth = tuple(length // 10 for length in case.kv_lens)
            changes: dict[str, Field] = {"q_lens": tenth, "kv_lens": tenth}
        elif not (changes := _USUAL.get(self.unit, {})):
            return None
        wanted = dataclasses.replace(case, name="", **changes)
        return next((each for each in among if dataclasses.replace(each, name="") == wanted), None)

    def needs(self, cases: Sequence[Shape]) -> list[Shape]:
        """Those that it covers, each after its usual case."""
        pairs = ((self.usual(case, cases), case) for case in cases if self.covers(case))
        return [case for pair in pairs for case in pair if case]


def _large(case: Shape) -> bool:
    return case.kv_bytes >= 2**30 and _in_16_bits(case)


def _last_step(case: Shape) -> bool:
    return case.kv_lens == (1024,) * 4


def _long_prefill(case: Shape) -> bool:
    sizes = case.q_lens, case.kv_lens, case.q_heads, case.kv_heads
    return sizes == ((16384,), (16384,), 32, 8) and _in_16_bits(case)


def _is(*named: Shape) -> Callable[[Shape], bool]:
    return lambda case: any(case.name == each.name for each in named)


def _on(suite: Suite, name: str, target: float, unit: Unit, *places: int) -> Goal:
    """A goal for the worst of the suite's cases at those places."""
    return Goal(name, target, unit, suite.name, covers=_is(*(suite.cases[place] for place in places)))


def _in_pages_of_1(case: Shape) -> bool:
    return case.page_size == 1


_DECODE, _PREFILL, _US = timed_cases.DECODE_GOALS.name, timed_cases.PREFILL_GOALS.name, Unit.MICROSECONDS
_MLA, _MEAN = timed_cases.MLA_GOALS.name, statistics.geometric_mean
_MLA_128 = Goal("MLA decode with 128 heads", 680, Unit.TFLOP_PER_S, _MLA, covers=_is(timed_cases.MLA_128))
_PREFILL_16K = Goal("Causal prefill at 16k", 700, Unit.TFLOP_PER_S, "prefill-grid", covers=_long_prefill)
# A short qualification times the first goal of every suite before any suite's second.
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
    _MLA_128,
    Goal("MLA decode with 16 heads", 3050, Unit.GB_PER_S, _MLA, covers=_is(timed_cases.MLA_16)),
    _PREFILL_16K,
    Goal("flashinfer-prefill, geometric mean", 1.05, Unit.SPEED, "flashinfer-prefill", _MEAN),
    Goal("trace, geometric mean", 1.05, Unit.SPEED, "trace", _MEAN),
    Goal("Prefill at 8k in pages of 1", 0.8, Unit.PAGE_SPEED, _PREFILL, covers=_in_pages_of_1),
    Goal("Prefill at 8k, head_dim 256", 1, Unit.SPEED, _PREFILL, covers=_is(timed_cases.HEAD_DIM_256)),
    Goal("Prefill at 8k with softcap", 1, Unit.SPEED, _PREFILL, covers=_is(timed_cases.SOFTCAP)),
    _on(timed_cases.TRAINING, "Backward at 16k", 1, Unit.SPEED, 1),
    _on(timed_cases.TRAINING, "Packed forward, worst case", 1.05, Unit.SPEED, 0, 2),
    _on(timed_cases.TRAINING, "Memory of the backward at 16k", 11, Unit.MEMORY, 1),
    _on(timed_cases.SPARSE, "Sparse MLA decode", 430, Unit.TFLOP_PER_S, 0),
    _on(timed_cases.SPARSE, "Sparse MLA prefill", 660, Unit.TFLOP_PER_S, 1),
    _on(timed_cases.EIGHT_BIT, "Prefill at 16k with FP8 queries", 1050, Unit.TFLOP_PER_S, 5),
    _on(timed_cases.EIGHT_BIT, "Scaled decode of 64 x 4,096, worst case", 1.8, Unit.NARROW_SPEED, 1, 2),
    _on(timed_cases.EIGHT_BIT, "Prefill at 16k from an FP8 pool", 0.9, Unit.NARROW_SPEED, 4),
    _on(timed_cases.WIDE_HEADS, "Prefill at 8k, head_dim 192 with a V of 128", 1, Unit.SPEED, 0),
    _on(timed_cases.WIDE_HEADS, "Prefill at 8k, head_dim 512", 1, Unit.SPEED, 1),
    _on(
        timed_cases.INVARIANT,
        "Invariant decode, batch 1 to 64, worst case",
        0.85,
        Unit.INVARIANT_SPEED,
        1,
        3,
        5,
    ),
    _on(timed_cases.MASKS, "Prefill at 8k with key ranges", 0.95, Unit.MASKED_SPEED, 1),
    _on(timed_cases.MASKS, "Trees of 64 drafts", 0.95, Unit.MASKED_SPEED, 3),
    _on(timed_cases.ROLLOUTS, "16 forks of 8,192 tokens", 4, Unit.SHARED_SPEED, 1),
    _on(timed_cases.ROLLOUTS, "As many sequences that share nothing", 1 / 1.05, Unit.SHARED_SPEED, 3),
    dataclasses.replace(_PREFILL_16K, name="B200: causal prefill at 16k", target=1650, card="B200"),
    dataclasses.replace(_MLA_128, name="B200: MLA decode with 128 heads", target=1300, card="B200"),
    Goal("B200: decode of 64 x 4,096", 155, _US, _DECODE, covers=_is(timed_cases.PAGED_DECODE), card="B200"),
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
        usual = _usual(goal, results, each)
        if goal.unit == Unit.MEMORY:
            if not (usual and usual.peak_bytes and ours.peak_bytes):
                return unmeasured("the kernels' memory is not known at both sizes")
            values[each.case.name] = ours.peak_bytes / usual.peak_bytes
        elif goal.unit in _USUAL:
            if not (usual and usual.timing and usual.timing.same_clock(ours.timing)):
                how = goal.unit.removeprefix("times the speed ")
                return unmeasured(f"the kernels have no time {how} by the same clock")
            values[each.case.name] = usual.timing.latency_us.median / ours.timing.latency_us.median
        elif goal.unit != Unit.SPEED:
            values[each.case.name] = _figure(goal.unit, each, ours.timing)
        elif ratio := versus.ratio(each):
            values[each.case.name] = 1 / ratio.value
            peers |= {peer for peer in versus.peers if each.latency_us(peer)}
    if not values:
        return unmeasured("no peer has a time on its cases")

    value = goal.over_cases(list(values.values()))
    shortfall = (value / goal.target - 1) * (1 if goal.unit.less_is_better else -1)
    detail = f"{value:,.4g} on {next(iter(values)) if len(values) == 1 else f'{len(values)} cases'}"
    detail += f", against {', '.join(sorted(peers))}" if peers else ""
    detail += ", by CUDA events" if by_events else ""
    if goal.card not in results.environment.device_kind:
        state, detail = State.UNMEASURED, f"it is for the {goal.card}; this card gave {detail}"
    elif shortfall > 0:
        state, detail = State.MISSED, f"by {shortfall:.1%}, with {detail}"
    else:
        state = State.MET
    return Standing(goal.name, goal.target, goal.unit, state, value, list(values), detail)


def _usual(goal: Goal, results: Results, other: Measurement) -> Outcome | None:
    by_case = {each.case: each.outcomes.get(SUBJECT) for each in results.of(other.suite)}
    return by_case[usual] if (usual := goal.usual(other.case, by_case)) else None


def _figure(unit: Unit, measurement: Measurement, timing: Timing) -> float:
    if unit == Unit.MICROSECONDS:
        return timing.latency_us.median
    rates = figures.rates(measurement.work, timing, None)
    return rates.gb_per_s if unit == Unit.GB_PER_S else rates.tflop_per_s
