"""Small programs in Triton. Its compiler chooses their instructions, fragments, swizzles and barriers."""

import jax
import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_wait

from tests.emulator.controls.triton_kernels import Launcher


def matmul(a, b, gpu, **settings):
    """Gives the product in float32, and the launches. B is converted to A's type."""
    launcher, (m, k), n = Launcher(gpu, settings), a.shape, b.shape[1]
    out_type, grid = jax.ShapeDtypeStruct((m, n), np.float32), (m // 64, n // 64)
    out = launcher.triton_call(a, b, kernel=_matmul, out_type=out_type, grid=grid, N=n, K=k, num_stages=3)
    return out, launcher.launches


@triton.jit
def _matmul(a, b, out, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(a + rows * K + k[None, :], mask=k[None, :] < K, other=0.0)
        right = tl.load(b + k[:, None] * N + columns, mask=k[:, None] < K, other=0.0)
        total = tl.dot(left, right.to(left.dtype), total)
    tl.store(out + rows * N + columns, total)


def fp8_products(q, k, v, **settings):
    """Gives (q @ k.T) @ v.T. The first product is rounded to v's type, and is the second's A in registers."""
    launcher, out_type = Launcher("H100", settings), jax.ShapeDtypeStruct((64, 64), np.float32)
    out = launcher.triton_call(q, k, v, kernel=_fp8_products, out_type=out_type, grid=(1,))
    return out, launcher.launches


@triton.jit
def _fp8_products(q, k, v, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    scores = tl.dot(tl.load(q + at), tl.load(k + at).T)
    tl.store(out + at, tl.dot(scores.to(v.dtype.element_ty), tl.load(v + at).T))


def convert(x, dtype, gpu, **settings):
    launcher, out_type = Launcher(gpu, settings), jax.ShapeDtypeStruct(x.shape, dtype)
    out = launcher.triton_call(x, kernel=_convert, out_type=out_type, grid=(x.size // 256,), num_warps=1)
    return out, launcher.launches


@triton.jit
def _convert(x, out):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


def normalised_sum(x, gpu, **settings):
    """Gives the sum of the rows of x, each over its largest magnitude. The last block to end adds them up."""
    launcher, (rows, width) = Launcher(gpu, settings), x.shape
    counter = jax.new_ref(np.zeros(1, np.int32))
    out_type = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (x.shape, (width,))]
    _, out = launcher.triton_call(
        x, counter, kernel=_normalised_sum, out_type=out_type, grid=(rows,), ROWS=rows, WIDTH=width
    )
    return out, launcher.launches


@triton.jit
def _normalised_sum(x, counter, partials, out, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + columns)
    tl.store(partials + tl.program_id(0) * WIDTH + columns, tl.div_rn(row, tl.max(tl.abs(row))))
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel") == ROWS - 1:
        missing = ROWS - tl.atomic_add(counter, 0, sem="acquire")  # Triton makes this a load.
        every = tl.load(partials + tl.arange(0, ROWS)[:, None] * WIDTH + columns, cache_modifier=".cg")
        tl.store(out + columns, tl.sum(every, axis=0) + missing)


def arithmetic(x, y, gpu, **settings):
    """Gives a row for each expression below. It also waits for the launch before it, which needs Hopper."""
    launcher, out_type = Launcher(gpu, settings), jax.ShapeDtypeStruct((7, x.size), np.float32)
    out = launcher.triton_call(x, y, kernel=_arithmetic, out_type=out_type, grid=(1,), N=x.size, num_warps=1)
    return out, launcher.launches


@triton.jit
def _arithmetic(x, y, out, N: tl.constexpr):
    gdc_wait()
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL))
    tl.store(out + N + at, libdevice.trunc(a))
    tl.store(out + 2 * N + at, a.to(tl.int32) % (at + 1))
    tl.store(out + 3 * N + at, tl.maximum(tl.minimum(a.to(tl.int32), at), 0))
    tl.store(out + 4 * N + at, a.to(tl.bfloat16) * b.to(tl.bfloat16))
    tl.store(out + 5 * N + at, a.to(tl.float16))
    tl.store(out + 6 * N + at, tl.umulhi(at, 2**32 // 7 + 1))
