"""Lowers a kernel for its own card. The private names are known to work on 0.10.2 to 0.12.2.

The functions of JAX that are wrapped here behave as before for every kernel but ours.
"""

import contextvars
import dataclasses
import functools
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, nvvm

from jax_attn._src.kernels.jax_private import compiling, versions

# Of the kernel of ours that is being lowered, if any. JAX's lowering has no argument that could carry it.
_CAPABILITY = contextvars.ContextVar[tuple[int, int] | None]("capability", default=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParamsForCard(plgpu.CompilerParams):
    """Mosaic GPU would lower for the host's GPU, and for Hopper if there is none."""

    capability: tuple[int, int]
    kernel_name: str

    def __post_init__(self) -> None:
        super().__post_init__()
        _wrap_the_lowering()


@functools.cache
def _wrap_the_lowering() -> None:
    lower, infer_arch = getattr(*versions.lowering_rule()), getattr(*versions.architecture_guess())

    def lower_for_the_card(*args: Any, **params: Any) -> Any:
        if not isinstance(own := params.get("compiler_params"), ParamsForCard):
            return lower(*args, **params)
        compiling.watch(args[0].module_context.module)
        token = _CAPABILITY.set(own.capability)
        try:
            with jax.check_tracer_leaks(False):  # It trips on JAX's own discharge of the accumulators.
                return lower(*args, **versions.keeping_the_name(params, own.kernel_name))
        finally:
            _CAPABILITY.reset(token)

    setattr(*versions.lowering_rule(), lower_for_the_card)
    setattr(*versions.architecture_guess(), lambda: _CAPABILITY.get() or infer_arch())
    if not versions.LOWERS_FOR_AMPERE:
        _replace_before_hopper("elect_sync", _is_first_lane)
        _replace_before_hopper("fence_mbarrier_init", lambda: None)  # Those kernels have no mbarrier.


def _replace_before_hopper(name: str, stand_in: Any) -> None:
    """LLVM would abort the process at the instruction."""
    original = getattr(nvvm, name)

    def emit(*args: Any, **options: Any) -> Any:
        capability = _CAPABILITY.get()
        return stand_in() if capability and capability < (9, 0) else original(*args, **options)

    setattr(nvvm, name, emit)


def _is_first_lane() -> Any:
    thread = mgpu.utils.thread_idx()
    lane = arith.remui(thread, mgpu.c(32, thread.type))
    return arith.cmpi(arith.CmpIPredicate.eq, lane, mgpu.c(0, thread.type))
