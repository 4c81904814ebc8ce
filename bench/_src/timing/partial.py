"""What is left of a case whose process crashed or hung. The parent imports this, and no framework."""

import dataclasses

from bench._src.process.finding import Finding, Result, gist
from bench._src.results import Measurement, Outcome, Status

ENDED = "it ended the process"


@dataclasses.dataclass(frozen=True)
class Partial:
    outcomes: dict[str, Outcome]
    peer: str | None = None  # The one that is about to run alone, if any.


def measurement(blank: Measurement, finding: Finding) -> Measurement:
    """A peer that ends the process is a peer's error, and no fault of ours."""
    if finding.result == Result.PASSED:
        return dataclasses.replace(blank, outcomes=finding.value)
    partial: Partial = finding.value or Partial({})
    fault = f"{finding.result}: {gist(finding.detail)}"
    earlier = partial.outcomes.get(partial.peer or "")
    if partial.peer is None or (earlier and earlier.status == Status.WRONG):
        return dataclasses.replace(blank, outcomes=partial.outcomes, fault=fault)
    blamed = {partial.peer: Outcome(Status.ERROR, f"{ENDED}: {fault}")}
    return dataclasses.replace(blank, outcomes=partial.outcomes | blamed)
