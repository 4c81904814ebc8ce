"""What runs in a child process. The frameworks are imported there, so the parent never opens the GPU."""

from bench._src.process.finding import Finding, Result, gist
from bench._src.process.supervisor import Supervisor
from bench._src.results import BackendInfo, Environment
from bench._src.shape import Shape
from jax_attn._tools import BadInput

START_LIMIT_S = 120


def identify(supervisor: Supervisor) -> tuple[Environment, list[BackendInfo]]:
    finding = supervisor.ask(_identify, START_LIMIT_S)
    if finding.result != Result.PASSED:
        raise BadInput(f"the device cannot be used: {gist(finding.detail)}")
    return finding.value


def _identify() -> Finding:
    from bench._src import backends, environment
    from bench._src.backends.backend import describe
    from parity._tools import Case, bridge

    found, device = environment.current(), bridge.default_device()
    Case(name="probe", kv_lens=(1,)).inputs(device)  # Raises if torch cannot use the device.
    return Finding(Result.PASSED, value=(found, describe(backends.on(device))))


def is_hopper() -> Finding:
    import jax

    from jax_attn._tools import Target

    return Finding(Result.PASSED, value=Target.of(jax.devices()[0]).capability == (9, 0))


def ceilings() -> Finding:
    from bench._src.timing.ceilings import measure
    from parity._tools import bridge

    found = measure(bridge.default_device())
    return Finding(Result.PASSED, f"{found.gb_per_s:,.0f} GB/s, {found.tflop_per_s:,.3g} TFLOP/s", found)


def outcomes(case: Shape, *, interpret: bool, without: tuple[str, ...] = ()) -> Finding:
    from bench._src import backends
    from bench._src.timing.measure import measure
    from parity._tools import bridge

    device = bridge.default_device()
    able = [each for each in backends.on(device) if not each.obstacle and each.name not in without]
    chosen = [each for each in able if each.interpreted == interpret]
    return Finding(Result.PASSED, value=measure(case, chosen, device))
