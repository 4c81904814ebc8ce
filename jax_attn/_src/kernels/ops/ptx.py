"""The instructions that Pallas has no name for. Each takes and gives one thread's registers."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_attn._src.kernels.jax_private.primitives import Pointer, asm
from jax_attn._src.kernels.ops.refs import Index, Predicate, SmemRef

LANES = 32
THREADS = 128  # of a warpgroup
VECTOR = 4  # channels that a thread loads or stores at once
VECTORS_APART = 4 * VECTOR  # where it has several of a row, which four lanes share
SIGNS = -0x7FFF8000  # of two 16-bit numbers

type Real = Array  # float32 []
type Packed = Array  # int32 []: two 16-bit numbers or four of 8 bits, the first in the low bits
type SmemAddress = Array  # int32 []

NAMES: dict[np.dtype, str] = {np.dtype(jnp.bfloat16): "bf16", np.dtype(jnp.float16): "f16"}


def thread() -> Index:
    return asm("mov.u32 $0, %tid.x;", results=[jnp.int32], pure=True)[0]


def unforeseen(x: Index) -> Index:
    """The same, but what follows from it cannot be worked out ahead of here, and then take up registers."""
    return shuffle_xor(x, 0)


def raw_buffer(size: int) -> SmemRef:
    """The declaration of so many bytes of shared memory, which a kernel lays out itself."""
    return cast(SmemRef, plgpu.SMEM((size,), np.dtype(np.int8)))


def shared_address(buffer: SmemRef, transforms: tuple[plgpu.Transform, ...] = ()) -> SmemAddress:
    """Of a buffer that was declared with these transforms."""

    def emit(_: object, ref: ir.Value) -> mgpu.FragmentedArray:
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(ref))
        return mgpu.FragmentedArray.splat(address, (), is_signed=True)

    scalar = plgpu.ShapeDtypeStruct((), np.dtype(np.int32), layout=plgpu.Layout.WG_SPLAT(()))
    return plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms),), return_type=scalar)(emit)(buffer)


# Arithmetic. Errors are within 2^-22, except for the exact `divide`.


def exp2(x: Real) -> Real:
    return _real("ex2.approx.ftz.f32 $0, $1;", x)


def log2(x: Real) -> Real:
    return _real("lg2.approx.ftz.f32 $0, $1;", x)


def reciprocal(x: Real) -> Real:
    return _real("rcp.approx.ftz.f32 $0, $1;", x)


def divide(x: Real, y: Real) -> Real:
    return _real("div.rn.f32 $0, $1, $2;", x, y)


def rounded_product(x: Real, y: Real) -> Real:
    return _real("mul.rn.f32 $0, $1, $2;", x, y)


def fma(x: Real, y: Real, z: Real) -> Real:
    """Left to the compiler, two copies of a loop might not round alike."""
    return _real("fma.rn.f32 $0, $1, $2, $3;", x, y, z)


def maximum(x: Real, y: Real) -> Real:
    """Of a number and NaN, the number."""
    return _real("max.f32 $0, $1, $2;", x, y)


def as_real(bits: Array) -> Real:
    return _real("mov.b32 $0, $1;", bits)


def as_bits(x: Real) -> Array:
    return asm("mov.b32 $0, $1;", x, results=[jnp.int32], pure=True)[0]


def pack(low: Real, high: Real, dtype: DTypeLike) -> Packed:
    text = f"cvt.rn.{NAMES[np.dtype(dtype)]}x2.f32 $0, $2, $1;"
    return asm(text, low, high, results=[jnp.int32], pure=True)[0]


def pack_e4m3(four: Sequence[Real]) -> Packed:
    pairs = "cvt.rn.satfinite.e4m3x2.f32 x, $2, $1; cvt.rn.satfinite.e4m3x2.f32 y, $4, $3;"
    return asm(f"{{ .reg .b16 x, y; {pairs} mov.b32 $0, {{x, y}}; }}", *four, results=[jnp.int32], pure=True)[
        0
    ]


def permute(low: Packed, high: Packed, selector: Index) -> Packed:
    """Four of their eight bytes, by the selector's hexadecimal digits."""
    return asm("prmt.b32 $0, $1, $2, $3;", low, high, selector, results=[jnp.int32], pure=True)[0]


def unpack(pair: Packed, dtype: DTypeLike) -> list[Real]:
    text = "{ .reg .b16 x, y; mov.b32 {x, y}, $2; cvt.f32.f16 $0, x; cvt.f32.f16 $1, y; }"
    if dtype == jnp.bfloat16:
        text = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xffff0000; }"
    return asm(text, pair, results=[jnp.float32] * 2, pure=True)


def _real(text: str, *operands: Array) -> Real:
    return asm(text, *operands, results=[jnp.float32], pure=True)[0]


# Across the lanes of a warp, all of which must be here.


def shuffle(x: Array, lane: Index) -> Array:
    """That lane's `x`."""
    return asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x, lane, results=[x.dtype])[0]


def shuffle_xor(x: Array, bits: int) -> Array:
    return asm(f"shfl.sync.bfly.b32 $0, $1, {bits}, 31, -1;", x, results=[x.dtype])[0]


def prefix_sum(x: Index) -> Index:
    """Over this lane and those before it."""
    for distance in 1, 2, 4, 8, 16:
        step = f"shfl.sync.up.b32 y|p, $1, {distance}, 0, -1; selp.b32 y, y, 0, p; add.s32 $0, $1, y;"
        (x,) = asm(f"{{ .reg .b32 y; .reg .pred p; {step} }}", x, results=[jnp.int32])
    return x


def ballot(holds: Predicate) -> Index:
    return asm("vote.sync.ballot.b32 $0, $1, -1;", holds, results=[jnp.int32])[0]


