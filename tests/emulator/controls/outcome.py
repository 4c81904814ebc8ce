"""What a control gave for a case."""

import dataclasses
import functools

import torch

from parity._src import rule
from parity._src.cases.case import Case, Inputs
from tests.emulator.launch import Launch


@dataclasses.dataclass(frozen=True)
class Outcome:
    case: Case
    inputs: Inputs
    out: torch.Tensor
    launches: list[Launch]
    lse: torch.Tensor | None = None

    @functools.cached_property
    def expected(self):
        """The float64 answer and its allowance. A long case takes long, so it waits until it is asked for."""
        return rule.expect_call(rule.call_of(self.case, self.inputs), plain=False)

    @property
    def verdict(self):
        return self.expected.judge(self.out, self.lse)
