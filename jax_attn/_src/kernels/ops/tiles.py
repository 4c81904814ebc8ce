"""Swizzled tiles in shared memory, as one thread addresses them."""

import dataclasses
import math

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Packed, SmemAddress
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

    @property
    def lines(self) -> int:
        return -(-self.row_bytes // self.line)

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
