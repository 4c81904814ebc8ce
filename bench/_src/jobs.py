"""What runs in a child process. The frameworks are imported there, so the parent never opens the GPU."""

from bench._src.finding import Finding, Result
from bench._src.shape import Shape


def identify() -> Finding:
    """The environment and the contestants."""
    from bench._src import contestants, environment
    from bench._src.contestants.contestant import entrants
    from parity._src import bridge
    from parity._tools import Case

    found, device = environment.current(), bridge.default_device()
    Case(name="probe", kv_lens=(1,)).inputs(device)  # Raises if torch cannot use the device.
    return Finding(Result.PASSED, value=(found, entrants(contestants.on(device))))


def is_hopper() -> Finding:
    import jax

    from jax_attn._tools import Target

    return Finding(Result.PASSED, value=Target.of(jax.devices()[0]).is_hopper)


def ceilings() -> Finding:
    from bench._src.ceilings import measure
    from parity._src import bridge

    found = measure(bridge.default_device())
    return Finding(Result.PASSED, f"{found.gb_per_s:,.0f} GB/s, {found.tflop_per_s:,.3g} TFLOP/s", found)


def outcomes(case: Shape, *, interpret: bool, without: tuple[str, ...] = ()) -> Finding:
    from bench._src import contestants
    from bench._src.measure import measure
    from parity._src import bridge

    device = bridge.default_device()
    able = [each for each in contestants.on(device) if not each.obstacle and each.name not in without]
    field = [each for each in able if each.interpreted == interpret]
    return Finding(Result.PASSED, value=measure(case, field, device))
