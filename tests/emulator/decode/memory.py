"""Loads, stores and atomics."""

from tests.emulator.decode.rules import GPU, SPACES, WHOLE_WARP, Rules, ordering
from tests.emulator.operands import members
from tests.emulator.syntax import bits

rule = Rules()
SPACE = "<space:global|shared|shared::cta|shared::cluster>?"
SCOPE = "<scope:cta|cluster|gpu|sys>"
HINTS = r"(?:.L[12]::(?:evict_\w+|no_allocate))* (?:.L2::cache_hint)? (?:.L2::(?:64|128|256)B)?"
TYPE = "(?:.v[24]|.v8(?=.[busf]32))? <kind:[bus](?:8|16|32|64)|f32|f64>"
ATOMICS = (
    "add",
    "add float",
    "min",
    "max",
    "and",
    "or",
    "xor",
    "inc",
    "dec",
    "exch",
    "cas",
)  # as in the core


def _fields(space, kind, semantics, scope):
    strength = {"scope": GPU} if semantics == "volatile" else ordering(semantics, scope) if scope else {}
    return {"space": SPACES[space], "size": bits(kind) // 8, "is_signed": kind[0] == "s"} | strength


@rule(f"ld (?:.weak)? {SPACE} (?:.ca|.cg|.cs|.lu|.cv)? <constant:nc>? {HINTS} {TYPE}")
@rule(f"ld <semantics:volatile> {SPACE} {HINTS} {TYPE}")
@rule(f"ld <semantics:relaxed|acquire> {SCOPE} {SPACE} {HINTS} {TYPE}")
@rule(f"ld {SPACE} <semantics:relaxed|acquire> {SCOPE} {HINTS} {TYPE}")
@rule(f"ld {SPACE} {SCOPE} <semantics:relaxed|acquire> {TYPE}")
@rule(f"ld.param(?:::entry)? {TYPE}")
def _load(e, kind, space="global", semantics=None, scope=None, constant=None):
    targets = [e.target(name) for name in members(e.operands[0])]
    e.emit(
        "load",
        targets,
        [e.address(e.operands[1])],
        mode=bool(constant),
        **_fields(space, kind, semantics, scope),
    )


@rule(f"st (?:.weak)? {SPACE} (?:.wb|.cg|.cs|.wt)? {HINTS} {TYPE}")
@rule(f"st <semantics:volatile> {SPACE} {TYPE}")
@rule(f"st <semantics:relaxed|release> {SCOPE} {SPACE} {HINTS} {TYPE}")
@rule(f"st {SPACE} <semantics:relaxed|release> {SCOPE} {HINTS} {TYPE}")
def _store(e, kind, space, semantics=None, scope=None):
    values = [e.value(name, bits(kind), real=kind[0] == "f") for name in members(e.operands[1])]
    e.emit("store", [], [e.address(e.operands[0]), *values], **_fields(space, kind, semantics, scope))


_ATOMIC_MODIFIER = (
    "(?: <semantics:relaxed|acquire|release|acq_rel> | <scope:cta|cluster|gpu|sys>"
    "| <space:global|shared|shared::cta|shared::cluster>"
    "| <operation:add|min|max|and|or|xor|inc|dec|exch|cas> )"
)


@rule(f"(?P<name>atom|red) {_ATOMIC_MODIFIER}+ <kind:[bus](?:32|64)|f32>")
def _atomic(e, name, semantics, scope, space, operation, kind):
    targets = [e.target(e.operands[0], bits(kind))] if name == "atom" else []
    address, *values = e.operands[len(targets) :]
    inputs = [e.address(address), *(e.value(text, bits(kind), real=kind == "f32") for text in values)]
    mode = ATOMICS.index(f"{operation} float" if kind == "f32" else operation)
    e.emit("atomic", targets, inputs, mode=mode, **_fields(space, kind, semantics, scope or "gpu"))


_MATRICES = """(?:.sync.aligned) (?:.m8n8|.x[124]|<transposed:trans>)+ <space:shared|shared::cta>? .b16"""


@rule(f"ldmatrix {_MATRICES}")
def _load_matrices(e, transposed, space):
    targets = [e.target(name) for name in members(e.operands[0])]
    fields = {"transposed": bool(transposed), "space": SPACES[space], "collective": WHOLE_WARP}
    e.emit("load_matrices", targets, [e.address(e.operands[1])], **fields)


@rule(f"stmatrix {_MATRICES}")
def _store_matrices(e, transposed, space):
    inputs = [e.address(e.operands[0]), *map(e.value, members(e.operands[1]))]
    e.emit(
        "store_matrices", [], inputs, transposed=bool(transposed), space=SPACES[space], collective=WHOLE_WARP
    )


@rule("prefetch (?:.global|.param)? (?:.tensormap|.L1|.L2|.L2::evict_last|.L2::evict_normal)")
def _prefetch(e):
    e.emit("nothing")


@rule(r"createpolicy.fractional (?:.L2::evict_\w+){1,2} .b64")
def _cache_policy(e):
    e.emit("mov.b64", [e.target(e.operands[0])], [e.constant(0, 64)])
