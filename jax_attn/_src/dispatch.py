"""Chooses between the Pallas kernels and XLA, and says why when the kernels cannot serve a call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import warnings
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_attn._src import batching, gradients
from jax_attn._src.call import Call, Result
from jax_attn._src.checks import arguments, spellings
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.transforms import vary_like
from jax_attn._src.cotangents import Backward, Gradients
from jax_attn._src.xla import attention as xla
from jax_attn._src.xla import backward as xla_backward

_NO_KERNELS: str | None = None
try:  # Only the kernels use JAX's experimental and private parts, so XLA serves whatever becomes of those.
    from jax_attn._src import launch, self_check
    from jax_attn._src.first_use import trial
    from jax_attn._src.kernels.cards import CARDS, Target
    from jax_attn._src.kernels.jax_private import installed
    from jax_attn._src.kernels.tuning import Tuning
except (ImportError, AttributeError, TypeError) as error:
    _NO_KERNELS = f"the Pallas kernels cannot be imported with JAX {jax.__version__} ({error})"

# Enough to share out work unevenly; every further block costs the interpreter time.
_INTERPRETED_SMS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pallas:
    """Asks for the Pallas kernels. A call that they cannot serve raises; it never falls back.

    It is hashable. "pallas" stands for `Pallas()`, and "interpret" for `Pallas(interpret=True)`.

    Attributes:
        gpu: "H100", "H200", "A100", "A10", "L40S", "B200" or "RTX5090" selects that card's kernels, SM count
            and tuning whatever the host has, for ahead-of-time compilation. None is the host's GPU, or the
            H100 in the interpreter. JAX's CUDA plugin keeps the first compute capability that it compiles
            for, so a process that lowers for a device with a second one is refused.
        interpret: Run Hopper's prefill kernel on the host, for every call and card, with race detection.
            It takes about 0.1 s a tile of keys, needs JAX 0.12.1 or later, and has no gradient. Set 64-bit
            mode through `jax.config`, which its threads see, and not in a `with` block.
        num_sms: Plan for this many SMs. None is all of the card's, or 3 in the interpreter.
        check: Also compute each call with XLA, on the same device, and raise if the two differ by more than
            rounding. It needs no torch, returns the kernel's own bits, and works wherever the call does,
            with donated caches too. It costs XLA's time, a wait for the host and, with an append, two
            passes over the pools.

            The output, and the LSE if the call returns it, are judged for each query and head by parity's
            pass rule, against XLA in float32 and with `eta` counted twice. Rows without keys must be
            exactly 0 and -inf, and rows with invalid metadata NaN. After an append, a checksum of every
            vector in all layers is compared, so a stray write shows too. A row is not judged if it has a
            non-finite query or key, or a non-finite value in its sequence and KV head, or if it appends to
            the same slot as another. Nor is attention whose output and LSE are both unused. Under `jax.grad`,
            each finite vector of dq, dk and dv is judged too, by the pass rule for gradients.

            The error is a `jax.errors.JaxRuntimeError` from a host callback, at the latest when a result is
            read. It says "the Pallas kernels and XLA differ", and names the worst row and head, the card
            and JAX's version. Under `shard_map`, rows and heads count within one device. JAX raises it once
            more at the next `jax.effects_barrier()`, or at exit.
    """

    gpu: str | None = None
    interpret: bool = False
    num_sms: int | None = None
    check: bool = False

    def __post_init__(self) -> None:
        if not _NO_KERNELS and self.gpu not in (None, *CARDS):
            raise ValueError(f"gpu is {self.gpu!r}; it must be None or one of {', '.join(CARDS)}")
        for name, value in spellings.respelt(**vars(self)).items():
            object.__setattr__(self, name, value)
        arguments.flag("interpret", self.interpret)
        arguments.flag("check", self.check)
        if self.num_sms is not None:
            arguments.positive("num_sms", self.num_sms)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidate(Pallas):
    """The kernels under a tuning that is not the card's, for `attn-bench tune` and for tests."""

    tuning: Tuning


type Implementation = Literal["xla", "pallas", "interpret"] | Pallas | None


def parse(implementation: Implementation) -> Literal["xla"] | Pallas | None:
    match implementation:
        case "pallas":
            return Pallas()
        case "interpret":
            return Pallas(interpret=True)
        case None | "xla" | Pallas():
            return implementation
    raise ValueError(
        f"implementation is {implementation!r}; it must be None, 'xla', 'pallas', 'interpret' or a Pallas"
    )


def choose(implementation: Implementation, call: Call) -> Target | None:
    """What the kernels are to run on, or None for XLA."""
    request = parse(implementation)
    if request == "xla" or (request is None and _host_device().platform != "gpu"):
        return None
    try:
        target = _target(request or Pallas())
        launch.kernel_name(call, target)
        installed.check(interpret=target.interpret, will_be_tried=trial.device_for(target) is not None)
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(call))
        if not (target.interpret or traced):  # A trace may be for another machine.
            _gpu()
    except NotImplementedError as reason:
        if request is not None:
            raise
        _warn_once(str(reason))
        return None
    return dataclasses.replace(target, optional=request is None)


def asks_for_compiled_kernels(implementation: Implementation) -> bool:
    request = parse(implementation)
    return isinstance(request, Pallas) and not request.interpret


