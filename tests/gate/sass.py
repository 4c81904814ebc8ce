"""Reads the data flow and the loops of one kernel's SASS, as `nvdisasm -c -g` prints it."""

import re

from tests.gate.flow import Instruction, Product

_LINE = re.compile(
    r"""^(?: (?P<label>\.L_\w+): | \s*//\#\#\ File\ ".*",\ line\ (?P<statement>\d+)
    | \ +/\*[0-9a-f]+\*/\s+(?:@(?P<guard>!?\w+)\s+)?(?P<opcode>[\w.]+)\s*
      (?P<operands>.*?)\s*(?:\(\*.*)?; )""",
    re.MULTILINE | re.VERBOSE,
)
_REGISTER = re.compile(r"(?<![A-Z_])R(\d+)(\.64)?")
_NO_RESULT = ("BAR", "BRA", "WARPSYNC", "NANOSLEEP", "RET")
_RESULT_AFTER_PREDICATE = ("SHFL", "LOP3", "ATOM", "MATCH")
PRODUCTS = ("HGMMA", "QGMMA", "HMMA", "QMMA")


def parse(sass):
    lines, labels, statement = [], {}, 0
    for line in _LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(lines)
        elif line["statement"]:
            statement = int(line["statement"])
        else:
            lines.append((line, statement))
    code = []
    for at, (line, statement) in enumerate(lines):
        guard, opcode = line["guard"], line["opcode"]
        operands = tuple(each.strip() for each in line["operands"].replace(".reuse", "").split(",") if each)
        assert not opcode.startswith(("BRX", "JM")), f"cannot follow {opcode}"
        # On 8.x a call to a label is a jump. Any other is to a routine, such as a division, that returns.
        jumps = opcode.startswith(("BRA", "CALL")) and ".L_" in operands[-1]
        ends = opcode.startswith(("EXIT", "RET")) or (jumps and len(operands) == 1)
        successors = [at + 1] if guard or not ends else []
        if jumps:
            successors.append(labels[operands[-1].strip("`()")])
        result = int(opcode.startswith(_RESULT_AFTER_PREDICATE) and operands[0].startswith("P"))
        first = None if opcode.startswith(_NO_RESULT) or not operands else _number(operands[result])
        writes = () if first is None else tuple(range(first, first + _width(opcode)))
        reads = _reads(opcode, operands[result + 1 :] if writes else operands)
        successors = tuple(each for each in successors if each < len(lines))
        copies = _copies(opcode, operands, writes)
        if opcode.startswith("STL") and (slots := _stack_slots(opcode, operands[0])):
            writes, copies = slots, reads[1:] or (None,) * len(slots)
        elif opcode.startswith("LDL"):
            copies = _stack_slots(opcode, operands[1])
        code.append(Instruction(guard, opcode, operands, statement, successors, writes, reads, copies))
    return code


def _number(operand):
    found = re.fullmatch(r"R(\d+)(\.ROW|\.COL)?", operand)
    return found and int(found[1])


def _shape(opcode):
    size = opcode.split(".")[1]
    return size if "x" in size else f"16x8x{size[3:]}"


def _width(opcode):
    """How many registers its result fills, or the data that it stores."""
    name, *modifiers = opcode.split(".")
    if name in PRODUCTS:
        return int(_shape(opcode).split("x")[1]) // (4 if modifiers[1] == "F16" else 2)
    if name in ("LDSM", "STSM"):
        return int(modifiers[-1]) if modifiers[-1].isdigit() else 1
    if "128" in modifiers:
        return 4
    return 2 if {"64", "WIDE"} & set(modifiers) or opcode == "CS2R" else 1


def _reads(opcode, sources):
    reads = []
    for operand in sources:
        for number, pair in _REGISTER.findall(operand):
            stored = opcode.startswith("ST") and "[" not in operand
            reads += range(int(number), int(number) + (_width(opcode) if stored else 2 if pair else 1))
    return tuple(reads)


def _copies(opcode, operands, writes):
    if not writes:
        return None
    if opcode == "CS2R" and operands[1] == "SRZ":
        return (None, None)
    if opcode.startswith("HFMA2") and operands[1:3] == ("-RZ", "RZ"):
        return (None,)
    if opcode == "MOV":
        source = operands[1]
    elif opcode in ("IMAD.MOV", "IMAD.MOV.U32", "IMAD.U32") and operands[1:3] == ("RZ", "RZ"):
        source = operands[3]
    else:
        return None
    return (_number(source),) if re.fullmatch(r"R\d+|RZ|-?0x\w+", source) else None


def _stack_slots(opcode, address):
    """A spill is a move, to a register with a name of this kind."""
    found = re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", address)
    return found and tuple(f"stack{int(found[1] or '0', 16) + 4 * word}" for word in range(_width(opcode)))


def products(code):
    for at, instruction in enumerate(code):
        if not instruction.opcode.startswith(PRODUCTS):
            continue
        shape, sources = _shape(instruction.opcode), instruction.operands[1:]
        if "GMMA" in instruction.opcode:
            in_registers = not sources[0].startswith("gdesc")
            roles = {"A": (sources[0], 4 * in_registers), "C": (sources[1 + in_registers], None)}
        else:
            half = instruction.opcode.startswith("HMMA.1688") and "TF32" not in instruction.opcode
            roles = {"A": (sources[0], 4 >> half), "B": (sources[1], 2 >> half), "C": (sources[2], None)}
        inputs = {
            f"{role}{index}": None if operand == "RZ" else _number(operand) + index
            for role, (operand, width) in roles.items()
            for index in range(len(instruction.writes) if width is None else width)
        }
        yield Product(at, shape, inputs)


def matmul_loops(code):
    return loops_with(code, (*PRODUCTS, "UTCHMMA"))  # The last is tcgen05's, with no operand in registers.


def loops_with(code, opcodes):
    """The instructions of each innermost loop that holds such an opcode, shortest first."""
    spans = [
        range(target, at + 1)
        for at, instruction in enumerate(code)
        for target in instruction.successors
        # A barrier's retry jumps back from behind the EXIT, and is no loop round what lies between.
        if target <= at and count(body := code[target : at + 1], opcodes) and not count(body, "EXIT")
    ]
    innermost = [a for a in spans if not any(b != a and b[0] in a and b[-1] in a for b in spans)]
    return sorted((code[span.start : span.stop] for span in innermost), key=len)


def count(instructions, prefix):
    return sum(instruction.opcode.startswith(prefix) for instruction in instructions)


def overlapped_exponentials(loop):
    """How many exponentials run between the wait that leaves a wgmma in flight and the wait for it."""
    waits = {
        each.operands[-1]: at for at, each in enumerate(loop) if each.opcode.startswith("WARPGROUP.DEPBAR")
    }
    return count(loop[waits["0x1"] : waits["0x0"]], "MUFU.EX2") if "0x1" in waits else 0