def count_lanes(holds: Predicate) -> Index:
    text = "{ .reg .b32 lanes; vote.sync.ballot.b32 lanes, $1, -1; popc.b32 $0, lanes; }"
    return asm(text, holds, results=[jnp.int32])[0]


def any_lane(holds: Predicate) -> Predicate:
    return asm("vote.sync.any.pred $0, $1, -1;", holds, results=[jnp.bool_])[0]


def transpose(matrix: Packed) -> Packed:
    """Of 8 x 8 numbers of 16 bits, of which lane 4g + t holds columns 2t and 2t + 1 of row g."""
    return asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", matrix, results=[jnp.int32])[0]


def load_matrices(address: SmemAddress, offset: int, *, transposed: bool = False) -> list[Packed]:
    """Four such matrices. Lane 8i + r gives the address of row r of the ith."""
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return asm(f"{name} {names(0, 4)}, [$4+{offset}];", address, results=[jnp.int32] * 4)


def store_matrices(address: SmemAddress, matrices: Sequence[Packed], offset: int) -> None:
    """The reverse, from compute capability 9.0 on."""
    asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0+{offset}], {names(1, 4)};", address, *matrices)


def mma(a: Sequence[Packed], b: Sequence[Packed], c: Sequence[Real], dtype: DTypeLike) -> list[Real]:
    """`a @ b + c` for [16, 16], [16, 8] and [16, 8].

    Lane 4g + t holds columns 2t and 2t + 1 of `c`, in row g and then in row g + 8. `a` is four 8 x 8
    matrices, down and then across, and `b` is the transposes of two.
    """
    kind = NAMES[np.dtype(dtype)]
    operands = ", ".join(names(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    return asm(text, *a, *b, *c, results=[jnp.float32] * 4)


# Barriers, each of which also orders the memory accesses of the threads that meet at it.


def sync_warp() -> None:
    asm("bar.warp.sync -1;")


# A barrier's number and its threads, for warps that come from other code or are not the whole block.
type Meeting = tuple[int, int]


def sync_block(meeting: Meeting | None = None) -> None:
    asm("bar.sync 0;" if meeting is None else "barrier.sync {}, {};".format(*meeting))


def sync_warps(count: int, group: Index) -> None:
    """Of the `group`th run of `count` warps."""
    if count == 1:
        sync_warp()
    else:
        asm(f"bar.sync $0, {count * LANES};", group + 8)  # Mosaic GPU has the first few for its warpgroups.


def any_thread(holds: Predicate, meeting: Meeting | None = None) -> Predicate:
    """Also a barrier of the block."""
    text = "bar.red.or.pred $0, 0, $1;" if meeting is None else "barrier.red.or.pred $0, {}, {}, $1;"
    return asm(text.format(*meeting or ()), holds, results=[jnp.bool_])[0]


# Memory. An offset is in bytes, and an access is aligned to its size.


def load(source: Pointer | SmemAddress, count: int, dtype: DTypeLike, offset: int = 0) -> list[Array]:
    """`count` words. Global memory is read from L2, where another block's stores are."""
    space = "global.cg" if isinstance(source, Pointer) else "shared"
    text = f"ld.{space}{_width(count)}.b32 {names(0, count)}, [${count}+{offset}];"
    return asm(text, source, results=[dtype] * count)


def store(target: Pointer | SmemAddress, words: Sequence[Array], offset: int = 0) -> None:
    space = "global" if isinstance(target, Pointer) else "shared"
    text = f"st.{space}{_width(len(words))}.b32 [$0+{offset}], {names(1, len(words))};"
    asm(text, target, *words, writes=True)


def negate_chunk(address: SmemAddress, itemsize: int = 2) -> None:
    """16 bytes of floats, in place."""
    signs = SIGNS if itemsize == 2 else SIGNS | 0x800080
    store(address, [pair ^ signs for pair in load(address, 4, jnp.int32)])


def load_vector(source: Pointer, dtype: np.dtype) -> list[Real]:
    """Of 16 or 32 bits a channel."""
    if dtype == jnp.float32:
        return load(source, VECTOR, jnp.float32)
    return [x for pair in load(source, VECTOR // 2, jnp.int32) for x in unpack(pair, dtype)]


def store_vectors(target: Pointer, values: Sequence[Real], dtype: np.dtype) -> None:
    """Likewise."""
    for i in range(len(values) // VECTOR):
        vector = values[i * VECTOR : (i + 1) * VECTOR]
        words = vector if dtype == jnp.float32 else [pack(vector[j], vector[j + 1], dtype) for j in (0, 2)]
        store(target, words, i * VECTORS_APART * dtype.itemsize)


def copy_async(
    target: SmemAddress, source: Pointer, zeros: Predicate, *, size: int, offsets: tuple[int, int]
) -> None:
    """Starts to copy `size` bytes, or to write zeros without reading the source."""
    cache = "cg" if size == 16 else "ca"
    text = f"cp.async.{cache}.shared.global [$0+{offsets[0]}], [$1+{offsets[1]}], {size}, $2;"
    asm(text, target, source, zeros)


def commit_copies() -> None:
    asm("cp.async.commit_group;")


def wait_for_copies(*, in_flight: int) -> None:
    """For this thread's committed groups, but for the newest `in_flight`."""
    asm(f"cp.async.wait_group {in_flight};")


def fence_for_wgmma() -> None:
    """Between this thread's writes to shared memory and the barrier before the products that read them."""
    asm("fence.proxy.async.shared::cta;")


def names(first: int, count: int) -> str:
    """Of consecutive operands of inline code, as one vector."""
    listed = ", ".join(f"${i}" for i in range(first, first + count))
    return f"{{{listed}}}" if count > 1 else listed


def _width(count: int) -> str:
    return f".v{count}" if count > 1 else ""
