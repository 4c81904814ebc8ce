"""Blackwell's float32 arithmetic on two numbers in one instruction."""

from collections.abc import Iterator

import jax.numpy as jnp

from jax_attn._src.kernels.jax_private.primitives import asm
from jax_attn._src.kernels.ops.ptx import Real

type Pair = list[Real]

# Of x to x^5: a fit of 2^x - 1 from 0 to 1. With float32's roundings, 2^x has a relative error of 2^-22.
_COEFFICIENTS = 0.6931513, 0.24016444, 0.05579994, 0.009016995, 0.0018671467
_BIAS = 127
_ANCHOR = 1.5 * 2**23 + _BIAS  # A sum with this is whole, and its last bits are a float32's exponent.


def of(values: list[Real]) -> Iterator[Pair]:
    return (values[at : at + 2] for at in range(0, len(values), 2))


def add(x: Pair, y: Pair) -> Pair:
    return _apply("add.rn", x, y)


def multiply(x: Pair, y: Pair) -> Pair:
    return _apply("mul.rn", x, y)


def fma(x: Pair, y: Pair, z: Pair) -> Pair:
    return _apply("fma.rn", x, y, z)


def exp2(x: Pair) -> Pair:
    """Without the special function unit, for x under 128. From -127 down it is 0, and of NaN it is NaN."""
    x = [_one("max.NaN.f32 $0, $1, $2;", each, jnp.float32(-_BIAS)) for each in x]
    whole = _apply("add.rm", x, _both(_ANCHOR))
    fraction = _apply("sub.rn", x, _apply("sub.rn", whole, _both(_ANCHOR)))
    power = _both(_COEFFICIENTS[-1])
    for coefficient in (*_COEFFICIENTS[-2::-1], 1.0):
        power = fma(power, fraction, _both(coefficient))
    return multiply(power, [_one("shl.b32 $0, $1, 23;", each) for each in whole])


def _both(x: float) -> Pair:
    return [jnp.float32(x)] * 2


def _one(text: str, *operands: Real) -> Real:
    return asm(text, *operands, results=[jnp.float32], pure=True)[0]


def _apply(name: str, *operands: Pair) -> Pair:
    names = "abc"[: len(operands)]
    packed = " ".join(f"mov.b64 {each}, {{${2 * i + 2}, ${2 * i + 3}}};" for i, each in enumerate(names))
    text = f"{{ .reg .b64 a, b, c, d; {packed} {name}.f32x2 d, {', '.join(names)}; mov.b64 {{$0, $1}}, d; }}"
    return asm(text, *(x for pair in operands for x in pair), results=[jnp.float32] * 2, pure=True)
