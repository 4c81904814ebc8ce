"""How the modelled times stand against the goals. A goal over a whole suite takes a sample of it."""

import dataclasses
import functools
import math
import operator
import random
import statistics

from bench._src import work
from bench._src.qualify import timed_cases
from bench._src.qualify.goals import GOALS, Unit
from bench._src.shape import Shape
from bench._src.suites import built_in, sampling
from bench._src.suites.suite import MODEL, uniform
from jax_attn._tools import cli
from tests.model import calls, outside, timing

# Not our measurements: the best of vLLM 0.24.0, SGLang 0.5.14 and TensorRT-LLM 1.3.0rc20 on an H100 80GB
# HBM3, in aiconfigurator-core 0.12.0. Each includes the append.
PUBLISHED_US = {
    "b1-kv1024-h32x8": 11.7,
    "b4-kv1024-h32x8": 13.0,
    "b1-kv32768-h32x8": 57.0,
    "b64-kv4096-h32x8": 353.6,
    "b256-kv128-h32x8": 76.1,
    "b256-kv1024-h32x8": 364.4,
    "b64-kv4096-h32x8-fp8": 183.0,
    "b1-kv131072-h8x1": 41.8,
    "b1-q16384-kv16384-h32x8": 3310.4,
}
_GRID = ((1, 1024), (4, 1024), (1, 32768), (64, 4096), (256, 128), (256, 1024))
_RECORDED = ("served-04-q291-b1", "served-08-q1243-b15", "served-16-q2527-b3", "recorded-01-q154-b1")
_TRACE_STEPS = 5
PLAN_SHARE = 0.05

_random = random.Random(0)
MIXED_STEP = Shape(
    name="mixed-256",
    q_lens=(*[1] * 255, 1793),
    kv_lens=(*(_random.randrange(100, 2000) for _ in range(255)), 1793),
    append=True,
    **MODEL,
)


@dataclasses.dataclass(frozen=True)
class Modelled:
    """One case."""

    case: Shape
    served: bool = False  # Our call is padded as a server pads it.
    card: timing.Card = timing.H100

    def launches(self, **settings):
        call = calls.as_served(self.case) if self.served else [self.case]
        return calls.ours(*call, gpu=self.card.name, **settings)

    def time_of(self, launches):
        return timing.of_call(self.case, launches, timing.Constants.fitted(self.card), self.card)

    @functools.cached_property
    def ours(self):
        cli.progress(f"Counting {self.case.name} on the {self.card.name}")
        return self.time_of(self.launches())

    @functools.cached_property
    def outside(self):
        """The fastest outside kernel's name and time, if one takes the case."""
        case, card, constants = self.case, self.card, timing.Constants.fitted(self.card)
        times = (
            (kernel, timing.of_outside_call(case, outside.launches(kernel, case, card=card), constants, card))
            for kernel in outside.kernels_for(case, card)
        )
        return min(times, key=lambda pair: pair[1].us, default=None)

    @property
    def published_us(self):
        return PUBLISHED_US.get(self.case.name) if self.card == timing.H100 else None


@dataclasses.dataclass(frozen=True)
class Standing:
    goal: str
    gap: float | None  # Our modelled time over the longest that meets the goal.
    cases: list[tuple[Modelled, float | None]]  # each with its own gap, worst first
    obstacle: str = ""  # Why there is no gap.


def suites(trace=timed_cases.TRACE, card=timing.H100):
    """The cases of each suite that a goal names."""
    by_size = sorted(trace.cases, key=lambda step: sum(map(operator.mul, step.q_lens, step.kv_lens)))
    cases = {suite.name: suite.cases for suite in timed_cases.CHOSEN} | {
        "decode-grid": [uniform(batch, 1, length, append=True) for batch, length in _GRID],
        "kvcache-steps": [timed_cases.LAST_STEP],
        "prefill-grid": [timed_cases.LONG_PREFILL],
        "flashinfer-prefill": [c for c in built_in.flashinfer_prefill().cases if c.name in _RECORDED],
        # The middle step of each fifth.
        "trace": sampling.spread(by_size, 2 * _TRACE_STEPS + 1)[1::2] or by_size,
    }
    known = {}  # Suites share a few cases.
    return {
        suite: [known.setdefault(case, Modelled(case, suite == "trace", card)) for case in members]
        for suite, members in cases.items()
    }


def standings(suites, only="", card=timing.H100):
    """Those of the card's goals of speed whose names hold `only`, worst first. No other case is run."""
    chosen = [goal for goal in GOALS if goal.card == card.name and goal.unit != Unit.MEMORY]
    found = [_standing(goal, suites[goal.suite]) for goal in chosen if only.lower() in goal.name.lower()]
    found += [plan_standing()] if card == timing.H100 and only.lower() in _PLAN.lower() else []
    return sorted(found, key=lambda standing: -(standing.gap or math.inf))


def _standing(goal, suite):
    name = f"{goal.name}: {goal.unit.of(goal.target)}"
    try:
        times = [
            (each, each.ours.us, allowed_us(goal, each, suite)) for each in suite if goal.covers(each.case)
        ]
    except NotImplementedError as refusal:
        return Standing(name, None, [], f"no kernel serves it: {refusal}")
    if not all(allowed for *_, allowed in times):
        return Standing(
            name, None, [(each, None) for each, *_ in times], "no outside kernel is modelled on it"
        )
    gaps = sorted(((each, us / allowed) for each, us, allowed in times), key=lambda pair: -pair[1])
    over_cases = goal.over_cases if goal.over_cases is statistics.geometric_mean else max
    return Standing(name, over_cases(gap for _, gap in gaps), gaps)


def allowed_us(goal, modelled, suite):
    match goal.unit:
        case Unit.MICROSECONDS:
            return goal.target
        case Unit.GB_PER_S:
            return work.useful(modelled.case).bytes / goal.target / 1e3
        case Unit.TFLOP_PER_S:
            return work.useful(modelled.case).flops / goal.target / 1e6
        case Unit.SPEED:
            theirs = filter(None, (modelled.outside and modelled.outside[1].us, modelled.published_us))
            return min((us / goal.target for us in theirs), default=None)
    by_case = {each.case: each for each in suite}
    return by_case[goal.usual(modelled.case, by_case)].ours.us / goal.target


_PLAN = "The plan of a mixed step of 256 sequences"
MIXED = Modelled(MIXED_STEP, served=True)


def plan_share():
    """Of `paged_plan` in the modelled time of a mixed step of 256 sequences, its own launch included."""
    return MIXED.ours.share("paged_plan")


def plan_standing():
    name, gap = (
        f"{_PLAN}: {PLAN_SHARE:.0%} of its time; it takes {plan_share():.1%}",
        plan_share() / PLAN_SHARE,
    )
    return Standing(name, gap, [(MIXED, gap)])
