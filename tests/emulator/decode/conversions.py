"""cvt, and conversions between address spaces."""

from tests.emulator.decode.rules import Rules
from tests.emulator.syntax import bits

rule = Rules()
INTEGER = "[us](?:8|16|32|64)"
REAL = "b?f16|f32|f64"


def _finish(e, kind, value):
    """Writes an integer to a register that may be wider than its type."""
    target = e.target(e.operands[0])
    e.emit(f"extend{64 if e.wide[target] else 32}.{kind}", [target], [value])


def _as_single(e, kind):
    value = e.value(e.operands[1], bits(kind), real=True)
    return value if kind == "f32" else e.apply(f"widen.{kind}", value)


def _narrow(e, to, single):
    name, inputs = ("mov.b32", [single]) if to == "f32" else (f"narrow.{to}", [e.constant(0), single])
    e.emit(name, [e.target(e.operands[0])], inputs)


@rule(f"cvt <to:{INTEGER}> <kind:{INTEGER}>")
def _between_integers(e, to, kind):
    source = e.value(e.operands[1], min(bits(kind), bits(to)))
    if bits(to) <= bits(kind):
        _finish(e, to, source)
    elif bits(to) == 64:
        _finish(e, kind, source)
    else:
        _finish(e, to, e.apply(f"extend32.{kind}", source))


@rule(f"cvt.rn <to:{REAL}> <kind:{INTEGER}>")
def _from_integer(e, to, kind):
    source = e.value(e.operands[1], bits(kind))
    if to in ("f32", "f64"):
        e.emit(f"to_{'single' if to == 'f32' else 'double'}.{kind}", [e.target(e.operands[0])], [source])
    else:
        _narrow(e, to, e.apply("narrow_to_odd.f64", e.apply(f"to_double.{kind}", source, bits=64)))


@rule(f"cvt <rounding:r[nzmp]i> <to:{INTEGER}|{REAL}> <kind:{REAL}>")
def _to_whole_number(e, rounding, to, kind):
    if kind == "f64":
        double = e.value(e.operands[1], 64, real=True)
    else:
        double = e.apply("widen.f32", _as_single(e, kind), bits=64)
    whole = e.apply(f"round.{rounding}.f64", double, bits=64)
    if to == "f64":
        _finish(e, "u64", whole)
    elif "f" in to:
        _narrow(e, to, e.apply("narrow.f64", whole))
    else:
        _finish(e, to, e.apply(f"from_double.{to}", whole, bits=bits(to)))


@rule(f"cvt (?:.rn)? <to:{REAL}> <kind:{REAL}>")
def _between_reals(e, to, kind):
    if kind == "f64":
        double = e.value(e.operands[1], 64, real=True)
        _narrow(e, to, e.apply("narrow.f64" if to == "f32" else "narrow_to_odd.f64", double))
    elif to == "f64":
        e.emit("widen.f32", [e.target(e.operands[0])], [_as_single(e, kind)])
    else:
        _narrow(e, to, _as_single(e, kind))


@rule("cvt.rn <to:b?f16>x2.f32")
@rule("cvt.rn.satfinite <to:e4m3|e5m2>x2.f32")
def _to_a_pair(e, to):
    e.emit(f"narrow.{to}", [e.target(e.operands[0])], [e.value(text, real=True) for text in e.operands[1:]])


@rule("cvt.rn.satfinite <to:e4m3|e5m2>x2.f16x2")
def _to_bytes(e, to):
    pair = e.value(e.operands[1])
    halves = [e.apply("widen.f16", half) for half in (e.apply("high.b32", pair), pair)]
    e.emit(f"narrow.{to}", [e.target(e.operands[0])], halves)


@rule("cvt.rn.f16x2 <kind:e4m3|e5m2>x2")
def _from_bytes(e, kind):
    e.emit(f"widen.{kind}", [e.target(e.operands[0])], [e.value(e.operands[1], 16)])


@rule("cvta (?:.to)? (?:.global|.param|.param::entry) .u64")
def _same_address(e):
    _finish(e, "u64", e.value(e.operands[1], 64))


@rule("cvta.shared(?:::cta|::cluster)?.u64")
def _from_shared(e):
    e.emit("shared_to_generic", [e.target(e.operands[0])], [e.value(e.operands[1], 64)])


@rule("cvta.to.shared(?:::cta|::cluster)?.u64")
def _to_shared(e):
    _finish(e, "u32", e.value(e.operands[1], 32))


@rule("mapa (?:.shared::cluster)? <kind:u32|u64>")
def _in_another_block(e, kind):
    to, address, rank = e.operands
    e.emit(f"mapa.b{bits(kind)}", [e.target(to)], [e.value(address, bits(kind)), e.value(rank)])
