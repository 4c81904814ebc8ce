"""Each arithmetic instruction against NumPy, ml_dtypes, or the ISA's definition in Python's integers."""

import operator

import ml_dtypes
import numpy as np
import pytest

from tests.emulator import Fault
from tests.emulator.tests.handwritten import Out, run

THREADS = 1024
TYPES = {
    **{
        f"{letter}{n}": np.dtype(f"{kind}int{n}")
        for letter, kind in ("uu", "bu", ("s", ""))
        for n in (16, 32, 64)
    },
    **{"f16": np.dtype("float16"), "bf16": np.dtype(ml_dtypes.bfloat16), "f32": np.dtype("float32")},
    **{"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)},
}


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def apply(instruction, *operands, dtype=None, pair=False):
    """Each thread has one row of every operand. `instruction` is an opcode, or a format for the registers."""

    def register(number, array):
        return {2: "h", 4: "r", 8: "d"}[array[0].nbytes] + str(number), 8 * array[0].nbytes

    result = np.empty((THREADS, 2) if pair else THREADS, dtype or operands[0].dtype)
    named = [register(n, each) for n, each in enumerate([result, *operands])]
    loads = "".join(f"ld.global.b{width} {name}, [own{n}];" for n, (name, width) in enumerate(named) if n)
    text = instruction if ";" in instruction else f"{instruction} {', '.join(['{}'] * len(named))};"
    body = (
        f"{loads} {text.format(*(name for name, _ in named))} st.global.b{named[0][1]} [own0], {named[0][0]};"
    )
    return run(body, Out(result.shape, result.dtype), *operands, threads=THREADS)[0]


def bits(kind, seed, shape=THREADS):
    """Random bit patterns, of which a quarter are the type's edge cases."""
    rng, dtype = np.random.default_rng(seed), TYPES[kind]
    values = (
        rng.integers(256, size=np.prod(shape) * dtype.itemsize, dtype=np.uint8).view(dtype).reshape(shape)
    )
    if dtype.kind in "iu":
        edges = np.array([0, 1, 2, 7, np.iinfo(dtype).min, np.iinfo(dtype).max, ~dtype.type(0)], dtype)
    else:
        edges = np.array([0, -0.0, 1, -1.5, 2.5, np.inf, -np.inf, np.nan]).astype(dtype)
    return np.where(rng.random(shape) < 0.25, rng.choice(edges, shape), values)


def counts(seed):
    return np.random.default_rng(seed).choice([*range(70), 255, 257], THREADS).astype(np.uint32)


def exactly(function, dtype, *operands):
    results = [
        function(*row) % (1 << 8 * dtype.itemsize)
        for row in zip(*(x.tolist() for x in operands), strict=True)
    ]
    return np.array(results, f"u{dtype.itemsize}").view(dtype)


def rounded(x, dtype):
    """To nearest and to even, in one step. ml_dtypes would go through float32."""
    info, x = ml_dtypes.finfo(dtype), x.astype(np.float64)
    unit = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant)
    return (np.rint(x / unit) * unit).astype(dtype)


def assert_same(got, expected):
    """Bit for bit, except that any NaN is as good as another."""
    got, expected = got.astype(np.float64), rounded(expected, got.dtype).astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(expected)[got == 0])


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("kind", ["u16", "s16", "u32", "s32", "u64", "s64"])
def test_integers(kind):
    dtype, (a, b, c), n = TYPES[kind], (bits(kind, seed) for seed in range(3)), counts(3)
    width, divisor = 8 * dtype.itemsize, np.where(b == 0, 3, b)
    for name, function, *operands in [
        ("add", operator.add, a, b),
        ("sub", operator.sub, a, b),
        ("mul.lo", operator.mul, a, b),
        ("mul.hi", lambda a, b: a * b >> width, a, b),
        ("mad.lo", lambda a, b, c: a * b + c, a, b, c),
        ("mad.hi", lambda a, b, c: (a * b >> width) + c, a, b, c),
        ("div", quotient, a, divisor),
        ("rem", lambda a, b: a - b * quotient(a, b), a, divisor),
        ("min", min, a, b),
        ("max", max, a, b),
        ("shr", operator.rshift, a, n),
        *([("abs", abs, a), ("neg", operator.neg, a)] if kind[0] == "s" else []),
    ]:
        np.testing.assert_array_equal(
            apply(f"{name}.{kind}", *operands), exactly(function, dtype, *operands), name
        )
    np.testing.assert_array_equal(apply(f"shl.b{width}", a, n), exactly(operator.lshift, dtype, a, n))
    if width < 64:
        wide = TYPES[f"{kind[0]}{2 * width}"]
        np.testing.assert_array_equal(apply(f"mul.wide.{kind}", a, b, dtype=wide), a.astype(wide) * b)


