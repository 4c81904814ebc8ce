"""The tensor cores' instructions."""

from tests.emulator.decode.rules import WHOLE_WARP, Rules
from tests.emulator.operands import members

rule = Rules()
TYPES = "f32 <kind:b?f16> .(?P=kind)"
FORMATS = ("f16", "bf16", "e4m3", "e5m2")  # as in core/tensor_cores.cc


@rule(f"mma.sync.aligned.m16n8k(?P<depth>8|16).row.col.{TYPES}.f32")
def _mma(e, depth, kind):
    d, a, b, c = map(members, e.operands)
    halves = int(depth) // 8
    if [len(d), len(a), len(b), len(c)] != [4, 2 * halves, halves, 4]:
        raise ValueError("fragments of other sizes")
    inputs = [e.value(name) for name in (*a, *b, *c)]
    e.emit("mma", map(e.target, d), inputs, count=halves, mode=kind == "bf16", collective=WHOLE_WARP)


@rule(rf"wgmma.mma_async.sync.aligned.m64n(?P<columns>\d+)k16.{TYPES}")
@rule(r"wgmma.mma_async.sync.aligned.m64n(?P<columns>\d+)k32.f32 <kind:e4m3|e5m2> <b_kind:e4m3|e5m2>")
def _wgmma(e, columns, kind, b_kind=None):
    d, a, b, keep, a_sign, b_sign, *transposes = e.operands
    in_registers = a[0] == "{"
    flags = 0 if b_kind else 1 if in_registers else 2  # FP8 operands cannot be transposed.
    if 2 * len(members(d)) != int(columns) or len(transposes) != flags:
        raise ValueError("other operands")
    left = [e.value(name) for name in members(a)] if in_registers else [e.value(a, 64)]
    fields = {"transposed": int("".join(transposes) or "0", 2), "is_signed": int(a_sign) != int(b_sign)}
    fields |= {"mode": FORMATS.index(kind), "count": FORMATS.index(b_kind or kind)}
    inputs = [e.value(b, 64), e.value(keep, 1), *left]
    e.emit("wgmma", map(e.target, members(d)), inputs, collective=WHOLE_WARP, **fields)


@rule("wgmma <step:fence|commit|wait>(?:_group)? .sync.aligned")
def _around_wgmma(e, step):
    e.emit(f"wgmma_{step}", count=int(e.operands[0]) if step == "wait" else 0, collective=WHOLE_WARP)
