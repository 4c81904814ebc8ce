"""The timing stage's cases: a sample of every suite, led by the cases that the goals name."""

import dataclasses
import random
from collections.abc import Sequence

from bench._src import jobs
from bench._src.process.finding import Finding, Result
from bench._src.results import Measurement, Results, Status
from bench._src.shape import Shape
from bench._src.suites import Suite, built_in, custom, features, rollouts, sizing, trace
from bench._src.suites.engine import Request
from bench._src.suites.sampling import spanning
from bench._src.suites.suite import uniform
from bench._src.timing import partial

# Left to `run`: on a GPU these compile for minutes, or once for each sequence.
SLOW_TO_START = ("flashinfer", "sdpa")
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


def _in_pages_of_1(case: Shape) -> Shape:
    return dataclasses.replace(case, name=f"{case.name}-page1", page_size=1)


PAGED_DECODE, PAGED_PREFILL = uniform(64, 1, 4096, append=True), uniform(1, 8192, 8192)
FP8_POOL = uniform(64, 1, 4096, append=True, kv_dtype="fp8")
WIDE_TABLE = dataclasses.replace(LAST_STEP, name=f"{LAST_STEP.name}-wide", table_width=2048)
LONG_DECODE = uniform(1, 1, 131072, q_heads=8, kv_heads=1, append=True)
HEAD_DIM_256 = dataclasses.replace(PAGED_PREFILL, name=f"{PAGED_PREFILL.name}-d256", head_dim=256)
SOFTCAP = uniform(1, 8192, 8192, softcap=50.0)
DECODE_GOALS = Suite(
    "decode-goals",
    "The pools, pages and lengths that the decode goals name: append one token, then attend.",
    (PAGED_DECODE, FP8_POOL, _in_pages_of_1(PAGED_DECODE), WIDE_TABLE, LONG_DECODE),
)
PREFILL_GOALS = Suite(
    "prefill-goals",
    "The pages and options that the prefill goals name.",
    (PAGED_PREFILL, _in_pages_of_1(PAGED_PREFILL), HEAD_DIM_256, SOFTCAP),
)
XLA_PATH = Suite(
    "xla-path",
    "The XLA path beside the kernels. It is what runs where they cannot.",
    (LAST_STEP, PAGED_DECODE, uniform(1, 4096, 4096), MIXED_STEP),
)
ROLLOUTS = rollouts.suite()
ROLLOUTS = dataclasses.replace(ROLLOUTS, cases=ROLLOUTS.cases[:4], landmarks=ROLLOUTS.landmarks[:4])
FORKS, LONERS = ROLLOUTS.cases[1::2]
_MODELS = built_in.open_models()
MLA_16, MLA_128 = _MODELS.cases[:2]
MLA_GOALS = Suite("mla-goals", "Decode on a latent pool, which the MLA goals name.", (MLA_16, MLA_128))
SERVER_CALLS = Suite(
    "server-calls",
    "What a server passes: cu_q_lens, an append and empty slots. Each is beside the call without the slots.",
    tuple(
        dataclasses.replace(case, name=f"{case.name}{f'-empty{slots}' * bool(slots)}", empty_rows=slots)
        for case, empty in (
            (uniform(4, 1, 1024, append=True), 60),
            (uniform(60, 1, 4096, append=True), 4),
            (uniform(1, 512, 512, append=True), 255),
        )
        for slots in (empty, 0)
    ),
)
TRAINING, INVARIANT, SPARSE = features.training(), features.invariant_decode(), features.sparse()
EIGHT_BIT, WIDE_HEADS, MASKS = features.eight_bit(), features.wide_heads(), features.masks()
FEATURES = (TRAINING, SPARSE, EIGHT_BIT, WIDE_HEADS, INVARIANT, MASKS)
# Suites of a few chosen cases. Each case that a goal needs is timed early, and of any other suite just one.
CHOSEN = (DECODE_GOALS, PREFILL_GOALS, ROLLOUTS, MLA_GOALS, *FEATURES)
_ALONE = (SERVER_CALLS, DECODE_GOALS, PREFILL_GOALS, ROLLOUTS, MLA_GOALS, INVARIANT, EIGHT_BIT, MASKS)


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
        *CHOSEN,
        SERVER_CALLS,
        dataclasses.replace(_MODELS, cases=_MODELS.cases[2:], landmarks=()),
        XLA_PATH,
        custom.from_flags(length=(4096, 9000, 77), queries=(4,), q_heads=64, kv_heads=8),
    ]
    return [published if published and published.name == suite.name else suite for suite in built]


def blank(suite: str, case: Shape, *, on_gpu: bool) -> Measurement:
    case, scaled = (case, "") if on_gpu else sizing.scaled(case, REHEARSAL_S)
    return Measurement(suite, case, {}, scaled)


def outcomes(blank: Measurement, *, on_gpu: bool, crashed: Sequence[str] = ()) -> Finding:
    """Peers take most of the time, and are left out where no goal names them."""
    if blank.suite == XLA_PATH.name:
        return jobs.outcomes(blank.case, guarded=True, peers=False)
    alone = any(blank.suite == suite.name for suite in _ALONE)
    peers = not alone or blank.case.name in (HEAD_DIM_256.name, SOFTCAP.name)
    without = (*(("xla", *SLOW_TO_START) if on_gpu else ()), *crashed)
    return jobs.outcomes(blank.case, guarded=True, peers=peers, without=without)


def judge(blank: Measurement, finding: Finding, *, on_gpu: bool) -> Finding:
    """The finding is about Pallas, unless the XLA path is the subject. The measurement has the others."""
    found = partial.measurement(blank, finding)
    if found.fault:
        return Finding(finding.result, finding.detail, found)
    ours = found.outcomes["pallas" if on_gpu and blank.suite != XLA_PATH.name else "xla"]
    return Finding(RESULTS[ours.status], ours.reason or finding.detail, found, ours.kernel)


def peers_that_crashed(record: Results) -> list[str]:
    """Each would most likely do so again, and take the other peers' times with it."""
    return [
        peer.name
        for _, peer, outcome in record.having(Status.ERROR)
        if outcome.reason.startswith(partial.ENDED)
    ]
