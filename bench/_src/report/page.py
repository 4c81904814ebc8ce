"""report.html: one file that needs no network and no script."""

import jinja2

from bench._src.report import charts, grids, summary
from bench._src.report.changes import Comparison
from bench._src.report.figures import PeerRatios
from bench._src.results import Coverage, Results
from bench._src.shape import Shape
from bench._src.suites.sampling import spread

ROWS = 200  # Of cases in one table. The CSV file has them all.
DECODE, PREFILL, BACKWARD = PASSES = "Decode", "Prefill and mixed steps", "Backward"

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bench._src.report", ""), autoescape=True, undefined=jinja2.StrictUndefined
)


def render(results: Results, comparison: Comparison | None = None) -> str:
    versus = PeerRatios.of(results)
    ratios = versus.ratios(results.measurements)
    heat_maps = [
        charts.heat_map(versus, own, title)
        for title in PASSES
        if (own := [ratio for ratio in ratios if _pass_of(ratio.measurement.case) == title])
    ]
    timed = any(each.timed for each in results.measurements)
    return TEMPLATES.get_template("page.html.jinja").render(
        verdict=summary.verdict(results),
        scoreboard=grids.scoreboard(results),
        setting=summary.setting(results),
        changed=comparison and summary.changed(results, comparison),
        regressions=comparison and grids.regressions(comparison, ROWS),
        caveats=summary.caveats(results),
        suites=[_section(results, suite) for suite in results.suites],
        heat_maps=heat_maps,
        ceilings=summary.ceilings(results),
        roofline=timed and results.ceilings and charts.roofline(results, results.ceilings),
        standings=grids.standings(results),
        worst=grids.worst(results),
        environment=results.environment,
    )


def _pass_of(case: Shape) -> str:
    return BACKWARD if case.backward else DECODE if case.decode else PREFILL


def _section(results: Results, suite: Coverage) -> dict[str, object]:
    measured = sorted(
        (each for each in results.of(suite.name) if each.outcomes), key=lambda each: each.work.flops
    )
    shown = spread(measured, ROWS)
    return {
        "name": suite.name,
        "about": f"{suite.about} {summary.coverage(results, suite)}",
        "chart": any(each.timed for each in measured)
        and charts.latency_and_error(results, measured, by_step=suite.name == "kvcache-steps"),
        "grids": [grids.latencies(results, shown), grids.details(results, shown)],
        "part": f"{len(shown):,} of {len(measured):,} cases; results.csv has all"
        if shown != measured
        else "",
    }
