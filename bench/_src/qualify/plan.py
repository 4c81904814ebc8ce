"""The tasks, most valuable first: whatever the deadline leaves out, the next run takes up."""

import dataclasses
import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from bench._src import jobs
from bench._src.process.finding import Finding
from bench._src.qualify import (
    ampere,
    assembler,
    checks,
    code_hash,
    costs,
    feature_cases,
    goals,
    greedy_tokens,
    invariance,
    model_step,
    sanitizer,
    timed_cases,
    variants,
)
from bench._src.qualify.task import PROVENANCE, Batch, Task
from bench._src.shape import Shape
from bench._src.suites import Suite
from bench._src.suites.sampling import interleave
from jax_attn import Pallas
from jax_attn._tools import CARDS, Implementation
from parity._tools import SUITES, Case, Size

STAGES = (
    *(
        "smallest",
        "features",
        "variants",
        "field",
        "workloads",
        "huge-pool",
        "repeat",
        "program",
        "sanitizer",
    ),
    *("timing", "costs", "ampere", "ampere-timing", "model", "tokens"),
)
NOT_REHEARSED = ("program", "huge-pool", "tokens")
REHEARSED_CARD = "H100"
SMALL_LIMIT_S = 60
LARGE_LIMIT_S = 120
PLANNED_BYTES = 80e9  # A card with less memory gets fewer children at a time,
MODEL_BYTES = 60e9  # and one with less than this no model.

