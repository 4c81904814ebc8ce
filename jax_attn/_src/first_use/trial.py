"""Runs a kernel and XLA on the sample, as the user's program is traced and outside that program."""

import concurrent.futures
import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
from jax import Array

from jax_attn._src import launch, self_check
from jax_attn._src.call import Call
from jax_attn._src.cotangents import Backward, Gradients
from jax_attn._src.first_use import sample, verdicts
from jax_attn._src.first_use.verdicts import Verdict
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private import installed
from jax_attn._src.launch import BackwardVariant

_REFUSALS: dict[str, str | None] = {}  # of this process, by key


def device_for(target: Target) -> jax.Device | None:
    """One of the host's that has the target's compute capability."""
    gpus = (device for device in jax.local_devices() if device.platform == "gpu" and not target.interpret)
    return next((gpu for gpu in gpus if gpu.compute_capability == target.compute_capability), None)


def require_passed(call: Call, target: Target, backward: BackwardVariant | None = None) -> None:
    """Raises NotImplementedError with the reason if the kernel is wrong on this card, or does not run."""
    if (device := device_for(target)) is None:
        return
    # A new thread is outside every trace, mesh and `with` block of the caller's.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        job = thread.submit(
            _refusal, sample.without_data(call), target, backward, device, jax.enable_x64.value
        )
    if refusal := job.result():
        raise NotImplementedError(refusal)


def _refusal(
    call: Call, target: Target, backward: BackwardVariant | None, device: jax.Device, x64: bool
) -> str | None:
    with (
        launch.usual_settings(),
        jax.enable_x64(x64),
        jax.default_device(device),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        if backward:  # With splits if the user's call has any.
            small, backward = sample.for_gradients(call), backward._replace(splits=min(backward.splits, 2))
        else:
            small = sample.shrunk(call, functools.partial(launch.variant, target=target))
            target = launch.for_a_sample(small, target)
        key = _key(small, target, backward, device)
        if key not in _REFUSALS:
            fault = _fault(small, target, backward, key)
            name = "for gradients" if backward else launch.kernel_name(small, target)
            _REFUSALS[key] = fault and (
                f"the Pallas kernel {name} failed the check of its first use "
                f"on the {device.device_kind}, with JAX {jax.__version__}: {fault}"
            )
        return _REFUSALS[key]


def _fault(call: Call, target: Target, backward: BackwardVariant | None, key: str) -> str | None:
    try:
        if (verdict := verdicts.load(key)) is None:
            # A device that cannot even take the data says nothing about the kernel.
            data = jax.device_put((sample.filled(call), backward and sample.cotangents(call)))
            call, cotangents = jax.block_until_ready(data)
            verdict = _tried(call, cotangents, target, backward)
            verdicts.save(key, verdict)
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        return f"the check could not run ({_summary(error)})"
    return verdict.fault and f"{verdict.fault}. To check again, delete {verdicts.path_of(key)}"


def _tried(call: Call, cotangents: Any, target: Target, backward: BackwardVariant | None) -> Verdict:
    def findings(call: Call, cotangents: Any) -> self_check.Findings:
        if backward is None:
            return self_check.judged(functools.partial(launch.attend, target=target), call)[1]

        def kernels(out: Array, lse: Array) -> Gradients:
            given = Backward(call, out, lse, cotangents[0], cotangents[1], backward.of_q, backward.of_pools)
            return launch.gradients(given, target, backward.splits)

        return self_check.judged_gradients(kernels, call, *cotangents)

    try:
        faults = self_check.faults(jax.jit(findings)(call, cotangents))
    except Exception as error:  # Tracing, lowering, ptxas and the driver each have errors of their own.
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(str(error)) from error
        return Verdict(f"it does not compile or run ({_summary(error)})")
    return Verdict(f"it differs from XLA on a small input, where {faults}" if faults else None)


def _key(call: Call, target: Target, backward: BackwardVariant | None, device: jax.Device) -> str:
    arrays, options = jax.tree.flatten(call)
    card = device.device_kind, device.client.platform_version, target.num_sms, target.shared_bytes
    kernel = options, [(x.shape, x.dtype) for x in arrays], target.table, target.tuning(call.cache.head_dim)
    return hashlib.sha256(
        repr((_software(), jax.enable_x64.value, card, kernel, backward)).encode()
    ).hexdigest()[:32]


@functools.cache
def _software() -> tuple[str, ...]:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sources)
    ).hexdigest(), *installed.description()


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
