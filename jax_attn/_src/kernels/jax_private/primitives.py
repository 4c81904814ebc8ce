"""Primitives of our own: inline PTX on scalars, and a cheaper wait at a barrier."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.core import Primitive
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.jax_private.versions import Ref

_CONSTRAINTS = {"int32": "r", "float32": "f", "bool": "b"}


@dataclasses.dataclass(frozen=True)
class Pointer:
    """An address in global memory. It stays a sum of int32 terms, because JAX may have no 64-bit integers."""

    ref: Ref
    indices: tuple[Array, ...] = ()  # not negative
    strides: tuple[int, ...] = ()  # in bytes

    def plus(self, index: Array, stride: int) -> "Pointer":
        return Pointer(self.ref, (*self.indices, index), (*self.strides, stride))


def asm(
    text: str,
    *operands: Array | Pointer,
    results: Sequence[DTypeLike] = (),
    pure: bool = False,
    writes: bool = False,
    in_place: bool = False,
) -> list[Array]:
    """`text` names the results and then the operands $0, $1 and so on.

    Code that is not `pure` keeps its place among the rest. One that `writes` may do so through any pointer.
    With `in_place`, the results start out as the first operands.
    Pallas's `inline_mgpu` would cost a region and a layout search for each use.
    """
    flat = [y for x in operands for y in ((x.ref, *x.indices) if isinstance(x, Pointer) else (x,))]
    strides = tuple(x.strides if isinstance(x, Pointer) else None for x in operands)
    dtypes = tuple(np.dtype(each) for each in results)
    return _primitive().bind(
        *flat, text=text, strides=strides, results=dtypes, pure=pure, writes=writes, in_place=in_place
    )


@functools.cache
def _primitive() -> Primitive:
    from jax._src import state
    from jax._src.pallas.mosaic_gpu import core, lowering

    primitive = Primitive("inline_ptx")
    primitive.multiple_results = True

    @primitive.def_effectful_abstract_eval
    def _(*avals: Any, results: tuple[np.dtype, ...], pure: bool, writes: bool, **_: object) -> Any:
        kinds = (state.ReadEffect, state.WriteEffect) if writes else (state.ReadEffect,)
        effects = {kind(i) for i, x in enumerate(avals) if isinstance(x, state.AbstractRef) for kind in kinds}
        return [jax.core.ShapedArray((), x) for x in results], set() if pure else {
            core._memory_effect,
            *effects,
        }

    @lowering.register_lowering_rule(primitive, mgpu.LoweringSemantics.Warpgroup)
    def _(
        ctx: Any, *flat: Any, text: str, strides: Any, results: Any, pure: bool, writes: bool, in_place: bool
    ) -> Any:
        given = iter(zip(flat, ctx.avals_in, strict=True))
        values, constraints = [], [f"={_CONSTRAINTS[dtype.name]}" for dtype in results]
        for terms in strides:
            value, aval = next(given)
            if terms is None:
                values.append(lowering._ensure_ir_value(value, aval.dtype))
            else:
                indices = [lowering._ensure_ir_value(next(given)[0], np.dtype(np.int32)) for _ in terms]
                values.append(_address(value, indices, terms))
            constraints.append(_CONSTRAINTS[aval.dtype.name] if terms is None else "l")
        if in_place:
            constraints[len(results) : 2 * len(results)] = map(str, range(len(results)))
        types = [mgpu.utils.dtype_to_ir_type(dtype) for dtype in results]
        packed = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
        if pure:
            out = llvm.inline_asm(packed, values, text, ",".join(constraints))
        else:
            out = versions.convergent_asm(packed, values, text, ",".join([*constraints, "~{memory}"]))
        if len(types) > 1:
            return [llvm.extractvalue(kind, out, [i]) for i, kind in enumerate(types)]
        return [out] * len(types)

    return primitive


def _address(ref: ir.Value, indices: list[ir.Value], strides: tuple[int, ...]) -> ir.Value:
    i64 = ir.IntegerType.get_signless(64)
    address = arith.index_castui(i64, memref.extract_aligned_pointer_as_index(ref))
    for index, stride in zip(indices, strides, strict=True):
        address = arith.addi(address, arith.muli(arith.extui(i64, index), mgpu.c(stride, i64)))
    return address


def wait_for_phase(barriers: Ref, index: Array, phase: Array) -> None:
    """Phases count from 0. A warpgroup must not also use `barrier_wait` on this barrier.

    Pallas keeps each barrier's phase in a bit set, at seven instructions a wait.
    """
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
