"""A warp's 16 rows of a product, on `mma` or on `wgmma`. A `wgmma` runs on until it is waited for.

Lane 4g + t has rows g and g + 8, and columns 2t and 2t + 1 of every 8.
"""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.jax_private.primitives import asm
from jax_attn._src.kernels.ops import ptx, tiles
from jax_attn._src.kernels.ops.ptx import Packed, Real
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.ops.tiles import LINE, Tile

ROWS = DEPTH = 16

type Matrix = list[Real]  # a thread's share: of every 8 columns, two of row g and then two of row g + 8


def operands(left: Matrix, dtype: DTypeLike) -> list[list[Packed]]:
    """For every 16 columns. A product's result lies in the lanes as a left operand must."""
    pairs = [ptx.pack(low, high, dtype) for low, high in zip(left[::2], left[1::2], strict=True)]
    return [pairs[at : at + 4] for at in range(0, len(pairs), 4)]


@dataclasses.dataclass(frozen=True)
class Mma:
    dtype: DTypeLike
    thread: Index
    runs_on: ClassVar[bool] = False

    def times_transposed(self, left: Tile, right: Tile) -> Matrix:
        """This warp's rows of `left @ right.T`."""
        (a, a_address), (b, b_address), lane = left, right, rem(self.thread, ptx.LANES)
        rows = a.reader(a_address + div(self.thread, ptx.LANES) * (ROWS * a.lines * LINE), lane)
        columns, sums = b.reader(b_address, lane, across_first=True), [jnp.float32(0)] * (b.rows // 2)
        for byte in range(0, a.row_bytes, 2 * DEPTH):
            own = rows.matrices(0, byte)
            for column in range(0, b.rows, 16):
                self._add(sums, column, own, columns.matrices(column, byte))
        return sums

    def plus_product(self, sums: Matrix, left: Matrix, right: Tile, first_row: int = 0) -> Matrix:
        """`sums + left @ right`, with as many rows of `right` as `left` has columns."""
        reader, sums = right[0].reader(right[1], rem(self.thread, ptx.LANES)), list(sums)
        for step, own in enumerate(operands(left, self.dtype)):
            for column in range(0, 2 * len(sums), 16):
                matrices = reader.matrices(first_row + step * DEPTH, 2 * column, transposed=True)
                self._add(sums, column, own, matrices)
        return sums

    def finished(self, result: Matrix, *, later: int) -> Matrix:
        return result

    def _add(self, sums: Matrix, column: int, left: list[Packed], right: list[Packed]) -> None:
        for at, b in zip(range(column // 2, len(sums), 4), (right[:2], right[2:]), strict=False):
            sums[at : at + 4] = ptx.mma(left, b, sums[at : at + 4], self.dtype)


@dataclasses.dataclass(frozen=True)
class Wgmma:
    """Its sums must be whole lines wide. Until it is `finished`, a result may only be added to."""

    dtype: DTypeLike
    warpgroup: Index
    runs_on: ClassVar[bool] = True

    def times_transposed(self, left: Tile, right: Tile) -> Matrix:
        (a, a_address), (b, b_address) = left, right
        count, code = b.rows // 2, list[str]()
        for byte in range(0, a.row_bytes, 2 * DEPTH):
            across = byte // LINE * a.line_stride + byte % LINE
            code += (
                tiles.descriptor("a", 2 * count, a, across),
                tiles.descriptor("b", 2 * count + 1, b, across),
            )
            code.append(tiles.wgmma(0, b.rows, self.dtype, f"a, b, {'yes' if byte else 'no'}, 1, 1, 0, 0"))
        own = tiles.encoded(a_address) + self.warpgroup * (4 * ROWS * a.lines * LINE // 16)
        inputs = *[jnp.float32(0)] * count, own, tiles.encoded(b_address)
        return asm(_started(code), *inputs, results=[jnp.float32] * count, in_place=True)

    def plus_product(self, sums: Matrix, left: Matrix, right: Tile, first_row: int = 0) -> Matrix:
        (b, b_address), count, steps, code = right, len(sums), operands(left, self.dtype), []
        for step in range(len(steps)):
            code.append(tiles.descriptor("b", 2 * count, b, (first_row + step * DEPTH) * b.lines * LINE))
            own = ptx.names(2 * count + 1 + 4 * step, 4)
            code.append(tiles.wgmma(0, 2 * count, self.dtype, f"{own}, b, yes, 1, 1, 1"))
        inputs = *sums, tiles.encoded(b_address), *(word for step in steps for word in step)
        return asm(_started(code), *inputs, results=[jnp.float32] * count, in_place=True)

    def finished(self, result: Matrix, *, later: int) -> Matrix:
        """So many products that started after it may run on."""
        wait = f"wgmma.wait_group.sync.aligned {later};"
        return asm(wait, *result, results=[jnp.float32] * len(result), in_place=True)


def _started(code: list[str]) -> str:
    start = (
        "{ .reg .b32 low; .reg .b64 a, b; .reg .pred yes, no; setp.eq.u32 yes, 0, 0; setp.ne.u32 no, 0, 0;"
    )
    return "\n".join([start, "wgmma.fence.sync.aligned;", *code, "wgmma.commit_group.sync.aligned; }"])