# Ragged loads and stores come first: the interpreter and the compiler say least about them.
SMALLEST = (
    Case(name="prefill-9", q_lens=(9,), kv_lens=(9,), q_heads=1, kv_heads=1),
    Case(name="decode-3", kv_lens=(3,), q_heads=1, kv_heads=1),
    Case(name="prefill-ragged", q_lens=(3, 45, 1), kv_lens=(3, 200, 70), q_heads=10, kv_heads=2, append=True),
    Case(name="decode-ragged", kv_lens=(3, 300, 70), q_heads=10, kv_heads=2, num_splits=2, append=True),
)
# Every way in which the kernels share out work, each with an append. They are longer than the KV pipeline, so
# that its buffers are reused under the sanitizer's eyes.
STREAM_K = dataclasses.replace(SMALLEST[3], name="decode-stream-k", kv_lens=(3, 2500, 70), num_splits=None)
PATHS = (
    dataclasses.replace(SMALLEST[2], name="prefill-split-kv", kv_lens=(2500, 1400, 70)),
    STREAM_K,
    dataclasses.replace(STREAM_K, name="decode-unsplit", num_splits=1),
    dataclasses.replace(STREAM_K, name="decode-speculative", q_lens=(3, 4, 1)),
    dataclasses.replace(
        STREAM_K, name="decode-with-a-prompt", kv_lens=(3, 2500, 70, *[0] * 17), q_lens=(1, 70, 4, *[0] * 17)
    ),
    dataclasses.replace(STREAM_K, name="decode-fp8-page-1", kv_dtype="float8_e4m3fn", page_size=1),
)
# What the workloads and the field cases leave at one value.
SETTINGS: dict[str, dict[str, Any]] = {
    "float16": {"dtype": "float16"},
    "head-dim-64": {"head_dim": 64},
    "page-16": {"page_size": 16},
    "page-32": {"page_size": 32},
    "page-128": {"page_size": 128},
    "page-256": {"page_size": 256},
    "group-128": {"q_heads": 128, "kv_heads": 1},
}
AMPERE_SETTINGS: dict[str, dict[str, Any]] = {
    "head-dim-80-page-12": {"head_dim": 80, "page_size": 12},
    "fp8": {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads"},
}
# Enough blocks to fill the card several times, and enough tiles to wrap the KV pipeline many times.
BUSY = (
    Case(name="prefill", q_lens=(1500, 1, 333, 2049), kv_lens=(1500, 4000, 5000, 2049)),
    Case(name="prefill-window", q_lens=(1500, 700), kv_lens=(3000, 700), window_size=(300, 0), page_size=16),
    Case(name="prefill-split-kv", q_lens=(4, 1, 300), kv_lens=(30001, 9000, 700)),
    Case(name="decode-speculative", q_lens=(4, 1, 8), kv_lens=(9000, 5, 30001), append=True),
    Case(name="decode-unsplit", kv_lens=tuple(range(1, 2000, 31)), q_heads=32, kv_heads=8, num_splits=1),
    Case(name="decode-short", kv_lens=(2048, 1, 1025, 1500), q_heads=32, kv_heads=8, append=True),
    Case(name="decode-stream-k", kv_lens=(30001, 5, 9000), q_heads=32, kv_heads=8, append=True),
    Case(name="decode-batch", kv_lens=tuple(range(1, 4000, 31)), q_heads=32, kv_heads=8, append=True),
)
# A pool far larger than anything else in the call, so that a copy of it would show.
PROGRAMS = tuple(dataclasses.replace(case, spare_pages=2**16 // case.page_size) for case in PATHS)
OUT_OF_BOUNDS = ("field/page-id-is-pool-size-prefill", "field/page-id-is-pool-size-decode")


@dataclasses.dataclass(frozen=True)
class Scale:
    implementation: Implementation
    size: Size
    device: str
    tasks_per_batch: int | None
    children: int
    runs: int
    timed_per_suite: int

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


GPU = Scale("pallas", "full", "cuda", None, children=12, runs=100, timed_per_suite=6)
REHEARSAL = Scale("interpret", "interpreter", "cpu", 2, children=1, runs=2, timed_per_suite=1)


def batches(scale: Scale, suites: Sequence[Suite], memory: int, card: str) -> list[Batch]:
    def batch(stage: str, tasks: Iterable[Task], children: int = 1, *, hands_over: bool = False) -> Batch:
        chosen = itertools.islice(tasks, None if stage == "timing" else scale.tasks_per_batch)
        children = min(children, scale.children, math.ceil(children * memory / PLANNED_BYTES))
        # A rehearsal's arrays are small, and starting a child takes longer than most of its tasks.
        hands_over |= not scale.on_gpu
        return Batch([dataclasses.replace(task, stage=stage) for task in chosen], children, hands_over)

    def parity(cases: Iterable[Case], limit_s: float, *, built_in: bool = True) -> Iterator[Task]:
        for case in cases:
            sent = checks.BuiltIn(scale.size, case.name) if built_in else case
            yield _task(case, partial(checks.parity, sent, scale.implementation), limit_s)

    hopper = CARDS[card].has_wgmma
    settings = [
        dataclasses.replace(case, name=f"{case.name}-{label}", **fields)
        for label, fields in (SETTINGS if scale.on_gpu else {}).items()
        for case in SMALLEST[2:]
    ]
    paths = (
        feature_cases.PATHS
        if scale.on_gpu
        else [dataclasses.replace(SMALLEST[0], name="packed", packed=True)]
    )
    varieties = feature_cases.VARIETIES if scale.on_gpu else ()
    large = "steps", "grid", "prefill"
    field = interleave(cases(scale.size) for name, cases in SUITES.items() if name not in large)
    huge = [case for case in field if "huge-pool" in case.name]
    workloads = interleave(SUITES[name](scale.size) for name in large)
    first_goals, other_goals, samples = _timings(scale, suites, memory, card)
    first = batch("smallest", parity([*SMALLEST, *PATHS], SMALL_LIMIT_S, built_in=False), 12, hands_over=True)
    # The larger a batch's arrays, the fewer children share the card's memory.
    planned = [
        dataclasses.replace(first, tasks=[*first.tasks, *_provenance(scale, card)]),
        batch("features", parity(paths, SMALL_LIMIT_S, built_in=False), 12, hands_over=True),
        batch("timing", first_goals),
        batch("variants", _variants(scale, card), 8, hands_over=True),
        batch(
            "features",
            [*_invariance(scale), *parity(varieties, SMALL_LIMIT_S, built_in=False)],
            12,
            hands_over=True,
        ),
        batch("smallest", parity(settings, SMALL_LIMIT_S, built_in=False), 12, hands_over=True),
        batch("repeat", _repeats(scale), 6, hands_over=True),
        batch("timing", other_goals),
        batch("program", _programs(scale), 3),
        batch("tokens", _tokens(scale)),
        batch("timing", [Task(jobs.ceilings, SMALL_LIMIT_S, "ceilings"), *_comparisons(scale, card)]),
        batch("sanitizer", _sanitized(scale, scale.implementation, PATHS + feature_cases.PATHS), 12),
        batch("field", parity((case for case in field if case not in huge), SMALL_LIMIT_S), 12),
        batch("workloads", parity(workloads, LARGE_LIMIT_S), 5),
        batch("huge-pool", parity(huge, SMALL_LIMIT_S)),
        batch("timing", samples),
        batch("costs", _costs(scale), 10),
    ]
    if hopper:  # It can run the other cards' kernels too, and may be the only GPU that ever does.
        planned.append(batch("ampere", _ampere_checks(scale), 12))
    if scale.on_gpu:
        planned.append(batch("ampere-timing", _ampere_timings(hopper)))
    if memory >= MODEL_BYTES or not scale.on_gpu:
        planned.append(batch("model", [_model_step(scale)]))
    return planned


def _provenance(scale: Scale, card: str) -> Iterator[Task]:
    """A rehearsal assembles nothing, and hashes one call."""
    calls = tuple(code_hash.CALLS)[: None if scale.on_gpu else 1]
    yield Task(partial(code_hash.find, card, calls), LARGE_LIMIT_S, "code-hash", stage=PROVENANCE)
    if scale.on_gpu:
        yield Task(assembler.find, SMALL_LIMIT_S, "ptxas", stage=PROVENANCE)


def _invariance(scale: Scale) -> Iterator[Task]:
    """The interpreter has no decode kernel, so a rehearsal has none."""
    for case in [feature_cases.INVARIANT] * scale.on_gpu:
        yield Task(partial(invariance.check, case, scale.implementation), LARGE_LIMIT_S, case.name)


def _variants(scale: Scale, card: str) -> Iterator[Task]:
    """The interpreter runs only prefill, so a rehearsal takes its variants."""
    on_gpu = {"prefill": PATHS[:1], "decode": (STREAM_K,), "mla": (feature_cases.MLA,)}
    cases = on_gpu if scale.on_gpu else {"prefill": SMALLEST[:1]}
    for variant in variants.of(card):
        for case in cases.get(variant.kernel, ()):
            run = partial(variants.parity, variant, case)
            yield _task(case, run, SMALL_LIMIT_S, f"{variant.name}/{case.name}")


def _comparisons(scale: Scale, card: str) -> Iterator[Task]:
    for variant in variants.of(card) if scale.on_gpu else ():
        for case in variant.timed_on:
            run = partial(variants.compare, variant, case)
            yield Task(run, LARGE_LIMIT_S, f"{variant.name}/{case.name}", f"paged_{variant.kernel}")


def _programs(scale: Scale) -> Iterator[Task]:
    """The interpreter copies the pools, and a CPU has no command buffers, so a rehearsal has none."""
    for case in PROGRAMS if scale.on_gpu else ():
        yield _task(case, partial(checks.program, case, scale.implementation), SMALL_LIMIT_S)


def _tokens(scale: Scale) -> Iterator[Task]:
    """A real model would be most of a rehearsal."""
    if scale.on_gpu:
        run = partial(greedy_tokens.check, scale.implementation)
        yield Task(run, LARGE_LIMIT_S, "sglang-jax", "paged_decode")


def _repeats(scale: Scale) -> Iterator[Task]:
    for case in interleave([BUSY, feature_cases.BUSY]) if scale.on_gpu else SMALLEST[3:]:
        check = partial(checks.repeat, case, scale.implementation, scale.runs, scale.device)
        yield _task(case, check, SMALL_LIMIT_S)


def _sanitized(scale: Scale, implementation: Implementation, paths: Sequence[Case]) -> Iterator[Task]:
    def task(tool: str, case: Case, sent: Case | checks.BuiltIn) -> Task:
        # torch stays on the CPU, so that every kernel that the sanitizer sees is ours.
        check = pickle.dumps(partial(checks.repeat, sent, implementation, 1, "cpu"))
        run = partial(sanitizer.sanitize, tool, check)
        return Task(run, LARGE_LIMIT_S, f"{tool}/{case.name}", kernel_of(case))

    for tool, case in itertools.product(sanitizer.TOOLS, paths):
        yield task(tool, case, case)
    field = {case.name: case for case in SUITES["field"](scale.size)}
    for name in OUT_OF_BOUNDS:
        yield task("memcheck", field[name], checks.BuiltIn(scale.size, name))


def _timings(scale: Scale, suites: Sequence[Suite], memory: int, card: str) -> list[list[Task]]:
    """One goal of each suite; the other goals and a server's calls; and more of each suite.

    The goals of the card at hand go first. Among the last, so do the suites whose goals span them.
    """
    able = {suite.name: suite.in_order(memory)[: scale.timed_per_suite] for suite in suites}
    taken: set[tuple[str, str]] = set()

    def tasks(suite: str, cases: Iterable[Shape]) -> Iterator[Task]:
        for case in (case for case in cases if (suite, case.name) not in taken):
            taken.add((suite, case.name))
            blank = timed_cases.blank(suite, case, on_gpu=scale.on_gpu)
            run = partial(timed_cases.outcomes, blank, on_gpu=scale.on_gpu)
            kernel = None if suite == timed_cases.XLA_PATH.name else kernel_of(case)
            yield Task(run, LARGE_LIMIT_S, f"{suite}/{case.name}", kernel, blank)

    def for_goals(chosen: Iterable[goals.Goal]) -> Iterator[Task]:
        for goal in chosen:
            yield from tasks(
                goal.suite, goal.needs(able[goal.suite]) if goal.suite in few else able[goal.suite][:1]
            )

    few = {suite.name for suite in timed_cases.CHOSEN}
    by_suite: dict[str, list[goals.Goal]] = {}
    for goal in sorted(goals.GOALS, key=lambda goal: goal.card != card):
        by_suite.setdefault(goal.suite, []).append(goal)
    served = timed_cases.SERVER_CALLS.name
    first = list(for_goals(own[0] for own in by_suite.values()))
    second = [*for_goals(interleave(by_suite.values())), *tasks(served, able[served])]
    spanned = interleave(tasks(name, able[name]) for name in by_suite if name not in few)
    return [first, second, [*spanned, *interleave(itertools.starmap(tasks, able.items()))]]


def _ampere_checks(scale: Scale) -> Iterator[Task]:
    """They have no kernel's name, because they are no evidence for this card's own kernels."""
    paths = PATHS if scale.on_gpu else SMALLEST[:2]
    others = (
        dataclasses.replace(case, name=f"{case.name}-{name}", **fields)
        for name, fields in AMPERE_SETTINGS.items()
        for case in paths[:2]
    )
    for card, case in [*itertools.product(("A100", "L40S"), paths), *(("L40S", case) for case in others)]:
        run = partial(checks.parity, case, Pallas(gpu=card, interpret=not scale.on_gpu))
        yield Task(run, SMALL_LIMIT_S, f"{card}/{case.name}")
    for case in feature_cases.PATHS if scale.on_gpu else ():
        yield Task(partial(checks.parity, case, Pallas(gpu="A100")), SMALL_LIMIT_S, f"A100/{case.name}")
    for case in BUSY[0], BUSY[-1], feature_cases.BUSY[0]:
        run = partial(checks.repeat, case, Pallas(gpu="A100"), scale.runs, scale.device)
        yield Task(run, SMALL_LIMIT_S, f"repeat/{case.name}")
    for task in _sanitized(scale, Pallas(gpu="A100"), PATHS + feature_cases.PATHS[:1]):
        yield dataclasses.replace(task, kernel=None)


def _ampere_timings(hopper: bool) -> Iterator[Task]:
    for case, goal in ampere.GOALS:
        yield Task(partial(ampere.compare, case, goal, on_hopper=hopper), LARGE_LIMIT_S, case.name)


def _costs(scale: Scale) -> Iterator[Task]:
    """A rehearsal times XLA, because the interpreter is never timed."""
    for option, call in itertools.product(costs.OPTIONS, costs.CALLS if scale.on_gpu else SMALLEST[1:2]):
        run = partial(costs.measure, call, option, scale.implementation if scale.on_gpu else "xla")
        kernel = kernel_of(costs.case(call, option)) if scale.on_gpu else None
        yield Task(run, LARGE_LIMIT_S, f"{call.name}/{option}", kernel)


def _model_step(scale: Scale) -> Task:
    if not scale.on_gpu:
        return Task(partial(model_step.measure, model_step.TINY, "xla"), LARGE_LIMIT_S, "decode-step")
    run = partial(model_step.measure, model_step.QWEN3_14B, scale.implementation)
    return Task(run, LARGE_LIMIT_S, "decode-step", "paged_decode")


def _task(case: Case, run: Callable[[], Finding], limit_s: float, name: str = "") -> Task:
    return Task(run, limit_s, name or case.name, kernel_of(case))


def kernel_of(case: Case | Shape) -> str:
    """What a task that hangs is charged to, by Hopper's routes. One that ends names its own kernel."""
    if case.gradients if isinstance(case, Case) else case.backward:
        return "paged_backward"
    if isinstance(case, Case):
        packed, rows = case.q_lens is not None, sum(case.query_counts) + case.padded_rows
    else:
        packed, rows = not case.decode or bool(case.empty_rows), sum(case.q_lens)
    batch = len(case.kv_lens) + (case.empty_rows if isinstance(case, Shape) else 0)
    tokens, group = math.ceil(rows / batch), case.q_heads // case.kv_heads
    few = (
        tokens <= 8 and (tokens <= 4 or rows <= 64) and tokens * group <= (64 if case.head_dim <= 192 else 32)
    )
    decodes = (few or not packed) and not case.batch_invariant
    if case.topk:
        return "paged_mla" if case.head_dim > 256 and case.latent and group > 32 else "paged_decode"
    if max(case.head_dim, case.v_head_dim or 0) > 256 and not (decodes and tokens * group <= 32):
        return "paged_mla"
    return "paged_decode" if decodes else "paged_prefill"
