"""What the interpreter's twins leave unchecked: where a copy puts each byte, and the operand's registers."""

import types

import numpy as np
import pytest
from jax.experimental.mosaic import gpu as mgpu

from jax_attn._src.kernels.arch.ampere import copies


@pytest.mark.parametrize(
    ("rows", "width", "tile_rows", "line", "swizzle"),
    [
        (32, 256, 8, 128, 128),
        (8, 160, 8, 32, 32),
        (16, 192, 8, 64, 64),
        (25, 256, 1, 128, 128),
        (1, 80, 1, 16, 16),
    ],
)
def test_a_copy_puts_each_chunk_where_a_tma_would(rows, width, tile_rows, line, swizzle):
    base, row_stride = 3 * 1024 + (tile_rows == 1) * 5 * 128, 4096
    # A tiled buffer is [rows of tiles, columns of tiles, rows, bytes], in that order in memory.
    tiled = np.arange(rows * width).reshape(rows // tile_rows, width // line, tile_rows, line)
    plain = base + tiled.transpose(0, 2, 1, 3).reshape(rows, width)[:, ::16]
    # Address bits from 7 up are XORed into those from 4 up: one for 32 bytes, to three for 128.
    swizzled = plain ^ ((plain >> 3) & {16: 0, 32: 0x10, 64: 0x30, 128: 0x70}[swizzle])
    sources = np.arange(rows)[:, None] * row_stride + np.arange(0, width, 16)

    gmem = types.SimpleNamespace(shape=(rows, width), strides=(row_stride,))
    smem = types.SimpleNamespace(shape=tiled.shape, strides=(width * tile_rows, tile_rows * line, line))
    moved = [
        pair
        for present, shared, offset in copies.chunks(np.arange(128), base, gmem, smem, swizzle)
        for pair in zip(offset[present], shared[present], strict=True)
    ]
    assert sorted(moved) == list(zip(sources.ravel(), swizzled.ravel(), strict=True))


def test_the_accumulator_has_its_registers_in_the_order_of_the_left_operand():
    def elements(layout, shape):
        """For each register of the first thread, the element that it starts with."""
        registers = np.ndindex(layout.registers_shape(shape))
        return [layout.tiling.untile_indices(index) for index in registers]

    layouts = mgpu.MMALayouts(np.float16)
    assert layouts.acc == mgpu.WGMMA_LAYOUT
    assert elements(layouts.acc, (64, 64)) == elements(layouts.lhs, (64, 64))
    assert elements(layouts.lhs, (64, 16)) == [(0, 0), (8, 0), (0, 8), (8, 8)]