@pytest.mark.parametrize("kind", ["u32", "s32", "u64", "s64"])
def test_bit_fields(kind):
    dtype, a, b, start, length = TYPES[kind], bits(kind, 0), bits(kind, 1), counts(2), counts(3)
    width, u32 = 8 * dtype.itemsize, TYPES["u32"]

    def extract(a, start, length):
        start, length = start & 255, length & 255
        sign = a >> min(start + length - 1, width - 1) & 1 if length and kind[0] == "s" else 0
        return sum(
            (a >> start + i & 1 if i < length and start + i < width else sign) << i for i in range(width)
        )

    def insert(a, b, start, length):
        mask = (1 << (length & 255)) - 1 << (start & 255)
        return b & ~mask | a << (start & 255) & mask

    def digits(a):
        return f"{a % (1 << width):0{width}b}"

    def top(a):
        return (~a if a < 0 else a).bit_length() - 1

    for opcode, function, result, *operands in [
        (f"bfe.{kind}", extract, dtype, a, start, length),
        (f"bfi.b{width}", insert, dtype, a, b, start, length),
        (f"brev.b{width}", lambda a: int(digits(a)[::-1], 2), dtype, a),
        (f"popc.b{width}", lambda a: digits(a).count("1"), u32, a),
        (f"clz.b{width}", lambda a: width - len(digits(a).lstrip("0")), u32, a),
        (f"bfind.{kind}", top, u32, a),
        (f"bfind.shiftamt.{kind}", lambda a: width - 1 - top(a) if top(a) >= 0 else -1, u32, a),
    ]:
        np.testing.assert_array_equal(
            apply(opcode, *operands, dtype=result), exactly(function, result, *operands), opcode
        )


def test_clamped_and_packed_integers():
    a, b = bits("s32", 0), bits("s32", 1)
    np.testing.assert_array_equal(apply("min.relu.s32", a, b), np.minimum(a, b).clip(0))
    a, b = bits("s16", 0, (THREADS, 2)), bits("s16", 1, (THREADS, 2))
    np.testing.assert_array_equal(apply("add.s16x2", a, b, pair=True), a + b)
    np.testing.assert_array_equal(apply("max.s16x2", a, b, pair=True), np.maximum(a, b))


