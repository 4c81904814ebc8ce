import contextlib
import types

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from bench._src.timing import clock, cupti, events
from bench._src.timing.cupti import Activity
from bench._src.timing.framework import Framework

MARKER = "at::cuda::(anonymous namespace)::spin_kernel(long)"


class Machine:
    """A host clock and a GPU trace that move only when told to."""

    def __init__(self):
        self.now_us, self.trace, self.calls, self.cached = 0.0, [], [], None
        self.lost = 0  # Records at the start of each trace.

    def record(self, name, us, device_type=DeviceType.CUDA):
        start, self.now_us = self.now_us, self.now_us + us
        self.trace.append(FunctionEvent(0, name, 0, start, self.now_us, device_type=device_type))

    def backend(self, name, host_us, kernel_us):
        def launch():
            self.calls.append(name)
            self.record("cuLaunchKernel", host_us, DeviceType.CPU)

        def wait(_):
            self.record("Memcpy DtoD", 1)
            self.now_us += 5
            self.record(name, kernel_us if self.cached == name else 2 * kernel_us)
            self.cached = name

        return clock.Timed(launch, Framework(wait, lambda: name))

    def evict(self):
        self.record("reduce", 300)
        self.cached = None

    def __enter__(self):
        self.trace = []
        return self

    def __exit__(self, *_):
        return None

    def events(self):
        return self.trace[self.lost :][::-1]


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=lambda: machine.now_us / 1e6))
    monkeypatch.setattr(cupti, "profile", lambda **_: machine)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: machine.record(MARKER, 2))
    monkeypatch.setattr(clock, "_evict_l2", machine.evict)
    return machine


def test_gpu_latency_is_each_backends_own_kernels_and_copies(machine):
    a, b = (
        [us.median for us in (t.latency_us, t.cold_us, t.host_us, t.wall_us)] + [t.calls]
        for t in clock.time_in_turns([machine.backend("a", 30, 10), machine.backend("b", 4, 2000)], "cuda")
    )
    assert a == pytest.approx([11, 21, 30, 46, clock.ROUNDS * clock.MAX_CALLS])
    assert b == pytest.approx([2001, 4001, 4, 2010, clock.ROUNDS * 2])


def test_cpu_latency_waits_for_the_result_and_backends_alternate(machine):
    a = clock.time_in_turns([machine.backend(name, 30, 20_000) for name in "ab"], "cpu")[0]
    assert (a.latency_us.median, a.cold_us, a.host_us) == (pytest.approx(40_036), None, None)
    assert "".join(machine.calls) == "ab" * (1 + clock.ROUNDS)


def test_what_runs_beside_our_kernels_counts_in_the_latency_and_is_our_planning(machine):
    names = "paged_prefill_mosaic_gpu_kernel", "paged_attention_of_a_peer"
    ours, peer = clock.time_in_turns([machine.backend(name, 30, 10) for name in names], "cuda")
    assert (ours.latency_us.median, ours.outside_kernels_us, peer.outside_kernels_us) == (11, 1, None)


def test_a_trace_may_lose_its_first_records(machine):
    machine.lost = cupti.SPARE_MARKERS - 1
    (timing,) = clock.time_in_turns([machine.backend("a", 30, 10)], "cuda")
    assert (timing.latency_us.median, timing.by_events) == (11, "")


class Stream:
    """Runs what is queued in order, each piece no sooner than the host queued it."""

    def __init__(self, machine):
        self.machine, self.free_us = machine, 0

    def queue(self, us):
        self.free_us = max(self.free_us, self.machine.now_us) + us
        return self.free_us

    def event(self, enable_timing):
        event = types.SimpleNamespace(synchronize=lambda: None)
        event.record = lambda stream: setattr(event, "us", stream.queue(0))
        event.elapsed_time = lambda end: (end.us - event.us) / 1e3
        return event


def no_profiler(**_):
    raise RuntimeError("CUPTI_ERROR_NOT_INITIALIZED")


@pytest.mark.parametrize(
    ("lost", "reason"),
    [(10**6, "work for 0 of"), (cupti.SPARE_MARKERS, "of 24 calls"), (None, "NOT_INITIALIZED")],
)
def test_without_a_whole_trace_events_time_the_device_and_not_the_host(machine, monkeypatch, lost, reason):
    stream = Stream(machine)

    def advance(us):
        machine.now_us += us

    def launch():
        advance(300)
        stream.queue(10 if machine.cached else 20)
        machine.cached = True
        machine.record("kernel", 0)

    def sleep(cycles):
        machine.record(MARKER, 0)
        stream.queue(cycles / 2000)

    machine.lost = lost
    if lost is None:
        monkeypatch.setattr(cupti, "profile", no_profiler)
    monkeypatch.setattr(events, "time", types.SimpleNamespace(sleep=lambda seconds: advance(seconds * 1e6)))
    monkeypatch.setattr(torch.cuda, "_sleep", sleep)
    monkeypatch.setattr(torch.cuda, "Event", stream.event)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    framework = Framework(lambda _: advance(max(0, stream.free_us - machine.now_us)), lambda: stream)
    (timing,) = clock.time_in_turns([clock.Timed(launch, framework)], "cuda")
    assert (timing.latency_us.median, timing.cold_us.median) == pytest.approx((10, 20))
    assert reason in timing.by_events


def test_overlap_counts_once_and_gaps_do_not_count():
    spans = [(0, 10), (2, 4), (8, 12), (20, 21)]
    assert cupti.busy_us(Activity("kernel", *span) for span in spans) == 13


@pytest.mark.parametrize("lost", range(5))
def test_a_trace_that_lost_a_record_is_refused(lost):
    trace = [Activity(name, i, i + 1) for i, name in enumerate([MARKER, "a", MARKER, "b", MARKER])]
    assert cupti.between_markers(trace, 2) == [[trace[1]], [trace[3]]]
    del trace[lost]
    with pytest.raises(cupti.NoTrace, match="CUPTI recorded"):
        cupti.between_markers(trace, 2)
