"""Turns a PTX statement into the core's instructions. An opcode that no rule matches in whole is an error."""

import functools

from tests.emulator.decode import (
    arithmetic,
    conversions,
    copies,
    exchanges,
    memory,
    products,
    synchronisation,
    tensor_memory,
)
from tests.emulator.faults import Fault

_MODULES = (arithmetic, conversions, copies, exchanges, memory, products, synchronisation, tensor_memory)


@functools.cache
def rule_for(opcode):
    """A function of the emitter."""
    for module in _MODULES:
        for pattern, rule in module.rule.table:
            if found := pattern.fullmatch(opcode):
                return functools.partial(rule, **found.groupdict())
    raise Fault("unsupported", "an unknown instruction or modifier")