def test_permutes_and_funnel_shifts():
    (a, b, c), n = (bits("u32", seed) for seed in range(3)), counts(3)

    def permute(a, b, c):
        source = (b << 32 | a).to_bytes(8, "little")
        picks = [c >> 4 * k & 15 for k in range(4)]
        return int.from_bytes(
            bytes(255 * (source[p & 7] > 127) if p & 8 else source[p] for p in picks), "little"
        )

    for instruction, function, last in [
        ("prmt.b32", permute, c),
        (f"lop3.b32 {{}}, {{}}, {{}}, {{}}, {(0xF0 & ~0xCC) ^ 0xAA};", lambda a, b, c: a & ~b ^ c, c),
        ("shf.l.wrap.b32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32, n),
        ("shf.r.wrap.b32", lambda a, b, n: (b << 32 | a) >> n % 32, n),
        ("shf.l.clamp.b32", lambda a, b, n: (b << 32 | a) << min(n, 32) >> 32, n),
        ("shf.r.clamp.b32", lambda a, b, n: (b << 32 | a) >> min(n, 32), n),
    ]:
        np.testing.assert_array_equal(
            apply(instruction, a, b, last), exactly(function, a.dtype, a, b, last), instruction
        )


@pytest.mark.parametrize("kind", ["s16", "u32", "s32", "s64", "f32", "f16", "bf16"])
def test_comparisons(kind):
    a, b = bits(kind, 0), bits(kind, 1)
    unordered = (a != a) | (b != b)
    answers = {
        name: getattr(operator, name)(a, b) & ~unordered for name in ("eq", "ne", "lt", "le", "gt", "ge")
    }
    if "f" in kind:
        answers |= {f"{name}u": each | unordered for name, each in answers.items()} | {
            "nan": unordered,
            "num": ~unordered,
        }
    for name, answer in answers.items():
        got = apply(f"setp.{name}.{kind} p0, {{1}}, {{2}}; selp.b32 {{0}}, 1, 0, p0;", a, b, dtype=np.uint32)
        np.testing.assert_array_equal(got, answer, name)


def test_a_comparison_with_two_results_and_a_third_operand():
    a, b = bits("s32", 0), bits("s32", 1)
    text = """setp.eq.s32 p2, {1}, 0; setp.lt.and.s32 p0|p1, {1}, {2}, !p2;
    selp.b32 r9, 2, 0, p1; selp.b32 {0}, 1, r9, p0;"""
    np.testing.assert_array_equal(apply(text, a, b), np.where(a == 0, 0, np.where(a < b, 1, 2)))


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "f16x2", "bf16x2"])
def test_rounded_arithmetic(kind):
    pair = kind.endswith("x2")
    operands = [bits(kind.removesuffix("x2"), seed, (THREADS, 2) if pair else THREADS) for seed in range(3)]
    a, b, c = (each.astype(np.float64) for each in operands)
    zeros = (a == 0) & (b == 0)
    # a * b is exact. A nudge towards what the sum dropped keeps it from becoming a tie.
    fused = a * b + c
    dropped = np.nan_to_num(np.where(abs(a * b) > abs(c), c - (fused - a * b), a * b - (fused - c)))
    fused = np.where(dropped == 0, fused, np.nextafter(fused, dropped * np.inf))
    for name, count, answer in [
        ("add.rn", 2, a + b),
        ("sub.rn", 2, a - b),
        ("mul.rn", 2, a * b),
        ("fma.rn", 3, fused),
        ("neg", 1, -a),
        ("abs", 1, abs(a)),
        ("max", 2, np.where(zeros, a + b, np.fmax(a, b))),
        ("min", 2, np.where(zeros, -(-a - b), np.fmin(a, b))),
        ("max.NaN", 2, np.where(zeros, a + b, np.maximum(a, b))),
        *(
            [("div.rn", 2, a / b), ("sqrt.rn", 1, np.sqrt(a)), ("copysign", 2, np.copysign(b, a))]
            * (kind == "f32")
        ),
    ]:
        assert_same(apply(f"{name}.{kind}", *operands[:count], pair=pair), answer)


def test_a_sum_of_nans_has_the_same_bits_in_either_order():
    """Or else the four lanes of a padding row would store different sums to one place."""
    a, b = (np.full(THREADS, word, np.uint32).view(np.float32) for word in (0x7FC00001, 0xFFC00000))
    for operands in (a, b), (b, a):
        assert (apply("add.rn.f32", *operands).view(np.uint32) == 0x7FFFFFFF).all()


def test_fma_rounds_once():
    """The exact sum is just above a tie. In float it would be the tie, which rounds down."""
    a, b, c = (np.full(THREADS, x, TYPES["bf16"]) for x in (1 + 2**-4, 1 + 2**-4, 2**-40))
    assert_same(apply("fma.rn.bf16", a, b, c), np.full(THREADS, 1 + 2**-3 + 2**-7))


