"""What runs in a child process. The frameworks are imported there, so the parent never opens the GPU."""

import functools
from collections.abc import Callable, Collection

from bench._src import sources
from bench._src.process.finding import Finding, Result, gist
from bench._src.process.supervisor import Supervisor
from bench._src.results import BackendInfo, Environment
from bench._src.shape import Shape
from jax_attn._tools import BadInput

START_LIMIT_S = 120


def identify(supervisor: Supervisor) -> tuple[Environment, list[BackendInfo]]:
    sources.tuning_hash()  # Here a bad table is bad input. In the child it would be a crash.
    return _ask(supervisor, _identify).value


def _ask(supervisor: Supervisor, run: Callable[[], Finding]) -> Finding:
    finding = supervisor.ask(run, START_LIMIT_S)
    if finding.result != Result.PASSED:
        raise BadInput(f"the device cannot be used: {gist(finding.detail)}")
    return finding


def _identify() -> Finding:
    from bench._src import backends, environment
    from bench._src.backends.backend import describe
    from parity._tools import Case, bridge

    found, device = environment.current(), bridge.default_device()
    Case(name="probe", kv_lens=(1,)).inputs(device)  # Raises if torch cannot use the device.
    return Finding(Result.PASSED, value=(found, describe(backends.on(device))))


def card(supervisor: Supervisor) -> str:
    """The name of the tuning table that the kernels read on this device."""
    return _ask(supervisor, _card).value


def _card() -> Finding:
    from bench._src.backends import candidates

    return Finding(Result.PASSED, value=candidates.table_name())


def kernel(supervisor: Supervisor, card: str, case: Shape) -> str:
    """The name of the kernel that serves the case on that card."""
    return _ask(supervisor, functools.partial(_kernel, card, case)).kernel


def _kernel(card: str, case: Shape) -> Finding:
    from bench._src.backends import candidates

    return Finding(Result.PASSED, kernel=candidates.serving(card, case))


def ceilings() -> Finding:
    from bench._src.timing.ceilings import measure
    from parity._tools import bridge

    found = measure(bridge.default_device())
    return Finding(Result.PASSED, f"{found.gb_per_s:,.0f} GB/s, {found.tflop_per_s:,.3g} TFLOP/s", found)


def outcomes(
    case: Shape, *, interpret: bool = False, guarded: bool, peers: bool = True, without: Collection[str] = ()
) -> Finding:
    from bench._src import backends
    from bench._src.timing.measure import measure
    from parity._tools import bridge

    device = bridge.default_device()
    able = [each for each in backends.on(device) if not each.obstacle and each.name not in without]
    chosen = [each for each in able if each.interpreted == interpret and (peers or each.ours)]
    return Finding(Result.PASSED, value=measure(case, chosen, device, guarded=guarded))
