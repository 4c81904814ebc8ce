"""Copies between global and shared memory, 16 bytes a thread, that put each byte where a TMA would."""

import functools
from collections.abc import Iterator
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from jax_attn._src.kernels.common.smem import swizzle_bytes
from jax_attn._src.kernels.jax_private import lowering
from jax_attn._src.kernels.refs import Barrier, GmemRef, SmemRef

THREADS, CHUNK = 128, 16
_IN = "cp.async.cg.shared.global [$1], [address], 16;"
_OUT = "ld.shared.v4.b32 {a, b, c, d}, [$1]; @p st.global.v4.b32 [address], {a, b, c, d};"
_CHUNK = """{
  .reg .pred p; .reg .b32 a, b, c, d; .reg .b64 address;
  setp.ne.b32 p, $0, 0; add.u64 address, $2, $3; @p %s
}"""

type Transforms = tuple[plgpu.Transform, ...]


def start_in(source: GmemRef, target: SmemRef, transforms: Transforms, barrier: Barrier) -> None:
    warpgroup_sync()
    _copy(_IN, source, target, transforms)
    lowering.arrive_after_copies(barrier)


def store_out(source: SmemRef, transforms: Transforms, target: GmemRef) -> None:
    _copy(_OUT, target, source, transforms)


def warpgroup_sync() -> None:
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def _copy(instruction: str, gmem: GmemRef, smem: SmemRef, transforms: Transforms) -> None:
    swizzle = swizzle_bytes(transforms)
    # JAX 0.11.2 lacks this field, and needs none: only later ones refuse to write a kernel's inputs.
    writes: dict[str, Any] = {"write": instruction is _OUT} if hasattr(plgpu.RefType, "write") else {}
    types = plgpu.RefType(**writes), plgpu.RefType(transforms)
    plgpu.inline_mgpu(arg_types=types)(functools.partial(_emit, instruction, swizzle))(gmem, smem)


def _emit(instruction: str, swizzle: int, _: object, gmem: ir.Value, smem: ir.Value) -> None:
    i32, i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
    thread = mgpu.FragmentedArray.splat(mgpu.utils.thread_idx(), (), is_signed=False) % THREADS
    base = mgpu.FragmentedArray.splat(llvm.ptrtoint(i32, mgpu.utils.memref_ptr(smem)), (), is_signed=False)
    # The array and the view's offset stay apart, or their sums for every view are hoisted, and spill.
    array = arith.index_castui(i64, memref.extract_aligned_pointer_as_index(gmem))
    elements = arith.index_castui(i64, memref.extract_strided_metadata(gmem)[1])
    view = arith.muli(elements, mgpu.c(mgpu.bytewidth(ir.MemRefType(gmem.type).element_type), i64))
    for present, shared, offset in chunks(thread, base, _Strided(gmem), _Strided(smem), swizzle):
        present, shared, offset = (each.registers.item() for each in (present, shared, offset))
        operands = [arith.extui(i32, present), shared, array, arith.addi(view, arith.extui(i64, offset))]
        llvm.inline_asm(None, operands, _CHUNK % instruction, "r,r,l,l,~{memory}", has_side_effects=True)


class _Strided:
    """A view's shape and strides, with its last axis in bytes."""

    def __init__(self, ref: ir.Value) -> None:
        kind = ir.MemRefType(ref.type)
        size, (strides, _) = mgpu.bytewidth(kind.element_type), kind.get_strides_and_offset()
        self.shape = (*kind.shape[:-1], kind.shape[-1] * size)
        self.strides = tuple(stride * size for stride in strides[:-1])


def chunks(
    thread: Any, base: Any, gmem: _Strided, smem: _Strided, swizzle: int
) -> Iterator[tuple[Any, Any, Any]]:
    """For each turn of a thread: whether it has a chunk, its shared address, and its global offset.

    `gmem` is [rows, bytes] and `smem` is [rows of tiles, columns of tiles, rows, bytes], at address `base`.
    It is arithmetic alone, so that a test can run it on arrays.
    """
    (rows, width), (_, _, tile_rows, line) = gmem.shape, smem.shape
    across = width // CHUNK
    for first in range(0, rows * across, THREADS):
        chunk = thread + first
        row, byte = chunk // across, chunk % across * CHUNK
        place = row // tile_rows, byte // line, row % tile_rows
        shared = base + byte % line
        for index, stride in zip(place, smem.strides, strict=True):
            shared = shared + index * stride
        # A swizzle takes the number of the 128-byte line into that of the chunk. As with a TMA, that is
        # right because shared memory starts at a multiple of 1,024 bytes.
        shared = shared ^ (shared // 128 % (swizzle // CHUNK) * CHUNK)
        yield chunk < rows * across, shared, row * gmem.strides[0] + byte