def attend(call: Call, implementation: Implementation) -> Result:
    if call.cache.is_empty:
        out, lse, _ = attend(_on_a_page(call), implementation)
        return out, lse, () if call.new is None else jax.tree.map(jnp.asarray, call.cache.arrays)
    check = isinstance(implementation, Pallas) and implementation.check
    target = choose(implementation, call)
    with _usual_settings(target):
        return _attend(call, target=target, check=check)


@functools.partial(jax.jit, static_argnames=("target", "check"))
def _attend(call: Call, *, target: Target | None, check: bool) -> Result:
    def serves(call: Call) -> bool:
        try:
            if target is not None:
                launch.kernel_name(call, target)
        except NotImplementedError:
            return False
        return True

    def run(call: Call) -> Result:
        return _run(call, _if_proven(call, target, check), check)

    def backward(given: Backward) -> Gradients:
        with _usual_settings(target):
            return _backward(given, target=target, check=check)

    forward = batching.mappable(run, serves, functools.partial(_usual_settings, target))
    return gradients.differentiable(forward, backward)(call)


@functools.partial(jax.jit, static_argnames=("target", "check"))
def _backward(given: Backward, *, target: Target | None, check: bool) -> Gradients:
    def by_xla() -> Gradients:
        return vary_like(xla_backward.gradients(given), given)

    if target is None:
        return by_xla()
    try:
        variant = launch.backward_variant(given, target)
        if _needs_a_trial(target, check):
            trial.require_passed(given.call, target, variant)
    except NotImplementedError as reason:
        if not target.optional:
            raise
        _warn_once(str(reason))
        return by_xla()

    def by_kernels() -> Gradients:
        found = vary_like(launch.gradients(given, target, variant.splits), given)
        return self_check.checked_gradients(found, given, target) if check else found

    return lax.platform_dependent(cuda=by_kernels, default=by_xla) if target.optional else by_kernels()


def _needs_a_trial(target: Target, check: bool) -> bool:
    """Other kernels are judged on every call, or by the tuner."""
    return not check and target.candidate is None


def _if_proven(call: Call, target: Target | None, check: bool) -> Target | None:
    """None unless the call needs a kernel, and that has passed on the card. `vmap` may change the kernel."""
    if target is None:
        return None
    try:
        if launch.kernel_name(call, target) is None:
            return None
        if _needs_a_trial(target, check):
            trial.require_passed(call, target)
    except NotImplementedError as reason:
        if not target.optional:
            raise
        _warn_once(str(reason))
        return None
    return target


def _run(call: Call, target: Target | None, check: bool) -> Result:
    def result(out: Array, lse: Array | None, cache: Cache) -> Result:
        out, lse = vary_like((out.astype(call.out_dtype), lse if call.with_lse else None), call)
        if call.new is None:  # Returning pools that were only read would copy them.
            return out, lse, ()
        return out, lse, vary_like(cache.arrays, (call.cache, call.new_as_stored(), call.meta))

    def by_xla() -> Result:
        appended = call.with_divisors().appended()
        if call.q.size == 0:
            out = jnp.zeros((*call.q.shape[:2], call.cache.v_head_dim), jnp.float32)
            return result(out, out[..., 0], appended.cache)
        return result(*xla.attend(vary_like(appended, call)), appended.cache)

    def by_kernel(target: Target) -> Result:
        kernel = functools.partial(launch.attend, target=target)
        own = call.with_divisors() if target.interpret else call  # There the append is XLA's.
        return result(*(self_check.checked(kernel, own, target) if check else kernel(own)))

    if target is None:
        return by_xla()
    if target.optional:  # A host with a GPU can still place this call on its CPU.
        return lax.platform_dependent(cuda=functools.partial(by_kernel, target), default=by_xla)
    return by_kernel(target)


def _usual_settings(target: Target | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if target is None else launch.usual_settings()


def _on_a_page(call: Call) -> Call:
    """Stands in for a call on an empty pool. No entry of its table names the page."""
    pools = jax.tree.map(lambda x: np.zeros([max(size, 1) for size in x.shape], x.dtype), call.cache.arrays)
    meta = dataclasses.replace(call.meta, page_table=np.full(call.meta.page_table.shape, -1, np.int32))
    return dataclasses.replace(call.with_pools(pools), new=None, meta=meta)


def _target(request: Pallas) -> Target:
    if _NO_KERNELS:
        raise NotImplementedError(_NO_KERNELS)
    if request.gpu is not None or request.interpret:
        target = CARDS[request.gpu or "H100"]
    else:
        device = _gpu()
        target = Target.of(device)
    num_sms = request.num_sms or (_INTERPRETED_SMS if request.interpret else target.num_sms)
    candidate = request.tuning if isinstance(request, Candidate) else None
    return dataclasses.replace(target, num_sms=num_sms, interpret=request.interpret, candidate=candidate)


def _gpu() -> jax.Device:
    device = _host_device()
    if device.platform != "gpu":
        raise NotImplementedError(
            f"the Pallas kernels need an NVIDIA GPU and JAX's device is a {device.platform}; "
            "use implementation='xla', or 'interpret' to run the kernels on the host"
        )
    return device


def _host_device() -> jax.Device:
    return jax.local_devices()[0]


@functools.cache
def _warn_once(reason: str) -> None:
    """Names the user's line, which may lie beyond JAX's tracing of our functions."""
    message = f"jax_attn is using XLA, which is slower than its Pallas kernels: {reason}"
    ours, theirs = (f"{Path(file).parent}{os.sep}" for file in (__file__, jax.__file__))
    warnings.warn(message, skip_file_prefixes=(ours, theirs))
