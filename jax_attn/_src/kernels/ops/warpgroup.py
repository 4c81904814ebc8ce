"""What a whole warpgroup does on Hopper: buffers in shared memory, and arrays in `wgmma`'s registers."""

import dataclasses
import math
from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Barrier, Fragment, GmemRef, Index, PerRow, Predicate, SmemRef
from jax_attn._src.kernels.ops.tiles import TileLayout

ROWS = 64  # of one wgmma
MATRIX = plgpu.Layout.WGMMA
COLUMN = MATRIX.reduce(1)
COPY_ALIGNMENT = 128  # bytes, of a TMA's address in shared memory
_BUFFER_ALIGNMENT = 1024

type Shape = tuple[int, ...]
# Panels in shared memory, and the columns that each holds.
type Panels = list[tuple[SmemRef, slice]]


def barrier(*, arrivals: int = 1, count: int = 1) -> Barrier:
    return cast(Barrier, plgpu.Barrier(num_arrivals=arrivals, num_barriers=count))


def buffer(shape: Shape, dtype: DTypeLike, *transforms: plgpu.Transform) -> SmemRef:
    return cast(SmemRef, plgpu.SMEM(shape, np.dtype(dtype), transforms=transforms))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Swizzled:
    """A buffer of [..., rows, columns], swizzled in tiles of 8 rows, as the tensor cores read it."""

    ref: SmemRef
    line: int = dataclasses.field(metadata={"static": True})  # the columns of such a tile
    width: int = dataclasses.field(metadata={"static": True})  # Any further columns hold zeros.

    @classmethod
    def declare(cls, shape: Shape, dtype: DTypeLike, line: int, width: int | None = None) -> "Swizzled":
        return cls(buffer(shape, dtype, *_swizzle((8, line), dtype)), line, width or shape[-1])

    def with_rows(self, rows: int) -> "Swizzled":
        """The declaration of one tile with the same columns."""
        return self.declare((rows, self.ref.shape[-1]), self.ref.dtype, self.line, self.width)

    @property
    def layout(self) -> TileLayout:
        (rows, columns), size = self.ref.shape[-2:], self.ref.dtype.itemsize
        return TileLayout(rows, self.width * size, self.line * size, columns // self.line)

    def address(self) -> ptx.SmemAddress:
        return ptx.shared_address(self.ref, _swizzle((8, self.line), self.ref.dtype))


def panel_buffer(rows: int, width: int, dtype: DTypeLike, *, at_most: int | None = None) -> SmemRef:
    """[panels, rows, one swizzled line], which TMA can address from any row.

    Longer rows would conflict in the banks, and the addresses that avoid that cost many registers.
    """
    line = line_elements(width, dtype)
    return buffer((min(width // line, at_most or width), rows, line), dtype, *_swizzle((1, line), dtype))


def passes(smem: SmemRef, width: int) -> list[Panels]:
    """How rows of `width` columns go through a panel buffer, a bufferful at a time."""
    count, _, line = smem.shape
    panels = [(smem.at[i % count], slice(i * line, (i + 1) * line)) for i in range(width // line)]
    return [panels[first : first + count] for first in range(0, len(panels), count)]


def _swizzle(tile: tuple[int, int], dtype: DTypeLike) -> tuple[plgpu.Transform, ...]:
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


def zeros(columns: int) -> Fragment:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), MATRIX)


def zero_column() -> PerRow:
    return plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), COLUMN)


def row_numbers() -> PerRow:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=COLUMN)


def fence() -> None:
    """Orders the warpgroup's loads and stores in shared memory before its later copies and products."""
    plgpu.commit_smem()


def store(panels: Panels, value: Fragment) -> None:
    """The only way to what TMA or `wgmma` will read, because they need the fence."""
    for panel, columns in panels:
        panel[...] = value[:, columns].astype(panel.dtype)
    fence()


def scatter(target: GmemRef, index: PerRow, values: PerRow | Fragment) -> None:
    """Stores each row's float32s at an index into all of `target`, counted in rows, unless it is negative."""
    start = (
        "{ .reg .b32 t; .reg .b64 a; .reg .pred p; mov.u32 t, %tid.x; and.b32 t, t, 3; setp.ge.s32 p, $1, 0;"
    )
    if values.ndim == 1:  # The first of a row's four threads does it.
        text = "setp.eq.and.u32 p, t, 0, p; mad.wide.s32 a, $1, 4, $0; @p st.global.f32 [a], $2;"
    else:  # Four threads fill a sector.
        text = f"mad.wide.s32 a, $1, {4 * values.shape[1]}, $0; mad.wide.s32 a, t, 8, a;" + "".join(
            f"@p st.global.v2.f32 [a+{32 * i}], {{${2 * i + 2}, ${2 * i + 3}}};"
            for i in range(values.shape[1] // 8)
        )

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), COLUMN, COLUMN if values.ndim == 1 else MATRIX))
    def emit(_: object, ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        i64 = ir.IntegerType.get_signless(64)
        base = arith.index_castui(i64, memref.extract_aligned_pointer_as_index(ref))
        for row in 0, 1:
            operands = [x for array in arrays for x in _of_row(array, row)]
            constraints = ",".join(["l", "r", *"f" * (len(operands) - 1), "~{memory}"])
            llvm.inline_asm(None, [base, *operands], f"{start} {text} }}", constraints, has_side_effects=True)

    emit(target, index, values)


def any_not_finite(values: PerRow, barrier: Index) -> Predicate:
    """Over the warpgroup, which meets at that named barrier."""
    text = """{ .reg .f32 x; .reg .pred p; add.f32 x, $1, $2; abs.f32 x, x; setp.geu.f32 p, x, 0f7F800000;
        bar.red.or.pred p, $3, 128, p; selp.b32 $0, 1, 0, p; }"""
    scalar = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(
        arg_types=(COLUMN, scalar), return_type=plgpu.ShapeDtypeStruct((), np.dtype(np.int32), layout=scalar)
    )
    def emit(_: object, array: mgpu.FragmentedArray, number: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        operands = [*_of_row(array, 0), *_of_row(array, 1), number.registers.item()]
        found = versions.convergent_asm(operands[-1].type, operands, text, "=r,f,f,r,~{memory}")
        return mgpu.FragmentedArray.splat(found, (), is_signed=True)

    return emit(values, barrier) != 0


def _of_row(array: mgpu.FragmentedArray, row: int) -> Iterator[ir.Value]:
    """The scalars that this thread has of one of its two rows."""
    for register in array.registers.reshape(-1, 2)[:, row]:
        if isinstance(register.type, ir.VectorType):
            lanes = (mgpu.c(i, ir.IntegerType.get_signless(32)) for i in range(register.type.shape[0]))
            yield from (llvm.extractelement(register, lane) for lane in lanes)
        else:
            yield register


def reciprocal(x: Fragment) -> Fragment:
    """In one instruction each. A division takes four more, for divisors at the ends of the range."""
    return _elementwise("rcp.approx.ftz.f32 $0, $1;", x)


def rounded_product(x: PerRow, y: PerRow) -> PerRow:
    return _elementwise("mul.rn.f32 $0, $1, $2;", x, y)


def _elementwise(text: str, *operands: Fragment | PerRow) -> Fragment | PerRow:
    like, layout = operands[0], MATRIX if operands[0].ndim == 2 else COLUMN

    def scalar(*values: ir.Value) -> ir.Value:
        return llvm.inline_asm(values[0].type, values, text, "=f" + ",f" * len(values))

    def register(*values: ir.Value) -> ir.Value:
        result = values[0]
        if not isinstance(result.type, ir.VectorType):
            return scalar(*values)
        for lane in (mgpu.c(i, ir.IntegerType.get_signless(32)) for i in range(result.type.shape[0])):
            result = llvm.insertelement(result, scalar(*(llvm.extractelement(x, lane) for x in values)), lane)
        return result

    @plgpu.inline_mgpu(
        arg_types=(layout,) * len(operands),
        return_type=plgpu.ShapeDtypeStruct(like.shape, like.dtype, layout=layout),
    )
    def emit(_: object, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = arrays[0].registers.copy()
        for place in np.ndindex(registers.shape):
            registers[place] = register(*(array.registers.item(place) for array in arrays))
        return mgpu.FragmentedArray(_registers=registers, _layout=arrays[0].layout, _is_signed=None)

    return emit(*operands)


def unhoisted(operand: SmemRef, step: Index) -> SmemRef:
    """ptxas would keep a wide head's descriptors in registers, and spill. It cannot foresee this 0."""
    rows, columns = operand.shape
    return operand if columns <= 128 else operand.at[pl.ds((step >> 31) * 8, rows)]


def rows_from(smem: SmemRef, first_row: Index) -> SmemRef:
    """A warpgroup's rows of a tile that several share."""
    return smem.at[pl.ds(first_row, ROWS)]
