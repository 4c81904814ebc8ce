"""The tensor cores' instructions."""

from tests.emulator.decode.rules import WHOLE_WARP, Rules
from tests.emulator.operands import members

rule = Rules()
TYPES = "f32 <kind:b?f16> .(?P=kind)"


@rule(f"mma.sync.aligned.m16n8k(?P<depth>8|16).row.col.{TYPES}.f32")
def _mma(e, depth, kind):
    d, a, b, c = map(members, e.operands)
    halves = int(depth) // 8
    if [len(d), len(a), len(b), len(c)] != [4, 2 * halves, halves, 4]:
        raise ValueError("fragments of other sizes")
    inputs = [e.value(name) for name in (*a, *b, *c)]
    e.emit("mma", map(e.target, d), inputs, count=halves, mode=kind == "bf16", collective=WHOLE_WARP)


@rule(rf"wgmma.mma_async.sync.aligned.m64n(?P<columns>\d+)k16.{TYPES}")
def _wgmma(e, columns, kind):
    d, a, b, keep, a_sign, b_sign, *transposes = e.operands
    in_registers = a[0] == "{"
    if 2 * len(members(d)) != int(columns) or len(transposes) != (1 if in_registers else 2):
        raise ValueError("other operands")
    left = [e.value(name) for name in members(a)] if in_registers else [e.value(a, 64)]
    fields = {"transposed": int("".join(transposes), 2), "is_signed": int(a_sign) != int(b_sign)}
    inputs = [e.value(b, 64), e.value(keep, 1), *left]
    e.emit("wgmma", map(e.target, members(d)), inputs, mode=kind == "bf16", collective=WHOLE_WARP, **fields)


@rule("wgmma <step:fence|commit|wait>(?:_group)? .sync.aligned")
def _around_wgmma(e, step):
    e.emit(f"wgmma_{step}", count=int(e.operands[0]) if step == "wait" else 0, collective=WHOLE_WARP)