def test_approximations_and_flushing():
    x = np.linspace(-140, 20, THREADS, dtype=np.float32)
    exact = np.exp2(x.astype(np.float64))
    np.testing.assert_allclose(apply("ex2.approx.ftz.f32", x), np.where(x < -126, 0, exact), rtol=2e-7)
    np.testing.assert_allclose(apply("tanh.approx.f32", x), np.tanh(x), rtol=3e-7)
    powers = exact.astype(np.float32)
    np.testing.assert_allclose(apply("lg2.approx.ftz.f32", powers), np.where(x < -126, -np.inf, x), atol=1e-5)
    assert_same(apply("add.sat.f32", x, powers), np.clip(x + powers, 0, 1))
    huge = np.full(THREADS, 2.0**127, np.float32)
    assert not apply("div.approx.f32", huge, huge).any() and apply("div.full.f32", huge, huge).all()


@pytest.mark.parametrize("kind", ["f16", "bf16", "e4m3", "e5m2"])
def test_narrowing_rounds_to_even_and_widening_is_exact(kind):
    dtype, rng = TYPES[kind], np.random.default_rng(0)
    narrow = rng.integers(256, size=(THREADS, 2 * dtype.itemsize), dtype=np.uint8).view(dtype)
    following = (narrow.view(f"u{dtype.itemsize}") + 1).view(dtype)
    ties = narrow.astype(np.float32) / 2 + following.astype(np.float32) / 2
    for wide in (
        bits("f32", 1, (THREADS, 2)),
        ties,
        np.nextafter(ties, np.float32(0)),
        ties * np.float32(1.001),
    ):
        limit = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
        opcode = f"cvt.rn{'.satfinite' * (dtype.itemsize == 1)}.{kind}x2.f32"
        assert_same(
            apply(opcode, wide[:, 1], wide[:, 0], dtype=dtype, pair=True), np.clip(wide, -limit, limit)
        )
    if dtype.itemsize == 2:
        assert_same(apply(f"cvt.f32.{kind}", narrow[:, 0], dtype=np.float32), narrow[:, 0])
        assert_same(apply(f"cvt.rn.{kind}.f32", ties[:, 0], dtype=dtype), ties[:, 0])
    else:
        assert_same(
            apply(f"cvt.rn.f16x2.{kind}x2", narrow, dtype=np.float16, pair=True), narrow.astype(np.float32)
        )
        halves = bits("f16", 2, (THREADS, 2))
        got = apply(f"cvt.rn.satfinite.{kind}x2.f16x2", halves, dtype=dtype, pair=True)
        assert_same(got, np.clip(halves.astype(np.float32), -limit, limit))


def test_conversions_of_integers():
    for kind in ("s16", "u16", "s32", "u32", "s64"):
        a = bits(kind, 0)
        for to in ("u16", "s32", "u32", "s64", "u64"):
            np.testing.assert_array_equal(apply(f"cvt.{to}.{kind}", a, dtype=TYPES[to]), a.astype(TYPES[to]))
        assert_same(apply(f"cvt.rn.f32.{kind}", a, dtype=np.float32), a)
    x = np.where(bits("u16", 1) % 2, bits("f32", 2), np.arange(THREADS, dtype=np.float32) / 4 - 100)
    for mode, function in {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}.items():
        assert_same(apply(f"cvt.{mode}.f32.f32", x), function(x))
        saturated = np.clip(np.nan_to_num(function(x).astype(np.float64)), -(2**31), 2**31 - 1)
        np.testing.assert_array_equal(apply(f"cvt.{mode}.s32.f32", x, dtype=np.int32), saturated)


@pytest.mark.parametrize(
    "statement",
    [
        "dp4a.u32.u32 r0, r1, r2, r3;",
        "add.rz.f32 r0, r1, r2;",
        "add.cc.u32 r0, r1, r2;",
        "prmt.b32.f4e r0, r1, r2, r3;",
        "max.xorsign.abs.f32 r0, r1, r2;",
        "mov.u32 r0, %envreg3;",
        "ld.mmio.relaxed.sys.global.b32 r0, [a0];",
        ".local .align 4 .b8 depot[16];",
    ],
)
def test_what_is_not_modelled_is_an_error_even_if_never_reached(statement):
    with pytest.raises(Fault, match="unsupported"):
        run(f"ret; {statement}", Out(1))
