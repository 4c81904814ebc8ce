"""Device time from CUPTI, which sees all that the process runs on the GPU, whichever framework launched it.

It is read through torch's profiler. Mosaic GPU's wrapper of CUPTI records no copies or memsets, and calls
only jitted functions, again and again on the same arguments, which rules out torch and donation.
"""

import contextlib
import dataclasses
import itertools
import math
import operator
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

MARKER = "spin_kernel"  # What torch.cuda._sleep launches.
OUR_KERNELS = re.compile("paged_(prefill|decode|mla|backward|combine)")
SPARE_MARKERS = 64  # Before CUDA 13.1, CUPTI can drop the first kernels of a trace (pytorch 192021).
MARGIN_S = 0.02  # The profiler drops what seems to lie outside its window, and the GPU's clock drifts.


class NoTrace(Exception):
    """The trace is missing or has holes, and would give wrong times."""


@dataclasses.dataclass(frozen=True)
class Activity:
    """A kernel, a copy or a memset."""

    name: str
    start_us: float
    end_us: float


def record(calls: Sequence[Callable[[], object]]) -> list[list[Activity]]:
    """What each call runs on the GPU. A call must return only when its work is done."""
    os.environ["TEARDOWN_CUPTI"] = "0"  # XLA replays CUDA graphs, which can crash once CUPTI has detached.
    with contextlib.ExitStack() as tracing:
        try:
            trace = tracing.enter_context(profile(activities=[ProfilerActivity.CUDA], acc_events=True))
        except RuntimeError as error:
            raise NoTrace(f"the profiler did not start: {error}") from error
        time.sleep(MARGIN_S)
        for _ in range(SPARE_MARKERS):
            _mark()
        for call in calls:
            call()
            _mark()
        time.sleep(MARGIN_S)
    activities = [
        Activity(event.name, event.time_range.start, event.time_range.end)
        for event in trace.events()
        if event.device_type == DeviceType.CUDA
    ]
    return between_markers(activities, len(calls))


def between_markers(activities: Iterable[Activity], calls: int) -> list[list[Activity]]:
    """Each call's work. Any number of markers may come before the first."""
    ordered = sorted(activities, key=lambda activity: activity.start_us)
    marks = [i for i, activity in enumerate(ordered) if MARKER in activity.name]
    between = (ordered[start + 1 : stop] for start, stop in itertools.pairwise(marks))
    work = list(itertools.dropwhile(operator.not_, between))
    if len(work) != calls or not all(work):
        raise NoTrace(f"CUPTI recorded work for {sum(map(bool, work))} of {calls} calls")
    return work


def busy_us(ordered: Iterable[Activity]) -> float:
    """The length of the union of the intervals: gaps do not count, and overlap counts once."""
    busy, covered = 0.0, -math.inf
    for activity in ordered:
        busy += max(0, activity.end_us - max(activity.start_us, covered))
        covered = max(covered, activity.end_us)
    return busy


def planning_us(ordered: Sequence[Activity]) -> float | None:
    """The busy time outside jax_attn's kernels, or None if the call has none of them."""
    kernels = [activity for activity in ordered if OUR_KERNELS.search(activity.name)]
    return busy_us(ordered) - busy_us(kernels) if kernels else None


def _mark() -> None:
    torch.cuda.synchronize()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
