"""Lowers our kernels for their own card, under a primitive of our own.

What must differ from JAX's ways is replaced while that primitive is lowered, and put back after it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jaxlib.mlir.dialects import arith, nvvm

from jax_attn._src.kernels.jax_private import installed, interpreter, versions
from jax_attn._src.kernels.jax_private.scoped import replaced


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParamsForCard(plgpu.CompilerParams):
    """Mosaic GPU would lower for the host's GPU, and for Hopper if there is none. Needs `with_kernels`."""

    capability: tuple[int, int]
    kernel_name: str


def with_kernels[T, R](function: Callable[[T], R], arrays: T, *, interpret: bool) -> R:
    """`function(arrays)`, which may launch our kernels. It must not close over traced values."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(arrays)
    results = _kernels.bind(*jax.tree.leaves(arrays), jaxpr=jaxpr, interpret=interpret)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


_kernels = Primitive("jax_attn_kernels")
_kernels.multiple_results = True
# JAX would ask for a rule to rewrite its own high-level primitives inside. `lower_fun` does that.
_kernels.is_high = lambda *_, **__: False  # type: ignore[method-assign]


@_kernels.def_impl
def _run(*arrays: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_kernels.bind, **params))(*arrays)


@_kernels.def_effectful_abstract_eval
def _results(*_: Any, jaxpr: Any, interpret: bool) -> Any:
    """The refs that the kernels write stay inside. Before 0.11.1, a `custom_vmap` could not hold them."""
    from jax._src.core import InternalMutableArrayEffect

    return jaxpr.out_avals, {
        each for each in jaxpr.effects if not isinstance(each, InternalMutableArrayEffect)
    }


def _lower(ctx: Any, *arrays: Any, jaxpr: Any, interpret: bool) -> Any:
    scope = interpreter.corrected() if interpret else replaced(*versions.lowering_rule(), _lower_for_the_card)
    # The leak checker trips on JAX's own discharge of the accumulators, and on the interpreter's threads.
    with scope, jax.check_tracer_leaks(False):
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *arrays)


mlir.register_lowering(_kernels, _lower)


def _lower_for_the_card(lower: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    own: ParamsForCard = params["compiler_params"]
    installed.claim(ctx.module_context.backend)
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(*versions.architecture_guess(), lambda _: own.capability))
        if own.capability < (9, 0) and not versions.LOWERS_FOR_AMPERE:
            # LLVM would abort the process at these instructions. Such a kernel has no mbarrier.
            stack.enter_context(replaced(nvvm, "elect_sync", _is_first_lane))
            stack.enter_context(replaced(nvvm, "fence_mbarrier_init", lambda _: None))
        return lower(ctx, *args, **versions.keeping_the_name(params, own.kernel_name))


def _is_first_lane(_: object) -> Any:
    thread = mgpu.utils.thread_idx()
    lane = arith.remui(thread, mgpu.c(32, thread.type))
    return arith.cmpi(arith.CmpIPredicate.eq, lane, mgpu.c(0, thread.type))
