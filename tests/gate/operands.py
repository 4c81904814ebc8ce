"""Checks that the assembler gave each product the register operands that the PTX gives it.

Every SASS instruction carries the number of the PTX instruction that it came from. For each register of an
operand, the instructions that may have computed it, on any path and through any moves, must be the same in
both. Where the assembler has merged a PTX instruction away, the arithmetic that feeds it may stand for it.

It does not check the arithmetic itself, nor the descriptors of operands in shared memory.
"""

import collections
import functools

from tests.gate import ptx_code, sass
from tests.gate.flow import CONSTANT, UNDEFINED, Flow

_OPAQUE = ("ld", "wgmma", "mma", "shfl", "movmatrix", "ex2")  # Nothing is merged across these.


def faults(ptx, code):
    """`ptx` and `code` are lists of instructions. A wgmma carries no number, so its operands identify it."""
    asked, found = list(ptx_code.products(ptx)), []
    comparison, unmatched = _Comparison(Flow(ptx), Flow(code), asked), {product.at for product in asked}
    for made in sass.products(code):
        matches = comparison.matches(made)
        unmatched -= {each.at for each in matches}
        if not matches:
            nearest = min(
                (comparison.differences(each, made) for each in comparison.alike.get(made.form, ())),
                key=len,
                default=["the PTX has no such product"],
            )
            found.append(f"{_where(code, made.at)}: {nearest[0]}")
    return found or [f"no product has the operands of {_cite(ptx[at])}" for at in sorted(unmatched)]


def _where(code, at):
    return f"{16 * at:#06x} {code[at]}"


def _cite(instruction):
    return f"{instruction.opcode} (PTX instruction {instruction.statement})"


class _Comparison:
    def __init__(self, ptx, machine, asked):
        self.ptx, self.machine, self.alike = ptx, machine, collections.defaultdict(list)
        for product in asked:
            self.alike[product.form].append(product)
        self.expected, self.held = functools.cache(ptx.origins), functools.cache(machine.origins)
        self.mismatches, self.agreeing = functools.cache(self._mismatches), functools.cache(self._agreeing)
        self.feeding = functools.cache(self._feeding)
        computing = (
            each for each in machine.code if not each.copies and not each.opcode.startswith(sass.PRODUCTS)
        )
        self.survivors = {each.statement for each in computing}

    def matches(self, made):
        """Many products share an operand, so the search by the first is done once for them all."""
        if made.form not in self.alike:
            return []
        (role, held), *rest = ((role, self.held(made.at, each)) for role, each in made.inputs.items())
        candidates = self.agreeing(made.form, role, held)
        return [each for each in candidates if all(self._agrees(each, *operand) for operand in rest)]

    def differences(self, asked, made):
        found = []
        for role, register in made.inputs.items():
            stray, lost = self.mismatches(
                self.expected(asked.at, asked.inputs[role]), self.held(made.at, register)
            )
            found += [f"R{register} ({role}) may hold {self._describe(origin)}" for origin in stray]
            for origin in lost:
                name = origin if origin is CONSTANT else _cite(self.ptx.code[origin[0]])
                found.append(f"R{register} ({role}) never holds {name}")
        return found

    def _agreeing(self, form, role, held):
        return [each for each in self.alike[form] if self._agrees(each, role, held)]

    def _agrees(self, asked, role, held):
        return not any(self.mismatches(self.expected(asked.at, asked.inputs[role]), held))

    def _mismatches(self, expected, held):
        """What a register may hold and should not, and what it should and never does."""
        defined = expected - {UNDEFINED}
        stray = [origin for origin in held if not any(self._stands_for(origin, each) for each in defined)]
        lost = [origin for origin in defined if not any(self._stands_for(each, origin) for each in held)]
        # UNDEFINED is on a path that never runs, where the register may hold anything.
        return [] if UNDEFINED in expected else stray, lost

    def _describe(self, origin):
        return (
            origin
            if origin in (CONSTANT, UNDEFINED)
            else f"the result of {_where(self.machine.code, origin[0])}"
        )

    def _stands_for(self, held, expected):
        if held in (CONSTANT, UNDEFINED) or expected is CONSTANT:
            return held is expected
        made, asked = self.machine.code[held[0]], self.ptx.code[expected[0]]
        if made.opcode.startswith(sass.PRODUCTS):
            return asked.opcode.startswith(("wgmma", "mma")) and held[1] == expected[1]
        if made.statement == asked.statement:
            return held[1] == expected[1] or len(made.writes) != len(asked.writes)
        return asked.statement not in self.survivors and made.statement - 1 in self.feeding(expected[0])

    def _feeding(self, at):
        """The PTX instructions that this one depends on by way of arithmetic alone."""
        found, todo = set(), [at]
        while todo:
            instruction = self.ptx.code[at := todo.pop()]
            if not instruction.opcode.startswith(_OPAQUE):
                writers = {each for name in instruction.reads for each in self.ptx.definitions(at, name)}
                todo += writers - found - {UNDEFINED}
                found |= writers
        return found
