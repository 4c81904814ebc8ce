"""What a child process sends back."""

import dataclasses
import enum
from typing import Any


class Result(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"  # It ran to the end and found something wrong.
    CRASHED = "crashed"
    HUNG = "hung"
    UNSUPPORTED = "unsupported"  # The kernels refused the call, as they should for some.
    NOT_RUN = "not run"  # A tool was missing or refused.
    LEFT_OUT = "left out"  # It was never started.


FAULTS = (Result.FAILED, Result.CRASHED, Result.HUNG)


@dataclasses.dataclass(frozen=True)
class Finding:
    result: Result
    detail: str = ""  # Its first line says what happened.
    value: Any = None  # Whatever was measured. The job's caller knows its type.
    kernel: str = ""  # Which of ours ran.


def gist(detail: str) -> str:
    return detail.partition("\n")[0][:200]
