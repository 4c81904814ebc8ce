"""Arrays in the registers of a warpgroup, in the layout of the accumulators of `wgmma` and `mma`."""

import math

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from jax_attn._src.core.softmax import Softmax
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.refs import Fragment, GmemRef, Index, PerRow, SmemRef

ROWS = 64  # of one wgmma
MATRIX = plgpu.Layout.WGMMA
COLUMN = MATRIX.reduce(1)


def few_rows(shape: tuple[int, int]):  # type: ignore[no-untyped-def]  # JAX does not export the type.
    """A layout for 8 rows: two a warp, and 16 threads a row, each with up to 4 adjacent elements."""
    run = math.gcd(shape[1] // 16, 4)
    tiling = plgpu.Tiling(((8, 16 * run), (2, 16 * run), (run,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def zeros(columns: int) -> Fragment:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), MATRIX)


def row_numbers() -> PerRow:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=COLUMN)


def empty_softmax() -> Softmax:
    return Softmax.empty(plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), COLUMN))


def load(arch: Architecture, smem: SmemRef) -> Fragment:
    """With a fence, after which TMA may overwrite what was read."""
    value = versions.load(smem, layout=MATRIX, optimized=False)
    arch.fence()
    return value


def store(arch: Architecture, smem: SmemRef, value: Fragment) -> None:
    """The only way to what TMA or `wgmma` will read, because they need the fence."""
    smem[...] = value.astype(smem.dtype)
    arch.fence()


def exchange(smem: SmemRef, value: Fragment) -> None:
    """For the warpgroup's own threads to load. A fence may wait for the `cp.async`s in flight.

    Mosaic GPU puts a barrier of the warpgroup on each side of the store.
    """
    smem[...] = value.astype(smem.dtype)


def store_global(arch: Architecture, target: GmemRef, value: Fragment) -> None:
    """Straight from the registers. Pallas would refuse, because a warp's elements are not adjacent."""
    if arch.target.interpret:
        target[...] = value
    else:
        plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MATRIX))(
            lambda _, ref, array: array.store_untiled(ref, optimized=False)
        )(target, value)


def scatter(target: GmemRef, index: PerRow, values: PerRow) -> None:
    """Stores each row's float32 at an index into all of `target`, unless that is negative."""
    # The first of a row's four threads does it.
    text = """{ .reg .b32 t; .reg .b64 a; .reg .pred p;
        mov.u32 t, %tid.x; and.b32 t, t, 3; setp.eq.u32 p, t, 0; setp.ge.and.s32 p, $1, 0, p;
        mad.wide.s32 a, $1, 4, $0; @p st.global.f32 [a], $2; }"""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), COLUMN, COLUMN))
    def emit(_: object, ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        base = arith.index_castui(
            ir.IntegerType.get_signless(64), memref.extract_aligned_pointer_as_index(ref)
        )
        first = mgpu.c(0, ir.IntegerType.get_signless(32))
        for pair in zip(*(array.registers.flat for array in arrays), strict=True):
            operands = [
                llvm.extractelement(x, first) if isinstance(x.type, ir.VectorType) else x for x in pair
            ]
            llvm.inline_asm(None, [base, *operands], text, "l,r,f,~{memory}", has_side_effects=True)

    emit(target, index, values)


def reciprocal(arch: Architecture, x: Fragment) -> Fragment:
    """In one instruction each. A division takes four more, for divisors at the ends of the range."""
    if arch.target.interpret:
        return 1 / x

    @plgpu.inline_mgpu(
        arg_types=(MATRIX,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=MATRIX)
    )
    def emit(_: object, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pairs = array.registers.copy()
        for *place, half in np.ndindex(*pairs.shape, 2):
            lane = mgpu.c(half, ir.IntegerType.get_signless(32))
            value = llvm.extractelement(pairs[*place], lane)
            value = llvm.inline_asm(value.type, [value], "rcp.approx.ftz.f32 $0, $1;", "=f,f")
            pairs[*place] = llvm.insertelement(pairs[*place], value, lane)
        return mgpu.FragmentedArray(_registers=pairs, _layout=array.layout, _is_signed=None)

    return emit(x)


def unhoisted(operand: SmemRef, step: Index) -> SmemRef:
    """ptxas would keep a wide head's descriptors in registers, and spill. It cannot foresee this 0."""
    rows, columns = operand.shape
    return operand if columns <= 128 else operand.at[pl.ds((step >> 31) * 8, rows)]


def rows_of(smem: SmemRef, warpgroup: Index) -> SmemRef:
    """A warpgroup's rows of a tile that several share."""
    return smem.at[pl.ds(warpgroup * ROWS, ROWS)]
