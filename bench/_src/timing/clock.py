"""One clock for every backend: CUPTI on a GPU, the wall clock on a CPU."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bench._src.results import Spread, Timing
from bench._src.timing import cupti

ROUNDS = 3
TURN_US = 10_000  # A turn makes as many calls as fit in this time,
MAX_CALLS = 7  # up to this many.
EVICTION_BYTES = 2**29  # Several times any card's L2.

type Scheduled = tuple[
    int | None, Callable[[], Any]
]  # The entry that a call counts for, if any, and the call.


@dataclasses.dataclass(frozen=True)
class Timed:
    launch: Callable[[], Any]
    wait: Callable[[Any], object]  # Blocks until what `launch` returned is ready.

    def host_and_wall_us(self) -> tuple[float, float]:
        start = time.perf_counter()
        result = self.launch()
        launched = time.perf_counter()
        self.wait(result)
        return (launched - start) * 1e6, (time.perf_counter() - start) * 1e6


def time_in_turns(entries: Sequence[Timed], device: str) -> list[Timing]:
    """Times calls that have already run once. They take turns, so that drift reaches all of them alike."""
    if not entries:
        return []
    warm = [step for number, entry in enumerate(entries) for step in _turn(number, entry)] * ROUNDS
    host, wall = (_spreads(warm, us) for us in zip(*(call() for _, call in warm), strict=True))
    calls = [sum(owner == number for owner, _ in warm) for number in range(len(entries))]
    if device != "cuda":
        return [Timing(us, None, None, us, count) for us, count in zip(wall, calls, strict=True)]

    # Passes of their own, because tracing slows the host.
    cold: list[Scheduled] = [
        step for each in warm if each[0] is not None for step in ((None, _evict_l2), each)
    ]
    _evict_l2()  # Its first call allocates.
    warm_work, cold_work = (cupti.record([call for _, call in schedule]) for schedule in (warm, cold))
    latency = _spreads(warm, list(map(cupti.busy_us, warm_work)))
    cold_latency = _spreads(cold, list(map(cupti.busy_us, cold_work)))
    plans = (
        [us for us in map(cupti.planning_us, own) if us is not None] for own in _by_entry(warm, warm_work)
    )
    outside = (statistics.median(us) if us else None for us in plans)
    return list(map(Timing, latency, cold_latency, host, wall, calls, outside))


def torch_wait(device: str) -> Callable[[Any], object]:
    synchronize = torch.get_device_module(device).synchronize
    return lambda _: synchronize()


def _turn(number: int, entry: Timed) -> list[Scheduled]:
    """A short call is preceded by one that warms the caches and does not count."""
    call = entry.host_and_wall_us
    _, wall_us = call()
    calls = min(MAX_CALLS, int(TURN_US / wall_us))
    return [(None, call), *[(number, call)] * calls] if calls else [(number, call)]


def _spreads(schedule: Sequence[Scheduled], samples: Sequence[float]) -> list[Spread]:
    return [Spread(*np.percentile(own, [50, 10, 90]).tolist()) for own in _by_entry(schedule, samples)]


def _by_entry[T](schedule: Sequence[Scheduled], samples: Sequence[T]) -> list[list[T]]:
    by_entry: dict[int, list[T]] = {}
    for (owner, _), sample in zip(schedule, samples, strict=True):
        if owner is not None:
            by_entry.setdefault(owner, []).append(sample)
    return list(by_entry.values())


def _evict_l2() -> None:
    _ballast().sum()  # Writing would leave dirty lines, and the next call would pay for flushing them.
    torch.cuda.synchronize()


@functools.cache
def _ballast() -> torch.Tensor:
    return torch.rand(EVICTION_BYTES // 4, device="cuda")
