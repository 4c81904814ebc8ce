"""The timing stage's cases: a sample of every suite, led by the cases that the goals name."""

import dataclasses
import random

from bench._src import jobs
from bench._src.process.finding import Finding, Result
from bench._src.results import Measurement, Status
from bench._src.shape import Shape
from bench._src.suites import Suite, built_in, custom, sizing, trace
from bench._src.suites.engine import Request
from bench._src.suites.sampling import spanning
from bench._src.suites.suite import uniform

# Left to `run`: on a GPU these compile for longer than the whole stage lasts, or once for each sequence.
SLOW_TO_START = ("xla", "flashinfer", "sdpa")
REHEARSAL_S = 0.1
RESULTS = {
    Status.OK: Result.PASSED,
    Status.WRONG: Result.FAILED,
    Status.UNSUPPORTED: Result.UNSUPPORTED,
    Status.ERROR: Result.CRASHED,
}

_rng = random.Random(0)
_REQUESTS = [Request(i * 100_000, _rng.randrange(100, 4000), _rng.randrange(20, 200)) for i in range(40)]
STEPS, TRACE = built_in.kvcache_steps(), trace.replay(_REQUESTS, "a made-up trace")

LAST_STEP = STEPS.cases[-1]
LARGE_DECODE = uniform(64, 1, 4096)
LONG_PREFILL = uniform(1, 16384, 16384)
MIXED_STEP = next(case for case in TRACE.cases if case.batch >= 16 and not case.decode)


def suites(published: Suite | None = None) -> list[Suite]:
    """A published table takes the place of the grid that it is for."""

    def led_by(case: Shape, suite: Suite) -> Suite:
        return dataclasses.replace(suite, landmarks=(case.name, *suite.landmarks))

    recorded = built_in.flashinfer_prefill()
    built = [
        led_by(LAST_STEP, STEPS),
        led_by(LARGE_DECODE, built_in.decode_grid()),
        led_by(LONG_PREFILL, built_in.prefill_grid()),
        led_by(spanning(recorded.cases)[2], recorded),  # The median. The smallest has six queries.
        led_by(MIXED_STEP, TRACE),
        custom.from_flags(length=(4096, 9000, 77), queries=(4,), q_heads=64, kv_heads=8),
    ]
    return [published if published and published.name == suite.name else suite for suite in built]


def check(suite: str, case: Shape, *, on_gpu: bool) -> Finding:
    """The finding is about Pallas, or in a rehearsal about XLA. How the peers did is in the measurement."""
    case, scaled = (case, "") if on_gpu else sizing.scaled(case, REHEARSAL_S)
    outcomes = jobs.outcomes(case, interpret=False, without=SLOW_TO_START if on_gpu else ()).value
    ours = outcomes["pallas" if on_gpu else "xla"]
    return Finding(RESULTS[ours.status], ours.reason, Measurement(suite, case, outcomes, scaled))
