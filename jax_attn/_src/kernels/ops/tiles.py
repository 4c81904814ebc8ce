"""Swizzled tiles in shared memory, as one thread addresses them and as Hopper's `wgmma` reads them."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.jax_private.primitives import Pointer, asm
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Packed, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index, Predicate

LINE = 128  # bytes
CHUNK = 16


@dataclasses.dataclass(frozen=True)
class TileLayout:
    """Rows in shared memory, as [rows / 8, lines, 8, `line` bytes] under the swizzle of that width.

    That is what `wgmma` reads, and `ldmatrix` meets no bank conflict in it.
    """

    rows: int
    row_bytes: int
    line: int = LINE  # or 64 or 32, which `reader` does not serve
    min_lines: int = 0  # Any beyond a row's end are filled with zeros.

    @property
    def lines(self) -> int:
        return max(-(-self.row_bytes // self.line), self.min_lines)

    @property
    def chunks(self) -> int:
        """Of a line."""
        return self.line // CHUNK

    @property
    def line_stride(self) -> int:
        return 8 * self.line

    @property
    def size(self) -> int:
        return self.rows * self.lines * self.line

    def offset(self, row: Index, chunk: Index) -> Index:
        """Of a chunk of a row's first line. The swizzle changes every 128 bytes."""
        start = div(row, 8) * (self.lines * self.line_stride) + rem(row, 8) * self.line
        return start + (chunk ^ div(rem(row, 8), LINE // self.line)) * CHUNK

    def reader(self, tile: SmemAddress, lane: Index, *, across_first: bool = False) -> "TileReader":
        down, across = (
            (div(lane, 16), div(lane, 8) & 1) if across_first else (div(lane, 8) & 1, div(lane, 16))
        )
        first = tile + self.offset(8 * down + rem(lane, 8), across)
        return TileReader(self, [first ^ (2 * CHUNK * i) for i in range(4)])

    def copy_row(
        self, target: SmemAddress, source: Pointer, lane: Index, unseen: Predicate, alignment: int = CHUNK
    ) -> None:
        """A lane's chunk of each line. What is unseen, or past the row's end, becomes 0: 0 * NaN is NaN."""
        size = math.gcd(self.row_bytes, alignment, CHUNK)
        for line in range(self.lines):
            for byte in range(0, CHUNK, size):
                left = self.row_bytes - line * self.line - byte
                inside = left > self.line - CHUNK
                zeros = unseen if inside else unseen | (rem(lane, self.chunks) * CHUNK >= left)
                offsets = line * self.line_stride + byte, line * self.line + byte
                ptx.copy_async(target, source, zeros, size=size, offsets=offsets)


@dataclasses.dataclass(frozen=True)
class TileReader:
    layout: TileLayout
    quarters: list[SmemAddress]  # of a line. The swizzle keeps them from being constant offsets.

    def matrices(self, row: int, byte: int, *, transposed: bool = False) -> list[Packed]:
        """16 rows of 32 bytes, as four 8 x 8 matrices: down and then across, unless `across_first`."""
        offset = row * self.layout.lines * LINE + byte // LINE * 8 * LINE
        return ptx.load_matrices(self.quarters[byte % LINE // 32], offset, transposed=transposed)


# `wgmma` for a kernel that is written for one thread. Each product is complete when it returns. A thread's
# share of every 64 rows is two of them, as in `ptx.mma`, and warp w has the rows from 16 * w on.

type Tile = tuple[TileLayout, SmemAddress]


def times_transposed(left: Tile, right: Tile, dtype: DTypeLike) -> list[list[Real]]:
    """`left @ right.T`, by row."""
    (a, a_address), (b, b_address) = left, right
    count, tiles, code = b.rows // 2, a.rows // 64, []
    for byte in range(0, a.row_bytes, 32):
        across = byte // LINE * a.line_stride + byte % LINE
        code.append(descriptor("b", 2 * tiles * count + 1, b, across))
        for tile in range(tiles):
            code.append(descriptor("a", 2 * tiles * count, a, 64 * tile * a.lines * LINE + across))
            code.append(wgmma(tile * count, b.rows, dtype, "a, b, yes, 1, 1, 0, 0"))
    zeros = [jnp.float32(0)] * (tiles * count)
    return _by_row(_products(code, zeros, encoded(a_address), encoded(b_address)), tiles)


def add_product(
    sums: list[list[Real]], left: list[list[list[Packed]]], right: Tile, dtype: DTypeLike
) -> list[list[Real]]:
    """`sums + left @ right`, by row. `left` has `ptx.mma`'s operand for every 16 of depth and 64 rows."""
    (b, b_address), tiles, own = right, len(sums) // 2, len(sums[0])
    count = b.lines * LINE // 4  # Whole lines: no control has shown that a narrower product works.
    sums = [row + [jnp.float32(0)] * (count // 2 - own) for row in sums]
    flat = [sums[2 * tile + i // 2 % 2][i // 4 * 2 + i % 2] for tile in range(tiles) for i in range(count)]
    code = []
    for step in range(len(left)):
        code.append(descriptor("b", 2 * len(flat), b, 16 * step * b.lines * LINE))
        for tile in range(tiles):
            first = 2 * len(flat) + 1 + 4 * (step * tiles + tile)
            code.append(wgmma(tile * count, 2 * count, dtype, f"{ptx.names(first, 4)}, b, yes, 1, 1, 1"))
    operands = (word for step in left for operand in step for word in operand)
    return [row[:own] for row in _by_row(_products(code, flat, encoded(b_address), *operands), tiles)]


def transpose_bytes(source: Tile, target: Tile, thread: Index) -> None:
    """By a warpgroup. Every 16 rows become columns in the order of `registers.as_fp8_operand`.

    A transposed matrix gives lane 4g + t two rows of bytes 2g and 2g + 1, which go to two rows of the target.
    Half the lanes take the odd one first, so that the eight rows of a store lie in different banks.
    """
    (a, a_address), (b, b_address), lane = source, target, rem(thread, ptx.LANES)
    matrix, row = div(lane, 8), rem(lane, 8)
    first, second = (jnp.where(lane < 16, jnp.int32(x), jnp.int32(x ^ 0x1111)) for x in (0x6420, 0x7531))
    target_row = 2 * row + (rem(matrix, 2) ^ div(row, 4))
    for top in range(0, a.rows, 32 * 4):
        own = top + div(thread, ptx.LANES) * 32  # this warp's rows

        @pl.when(top + 32 * 4 <= a.rows or own < a.rows)
        def _(own: Index = own) -> None:
            column = div(own, CHUNK) + div(matrix, 2)
            to = (
                b_address
                + b.offset(target_row, rem(column, b.chunks))
                + div(column, b.chunks) * b.line_stride
            )
            for chunk in range(a.row_bytes // CHUNK):
                start = a_address + a.offset(own + lane, jnp.int32(chunk % a.chunks))
                held = ptx.load_matrices(start, chunk // a.chunks * a.line_stride, transposed=True)
                moved = [
                    ptx.permute(held[at], held[at + 1], each) for at in (0, 2) for each in (first, second)
                ]
                ptx.store_matrices(to, moved, 2 * chunk * b.lines * b.line_stride)


def encoded(address: SmemAddress) -> Index:
    return address >> 4 & 0x3FFF


def descriptor(name: str, address: int, layout: TileLayout, offset: int) -> str:
    """Of a tile whose `encoded` address is that operand: two strides and the swizzle."""
    low, high = (
        offset // 16 + (layout.line_stride // 16 << 16),
        layout.lines * layout.line_stride // 16 | 1 << 30,
    )
    return f"add.u32 low, ${address}, {low}; mov.b64 {name}, {{low, {high}}};"


def wgmma(first: int, columns: int, dtype: DTypeLike, operands: str) -> str:
    kind = ptx.NAMES[np.dtype(dtype)]
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"
    return f"{name} {ptx.names(first, columns // 2)}, {operands};"


def _products(code: list[str], sums: list[Real], *operands: Packed) -> list[Real]:
    """One block of inline code, so that the compiler can put nothing between a product and its wait."""
    start = "{ .reg .b32 low; .reg .b64 a, b; .reg .pred yes; setp.eq.u32 yes, 0, 0;"
    end = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
    text = "\n".join([start, "wgmma.fence.sync.aligned;", *code, end])
    return asm(text, *sums, *operands, results=[jnp.float32] * len(sums), in_place=True)


def _by_row(flat: Sequence[Real], tiles: int) -> list[list[Real]]:
    count = len(flat) // tiles
    return [
        [x for at in range(tile * count + 2 * row, (tile + 1) * count, 4) for x in flat[at : at + 2]]
        for tile in range(tiles)
        for row in (0, 1)
    ]
