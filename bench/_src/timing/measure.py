"""One case: every backend gets the same inputs, is checked, and is timed only if it was right."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Sequence

import torch

from bench._src import environment
from bench._src.backends import Backend
from bench._src.backends.backend import OurPrepared
from bench._src.process import interim
from bench._src.results import Outcome, Status, Timing
from bench._src.shape import Shape
from bench._src.suites import sizing
from bench._src.timing import clock, framework, inputs
from bench._src.timing.judging import Judge
from bench._src.timing.partial import Partial
from torch_ref.peers import Prepared, Problem

PLANS = 5
# Among a backend's settings the first of these is reported, so that a right one never hides a wrong one.
PRECEDENCE = (Status.WRONG, Status.OK, Status.ERROR, Status.UNSUPPORTED)


def measure(
    shape: Shape, backends: Sequence[Backend], device: str, *, guarded: bool = False
) -> dict[str, Outcome]:
    """If `guarded`, ours are also timed before any peer runs, and the parent hears of each step."""
    torch.cuda.empty_cache()  # JAX cannot use what torch keeps from the last case.
    problem, judge = inputs.pose(shape, device)
    outcomes: dict[Backend, Outcome] = {}
    entries: list[Entry] = []

    def time_entries() -> None:
        timed = [clock.Timed(entry.prepared.call, entry.backend.framework) for entry in entries]
        for entry, timing in zip(entries, clock.time_in_turns(timed, device), strict=True):
            outcomes[entry.backend] = entry.finish(timing, judge, device)
        entries[:] = [entry for entry in entries if outcomes[entry.backend].timing]

    def announce(peer: str | None) -> None:
        if guarded:
            interim.send(Partial(_by_name(outcomes), peer))

    for group in itertools.batched(
        backends, max(1, sizing.group_size(shape, environment.memory_bytes(device)))
    ):
        for backend in group:
            if guarded and not backend.ours and all(each.ours for each in outcomes):
                time_entries()
            announce(None if backend.ours else backend.name)
            outcomes[backend] = _start(backend, problem, judge, entries)
        announce(None)
        time_entries()
        entries.clear()
    return _by_name(outcomes)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A backend that is ready to be called again."""

    backend: Backend
    prepared: Prepared
    first_s: float  # What its first plan and call took.
    first: Outcome

    @classmethod
    def start(cls, backend: Backend, problem: Problem, judge: Judge) -> "Entry":
        prepared = backend.prepare(problem)
        framework.torch_on(problem.q.device.type).wait(None)
        torch.cuda.empty_cache()
        started = time.perf_counter()
        if prepared.plan:
            prepared.plan()
        result = prepared.call()
        backend.framework.wait(result)
        first_s = time.perf_counter() - started
        return cls(backend, prepared, first_s, _outcome(backend, prepared, result, judge))

    @property
    def eligible(self) -> bool:
        return self.first.status == Status.OK and not self.backend.interpreted

    def finish(self, timing: Timing, judge: Judge, device: str) -> Outcome:
        """Checks one more call, because a kernel that keeps state can be right only the first time."""
        prepared = self.prepared
        result, peak_bytes = _call_watching_memory(prepared, device)
        self.backend.framework.wait(result)
        last = _outcome(self.backend, prepared, result, judge)
        if last.status != Status.OK:
            return dataclasses.replace(
                last, reason=f"right at first, but after the timed calls {last.reason}"
            )
        plan_us = None
        if prepared.plan:
            planning = clock.Timed(prepared.plan, self.backend.framework)
            plan_us = statistics.median(planning.host_and_wall_us()[1] for _ in range(PLANS))
        compile_s = max(0.0, self.first_s - (timing.wall_us.median + (plan_us or 0)) / 1e6)
        return dataclasses.replace(
            last,
            timing=timing,
            compile_s=compile_s,
            plan_us=plan_us or timing.outside_kernels_us,
            peak_bytes=peak_bytes,
        )


def _start(backend: Backend, problem: Problem, judge: Judge, entries: list[Entry]) -> Outcome:
    """How its first call went. If that earns it a time, it joins the entries."""
    try:
        entry = Entry.start(backend, problem, judge)
    except Exception as error:
        try:
            framework.torch_on(problem.q.device.type).wait(None)
        except RuntimeError:  # After a CUDA error every call fails, and the others would get the blame.
            raise RuntimeError(f"{backend.name} left the device unusable: {error}") from error
        return _refusal(backend, error)
    if entry.eligible:
        entries.append(entry)
    return entry.first


def _by_name(outcomes: dict[Backend, Outcome]) -> dict[str, Outcome]:
    by_name: dict[str, list[Outcome]] = {}
    for backend, outcome in outcomes.items():
        by_name.setdefault(backend.name, []).append(outcome)
    return {name: min(own, key=_rank) for name, own in by_name.items()}


def _call_watching_memory(prepared: Prepared, device: str) -> tuple[object, int | None]:
    """The result, and the most that the call held beyond its inputs. Torch keeps no count on a CPU."""
    reserved = prepared.reserved_bytes() if prepared.reserved_bytes else None
    if device != "cuda":
        return prepared.call(), reserved
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = prepared.call()
    return result, torch.cuda.max_memory_allocated() - before + (reserved or 0)


def _outcome(backend: Backend, prepared: Prepared, result: object, judge: Judge) -> Outcome:
    return dataclasses.replace(
        judge(prepared.output(result)),
        setting=backend.setting,
        differences=prepared.differences,
        kernel=prepared.kernel if isinstance(prepared, OurPrepared) else "",
    )


def _refusal(backend: Backend, error: Exception) -> Outcome:
    message = " ".join(str(error).split())[:400]
    if isinstance(error, NotImplementedError):
        return Outcome(Status.UNSUPPORTED, message, backend.setting)
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in message.lower():
        return Outcome(Status.UNSUPPORTED, "it ran out of memory", backend.setting)
    return Outcome(Status.ERROR, f"{type(error).__name__}: {message}", backend.setting)


def _rank(outcome: Outcome) -> tuple[int, float]:
    return PRECEDENCE.index(outcome.status), outcome.timing.latency_us.median if outcome.timing else math.inf
