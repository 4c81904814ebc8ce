"""The job of a search. Like those of `jobs`, it imports the frameworks in the child process."""

from collections.abc import Sequence

from bench._src.process.finding import Finding, Result
from bench._src.shape import Shape
from bench._src.tune.space import Values


def run(entry: str, cases: Sequence[Shape], entries: Sequence[Values]) -> Finding:
    """By case, each entry's outcome. It stops after the first case on which one of them got no time."""
    from bench._src.backends import candidates

    outcomes = {}
    for case in cases:
        outcomes[case.name] = candidates.compare(case, entry, *entries)
        if not all(outcome.timing for outcome in outcomes[case.name]):
            break
    return Finding(Result.PASSED, value=outcomes)
