"""What a job has found so far. If its process then crashes or hangs, that becomes the finding's value."""

import dataclasses
from multiprocessing.connection import Connection

to_parent: Connection | None = None  # Set in a child process.


@dataclasses.dataclass(frozen=True)
class Interim:
    value: object


def send(value: object) -> None:
    if to_parent:
        to_parent.send(Interim(value))
