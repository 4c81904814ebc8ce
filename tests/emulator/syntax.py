"""Reads the text of a PTX kernel into statements, with each name resolved to its scope."""

import dataclasses
import re

from tests.emulator.faults import Fault

_TOKEN = re.compile(
    r"\.loc\s+(?P<file>\d+)\s+(?P<line>\d+).*|(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<statement>[@.\w][^;]*);"
)
_STATEMENT = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,]+)\s*,?")
_PARAMETER = re.compile(r"\.param\s[^,)]*?\.[busf](\d+)\s[^,)]*?(\w+_param_\d+)(?:\[(\d+)\])?")


class Scope:
    """The names declared between one pair of braces."""

    def __init__(self, outer=None):
        self.outer, self.registers, self.labels, self.label_lists = outer, {}, {}, {}

    def declaring(self, table, name):
        """The innermost scope whose `table` has the name, if any."""
        return self if name in getattr(self, table) else self.outer and self.outer.declaring(table, name)


@dataclasses.dataclass(frozen=True, slots=True)
class Statement:
    text: str
    guard: str | None
    negated: bool
    opcode: str
    operands: list[str]
    scope: Scope
    source: tuple[str, int] | None  # the file and line that it was compiled from


@dataclasses.dataclass(frozen=True)
class Entry:
    statements: list[Statement]
    parameters: dict[str, int]  # bytes
    shared_symbols: set[str]
    header: str

    def directive(self, name):
        """The numbers after a directive such as `.maxntid`."""
        found = re.search(rf"\.{name}\s+([\d, ]+)", self.header)
        return [int(number) for number in found[1].split(",")] if found else []


def bits(type_name):
    if type_name == "pred":
        return 1
    if type_name.startswith("e"):
        return 16
    return int(re.search(r"\d+", type_name)[0]) * (2 if type_name.endswith("x2") else 1)


def parse(ptx):
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx))
    ptx = re.sub(r"//.*", "", ptx)
    start = ptx.index("{", ptx.index(".entry"))
    header = ptx[:start]
    shared_symbols = set(re.findall(r"\.extern \.shared .*?(\w+)\[\]", header))
    statements, scope, source, label = [], None, None, None
    for token in _TOKEN.finditer(ptx, start):
        if token["file"]:
            source = files[token["file"]], int(token["line"])
        elif token["brace"] == "{":
            scope = Scope(scope)
        elif token["brace"]:
            if not (scope := scope.outer):
                break
        elif token["label"]:
            scope.labels[label := token["label"]] = len(statements)
        elif (text := " ".join(token["statement"].split()))[0] != ".":
            negated, guard, opcode, rest = _STATEMENT.match(text).groups()
            operands = [operand.strip() for operand in _OPERAND.findall(rest)]
            statements.append(Statement(text, guard, bool(negated), opcode, operands, scope, source))
        elif found := re.fullmatch(r"\.reg ?\.(\w+) (.*)", text):
            scope.registers |= dict.fromkeys(_declared_names(found[2]), bits(found[1]))
        elif found := re.fullmatch(r"\.shared \.align \d+ \.b8 (__dynamic_shmem\w+)", text):
            shared_symbols.add(found[1])
        elif text.startswith(".branchtargets"):
            scope.label_lists[label] = text.replace(",", " ").split()[1:]
        elif not text.startswith(".pragma"):
            raise Fault("unsupported", f"the directive {text}")
    parameters = {
        name: int(width) // 8 * int(count or 1) for width, name, count in _PARAMETER.findall(header)
    }
    return Entry(statements, parameters, shared_symbols, header)


def _declared_names(text):
    for name in text.replace(" ", "").split(","):
        stem, _, count = name.rstrip(">").partition("<")
        yield from (f"{stem}{number}" for number in range(int(count))) if count else [stem]
