"""A warpgroup's matrix product by `mma`, with the right operand read from shared memory as it is needed."""

import functools

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from jax_attn._src.kernels.common import fragments
from jax_attn._src.kernels.common.smem import swizzle_bytes
from jax_attn._src.kernels.jax_private import lowering
from jax_attn._src.kernels.refs import Fragment, SmemRef

_KEYS = 16  # at a time, one swizzled line wide. `plgpu.load` would hold a whole tile in registers.


def multiply(
    x: Fragment, smem: SmemRef, transforms: tuple[plgpu.Transform, ...], acc: Fragment, *, transposed: bool
) -> Fragment:
    swizzle = swizzle_bytes(transforms)
    return plgpu.inline_mgpu(
        arg_types=(fragments.MATRIX, plgpu.RefType(transforms), fragments.MATRIX),
        return_type=plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, layout=fragments.MATRIX),
    )(functools.partial(lowering.with_one_thread_index, _emit, swizzle, transposed))(x, smem, acc)


def _emit(
    swizzle: int,
    transposed: bool,
    _: object,
    x: mgpu.FragmentedArray,
    smem: ir.Value,
    acc: mgpu.FragmentedArray,
) -> mgpu.FragmentedArray:
    layouts = mgpu.MMALayouts(x.mlir_dtype)
    row_tiles, lines, tile_rows, line = ir.MemRefType(smem.type).shape
    registers = acc.registers.copy()  # [1, columns / 8, ...]
    for top, number in np.ndindex(row_tiles * tile_rows // _KEYS, lines):
        keys, columns = slice(top * _KEYS, (top + 1) * _KEYS), slice(number * line, (number + 1) * line)
        piece = mgpu.memref_slice(
            smem, (slice(keys.start // tile_rows, keys.stop // tile_rows), slice(number, number + 1))
        )
        depth, wide = (columns, keys) if transposed else (keys, columns)
        piece = mgpu.memref_transpose(piece, (1, 0, 3, 2)) if transposed else piece
        right = mgpu.FragmentedArray.load_tiled(piece, swizzle, layout=layouts.rhs)
        sums = np.s_[:, wide.start // 8 : wide.stop // 8]
        before = _array(registers[sums], acc.layout)
        registers[sums] = mgpu.mma(before, _as_left(x[:, depth], layouts.lhs), right).registers
    return _array(registers, acc.layout)


def _as_left(x: mgpu.FragmentedArray, layout: mgpu.TiledLayout) -> mgpu.FragmentedArray:
    """A thread holds the same elements in the same order in both layouts, so nothing moves."""
    return _array(x.registers.reshape(layout.registers_shape(x.shape)), layout)


def _array(registers: np.ndarray, layout: mgpu.fragmented_array.FragmentedLayout) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
