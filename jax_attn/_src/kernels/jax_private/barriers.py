"""A wait for a barrier's phase. Pallas keeps each barrier's in a bit set, at seven instructions a wait."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.core import Primitive

from jax_attn._src.kernels.jax_private.ref_types import Ref


def wait_for_phase(barriers: Ref, index: Array, phase: Array) -> None:
    """Phases count from 0. A warpgroup must not also use `barrier_wait` on this barrier."""
    _wait().bind(barriers, index, phase & 1 != 0)


@functools.cache
def _wait() -> Primitive:
    from jax._src.pallas.mosaic_gpu import core, lowering

    wait = Primitive("wait_for_phase")
    wait.multiple_results = True
    wait.def_effectful_abstract_eval(lambda *_: ((), {core._memory_effect}))

    @lowering.register_lowering_rule(wait, mgpu.LoweringSemantics.Warpgroup)
    def _(_: Any, barriers: Any, index: Any, odd: Any) -> tuple[()]:
        barrier = barriers[lowering._ensure_ir_value(index, jnp.dtype(jnp.int32))]
        barrier.wait_parity(lowering._ensure_ir_value(odd, jnp.dtype(bool)))
        return ()

    return wait
