"""How the modelled times stand against the H100's goals. A goal over a whole suite takes a sample of it."""

import dataclasses
import functools
import operator
import random
import statistics

from bench._src import work
from bench._src.qualify import timed_cases
from bench._src.qualify.goals import GOALS, Unit
from bench._src.shape import Shape
from bench._src.suites import built_in, rollouts, sampling
from bench._src.suites.suite import MODEL, uniform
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
_USUAL_SUFFIX = {Unit.PAGE_SPEED: timed_cases.PAGE_1, Unit.SHARED_SPEED: rollouts.ONCE}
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

    def launches(self, **settings):
        return calls.ours(*calls.as_served(self.case) if self.served else [self.case], **settings)

    @functools.cached_property
    def ours(self):
        return timing.of_call(self.case, self.launches(), timing.Constants.fitted())

    @functools.cached_property
    def outside(self):
        """The fastest outside kernel's name and time, if one takes the case."""
        constants = timing.Constants.fitted()
        times = (
            (kernel, timing.of_outside_call(self.case, outside.launches(kernel, self.case), constants))
            for kernel in outside.kernels_for(self.case)
        )
        return min(times, key=lambda pair: pair[1].us, default=None)

    @property
    def published_us(self):
        return PUBLISHED_US.get(self.case.name)


@dataclasses.dataclass(frozen=True)
class Standing:
    goal: str
    gap: float  # Our modelled time over the longest that meets the goal.
    cases: list[tuple[Modelled, float]]  # each with its own gap, worst first


def suites(trace=timed_cases.TRACE):
    """The cases of each suite that a goal names."""
    by_size = sorted(trace.cases, key=lambda step: sum(map(operator.mul, step.q_lens, step.kv_lens)))
    whole = timed_cases.DECODE_GOALS, timed_cases.PREFILL_GOALS, timed_cases.MLA_GOALS, timed_cases.ROLLOUTS
    cases = {suite.name: suite.cases for suite in whole} | {
        "decode-grid": [uniform(batch, 1, length, append=True) for batch, length in _GRID],
        "kvcache-steps": [timed_cases.LAST_STEP],
        "prefill-grid": [timed_cases.LONG_PREFILL],
        "flashinfer-prefill": [c for c in built_in.flashinfer_prefill().cases if c.name in _RECORDED],
        # The middle step of each fifth.
        "trace": sampling.spread(by_size, 2 * _TRACE_STEPS + 1)[1::2] or by_size,
    }
    by_name = {}  # Suites share a few cases.
    return {
        suite: [by_name.setdefault(case.name, Modelled(case, suite == "trace")) for case in members]
        for suite, members in cases.items()
    }


def standings(suites, only=""):
    """Those of the goals whose names hold `only`, worst first."""
    found = [_standing(goal, suites[goal.suite]) for goal in GOALS if only in goal.name]
    found += [plan_standing()] if only in _PLAN else []
    return sorted(found, key=lambda standing: -standing.gap)


def _standing(goal, suite):
    gaps = [(each, each.ours.us / allowed_us(goal, each, suite)) for each in suite if goal.covers(each.case)]
    over_cases = goal.over_cases if goal.over_cases is statistics.geometric_mean else max
    name = f"{goal.name}: {goal.unit.of(goal.target)}"
    return Standing(name, over_cases(gap for _, gap in gaps), sorted(gaps, key=lambda pair: -pair[1]))


def allowed_us(goal, modelled, suite):
    match goal.unit:
        case Unit.MICROSECONDS:
            return goal.target
        case Unit.GB_PER_S:
            return work.useful(modelled.case).bytes / goal.target / 1e3
        case Unit.TFLOP_PER_S:
            return work.useful(modelled.case).flops / goal.target / 1e6
        case Unit.SPEED:
            return min(filter(None, (modelled.outside[1].us, modelled.published_us))) / goal.target
    (usual,) = (each for each in suite if each.case.name + _USUAL_SUFFIX[goal.unit] == modelled.case.name)
    return usual.ours.us / goal.target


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
