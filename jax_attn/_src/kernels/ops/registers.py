"""Between a warpgroup's arrays and one thread's share of them, so that code for a thread can work on either.

No instruction is emitted. A thread has two rows: see `ptx.mma`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Fragment, Index, PerRow
from jax_attn._src.kernels.ops.warpgroup import COLUMN, MATRIX, ROWS


def own_rows(thread: Index) -> list[Index]:
    """The numbers of that thread's two, within its warpgroup's."""
    first = (thread >> 5 & 3) * 16 + (thread >> 2 & 7)
    return [first, first + 8]


def words(array: Fragment | PerRow) -> list[Array]:
    """In the order of the registers. Narrower elements come packed in int32s."""
    dtype = _word(array.dtype)
    count = 2 if array.ndim == 1 else array.size * array.dtype.itemsize // (4 * ptx.THREADS)
    scalar = plgpu.ShapeDtypeStruct((), dtype, layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(_layout(array.ndim, array.dtype),), return_type=[scalar] * count)
    def emit(_: object, held: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        found = (word for register in held.registers.flat for word in _split(register, dtype))
        return [mgpu.FragmentedArray.splat(word, (), is_signed=_is_signed(dtype)) for word in found]

    return emit(array)


def from_words(own: Sequence[Array], dtype: DTypeLike, *, per_row: bool = False) -> Fragment | PerRow:
    """The reverse of `words`. In 8 bits, a word holds four neighbours, as a left operand of `wgmma` does."""
    dtype = np.dtype(dtype)
    shape = (ROWS,) if per_row else (ROWS, len(own) * 4 * ptx.THREADS // (ROWS * dtype.itemsize))
    layout, scalar = _layout(len(shape), dtype), plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(
        arg_types=(scalar,) * len(own), return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)
    )
    def emit(_: object, *scalars: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        tiled, given = layout.to_mgpu(), (each.registers.item() for each in scalars)
        kind = tiled.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
        registers = np.empty(tiled.registers_shape(shape), object)
        for place in np.ndindex(registers.shape):
            registers[place] = _joined(kind, given, dtype)
        return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=_is_signed(dtype))

    return emit(*own)


def by_row(array: Fragment) -> list[list[Array]]:
    """Of 32-bit elements: for each of the thread's rows, columns 2t and 2t + 1 of every 8."""
    flat = words(array)
    return [[x for at in range(2 * row, len(flat), 4) for x in flat[at : at + 2]] for row in (0, 1)]


def as_fp8_operand(array: Fragment) -> Fragment:
    """In e4m3, without a shuffle: column 4t + i of every 16 is the given one 8 * (i // 2) + 2t + i % 2."""
    rows = by_row(array)
    fours = (row[at : at + 4] for at in range(0, len(rows[0]), 4) for row in rows)
    return from_words([ptx.pack_e4m3(four) for four in fours], jnp.float8_e4m3fn)


def _layout(ndim: int, dtype: np.dtype) -> Any:
    return COLUMN if ndim == 1 else plgpu.Layout.WGMMA_8BIT if dtype.itemsize == 1 else MATRIX


def _word(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize == 4 else np.dtype(np.int32)


def _is_signed(dtype: np.dtype) -> bool | None:
    return True if dtype == np.int32 else None


def _split(register: ir.Value, word: np.dtype) -> Iterator[ir.Value]:
    kind = mgpu.utils.dtype_to_ir_type(word)
    if not isinstance(register.type, ir.VectorType):
        yield register
    elif register.type.element_type != kind:
        yield llvm.bitcast(kind, register)
    else:
        yield from (llvm.extractelement(register, _lane(i)) for i in range(math.prod(register.type.shape)))


def _joined(kind: ir.Type, given: Iterator[ir.Value], dtype: np.dtype) -> ir.Value:
    if not isinstance(kind, ir.VectorType):
        return next(given)
    if dtype.itemsize < 4:
        return mgpu.utils.bitcast(next(given), kind)
    register = llvm.mlir_undef(kind)
    for i in range(kind.shape[0]):
        register = llvm.insertelement(register, next(given), _lane(i))
    return register


def _lane(number: int) -> ir.Value:
    return mgpu.c(number, ir.IntegerType.get_signless(32))
