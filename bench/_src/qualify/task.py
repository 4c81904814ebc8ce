"""The units of a qualification."""

import dataclasses
from collections.abc import Sequence

from bench._src.process.supervisor import Job
from bench._src.results import Measurement


@dataclasses.dataclass(frozen=True)
class Task(Job):
    name: str
    kernel: str | None = None  # The kernel that it is evidence for.
    blank: Measurement | None = None  # Of a timed case. It is recorded if the task crashes or hangs.


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    tasks: Sequence[Task]
    seconds: float  # Its share of the deadline. What it does not use passes to the next stage.
    children: int = 1  # At a time. Compiling, which takes the most time, runs on the CPU.
    hands_over: bool = False  # Its children, and the memory that they hold, go on to the next stage.
