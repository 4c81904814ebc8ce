"""What came of one case on one implementation."""

import dataclasses
from typing import Literal

from parity._src.cases.case import Case
from parity._src.gradient_rule import Verdicts
from parity._src.rule import Verdict

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Step:
    verdict: Verdict
    cache_matches: bool | None  # Bit for bit; None if the step appends nothing.
    gradients: Verdicts = dataclasses.field(default_factory=dict)

    @property
    def share(self) -> float:
        return max([self.verdict.share, *(worst.share for worst in self.gradients.values())])

    @property
    def passed(self) -> bool:
        return self.share <= 1 and self.cache_matches is not False


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    implementation: str
    device: str
    steps: tuple[Step, ...] = ()
    reason: str | None = None  # Why the implementation refused the case, which then has no steps.
    kernel: str | None = None  # The one that ran.

    @property
    def status(self) -> Literal["passed", "mismatch", "unsupported"]:
        if not self.steps:
            return "unsupported"
        return "passed" if all(step.passed for step in self.steps) else "mismatch"

    @property
    def decisive_step(self) -> int:
        """The index of the first step that failed, or else of the one that came closest."""
        failed = [index for index, step in enumerate(self.steps) if not step.passed]
        shares = [step.share for step in self.steps]
        return failed[0] if failed else shares.index(max(shares))

    def record(self) -> dict[str, object]:
        """The result as plain values, for `cli.to_json`."""
        record: dict[str, object] = {
            "case": self.case.name,
            "implementation": self.implementation,
            "device": self.device,
            "seed": self.case.seed,
            "scaled": self.case.scaled or None,
            "status": self.status,
        }
        if not self.steps:
            return {**record, "reason": self.reason}
        step = self.steps[self.decisive_step]
        gradients = {name: dataclasses.asdict(worst) for name, worst in step.gradients.items()}
        return {
            **record,
            "kernel": self.kernel,
            "step": self.decisive_step,
            **dataclasses.asdict(step.verdict),
            "cache_matches": step.cache_matches,
            "share_by_step": [step.share for step in self.steps],
            **({"gradients": gradients} if gradients else {}),
        }
