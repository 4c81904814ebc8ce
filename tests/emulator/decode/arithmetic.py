"""Moves, arithmetic, logic and comparisons."""

from tests.emulator.decode.rules import Rules
from tests.emulator.operands import members
from tests.emulator.syntax import bits

rule = Rules()
INTEGER = "[us](?:16|32|64)"
BITS = "b(?:16|32|64)"


def _emit(e, name, *widths, real=False, **fields):
    """Applies an operation to the statement's operands, which have these widths."""
    inputs = [e.value(text, width, real=real) for text, width in zip(e.operands[1:], widths, strict=True)]
    e.emit(name, [e.target(e.operands[0])], inputs, **fields)


def _all(e, kind):
    return [bits(kind)] * (len(e.operands) - 1)


def _untyped(kind):
    return kind if kind == "pred" else f"b{bits(kind)}"


@rule(f"mov <kind:pred|{BITS}|{INTEGER}|f32|f64>")
def _move(e, kind):
    (to, source), width = e.operands, bits(kind)
    if to[0] == "{":
        _unpack(e, members(to), e.value(source, width), width)
    elif source[0] == "{":
        parts = [e.value(name, width // len(members(source))) for name in members(source)]
        if len(parts) == 4 and width == 64:
            parts = [e.apply("pack.b32", *parts[:2]), e.apply("pack.b32", *parts[2:])]
        e.emit(f"pack.b{width}", [e.target(to)], parts, renames=True)
    else:
        _emit(e, f"mov.{_untyped(kind)}", width, real=kind[0] == "f", renames=True)


def _unpack(e, names, whole, width):
    steps = "extend32.u64" if width == 64 else "extend32.u16", f"high.b{width}"
    if len(names) == 4 and width == 64:
        for step, pair in zip(steps, (names[:2], names[2:]), strict=True):
            _unpack(e, pair, e.apply(step, whole), 32)
        return
    for step, name in zip(steps, names, strict=True):
        e.emit(step, [e.target(name)], [whole], renames=True)


@rule(f"selp <kind:{BITS}|{INTEGER}|f32|f64>")
def _select(e, kind):
    _emit(e, f"selp.{_untyped(kind)}", bits(kind), bits(kind), 1, real=kind[0] == "f")


@rule(f"(?P<name>and|or|xor|not) <kind:pred|{BITS}>")
@rule(f"(?P<name>add|sub|neg|mul.lo|mad.lo) <kind:{INTEGER}>")
@rule("(?P<name>popc|clz|brev) <kind:b32|b64>")
@rule("(?P<name>prmt|lop3|shf.[lr].(?:wrap|clamp)) <kind:b32>")
def _signless(e, name, kind):
    _emit(e, f"{name}.{_untyped(kind)}", *_all(e, kind))


@rule(f"(?P<name>min|max|abs|div|rem|mul.hi|mul.wide|bfind|bfind.shiftamt) <kind:{INTEGER}>")
def _signed(e, name, kind):
    _emit(e, f"{name}.{kind}", *_all(e, kind))


@rule("(?P<name>min|max).relu.s32")
def _not_below_zero(e, name):
    to, a, b = e.operands
    e.emit("max.s32", [e.target(to)], [e.apply(f"{name}.s32", e.value(a), e.value(b)), e.constant(0)])


@rule("(?P<name>add|min|max) <kind:[us]16>x2")
def _on_each_half(e, name, kind):
    pairs = [e.value(text) for text in e.operands[1:]]
    name = "add.b16" if name == "add" else f"{name}.{kind}"
    halves = e.apply(name, *pairs), e.apply(name, *(e.apply("high.b32", pair) for pair in pairs))
    e.emit("pack.b32", [e.target(e.operands[0])], halves)


@rule(f"mad <part:hi|wide> <kind:{INTEGER}>")
def _multiply_and_add(e, part, kind):
    to, a, b, c = e.operands
    width = bits(kind) * (2 if part == "wide" else 1)
    product = e.apply(f"mul.{part}.{kind}", e.value(a, bits(kind)), e.value(b, bits(kind)), bits=width)
    e.emit(f"add.b{width}", [e.target(to)], [product, e.value(c, width)])


@rule(f"(?P<name>shl) <kind:{BITS}>")
@rule(f"(?P<name>shr) <kind:{BITS}|{INTEGER}>")
def _shift(e, name, kind):
    _emit(e, f"{name}.{kind.replace('b', 'u') if name == 'shr' else kind}", bits(kind), 32)


@rule("bfe <kind:[us](?:32|64)>")
def _extract(e, kind):
    _emit(e, f"bfe.{kind}", bits(kind), 32, 32)


@rule("bfi <kind:b32|b64>")
def _insert(e, kind):
    _emit(e, f"bfi.{kind}", bits(kind), bits(kind), 32, 32)


@rule("(?P<name>add|sub|mul|fma|mad) (?:.rn)? <flush:ftz>? <saturate:sat>? <kind:f32|f64>")
@rule("(?P<name>div|rcp|sqrt) (?:.rn|.full) <flush:ftz>? <kind:f32|f64>")
@rule("(?P<name>div.approx) <flush:ftz>? <kind:f32>")
@rule("(?P<name>rcp|sqrt|rsqrt|ex2|lg2|tanh|sin|cos).approx <flush:ftz>? <kind:f32>")
@rule("(?P<name>neg|abs|copysign|min|max) <flush:ftz>? <nan:NaN>? <kind:f32|f64>")
def _real(e, name, flush, kind, saturate=None, nan=None):
    if name == "ex2" and flush:
        name, flush = "ex2.ftz", None
    name = f"{'fma' if name == 'mad' else name}{'.NaN' if nan else ''}.{kind}"
    inputs = [e.value(text, bits(kind), real=True) for text in e.operands[1:]]
    if name.startswith(("min", "max")) and len(inputs) == 3:
        inputs = [e.apply(name, *inputs[:2]), inputs[2]]
    _emit_real(e, name, e.target(e.operands[0]), inputs, kind, flush, saturate)


def _emit_real(e, name, target, inputs, kind, flush, saturate=None):
    if flush:
        inputs = [e.apply(f"flush.{kind}", each) for each in inputs]
    for step in filter(None, (flush and "flush", saturate and "saturate")):
        name, inputs = f"{step}.{kind}", [e.apply(name, *inputs)]
    e.emit(name, [target], inputs)


@rule("(?P<name>add|sub|mul|fma) (?:.rn)? <flush:ftz>? .f32x2")
@rule("(?P<name>add.rm) <flush:ftz>? .f32x2")
def _two_reals(e, name, flush):
    pairs, halves = [e.value(text, 64) for text in e.operands[1:]], [e.temporary(), e.temporary()]
    for half, step in zip(halves, ("extend32.u64", "high.b64"), strict=True):
        _emit_real(e, f"{name}.f32", half, [e.apply(step, pair) for pair in pairs], "f32", flush)
    e.emit("pack.b64", [e.target(e.operands[0])], halves)


@rule("(?P<name>add|sub|mul|fma) (?:.rn)? <kind:b?f16>(?:x2)?")
@rule("(?P<name>neg|abs|(?:min|max)(?:.NaN)?) <kind:b?f16>(?:x2)?")
@rule("(?P<name>tanh).approx <kind:b?f16>(?:x2)?")
@rule("(?P<name>ex2).approx <kind:f16>(?:x2)?")
def _half(e, name, kind):
    _emit(e, f"{name}.{kind}", *_all(e, kind))


# Each comparison as one that the core has: whether to swap the operands, and whether to negate the result.
_COMPARISONS = {
    **{name: (name, False, False) for name in ("eq", "ne", "lt", "le", "num")},
    **{"gt": ("lt", True, False), "ge": ("le", True, False), "nan": ("num", False, True)},
    **{
        "lo": ("lt", False, False),
        "ls": ("le", False, False),
        "hi": ("lt", True, False),
        "hs": ("le", True, False),
    },
    **{"equ": ("ne", False, True), "neu": ("eq", False, True), "gtu": ("le", False, True)},
    **{"geu": ("lt", False, True), "ltu": ("le", True, True), "leu": ("lt", True, True)},
}


@rule(f"setp <test:{'|'.join(_COMPARISONS)}> <logic:and|or|xor>? <kind:{BITS}|{INTEGER}|f32|f64|b?f16>")
def _compare(e, test, logic, kind):
    test, swapped, negated = _COMPARISONS[test]
    inputs = [e.value(text, bits(kind), real="f" in kind) for text in e.operands[1:3]][
        :: -1 if swapped else 1
    ]
    if kind.endswith("f16"):
        inputs, kind = [e.apply(f"widen.{kind}", each) for each in inputs], "f32"
    name = f"setp.{test}.{_untyped(kind) if test in ('eq', 'ne') and kind[0] != 'f' else kind}"
    targets = [e.target(each.strip()) for each in e.operands[0].split("|")]
    if not (negated or logic or targets[1:]):
        e.emit(name, targets, inputs)
        return
    holds = e.apply(name, *inputs)
    other = [e.apply("mov.pred", e.value(e.operands[3], 1))] if logic else []
    results = [holds, e.apply("not.pred", holds)][:: -1 if negated else 1]
    for target, result in zip(targets, results, strict=False):
        e.emit(f"{logic or 'mov'}.pred", [target], [result, *other])
