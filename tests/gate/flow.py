"""Control and data flow in a list of instructions, be they PTX or SASS."""

import dataclasses
import functools


@dataclasses.dataclass(frozen=True)
class Instruction:
    guard: str | None  # a predicate, after "!" if it must be false
    opcode: str
    operands: tuple[str, ...]
    statement: int  # the PTX instruction that it is, or was made from, counted from 1
    successors: tuple[int, ...]
    writes: tuple  # general registers
    reads: tuple  # those that the operands name
    copies: tuple | None = None  # for a move, the register that each of `writes` gets, or None for a constant

    def __str__(self):
        return f"{f'@{self.guard} ' if self.guard else ''}{self.opcode} {', '.join(self.operands)}".strip()


@dataclasses.dataclass(frozen=True)
class Product:
    """An instruction of the tensor cores."""

    at: int
    shape: str
    # Registers by role: "A0", "B1", "C63". An operand in shared memory has none, and a zero is None.
    inputs: dict

    @property
    def form(self):
        return self.shape, frozenset(self.inputs)


CONSTANT, UNDEFINED = "a constant", "nothing"


class Flow:
    def __init__(self, code):
        self.code = code
        self.predecessors = [[] for _ in code]
        for at, instruction in enumerate(code):
            for successor in instruction.successors:
                self.predecessors[successor].append(at)
        # A block is a run of instructions that is entered only at its start.
        self.starts, self.writers = [], {}
        for at, instruction in enumerate(code):
            self.starts.append(self.starts[-1] if self.predecessors[at] == [at - 1] else at)
            for register in instruction.writes:
                self.writers.setdefault((self.starts[at], register), []).append(at)
        self.definitions = functools.cache(self._definitions)

    def _definitions(self, at, register):
        """The instructions whose result the register may hold before this one, or UNDEFINED."""
        found, seen, paths = set(), set(), [(self.starts[at], at, None)]
        while paths:
            start, end, guard = path = paths.pop()  # A later write had this guard.
            if path in seen:
                continue
            seen.add(path)
            for writer in reversed(self.writers.get((start, register), ())):
                if writer < end:
                    found.add(writer)
                    earlier = self.code[writer].guard
                    if earlier is None or {f"!{earlier}", f"!{guard}"} & {guard, earlier}:
                        break
                    guard = earlier
            else:
                if start == 0:
                    found.add(UNDEFINED)
                paths += [(self.starts[last], last + 1, guard) for last in self.predecessors[start]]
        return found

    def origins(self, at, register):
        """As `definitions`, but through moves: each an instruction and which of its results, or CONSTANT."""
        found, seen, uses = set(), set(), [(at, register)]
        while uses:
            at, register = use = uses.pop()
            if use in seen:
                continue
            seen.add(use)
            if register is None:
                found.add(CONSTANT)
                continue
            for writer in self.definitions(at, register):
                if writer is UNDEFINED:
                    found.add(writer)
                    continue
                instruction = self.code[writer]
                result = instruction.writes.index(register)
                if instruction.copies:
                    uses.append((writer, instruction.copies[result]))
                else:
                    found.add((writer, result))
        return frozenset(found)
