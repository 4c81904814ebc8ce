"""Where the JAX versions from 0.10.2 on differ. Each function has the newest one's behaviour on all."""

import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

if TYPE_CHECKING:  # What Mosaic GPU's signatures call a ref. Only mypy needs them.
    from jax._src.pallas.mosaic_gpu.core import WGMMAAbstractAccumulatorRef
    from jax._src.state.types import AbstractRef

    Accumulator = WGMMAAbstractAccumulatorRef
    Ref = AbstractRef
else:
    Accumulator, Ref = type("Accumulator", (), {}), object

_VERSION = jax.__version_info__

HAS_INTERPRETER = _VERSION >= (0, 12, 1)
# Earlier ones put two instructions of Hopper's into every kernel.
LOWERS_FOR_AMPERE = _VERSION >= (0, 11)
# Before 0.11, the default is the other one.
LOWERING = plgpu.LoweringSemantics.Warpgroup
_HAS_CONVERGENT = "convergent" in inspect.signature(llvm.inline_asm).parameters


def kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    launch = plgpu.kernel(body, **options)
    if _VERSION >= (0, 11, 1):
        return launch
    # The `vmap` rule that is wrapped round a kernel loses track of the refs that it writes.
    return launch.fun


def load(ref: Ref, **options: Any) -> Array:
    return plgpu.load(ref, *[()] * (_VERSION < (0, 11)), **options)


def lowering_rule() -> tuple[Any, str]:
    """The module that holds the function which lowers a kernel, and that function's name."""
    from jax._src.pallas.mosaic_gpu import pallas_call_registration as registration

    name = "mpmd_map_mgpu_lowering_rule"
    return registration, name if hasattr(registration, name) else "pallas_call_lowering"


def architecture_guess() -> tuple[Any, str]:
    """Likewise, the function that says which compute capability to lower for."""
    from jax.experimental.mosaic.gpu import core, utils

    return utils if hasattr(utils, "_infer_arch") else core, "_infer_arch"


def keeping_the_name(params: dict[str, Any], name: str) -> dict[str, Any]:
    """For that function. Before 0.11, a kernel that writes to a ref would get a name of JAX's."""
    if _VERSION >= (0, 11):
        return params
    jaxpr = params["jaxpr"]
    return params | {"jaxpr": jaxpr.replace(debug_info=jaxpr.debug_info.replace_func_name(name))}


def convergent_asm(result: ir.Type | None, operands: list[ir.Value], text: str, constraints: str) -> Any:
    """Inline code with side effects that may be a collective, which LLVM must not copy into a branch's arms.

    Before 0.11 it cannot be marked so. But LLVM copies whole basic blocks, and none that holds one of its own
    barriers. `mma` and `ldmatrix` need none: their blocks are far too long to be copied. Nor does
    `bar.arrive`, which only the ping-pong uses, where no branch divides a warp.
    """
    marks: dict[str, Any] = {"convergent": True} if _HAS_CONVERGENT else {}
    if not marks and re.search(r"\b(shfl|vote|bar)\.(?!arrive)", text):
        nvvm.bar_warp_sync(mgpu.c(-1, ir.IntegerType.get_signless(32)))
    return llvm.inline_asm(result, operands, text, constraints, has_side_effects=True, **marks)
