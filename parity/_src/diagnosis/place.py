"""Where in a call a (query, head) lies."""

import dataclasses
from typing import Self

from parity._src import calls
from torch_ref.reference import Call


@dataclasses.dataclass(frozen=True)
class Place:
    sequence: int | None  # None, like the next two, for a row past cu_q_lens[-1].
    token: int | None
    position: int | None
    row: int
    head: int

    @classmethod
    def of(cls, call: Call, row: int, head: int) -> Self:
        ranges = calls.key_ranges(call)
        if ranges.sequence[row] < 0:
            return cls(None, None, None, row, head)
        return cls(int(ranges.sequence[row]), int(ranges.token[row]), int(ranges.position[row]), row, head)

    def __str__(self) -> str:
        if self.sequence is None:
            return f"padding row {self.row}, head {self.head}"
        return f"sequence {self.sequence}, token {self.token} (position {self.position}), head {self.head}"
