"""Runs one launch of a kernel on buffers, and keeps its counts."""

import collections
import dataclasses
import difflib
import functools
import math
import os
import re
from collections.abc import Callable

import numpy as np

from jax_attn._tools import CARDS
from tests.emulator import native, program, syntax
from tests.emulator.faults import Fault
from tests.emulator.meter import Meter, Reading, blocks_an_sm
from tests.emulator.operands import ARRAY_SHIFT, parameter_offsets

_REGISTER_FILE = 65536
_NEVER = 1 << 62


@dataclasses.dataclass(eq=False)
class Buffer:
    name: str
    data: np.ndarray  # bytes
    writable: bool = False
    undefined: np.ndarray | None = None  # a bit for each of data's; a writable buffer has them
    takes_undefined: bool = False  # whether the kernel may store undefined values here


@dataclasses.dataclass
class Launch:
    name: str
    grid: tuple[int, int, int]
    cluster: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: list[str]  # the operands and then the results, each as a name with its type and shape
    bytes_read: list[int]  # from global memory, by argument; an aliased result counts under its operand
    bytes_written: list[int]
    by_opcode: collections.Counter = dataclasses.field(repr=False)  # warp instructions
    by_line: collections.Counter = dataclasses.field(repr=False)  # likewise; empty without `source_lines`
    meter: Reading | None = dataclasses.field(default=None, repr=False)  # None without `meter`

    @property
    def instructions(self):
        return self.by_opcode.total()


@dataclasses.dataclass(frozen=True)
class Listing:
    """Names a kernel's statements. Their source lines cost a second compilation, with debug information."""

    statements: list[syntax.Statement]
    located_ptx: Callable[[], str] | None

    @functools.cached_property
    def lines(self):
        lines = [""] * len(self.statements)
        located = syntax.parse(self.located_ptx()).statements if self.located_ptx else []
        ours, theirs = ([each.opcode for each in statements] for statements in (self.statements, located))
        same = (
            [(0, 0, len(ours))]
            if ours == theirs
            else difflib.SequenceMatcher(None, ours, theirs).get_matching_blocks()
        )
        for at, there, count in same:
            sources = (each.source or ("?", 0) for each in located[there : there + count])
            lines[at : at + count] = (f"{os.path.relpath(file)}:{line}" for file, line in sources)
        return lines

    def describe(self, number):
        text = re.sub(r"\{([^,}]+)(,[^,}]+){8,}\}", r"{\1, ...}", self.statements[number].text)
        return f"`{text}` at {self.lines[number] or f'statement {number}'}"


def addresses(buffers):
    """A buffer that is given twice has one address. The parameters are array 0."""
    return [(buffers.index(buffer) + 2) << ARRAY_SHIFT for buffer in buffers]


def run(
    name,
    ptx,
    request,
    buffers,
    *,
    located_ptx=None,
    source_lines=False,
    meter=False,
    sample=0,
    gpu="H100",
    **settings,
):
    """`settings` are `seed`, `sms`, `resident_blocks`, `grid_id`, `instruction_limit` and `abort_after`.

    `session.Settings` describes them, `strict` and the other keywords.
    `gpu` only says how many blocks fit an SM.
    """
    decoded = program.load(ptx)
    entry, listing = decoded.entry, Listing(decoded.entry.statements, located_ptx)
    _check(entry, request)
    defaults = {"seed": 0, "sms": 1, "resident_blocks": _NEVER, "grid_id": 1, "instruction_limit": 10**9}
    defaults |= {"abort_after": _NEVER, "strict": True}
    settings = defaults | {k: v for k, v in settings.items() if v is not None}
    settings |= {"shared_bytes": request.shared_bytes, "registers": _registers(entry, request)}
    everything = [Buffer("the parameters", _parameters(entry, request)), *buffers]
    executed = np.zeros(len(decoded.statement_of), np.uint64)
    dimensions = (*request.grid, *request.cluster, *request.block)
    meter = Meter(decoded, sample) if meter or sample else None
    try:
        _, *arrays = decoded.loaded.run(dimensions, settings, [*map(_array, everything)], executed, meter)
    except Fault as fault:
        text = re.sub(
            r"@(\d+)", lambda found: listing.describe(decoded.statement_of[int(found[1])]), fault.text
        )
        raise Fault(fault.kind, f"in {name}, {text}") from None
    by_opcode, by_line = collections.Counter(), collections.Counter()
    for number, count in enumerate(executed[decoded.first_of].tolist()):
        by_opcode[entry.statements[number].opcode] += count
        if source_lines:
            by_line[listing.lines[number]] += count
    lines = listing.lines if source_lines else [""] * len(entry.statements)
    return Launch(
        *(name, request.grid, request.cluster, request.block, request.shared_bytes),
        *([each.name for each in buffers], [each.read for each in arrays], [each.written for each in arrays]),
        *(+by_opcode, +by_line),
        meter and meter.reading(executed, lines, blocks_an_sm(request, CARDS[gpu])),
    )


def _array(buffer):
    undefined = None if buffer.undefined is None else buffer.undefined.ctypes.data
    flags = buffer.writable, buffer.takes_undefined
    return native.Array(buffer.name.encode(), buffer.data.ctypes.data, undefined, buffer.data.size, *flags)


def _parameters(entry, request):
    offsets, end = parameter_offsets(entry.parameters)
    data = np.zeros(end, np.uint8)
    for (name, size), value in zip(entry.parameters.items(), request.parameters, strict=False):
        data[offsets[name] :][:size] = np.frombuffer(value[:size], np.uint8)
    return data


def _registers(entry, request):
    """What ptxas gives each thread of a kernel that uses setmaxnreg: all that its bounds allow."""
    threads = math.prod(request.block) * math.prod(entry.directive("minnctapersm"))
    return min(_REGISTER_FILE // threads // 8 * 8, 256, *entry.directive("maxnreg"))


def _check(entry, request):
    threads = math.prod(request.block)
    conditions = {
        "whole warps, and at most 1024 threads": threads % 32 == 0 and threads <= 1024,
        "no more threads than .maxntid": threads <= math.prod(entry.directive("maxntid") or [1024]),
        "a grid of whole clusters": not any(
            g % c for g, c in zip(request.grid, request.cluster, strict=True)
        ),
        "at most 16 blocks in a cluster": math.prod(request.cluster) <= 16,
        "at most 65535 blocks in y and in z": max(request.grid[1:]) < 1 << 16,
    }
    if unmet := [condition for condition, met in conditions.items() if not met]:
        raise Fault(
            "launch", f"a launch needs {unmet[0]}: {request.grid}, {request.cluster}, {request.block}"
        )
