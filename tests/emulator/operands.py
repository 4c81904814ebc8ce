"""Gives each register and constant its rows in the register file, and collects the decoded instructions."""

import dataclasses
import struct

from tests.emulator.faults import Fault

# These two are as in core/machine.h.
ARRAY_SHIFT = 40
PARAMETERS = 1 << ARRAY_SHIFT

# In the order of `special` in core/lanes.cc.
SPECIAL = (
    *("tid", "ntid", "ctaid", "nctaid", "cluster_ctaid", "cluster_nctaid", "clusterid", "nclusterid"),
    *("cluster_ctarank", "cluster_nctarank", "laneid", "warpid", "smid", "nsmid", "gridid"),
    *("dynamic_smem_size", "lanemask_eq", "lanemask_lt", "lanemask_le", "lanemask_gt", "lanemask_ge"),
    *("globaltimer_hi", "globaltimer_lo", "globaltimer", "clock", "clock64"),
)
_WIDE_SPECIAL = ("gridid", "globaltimer", "clock64")


@dataclasses.dataclass(slots=True)
class Instruction:
    name: str  # of a handler or an operation in core/
    outputs: list[int]
    inputs: list[int]
    offsets: list[int]
    fields: dict[str, int]
    statement: int


def parameter_offsets(parameters):
    offsets, end = {}, 0
    for name, size in parameters.items():
        offsets[name] = -(-end // 64) * 64
        end = offsets[name] + size
    return offsets, end


class Emitter:
    """A statement may become several instructions. All carry its guard."""

    def __init__(self, entry):
        self.instructions, self.wide, self.constants = [], [], {}
        self._rows, self._spare, self._used = {}, {False: [], True: []}, {False: 0, True: 0}
        bases = self._allocate(False), self._allocate(True)  # kSharedBaseRows in core/machine.h
        self._shared = dict.fromkeys(entry.shared_symbols, bases)
        self._symbols = {
            name: PARAMETERS + offset for name, offset in parameter_offsets(entry.parameters)[0].items()
        }

    def begin(self, number, statement):
        self.number, self.statement, self.operands = number, statement, statement.operands
        self._used = {False: 0, True: 0}
        guard = statement.guard
        self._guard = {"guard": self.value(guard, 1), "negated": statement.negated} if guard else {}

    def emit(self, name, outputs=(), inputs=(), **fields):
        """An input is a row, or a row and an offset."""
        rows = [each[0] if isinstance(each, tuple) else each for each in inputs]
        offsets = [each[1] if isinstance(each, tuple) else 0 for each in inputs]
        self.instructions.append(
            Instruction(name, list(outputs), rows, offsets, self._guard | fields, self.number)
        )

    def apply(self, name, *inputs, bits=32, **fields):
        """Emits an operation into a temporary, which lasts until the next statement."""
        self.emit(name, [result := self.temporary(bits)], inputs, **fields)
        return result

    def temporary(self, bits=32):
        spare = self._spare[wide := bits == 64]
        if self._used[wide] == len(spare):
            spare.append(self._allocate(wide))
        self._used[wide] += 1
        return spare[self._used[wide] - 1]

    def constant(self, value, bits=32):
        key = value % (1 << max(bits, 32)), bits == 64
        if key not in self.constants:
            self.constants[key] = self._allocate(bits == 64)
        return self.constants[key]

    def register(self, name):
        """None if nothing of that name is declared."""
        if not (scope := self.statement.scope.declaring("registers", name)):
            return None
        if (scope, name) not in self._rows:
            self._rows[scope, name] = self._allocate(scope.registers[name] == 64)
        return self._rows[scope, name]

    def target(self, name, bits=32):
        row = self.temporary(bits) if name == "_" else self.register(name)
        if row is None:
            raise Fault("unsupported", f"{name} is not a register")
        return row

    def value(self, text, bits=32, *, real=False):
        """A row that holds the operand, and is wide only if `bits` is 64."""
        if text[0] == "!":
            return self.apply("not.pred", self.value(text[1:], 1))
        if text in self._shared:
            return self._shared[text][bits == 64]
        if (row := self.register(text)) is None and text[0] == "%":
            row = self._special(text)
        if row is None:
            return self.constant(self._literal(text, bits, real), bits)
        if self.wide[row] and bits < 64:
            return self.apply("extend32.u64", row)
        if bits == 64 and not self.wide[row]:
            raise Fault("unsupported", f"{text} is not a 64-bit register")
        return row

    def address(self, text):
        base, _, offset = text.strip("[]").replace(" ", "").partition("+")
        row = self.register(base)
        return self.value(base, 64) if row is None else row, int(offset or "0", 0)

    def _allocate(self, wide):
        self.wide += [True, False] if wide else [False]
        return len(self.wide) - 1 - wide

    def _special(self, text):
        name, _, axis = text[1:].partition(".")
        if name not in SPECIAL:
            raise Fault("unsupported", f"the register {text}")
        bits = 64 if name in _WIDE_SPECIAL else 32
        return self.apply("special", bits=bits, mode=SPECIAL.index(name), count="xyz".index(axis or "x"))

    def _literal(self, text, bits, real):
        if text in self._symbols:
            return self._symbols[text]
        if text[:2] in ("0f", "0F", "0d", "0D"):
            return int(text[2:], 16)
        if real and bits > 16:
            return int.from_bytes(struct.pack("<d" if bits == 64 else "<f", float(text)), "little")
        value = int(text.rstrip("U"), 0)
        return int(bool(value)) if bits == 1 else value


def members(text):
    """The names in a vector operand, or the one name."""
    return text.strip("{}").replace(" ", "").split(",")
