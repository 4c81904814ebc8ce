"""Decodes a kernel's PTX into the words that the core loads."""

import collections
import dataclasses
import functools

import numpy as np

from tests.emulator import decode, native, syntax
from tests.emulator.faults import Fault
from tests.emulator.operands import Emitter

# In the order of Instruction in core/program.h.
FIELDS = (
    *("guard", "negated", "collective", "watched", "renames", "space", "size", "is_signed"),
    *("acquire", "release", "scope", "mode", "count", "transposed", "target"),
)
_DEFAULTS = dict.fromkeys(FIELDS, 0) | {"guard": -1}


@dataclasses.dataclass(frozen=True)
class Program:
    entry: syntax.Entry
    loaded: native.Loaded
    statement_of: list[int]  # each instruction
    first_of: list[int]  # each statement: the instruction whose count is the statement's


@functools.lru_cache(maxsize=32)
def load(ptx):
    entry = syntax.parse(ptx)
    emitter, first_of = Emitter(entry), []
    for number, statement in enumerate(entry.statements):
        first_of.append(len(emitter.instructions))
        try:
            emitter.begin(number, statement)
            decode.rule_for(statement.opcode)(emitter)
            _check_known(emitter.instructions[first_of[-1] :])
        except (Fault, ValueError, IndexError) as error:
            raise Fault("unsupported", f"{getattr(error, 'text', error)}: {statement.text}") from None
    code = emitter.instructions
    code.append(dataclasses.replace(code[-1], name="exit", outputs=[], inputs=[], offsets=[], fields={}))
    _resolve_branches(code, [*first_of, len(code) - 1])
    _block_in_spins(code)
    _watch_wgmma_registers(code)
    return Program(entry, native.Loaded(_encoded(emitter)), [each.statement for each in code], first_of)


def _check_known(instructions):
    for each in instructions:
        if each.name not in native.names() or native.names()[each.name].operands not in (
            -1,
            len(each.inputs),
        ):
            raise Fault("unsupported", "an unknown type or number of operands")


def _resolve_branches(code, first_of):
    for each in code:
        if each.name == "branch":
            each.fields["target"] = first_of[each.fields["target"]]
        elif each.name == "branch_by_index":
            each.offsets[1:] = [first_of[statement] for statement in each.offsets[1:]]


def _block_in_spins(code):
    """A test that only ever leads back to itself may as well block. Its count then depends on no schedule."""
    for pc, each in enumerate(code):
        if each.name == "mbarrier_wait" and _after_failing(code, pc) == pc:
            each.fields["mode"] = True


def _after_failing(code, pc):
    predicates = {code[pc].outputs[0]: False}
    for _ in range(8):
        each = code[pc := pc + 1]
        guard = each.fields.get("guard")
        if each.name == "not.pred" and guard is None and each.inputs[0] in predicates:
            predicates[each.outputs[0]] = not predicates[each.inputs[0]]
        elif each.name == "branch" and (guard is None or guard in predicates):
            if guard is None or predicates[guard] != each.fields["negated"]:
                pc = each.fields["target"] - 1
        else:
            break
    return pc


def _watch_wgmma_registers(code):
    """Marks the instructions that touch a register of some wgmma or tcgen05.ld, or a copy of one."""
    copies = collections.defaultdict(list)
    for each in code:
        for source in each.inputs if each.fields.get("renames") else ():
            copies[source] += each.outputs
            copies[each.outputs[0]].append(source)
    products = [each for each in code if each.name == "wgmma"]
    waiting = [row for each in products for row in each.outputs + each.inputs[2:] * (len(each.inputs) == 6)]
    waiting += [row for each in code if each.name == "tensor_load" for row in each.outputs]
    watched = set()
    while waiting:
        if (row := waiting.pop()) not in watched:
            watched.add(row)
            waiting += copies[row]
    for each in code:
        each.fields["watched"] = each.name != "wgmma" and not watched.isdisjoint(each.outputs + each.inputs)


def _encoded(emitter):
    words = [len(emitter.wide), *emitter.wide, len(emitter.constants)]
    for (value, _), row in emitter.constants.items():
        words += row, value - (value >> 63 << 64)
    words.append(len(emitter.instructions))
    for each in emitter.instructions:
        words.append(native.names()[each.name].number)
        for items in (each.outputs, each.inputs, each.offsets):
            words += len(items), *items
        words += (_DEFAULTS | each.fields).values()
    return np.array(words, np.int64)
