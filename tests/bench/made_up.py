"""Results with chosen figures."""

from bench._src.results import (
    BackendInfo,
    Ceilings,
    Coverage,
    Environment,
    Measurement,
    Outcome,
    Results,
    Spread,
    Status,
    Timing,
)
from bench._src.suites.suite import uniform

GPU = Environment("gpu", "Made-up card", 2**36, "host", "2030-01-02T03:04:05", {"jax": "1.2"}, "hash")
CEILINGS = Ceilings(1000, 100, "made up")


def outcome(us):
    """A latency, with 1% of spread and twice as much when cold; or an outcome, as it is."""
    if isinstance(us, Outcome):
        return us
    warm, cold, host, wall = (Spread(each, 0.99 * each, 1.01 * each) for each in (us, 2 * us, 7, us + 9))
    return Outcome(Status.OK, allowance_used=0.25, timing=Timing(warm, cold, host, wall, 3))


def results(*rows, cases=None, environment=GPU, suite="suite"):
    """Each row maps the backends to their outcomes on one case."""
    cases = cases or [uniform(1, 1, 1000 * (i + 1), name=f"case{i}") for i in range(len(rows))]
    return Results(
        environment,
        [BackendInfo(name, name in ("pallas", "xla"), False, None) for name in rows[0]],
        CEILINGS,
        [Coverage(suite, "About it.", len(rows), 0, {}, "digest")],
        [
            Measurement(suite, case, {name: outcome(us) for name, us in row.items()})
            for case, row in zip(cases, rows, strict=True)
        ],
        finished=True,
    )
