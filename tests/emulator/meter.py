"""What a launch asks of the hardware, as core/meter.cc counts it under `meter=True`."""

import collections
import dataclasses
import functools
import math
import re

import numpy as np

SECTOR = 32
# As in core/meter.h.
ROUND = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("block", "load", "loaded", "stored"),
            *("wavefronts", "issue", "special", "tensor", "serial"),
        )
    ]
)
_MAX_BLOCKS, _MAX_THREADS = 32, 2048  # of an SM of an A100 or an H100


@dataclasses.dataclass(frozen=True)
class Counts:
    executed: int = 0  # warp instructions
    issue: int = 0  # those that the assembler keeps, with an estimate for the ones that it expands
    special: int = 0  # those on the special function unit
    tensor: int = 0  # FLOPs on the tensor cores; those on FP8, which run at twice the rate, count half
    wavefronts: int = 0  # of shared memory
    ideal_wavefronts: int = 0  # what they would be with no bank conflict
    sectors: int = 0  # of global memory. Each instruction counts its own, and nothing is cached.
    bytes_used: int = 0  # of those sectors

    def __add__(self, other):
        return Counts(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def bytes_moved(self):
        return SECTOR * self.sectors

    @property
    def conflicts(self):
        return self.wavefronts - self.ideal_wavefronts

    @property
    def bytes_wasted(self):
        return self.bytes_moved - self.bytes_used


@dataclasses.dataclass(frozen=True)
class Statement:
    opcode: str
    line: str  # empty without `source_lines`
    counts: Counts


@dataclasses.dataclass(frozen=True)
class Reading:
    statements: list[Statement] = dataclasses.field(repr=False)  # in the order of the PTX
    # For each block that ran, in order, what it did after no trip to global memory, after one, and so on:
    # the bytes of the sectors `loaded` and `stored`, the statement of the last `load`, some of `Counts`, and
    # the `issue` of the busiest warp as `serial`.
    rounds: np.ndarray = dataclasses.field(repr=False)
    blocks_an_sm: int  # that fit, by shared memory and threads

    @property
    def total(self):
        return sum((each.counts for each in self.statements), Counts())

    def by(self, field):
        """The counts of each "line" or "opcode"."""
        sums = collections.defaultdict(Counts)
        for each in self.statements:
            sums[getattr(each, field)] += each.counts
        return dict(sums)

    @property
    def blocks(self):
        """Each one's rounds."""
        return np.split(self.rounds, np.flatnonzero(np.diff(self.rounds["block"])) + 1)

    @property
    def chain(self):
        """A load of each trip in the longest chain of a block. None stands for the wait of a release."""
        longest = max(self.blocks, key=len)[:-1]
        return [self.statements[each["load"]] if each["loaded"] else None for each in longest]

    @property
    def bytes_in_flight(self):
        """What an SM loads in one trip with as many blocks as fit, in the mean over the bytes."""
        loaded = self.rounds["loaded"].astype(float)
        return round(self.blocks_an_sm * (loaded @ loaded) / max(1, loaded.sum()))


@functools.cache
def weights(opcode):
    """A warp instruction's `issue`, `special` and `tensor`."""
    if shape := re.match(r"w?g?mma.*\.m\d+n(\d+)k(\d+)", opcode):
        return 1, 0, 2 * 16 * int(shape[1]) * int(shape[2]) // (2 if re.search(r"\.e\dm\d", opcode) else 1)
    if re.match(r"mov\.|cvta\.|ld\.param|cvt\.[us]\d+\.u\d+$", opcode):
        return 0, 0, 0
    if re.match(r"(div|rem)\.[us]", opcode):
        return 20, 3, 0
    if re.match(r"(div|rcp|sqrt)\.(rn|full)", opcode):
        return 8, 1, 0
    return 1, int(bool(re.match(r"(ex2|lg2|tanh|rcp|r?sqrt|sin|cos|div)\.", opcode))), 0


def blocks_an_sm(request, card):
    by_threads = _MAX_THREADS // math.prod(request.block)
    return min(_MAX_BLOCKS, by_threads, card.blocks_that_fit(request.shared_bytes))


class Meter:
    """The arrays that the core reads and fills in one launch of a `program.Program`."""

    def __init__(self, decoded, sample):
        self.decoded, self.sample = decoded, sample
        self.weights = np.zeros((len(decoded.statement_of), 3), np.int64)
        self.weights[decoded.first_of] = [weights(each.opcode) for each in decoded.entry.statements]
        self.accesses = np.zeros((len(decoded.statement_of), 5), np.int64)
        self.rounds = np.zeros(0, ROUND)

    def reading(self, executed, lines, blocks_an_sm):
        decoded, statement_of = self.decoded, np.array(self.decoded.statement_of)
        accesses = np.zeros((len(decoded.first_of), 5), np.int64)
        np.add.at(accesses, statement_of, self.accesses)
        executed = executed[decoded.first_of, None].astype(np.int64)
        weighed = executed * self.weights[decoded.first_of]
        weighed[:, -1] += accesses[:, -1]  # A `tcgen05.mma` has its shape in a register.
        table = np.hstack([executed, weighed, accesses[:, :-1]]).tolist()
        rounds = self.rounds[np.argsort(self.rounds["block"], kind="stable")]
        rounds["load"] = statement_of[rounds["load"]]
        statements = [
            Statement(each.opcode, line, Counts(*row))
            for each, line, row in zip(decoded.entry.statements, lines, table, strict=True)
        ]
        return Reading(statements, rounds, blocks_an_sm)
