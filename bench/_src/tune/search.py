"""One kernel's search: each candidate differs from the incumbent by one move, and is timed beside it."""

import dataclasses
import enum
import functools
import statistics
from collections.abc import Callable, Sequence

from bench._src.process.finding import Finding, Result, gist
from bench._src.results import Outcome, Spread, Status
from bench._src.shape import Shape
from bench._src.tune import trial
from bench._src.tune.space import Values

LEAST_GAIN = 0.01  # Two compilations of one kernel can differ by more than their spreads show.

# Runs a job in a child process. It gives None once the budget is spent.
type Ask = Callable[[Callable[[], Finding]], Finding | None]


class Verdict(enum.StrEnum):
    TIMED = "timed"  # The table's entry, alone.
    BETTER = "better"
    NO_BETTER = "no better"
    REJECTED = "rejected"  # It did not compile, or did not launch.
    WRONG = "wrong"
    FAULT = "fault"  # A crash, a hang, or an error of the incumbent.


@dataclasses.dataclass(frozen=True)
class Trial:
    changes: Values  # To the incumbent of the time.
    verdict: Verdict
    ratio: float | None = None  # Its time over the incumbent's, as a geometric mean.
    reason: str = ""

    def __str__(self) -> str:
        changes = ", ".join(f"{field}={str(value).lower()}" for field, value in self.changes.items())
        ratio = f", at {self.ratio:.3f} of the incumbent's time" if self.ratio else ""
        return f"{changes or 'the table as it is'}: {self.verdict}{ratio}{self.reason and f': {self.reason}'}"


@dataclasses.dataclass
class Search:
    kernel: str
    entry: str  # Its name in a table.
    cases: Sequence[Shape]
    values: Values  # The incumbent.
    moves: list[Values]  # Taken in a circle, until none leads to a new entry.
    seen: list[Values] = dataclasses.field(default_factory=list)
    trials: list[Trial] = dataclasses.field(default_factory=list)
    latency_us: dict[str, float] = dataclasses.field(default_factory=dict)  # The incumbent's, by case.

    @property
    def measured(self) -> bool:
        """Timing an entry alone does not show that it is a good one."""
        return any(each.ratio for each in self.trials)

    @property
    def untried(self) -> list[Values]:
        """The moves that lead from the incumbent to an entry that has had no trial."""
        return [move for move in self.moves if self.values | move not in (self.values, *self.seen)]

    def step(self, ask: Ask) -> Trial | None:
        """The next trial, or None if the moves or the budget have run out, or the table's entry failed."""
        if self.trials and not (self.latency_us and self.untried):
            return None
        # The table's entry goes alone first, so that no candidate is blamed for its faults.
        move = self.untried[0] if self.trials else {}
        entries = [self.values, self.values | move] if move else [self.values]
        finding = ask(functools.partial(trial.run, self.entry, self.cases, entries))
        if finding is None:
            return None
        self.seen.append(entries[-1])
        after = self.moves.index(move) + 1 if move else 0
        self.moves = self.moves[after:] + self.moves[:after]
        self.trials.append(_failure(move, finding) or self._compare(move, finding.value))
        return self.trials[-1]

    def _compare(self, changes: Values, outcomes: dict[str, list[Outcome]]) -> Trial:
        times = [[each.timing.latency_us for each in own if each.timing] for own in outcomes.values()]
        winner, result = 0, Trial(changes, Verdict.TIMED)
        if changes:
            old, new = map(_geometric_mean, zip(*times, strict=True))
            ratio = new.median / old.median
            winner = int(new.p90 < old.p10 and ratio < 1 - LEAST_GAIN)
            result = Trial(changes, Verdict.BETTER if winner else Verdict.NO_BETTER, ratio)
        if winner:
            self.values = self.values | changes
        self.latency_us = {case: own[winner].median for case, own in zip(outcomes, times, strict=True)}
        return result


def _failure(changes: Values, finding: Finding) -> Trial | None:
    if finding.result != Result.PASSED:
        return Trial(changes, Verdict.FAULT, reason=gist(finding.detail))
    for case, outcomes in finding.value.items():
        for place, outcome in enumerate(outcomes):
            if not outcome.timing:
                who = "the incumbent, " if changes and place == 0 else ""
                # A candidate may well not fit shared memory. The incumbent has no such excuse.
                verdicts = {Status.WRONG: Verdict.WRONG} | ({} if place else {Status.ERROR: Verdict.FAULT})
                verdict = verdicts.get(outcome.status, Verdict.REJECTED)
                return Trial(changes, verdict, reason=f"{who}on {case}: {outcome.reason}")
    return None


def _geometric_mean(spreads: Sequence[Spread]) -> Spread:
    return Spread(*map(statistics.geometric_mean, zip(*map(dataclasses.astuple, spreads), strict=True)))
