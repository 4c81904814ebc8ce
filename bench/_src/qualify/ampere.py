"""The kernels for compute capability 8.x beside FlashAttention-2, which uses the same instructions."""

import jax

from bench._src import backends
from bench._src.process import interim
from bench._src.process.finding import Finding
from bench._src.qualify import timed_cases
from bench._src.qualify.record import BesideFa2
from bench._src.results import Outcome, Status
from bench._src.shape import Shape
from bench._src.timing.measure import measure
from jax_attn import Pallas
from parity._tools import bridge

PEER = "torch-flash"
# Each case, and the goal for our speed over the peer's.
GOALS = ((timed_cases.LARGE_DECODE, 1.05), (timed_cases.LONG_PREFILL, 1.0))


def compare(case: Shape, goal: float, *, on_hopper: bool) -> Finding:
    device = bridge.default_device()
    own = Pallas(gpu="A100", num_sms=jax.devices()[0].core_count) if on_hopper else Pallas()
    backend = backends.ours("ampere", own)
    (alone,) = measure(case, [backend], device).values()
    interim.send(BesideFa2(case.name, goal, alone, Outcome(Status.ERROR, "the process ended")))
    outcomes = measure(case, [backend, *(each for each in backends.on(device) if each.name == PEER)], device)
    ours = outcomes["ampere"] if alone.timing else alone
    found = BesideFa2(case.name, goal, ours, outcomes[PEER])
    return Finding(timed_cases.RESULTS[ours.status], ours.reason, found, ours.kernel)
