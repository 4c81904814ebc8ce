"""What compute capability 8.x needs of JAX's private names. They are known to work on 0.10.2 to 0.12.2.

The functions of JAX that are wrapped here behave as before for every kernel but ours.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.jax_private.ref_types import Ref


@dataclasses.dataclass(frozen=True)
class _Lowering:
    capability: tuple[int, int] | None = None  # of the kernel of ours that is being lowered, if any
    thread_index: ir.Value | None = None


# JAX's lowering calls the two functions that need this with no argument that could carry it.
_LOWERING = contextvars.ContextVar("lowering", default=_Lowering())  # noqa: B039 (It is frozen.)
# Read anew at each use, or every address is hoisted above the inner loop, and spills.
# An SM's number is far below 2^16, but ptxas must assume that it changes.
_FRESH_THREAD_INDEX = """{
  .reg .b32 thread, zero;
  mov.u32 thread, %tid.x; mov.u32 zero, %smid; shr.u32 zero, zero, 16; add.u32 $0, thread, zero;
}"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParamsForCard(plgpu.CompilerParams):
    """Mosaic GPU would lower for the host's GPU, and for Hopper if there is none."""

    capability: tuple[int, int]
    kernel_name: str

    def __post_init__(self) -> None:
        super().__post_init__()
        _wrap_the_lowering()


def with_one_thread_index(emit: Callable[..., Any], *args: Any) -> Any:
    """Lets all the addresses that `emit` computes share their arithmetic."""
    with _lowering(thread_index=mgpu.utils.thread_idx()):
        return emit(*args)


def arrive_after_copies(barrier: Ref) -> None:
    """Each thread arrives when its earlier `cp.async`s have ended. `inline_mgpu` cannot take a barrier."""
    (index,) = barrier.transforms[0].indices if hasattr(barrier, "transforms") else (0,)
    _arrival().bind(getattr(barrier, "ref", barrier), jnp.int32(index))


@contextlib.contextmanager
def _lowering(**changes: Any) -> Iterator[None]:
    token = _LOWERING.set(dataclasses.replace(_LOWERING.get(), **changes))
    try:
        yield
    finally:
        _LOWERING.reset(token)


@functools.cache
def _wrap_the_lowering() -> None:
    utils: Any = mgpu.utils
    lower, infer_arch, thread_idx = (
        getattr(*versions.lowering_rule()),
        getattr(*versions.architecture_guess()),
        utils.thread_idx,
    )

    def lower_for_the_card(*args: Any, **params: Any) -> Any:
        if not isinstance(own := params.get("compiler_params"), ParamsForCard):
            return lower(*args, **params)
        with _lowering(capability=own.capability):
            return lower(*args, **versions.keeping_the_name(params, own.kernel_name))

    def thread_index(*args: Any) -> Any:
        if _LOWERING.get().capability in (None, (9, 0)):
            return thread_idx(*args)
        if _LOWERING.get().thread_index is not None:
            return _LOWERING.get().thread_index
        return llvm.inline_asm(
            ir.IntegerType.get_signless(32), [], _FRESH_THREAD_INDEX, "=r", has_side_effects=True
        )

    setattr(*versions.lowering_rule(), lower_for_the_card)
    setattr(*versions.architecture_guess(), lambda: _LOWERING.get().capability or infer_arch())
    utils.thread_idx = thread_index


@functools.cache
def _arrival() -> Primitive:
    from jax._src.pallas.mosaic_gpu import core, lowering

    arrival = Primitive("arrive_after_copies")
    arrival.multiple_results = True
    arrival.def_effectful_abstract_eval(lambda *_: ((), {core._memory_effect}))

    @lowering.register_lowering_rule(arrival, mgpu.LoweringSemantics.Warpgroup)
    def _(_: Any, barriers: Any, index: Any) -> tuple[()]:
        pointer = barriers[lowering._ensure_ir_value(index, jnp.dtype(jnp.int32))].get_ptr()
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), pointer)
        text = "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];"
        llvm.inline_asm(None, [address], text, "r,~{memory}", has_side_effects=True)
        return ()

    return arrival
