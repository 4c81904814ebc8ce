"""One clock for every backend: CUPTI on a GPU, or else CUDA events; the wall clock on a CPU."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from bench._src.results import Spread, Timing
from bench._src.timing import cupti, events
from bench._src.timing.framework import Framework

ROUNDS = 3
TURN_US = 10_000  # A turn makes as many calls as fit in this time,
MAX_CALLS = 7  # up to this many.
EVICTION_BYTES = 2**29  # Several times any card's L2.


@dataclasses.dataclass(frozen=True, eq=False)
class Timed:
    launch: Callable[[], object]
    framework: Framework

    def host_and_wall_us(self) -> tuple[float, float]:
        start = time.perf_counter()
        result = self.launch()
        launched = time.perf_counter()
        self.framework.wait(result)
        return (launched - start) * 1e6, (time.perf_counter() - start) * 1e6


@dataclasses.dataclass(frozen=True)
class Call:
    of: Timed | None  # None evicts the L2 cache.
    counts: bool = False


def time_in_turns(entries: Sequence[Timed], device: str) -> list[Timing]:
    """Times calls that have already run once. They take turns, so that drift reaches all of them alike."""
    if not entries:
        return []
    warm = [call for entry in entries for call in _turn(entry)] * ROUNDS
    samples = _by_entry(warm, [call.of.host_and_wall_us() for call in warm if call.of])
    host, wall = ([_spread([pair[i] for pair in own]) for own in samples] for i in range(2))
    calls = list(map(len, samples))
    if device != "cuda":
        return [Timing(us, None, None, us, count) for us, count in zip(wall, calls, strict=True)]

    # Passes of their own, because tracing slows the host.
    cold = [each for call in warm if call.counts for each in (Call(None), call)]
    _evict_l2()  # Its first call allocates.
    try:
        warm_work, cold_work = (_traced(schedule) for schedule in (warm, cold))
    except cupti.NoTrace as reason:
        host_us = {entry: us.p90 for entry, us in zip(entries, host, strict=True)}
        latency, cold_latency = (_by_events(schedule, host_us) for schedule in (warm, cold))
        timings = map(Timing, latency, cold_latency, host, wall, calls)
        return [dataclasses.replace(timing, by_events=str(reason)) for timing in timings]
    latency, cold_latency = (
        [_spread(list(map(cupti.busy_us, own))) for own in work] for work in (warm_work, cold_work)
    )
    return list(map(Timing, latency, cold_latency, host, wall, calls, map(_outside_kernels_us, warm_work)))


def _turn(entry: Timed) -> list[Call]:
    """A short call is preceded by one that warms the caches and does not count."""
    _, wall_us = entry.host_and_wall_us()
    calls = min(MAX_CALLS, int(TURN_US / wall_us))
    return [Call(entry), *[Call(entry, counts=True)] * calls] if calls else [Call(entry, counts=True)]


def _traced(schedule: Sequence[Call]) -> list[list[list[cupti.Activity]]]:
    return _by_entry(
        schedule, cupti.record([call.of.host_and_wall_us if call.of else _evict_l2 for call in schedule])
    )


def _by_events(schedule: Sequence[Call], host_us: dict[Timed, float]) -> list[Spread]:
    def run(entry: Timed | None) -> float:
        if entry:
            return events.elapsed_us(entry.launch, entry.framework, host_us[entry])
        _evict_l2()
        return 0

    return list(map(_spread, _by_entry(schedule, [run(call.of) for call in schedule])))


def _outside_kernels_us(calls: Sequence[Sequence[cupti.Activity]]) -> float | None:
    known = [us for us in map(cupti.planning_us, calls) if us is not None]
    return statistics.median(known) if known else None


def _spread(samples: Sequence[float]) -> Spread:
    return Spread(*np.percentile(samples, [50, 10, 90]).tolist())


def _by_entry[T](schedule: Sequence[Call], samples: Sequence[T]) -> list[list[T]]:
    by_entry: dict[Timed | None, list[T]] = {}
    for call, sample in zip(schedule, samples, strict=True):
        if call.counts:
            by_entry.setdefault(call.of, []).append(sample)
    return list(by_entry.values())


def _evict_l2() -> None:
    _ballast().sum()  # Writing would leave dirty lines, and the next call would pay for flushing them.
    torch.cuda.synchronize()


@functools.cache
def _ballast() -> torch.Tensor:
    return torch.rand(EVICTION_BYTES // 4, device="cuda")
