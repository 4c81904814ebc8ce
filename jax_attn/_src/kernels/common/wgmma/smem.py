"""Declarations of buffers and barriers in shared memory."""

import math
from typing import cast

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.refs import Barrier, SmemRef

COPY_ALIGNMENT = 128  # bytes, of a TMA's address in shared memory
_BUFFER_ALIGNMENT = 1024

type Shape = tuple[int, ...]
# Panels in shared memory, and the columns that each holds.
type Panels = list[tuple[SmemRef, slice]]


def barrier(*, arrivals: int = 1, count: int = 1) -> Barrier:
    return cast(Barrier, plgpu.Barrier(num_arrivals=arrivals, num_barriers=count))


def buffer(shape: Shape, dtype: DTypeLike, *transforms: plgpu.Transform) -> SmemRef:
    return cast(SmemRef, plgpu.SMEM(shape, np.dtype(dtype), transforms=transforms))


def operand_buffer(arch: Architecture, shape: Shape, dtype: DTypeLike) -> SmemRef:
    """What the tensor cores can read."""
    return swizzled_buffer(shape, dtype, (8, operand_line(arch, shape, dtype)))


def operand_line(arch: Architecture, shape: Shape, dtype: DTypeLike) -> int:
    return line_elements(arch.operand_columns(*shape[-2:]), dtype)


def ragged_buffer(shape: Shape, dtype: DTypeLike) -> SmemRef:
    """What TMA can address from any row, and not only from a multiple of 8."""
    return swizzled_buffer(shape, dtype, (1, line_elements(shape[-1], dtype)))


def panel_buffer(rows: int, width: int, dtype: DTypeLike, *, at_most: int | None = None) -> SmemRef:
    """A ragged buffer of [panels, rows, one swizzled line].

    Stores to longer rows would conflict in the banks, and the addresses that avoid that cost many registers.
    """
    line = line_elements(width, dtype)
    return ragged_buffer((min(width // line, at_most or width), rows, line), dtype)


def passes(smem: SmemRef, width: int) -> list[Panels]:
    """How rows of `width` columns go through a panel buffer, a bufferful at a time."""
    count, _, line = smem.shape
    panels = [(smem.at[i % count], slice(i * line, (i + 1) * line)) for i in range(width // line)]
    return [panels[first : first + count] for first in range(0, len(panels), count)]


def plain_buffer(shape: Shape, dtype: DTypeLike, *, row_by_row: bool) -> SmemRef:
    """Without a swizzle. If each row takes a copy of its own, the rows are padded to where one may start."""
    line = COPY_ALIGNMENT // np.dtype(dtype).itemsize if row_by_row else 1
    # Given no transform, Mosaic GPU chooses a swizzle, and a load of some columns is then out of phase.
    tiling = plgpu.TilingTransform((1, math.gcd(*shape[1:], 64)))  # type: ignore[abstract]
    return buffer((*shape[:-1], -(-shape[-1] // line) * line), dtype, tiling)


def swizzled_buffer(shape: Shape, dtype: DTypeLike, tile: tuple[int, int]) -> SmemRef:
    return buffer(shape, dtype, *swizzle(tile, dtype))


def swizzle(tile: tuple[int, int], dtype: DTypeLike) -> tuple[plgpu.Transform, ...]:
    tiling = plgpu.TilingTransform(tile)  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(tile[1] * np.dtype(dtype).itemsize)  # type: ignore[abstract]


def line_elements(columns: int, dtype: DTypeLike) -> int:
    """The width of the widest swizzle that divides a row."""
    return math.gcd(columns, 128 // np.dtype(dtype).itemsize)


def size(declarations: object) -> int:
    """In bytes."""

    def of(leaf: plgpu.Barrier | SmemRef) -> int:
        if isinstance(leaf, plgpu.Barrier):
            return 8 * math.prod(np.atleast_1d(leaf.num_barriers))
        return math.ceil(math.prod(leaf.shape) * leaf.dtype.itemsize / _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT

    return sum(map(of, jax.tree.leaves(declarations)))
