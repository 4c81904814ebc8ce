import types

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from bench._src.timing import clock, cupti
from bench._src.timing.cupti import Activity

MARKER = "at::cuda::(anonymous namespace)::spin_kernel(long)"


class Machine:
    """A host clock and a GPU trace that move only when told to."""

    def __init__(self):
        self.now_us, self.trace, self.calls, self.cached = 0.0, [], [], None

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

        return clock.Timed(launch, wait)

    def evict(self):
        self.record("reduce", 300)
        self.cached = None

    def __enter__(self):
        self.trace = []
        return self

    def __exit__(self, *_):
        return None

    def events(self):
        return self.trace[::-1]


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


def test_overlap_counts_once_and_gaps_do_not_count():
    spans = [(0, 10), (2, 4), (8, 12), (20, 21)]
    assert cupti.busy_us(Activity("kernel", *span) for span in spans) == 13


@pytest.mark.parametrize("lost", range(5))
def test_a_trace_that_lost_a_record_is_refused(lost):
    trace = [Activity(name, i, i + 1) for i, name in enumerate([MARKER, "a", MARKER, "b", MARKER])]
    assert cupti.between_markers(trace, 2) == [[trace[1]], [trace[3]]]
    del trace[lost]
    with pytest.raises(RuntimeError, match="CUPTI recorded"):
        cupti.between_markers(trace, 2)
