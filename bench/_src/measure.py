"""One case: every contestant gets the same inputs, is checked, and is timed only if it was right."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Sequence

import torch

from bench._src import clock, environment, sizing
from bench._src.contestants import Contestant
from bench._src.results import Outcome, Status
from bench._src.shape import Shape
from parity._src import rule
from parity._tools import Case
from torch_ref.peers import Prepared, Problem

PLANS = 5
# Among a contestant's settings the first of these is reported, so that a right one never hides a wrong one.
PRECEDENCE = (Status.WRONG, Status.OK, Status.ERROR, Status.UNSUPPORTED)


def measure(shape: Shape, contestants: Sequence[Contestant], device: str) -> dict[str, Outcome]:
    torch.cuda.empty_cache()  # JAX cannot use what torch keeps from the last case.
    problem, expectation = _pose(shape, device)
    by_name: dict[str, list[Outcome]] = {}
    seats = max(1, sizing.seats(shape, environment.memory_bytes(device)))
    for heat in itertools.batched(contestants, seats):
        for contestant, outcome in zip(heat, _heat(heat, problem, expectation, device), strict=True):
            by_name.setdefault(contestant.name, []).append(outcome)
    return {name: min(outcomes, key=_rank) for name, outcomes in by_name.items()}


def _pose(shape: Shape, device: str) -> tuple[Problem, rule.Expectation]:
    shared = ("q_heads", "kv_heads", "head_dim", "page_size", "dtype", "causal", "window_size")
    q_lens = None if shape.decode else shape.q_lens
    case = Case(
        name=shape.name, q_lens=q_lens, kv_lens=shape.kv_lens, **{f: getattr(shape, f) for f in shared}
    )
    case = dataclasses.replace(
        case,
        spare_pages=max(0, shape.pool_pages - sum(case.page_counts)),
        spare_columns=max(0, shape.table_width - max(case.page_counts)),
    )
    inputs = case.inputs(device)
    k_cache, v_cache = inputs.caches
    arrays = inputs.q, k_cache, v_cache, inputs.page_table
    problem = Problem(*arrays, shape.q_lens, shape.kv_lens, append=shape.append, **case.options)
    return problem, rule.expect(case, inputs)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contestant that is ready to be called again."""

    contestant: Contestant
    prepared: Prepared
    first_s: float  # What its first plan and call took.
    first: Outcome

    @classmethod
    def start(cls, contestant: Contestant, problem: Problem, expectation: rule.Expectation) -> "Entry":
        prepared = contestant.prepare(problem)
        clock.torch_wait(problem.q.device.type)(None)
        torch.cuda.empty_cache()
        started = time.perf_counter()
        if prepared.plan:
            prepared.plan()
        result = prepared.call()
        contestant.wait(result)
        first_s = time.perf_counter() - started
        return cls(contestant, prepared, first_s, _judge(contestant, prepared, result, expectation))

    @property
    def eligible(self) -> bool:
        return self.first.status == Status.OK and not self.contestant.interpreted

    def finish(self, lap: clock.Lap, expectation: rule.Expectation, device: str) -> Outcome:
        """Checks one more call, because a kernel that keeps state can be right only the first time."""
        prepared, wait = self.prepared, self.contestant.wait
        result, peak_bytes = _call_watching_memory(prepared, device)
        wait(result)
        last = _judge(self.contestant, prepared, result, expectation)
        if last.status != Status.OK:
            return dataclasses.replace(
                last, reason=f"right at first, but after the timed calls {last.reason}"
            )
        plan_us = None
        if prepared.plan:
            planning = clock.Timed(prepared.plan, wait)
            plan_us = statistics.median(planning.host_and_wall_us()[1] for _ in range(PLANS))
        compile_s = max(0.0, self.first_s - (lap.timing.wall_us.median + (plan_us or 0)) / 1e6)
        return dataclasses.replace(
            last,
            timing=lap.timing,
            compile_s=compile_s,
            plan_us=plan_us or lap.plan_us,
            peak_bytes=peak_bytes,
        )


def _heat(
    heat: Sequence[Contestant], problem: Problem, expectation: rule.Expectation, device: str
) -> list[Outcome]:
    outcomes, entries = [], {}
    for lane, contestant in enumerate(heat):
        try:
            entry = Entry.start(contestant, problem, expectation)
        except Exception as error:
            outcomes.append(_refusal(contestant, error))
            try:
                clock.torch_wait(device)(None)
            except RuntimeError:  # After a CUDA error every call fails, and the others would get the blame.
                raise RuntimeError(f"{contestant.name} left the device unusable: {error}") from error
            continue
        outcomes.append(entry.first)
        if entry.eligible:
            entries[lane] = entry
    timed = [clock.Timed(entry.prepared.call, entry.contestant.wait) for entry in entries.values()]
    for (lane, entry), lap in zip(entries.items(), clock.race(timed, device), strict=True):
        outcomes[lane] = entry.finish(lap, expectation, device)
    return outcomes


def _call_watching_memory(prepared: Prepared, device: str) -> tuple[object, int | None]:
    """The result, and the most that the call held beyond its inputs. Torch keeps no count on a CPU."""
    reserved = prepared.reserved_bytes() if prepared.reserved_bytes else None
    if device != "cuda":
        return prepared.call(), reserved
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = prepared.call()
    return result, torch.cuda.max_memory_allocated() - before + (reserved or 0)


def _judge(
    contestant: Contestant, prepared: Prepared, result: object, expectation: rule.Expectation
) -> Outcome:
    verdict = expectation.judge(prepared.output(result))
    worst = verdict.out
    reason = f"row {worst.row}, head {worst.head} is off by {worst.share:.3g} times the allowance"
    return Outcome(
        status=Status.OK if verdict.passed else Status.WRONG,
        reason="" if verdict.passed else reason,
        setting=contestant.setting,
        differences=prepared.differences,
        allowance_used=verdict.share,
        max_error=verdict.max_error,
        max_error_ratio=verdict.max_error_ratio,
    )


def _refusal(contestant: Contestant, error: Exception) -> Outcome:
    message = " ".join(str(error).split())[:400]
    if isinstance(error, NotImplementedError):
        return Outcome(Status.UNSUPPORTED, message, contestant.setting)
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in message.lower():
        return Outcome(Status.UNSUPPORTED, "it ran out of memory", contestant.setting)
    return Outcome(Status.ERROR, f"{type(error).__name__}: {message}", contestant.setting)


def _rank(outcome: Outcome) -> tuple[int, float]:
    return PRECEDENCE.index(outcome.status), outcome.timing.latency_us.median if outcome.timing else 0
