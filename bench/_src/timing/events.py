"""Device time from a pair of CUDA events, for when CUPTI gives no whole trace.

Unlike CUPTI's, it counts the gaps between a call's kernels, and the events' own cost.
"""

import time
from collections.abc import Callable

import torch

from bench._src.timing.framework import Framework

CYCLES_PER_US = 3000  # Above any card's clock, so that the stream is held for at least the time asked.
HANDOVER_US = 500  # For a framework that queues its work from another thread, after the call has returned.


def elapsed_us(launch: Callable[[], object], framework: Framework, host_us: float) -> float:
    """A kernel holds the stream until both events and the call are queued, so the host's time stays out."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = framework.stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(round(CYCLES_PER_US * 2 * (host_us + HANDOVER_US)))
    start.record(stream)
    result = launch()
    time.sleep(HANDOVER_US / 1e6)
    end.record(stream)
    framework.wait(result)
    end.synchronize()
    return start.elapsed_time(end) * 1e3
