"""The tables that the terminal and the page share, as text."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

from bench._src.report import figures, summary
from bench._src.report.changes import Comparison
from bench._src.report.figures import PeerRatios, Ratio
from bench._src.results import Measurement, Outcome, Results, Spread, Status

WORST_CASES = 10
SPEED = ("ratio", "GB/s", "TFLOP/s", "of ceiling")
STANDING = ("geometric mean", "faster in", "worst", "worst case")


@dataclasses.dataclass(frozen=True)
class Grid:
    caption: str
    header: list[str]
    rows: list[list[str]]
    names: int = 1  # This many columns on the left hold words,
    notes: int = 0  # and this many on the right. Those between hold figures.
    spare: tuple[str, ...] = ()  # The columns that a narrow terminal gives up, in this order.

    def holds_words(self, column: int) -> bool:
        return not self.names <= column < len(self.header) - self.notes


def scoreboard(results: Results) -> Grid:
    """One row for each suite: who is faster, by how much, and how far both are from the ceiling."""
    versus, rows = PeerRatios.of(results), []
    for suite in results.suites:
        if ratios := versus.ratios(results.of(suite.name)):
            ours = _shares(results, [(ratio.measurement, versus.subject) for ratio in ratios])
            theirs = _shares(results, [(ratio.measurement, ratio.peer) for ratio in ratios])
            *scores, worst_case = _standing(ratios)
            rows.append([suite.name, *scores, ours, theirs, worst_case])
    header = ["suite", *STANDING[:-1], f"{versus.subject} of ceiling", "peer of ceiling", STANDING[-1]]
    caption = (
        f"Latency of {versus.subject} over that of each case's fastest peer (below 1, {versus.subject} is "
        "faster), and the median share of the ceiling that each reaches, with its best in brackets"
    )
    return Grid(caption, header, rows, 1, 1, ("worst case", "faster in"))


def standings(results: Results) -> Grid:
    versus = PeerRatios.of(results)
    rows = [
        [suite.name, peer, *_standing(ratios), _differences(ratios)]
        for suite in results.suites
        for peer in versus.peers
        if (ratios := versus.ratios(results.of(suite.name), peer))
    ]
    caption = f"Latency of {versus.subject} over each peer's; below 1, {versus.subject} is faster"
    spare = "worst case", "the peer's work"
    return Grid(caption, ["suite", "against", *STANDING, "the peer's work"], rows, 2, 2, spare)


def worst(results: Results) -> Grid:
    versus = PeerRatios.of(results)
    ratios = sorted(versus.ratios(results.measurements), key=lambda ratio: -ratio.value)[:WORST_CASES]
    rows = [
        [
            ratio.measurement.suite,
            summary.title(ratio.measurement),
            ratio.peer,
            *(_figure(ratio.measurement.latency_us(name)) for name in (versus.subject, ratio.peer)),
            f"{ratio.value:.2f}",
            _differences([ratio]),
        ]
        for ratio in ratios
    ]
    header = ["suite", "case", "fastest peer", f"{versus.subject} µs", "peer µs", "ratio", "the peer's work"]
    return Grid(f"Where {versus.subject} does worst against the fastest peer", header, rows, 3, 1)


def latencies(
    results: Results, measurements: Sequence[Measurement], *, most_peers: int | None = None
) -> Grid:
    """One row for each case. Where peers must be left out, those that are most often the fastest stay."""
    versus = PeerRatios.of(results)
    wins = collections.Counter(ratio.peer for ratio in versus.ratios(measurements))
    present = [each for each in results.backends if any(each.name in m.outcomes for m in measurements)]
    peers = sorted((each for each in present if not each.ours), key=lambda each: -wins[each.name])
    present = [each for each in present if each.ours or each in peers[:most_peers]]
    published = [each.case.published for each in measurements]
    origins = [f"{each.source} on {each.device}" if each else "" for each in published]
    distinct = set(filter(None, origins))
    notes = {
        "kernel": [_kernels(each) for each in measurements],
        "published µs": [_figure(each.latency_us) if each else "" for each in published],
        "published by": origins if len(distinct) > 1 else [],
        "scaled to": [each.scaled and each.case.outline for each in measurements],
    }
    notes = {heading: cells for heading, cells in notes.items() if any(cells)}
    header = ["case", *map(summary.label, present), *SPEED, "allowance used", *notes]
    rows = []
    for number, measurement in enumerate(measurements):
        ratio = versus.ratio(measurement)
        ours = (measurement.outcomes.get(backend.name) for backend in present if backend.ours)
        shares = [each.allowance_used for each in ours if each and each.allowance_used is not None]
        rows.append(
            [
                measurement.case.name,
                *(_latency(measurement.outcomes.get(backend.name)) for backend in present),
                f"{ratio.value:.2f}" if ratio else "-",
                *_rates(results, measurement, versus.subject),
                _percent(max(shares, default=None)),
                *(cells[number] for cells in notes.values()),
            ]
        )
    if not any(each.timed for each in measurements):
        kept = [i for i, heading in enumerate(header) if heading not in SPEED]
        header, *rows = ([row[i] for i in kept] for row in (header, *rows))
        return Grid("Nothing here has a time", header, rows, 1, len(notes))
    unit = "GPU time in µs (host time in brackets)" if results.environment.on_gpu else "CPU time in µs"
    caption = f"{unit}; then {versus.subject} over the fastest peer, and its rates"
    if len(distinct) == 1:
        caption += f". The published times are of {distinct.pop()}"
    return Grid(
        caption, header, rows, 1, len(notes), (*SPEED[1:], "allowance used", *{"kernel"} & notes.keys())
    )


def details(results: Results, measurements: Sequence[Measurement]) -> Grid:
    """One row for each backend that was timed on each case."""
    header = ["case", "backend", "latency µs", "cold L2 µs", "host µs", "GB/s", "TFLOP/s", "of ceiling"]
    header += ["plan µs", "compile s", "peak MiB", "setting or kernel"]
    rows = [
        [
            summary.title(measurement),
            name,
            *map(_spread, (outcome.timing.latency_us, outcome.timing.cold_us, outcome.timing.host_us)),
            *_rates(results, measurement, name),
            _figure(outcome.plan_us),
            "-" if outcome.compile_s is None else f"{outcome.compile_s:.2f}",
            _figure(None if outcome.peak_bytes is None else outcome.peak_bytes / 2**20),
            outcome.setting or outcome.kernel,
        ]
        for measurement in measurements
        for name, outcome in measurement.outcomes.items()
        if outcome.timing
    ]
    return Grid("Every figure, with the 10th and 90th percentiles in brackets", header, rows, 2, 1)


def regressions(comparison: Comparison, most: int) -> Grid:
    rows = [
        [
            change.measurement.suite,
            summary.title(change.measurement),
            change.backend,
            *map(_latency, (change.before, change.after)),
            *(f"{ratio:.2f}" if ratio else "-" for ratio in (change.ratio, comparison.control(change))),
        ]
        for change in comparison.regressions[:most]
    ]
    header = ["suite", "case", "backend", "then µs", "now µs", "ratio", "the others"]
    caption = "Regressions, ours first. Where the others on a case slowed down too, suspect the machine"
    return Grid(caption, header, rows, 3, 0, ("suite",))


def _kernels(measurement: Measurement) -> str:
    return ", ".join(own.kernel for name, own in measurement.outcomes.items() if own.kernel not in ("", name))


def _standing(ratios: Sequence[Ratio]) -> list[str]:
    worst = max(ratios, key=lambda ratio: ratio.value)
    wins = f"{sum(ratio.value < 1 for ratio in ratios):,} of {len(ratios):,}"
    return [f"{figures.mean(ratios):.2f}", wins, f"{worst.value:.2f}", summary.title(worst.measurement)]


def _differences(ratios: Sequence[Ratio]) -> str:
    found = (each for ratio in ratios for each in ratio.measurement.outcomes[ratio.peer].differences)
    return ", ".join(dict.fromkeys(found)) or "the same"


def _shares(results: Results, entries: Sequence[tuple[Measurement, str]]) -> str:
    shares = [
        figures.rates(measurement.work, timing, results.ceilings).of_ceiling
        for measurement, name in entries
        if (timing := measurement.outcomes[name].timing)
    ]
    known = [share for share in shares if share is not None]
    return f"{_percent(statistics.median(known))} ({_percent(max(known))})" if known else "-"


def _rates(results: Results, measurement: Measurement, name: str) -> list[str]:
    outcome = measurement.outcomes.get(name)
    if not (outcome and outcome.timing):
        return ["-"] * 3
    rates = figures.rates(measurement.work, outcome.timing, results.ceilings)
    return [_figure(rates.gb_per_s), _figure(rates.tflop_per_s), _percent(rates.of_ceiling)]


def _latency(outcome: Outcome | None) -> str:
    if outcome is None:
        return "-"
    if outcome.timing is None:
        return {Status.OK: "agrees", Status.UNSUPPORTED: "n/a"}.get(outcome.status, outcome.status.upper())
    host = outcome.timing.host_us
    return _figure(outcome.timing.latency_us.median) + (f" ({host.median:,.0f})" if host else "")


def _spread(us: Spread | None) -> str:
    return f"{_figure(us.median)} [{_figure(us.p10)}, {_figure(us.p90)}]" if us else "-"


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.01 else f"{value:.5f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"
