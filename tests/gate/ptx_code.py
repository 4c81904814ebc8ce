"""Reads the data flow of one kernel's PTX."""

import re

from tests.gate.flow import Instruction, Product

_TOKEN = re.compile(
    r"""\s*(?: //.* | (?P<loc>\.loc\s.*) | \.[^;]*; | (?P<brace>[{}]) | (?P<label>[\w$]+):(?!:)
    | (?P<instruction>(?:@(?P<guard>!?[%\w]+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>[^;]*);) )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_NAME = re.compile(r"(?<![\w.$])%?[a-zA-Z_][\w.$]*")
_NO_RESULT = ("bra", "bar.", "barrier.", "nanosleep")


def _tokens(ptx):
    """Those of the kernel's body, each with the scopes that enclose it."""
    at, scopes = ptx.index("\n{", ptx.index(".entry")), ()
    while True:
        token = _TOKEN.match(ptx, at)
        at = token.end()
        if token["brace"]:
            scopes = (*scopes, at) if token["brace"] == "{" else scopes[:-1]
        if not scopes:
            return
        yield token, scopes


def numbered(ptx):
    """With each instruction's number as its source line, which the assembler hands on to the SASS."""
    pieces, done, number = [], 0, 0
    for token, _ in _tokens(ptx):
        if token["loc"]:
            pieces.append(ptx[done : token.start()])
            done = token.end()
        elif token["instruction"]:
            number += 1
            pieces += [ptx[done : token.start()], f"\n\t.loc 1 {number} 0\n\t"]
            done = token.start("instruction")
    return "".join(pieces) + ptx[done:]


def parse(ptx):
    statements, labels = [], {}
    for token, scopes in _tokens(ptx):
        if token["label"]:
            labels[scopes, token["label"]] = len(statements)
        elif token["instruction"]:
            statements.append((token, scopes))
    code = []
    for at, (token, scopes) in enumerate(statements):
        guard, opcode = token["guard"], token["opcode"]
        operands = tuple(each.strip() for each in _OPERAND.findall(token["operands"]))
        assert not opcode.startswith(("brx", "call")), f"cannot follow {opcode}"
        successors = [at + 1] if guard or not opcode.startswith(("bra", "ret", "exit", "trap")) else []
        if opcode.startswith("bra"):
            places = ((scopes[:depth], operands[0]) for depth in range(len(scopes), 0, -1))
            successors.append(next(labels[place] for place in places if place in labels))
        results = int(
            bool(operands) and not operands[0].startswith("[") and not opcode.startswith(_NO_RESULT)
        )
        writes, reads = (
            tuple(_NAME.findall(" ".join(part))) for part in (operands[:results], operands[results:])
        )
        successors = tuple(each for each in successors if each < len(statements))
        copies = _copies(opcode, operands, writes, reads)
        code.append(Instruction(guard, opcode, operands, at + 1, successors, writes, reads, copies))
    return code


def _copies(opcode, operands, writes, reads):
    if opcode.startswith("mov.") and "{" not in "".join(operands):
        if not reads:
            return (None,)
        if re.fullmatch(r"%[a-z]+\d+|\w+", reads[0]):  # and so no special register
            return reads
    return None


def products(code):
    for at, instruction in enumerate(code):
        if instruction.opcode.startswith("wgmma.mma_async"):
            accumulator, left = instruction.operands[:2]
            roles = {"A": left if left.startswith("{") else "", "C": accumulator}
        elif instruction.opcode.startswith("mma."):
            roles = dict(zip("ABC", instruction.operands[1:], strict=True))
        else:
            continue
        inputs = {
            f"{role}{index}": name if _NAME.fullmatch(name) else None
            for role, operand in roles.items()
            for index, name in enumerate(re.findall(r"[^{},\s]+", operand))
        }
        yield Product(at, "x".join(re.search(r"m(\d+)n(\d+)k(\d+)", instruction.opcode).groups()), inputs)
