"""The units of a qualification."""

import dataclasses
from collections.abc import Sequence

from bench._src.process.supervisor import Job
from bench._src.results import Measurement

PROVENANCE = "provenance"  # The stage that says what was qualified. It checks nothing, and always runs.


@dataclasses.dataclass(frozen=True)
class Task(Job):
    name: str
    kernel: str | None = None  # The kernel that it is evidence for.
    blank: Measurement | None = None  # Of a timed case, whose job finds the outcomes.
    stage: str = ""  # What --stages and the record call its kind.


@dataclasses.dataclass(frozen=True)
class Batch:
    """Tasks that may run side by side. The next batch starts when all have ended."""

    tasks: Sequence[Task]
    children: int = 1  # At a time. Compiling, which takes the most time, runs on the CPU.
    hands_over: bool = False  # Its children, and the memory that they hold, go on to the next batch.
