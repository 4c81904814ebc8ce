"""mma, wgmma and the matrix loads, with fragments and layouts built from the ISA's own formulas."""

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.tests.handwritten import Out, registers, run

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
GROUP, PAIR = np.divmod(np.arange(32)[:, None], 4)


def small(seed, *shape):
    """Integers, so that every product and sum is exact."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


def fragment(matrix):
    """[thread, element] of A or of an accumulator, with 16 rows to a warp."""
    i = np.arange(matrix.shape[1] // 2)
    rows, columns = GROUP + 8 * (i // 2 % 2), 2 * PAIR + i % 2 + 8 * (i // 4)
    return np.concatenate([part[rows, columns] for part in matrix.reshape(-1, 16, matrix.shape[1])])


def load(array, first, count):
    return "".join(f"ld.global.b32 r{first + n}, [own{array}+{4 * n}];" for n in range(count))


def store(array, first, count):
    return "".join(f"st.global.b32 [own{array}+{4 * n}], r{first + n};" for n in range(count))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("k", [8, 16])
def test_mma(kind, k):
    a, b, c, i = small(0, 16, k), small(1, k, 8), small(2, 16, 8), np.arange(k // 4)
    product = f"mma.sync.aligned.m16n8k{k}.row.col.f32.{kind}.{kind}.f32"
    operands = ", ".join(registers(*each) for each in [(30, 4), (0, k // 4), (10, k // 8), (20, 4)])
    body = (
        f"{load(0, 0, k // 4)} {load(1, 10, k // 8)} {load(2, 20, 4)} {product} {operands}; {store(3, 30, 4)}"
    )
    inputs = (each.astype(TYPES[kind]) for each in (fragment(a), b[2 * PAIR + i % 2 + 8 * (i // 2), GROUP]))
    got, _ = run(body, *inputs, fragment(c), Out((32, 4), np.float32))
    np.testing.assert_array_equal(got, fragment(a @ b + c))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_and_stmatrix(count, trans):
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    form, held = f"sync.aligned.m8n8.x{count}{trans}.shared.b16", registers(10, count)
    body = f"""ld.global.v4.b32 {registers(0, 4)}, [own0]; st.shared.v4.b32 [mine], {registers(0, 4)};
    bar.warp.sync -1;
    ldmatrix.{form} {held}, [mine]; {store(1, 10, count)} stmatrix.{form} [mine+512], {held};
    setp.ge.u32 p0, tid, {8 * count}; @p0 ret;
    ld.shared.v4.b32 {registers(0, 4)}, [mine+512]; st.global.v4.b32 [own2], {registers(0, 4)};"""
    fragments, back, _ = run(body, rows, Out((32, count, 2), np.uint16), Out((32, 8), np.uint16))
    matrices = rows.reshape(4, 8, 8)[:count]
    expected = (matrices.transpose(0, 2, 1) if trans else matrices)[:, GROUP, 2 * PAIR + np.arange(2)]
    np.testing.assert_array_equal(fragments, expected.transpose(1, 0, 2))
    np.testing.assert_array_equal(back[: 8 * count], rows[: 8 * count])


def test_movmatrix():
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    body = f"{load(0, 0, 1)} movmatrix.sync.aligned.m8n8.trans.b16 r1, r0; {store(1, 1, 1)}"
    np.testing.assert_array_equal(run(body, matrix, Out((8, 8), np.uint16))[0], matrix.T)


def canonical(rows, swizzle, transposed, leading, stride):
    """[rows, 16] offsets in elements, from the ISA's table of canonical layouts. T is 8."""

    def offsets(count, shape, strides):
        return np.dot(strides, np.unravel_index(np.arange(count), shape, order="F"))

    units, (lbo, sbo) = swizzle // 16, (leading // 2, stride // 2)
    if transposed:
        across, down = (sbo, lbo) if swizzle == 16 else (lbo, sbo)
        plain = offsets(rows, (8, units, 32), (1, 8, across))[:, None] + offsets(
            16, (8, 2), (8 * units, down)
        )
    else:
        across = lbo if swizzle == 16 else 8
        plain = offsets(rows, (8, 32), (8 * units, sbo))[:, None] + offsets(16, (8, 2), (1, across))
    return plain ^ (plain >> 3 & (units - 1) << 3)


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize(("a_from", "b_transposed", "n", "kind"), [
    ("registers", False, 8, "bf16"),
    ("registers", True, 136, "f16"),
    ("shared", False, 256, "f16"),
    ("transposed", False, 8, "bf16"),
    ("transposed", True, 24, "bf16"),
])  # fmt: skip
def test_wgmma(swizzle, a_from, b_transposed, n, kind):
    a, b, c = small(0, 64, 16), small(1, 16, n), small(2, 64, n)
    image, half = np.full(1 << 16, np.nan, np.float32), 1 << 15

    def place(start, matrix, transposed):
        leading, stride = (2048, 1024) if transposed and swizzle > 16 else (512, 1024)
        image[start + canonical(len(matrix), swizzle, transposed, leading, stride)] = matrix
        mode = {16: 0, 128: 1, 64: 2, 32: 3}[swizzle]
        return (1024 + 2 * start) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62

    left, right = place(0, a, a_from == "transposed"), place(half, b.T, b_transposed)
    flags = [*([int(a_from == "transposed")] * (a_from != "registers")), int(b_transposed)]
    operands = f"{registers(20, n // 2)}, {registers(10, 4) if a_from == 'registers' else 'd1'}, d2"
    product = f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} {operands}"
    body = f"""mad.lo.u32 r0, tid, 1024, smem;
    {"".join(f"cp.async.cg.shared.global [r0+{at}], [own0+{at}], 16;" for at in range(0, 1024, 16))}
    cp.async.wait_all; fence.proxy.async; bar.sync 0;
    {load(1, 10, 4)} {load(2, 20, n // 2)} mov.b64 d1, {left:#x}; mov.b64 d2, {right:#x};
    wgmma.fence.sync.aligned;
    {"".join(f"{product}, 1, 1, {sign}, {', '.join(map(str, flags))};" for sign in (1, 1, -1))}
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {store(3, 20, n // 2)}"""
    inputs = image.astype(TYPES[kind]), fragment(a).astype(TYPES[kind]), fragment(c)
    got, _ = run(body, *inputs, Out((128, n // 2), np.float32), threads=128, shared=1 << 17)
    np.testing.assert_array_equal(got, fragment(a @ b + c))
