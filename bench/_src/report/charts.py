"""The page's charts, as data URLs."""

import base64
import io
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from bench._src.report import figures, summary
from bench._src.report.figures import PeerRatios, Ratio
from bench._src.results import Ceilings, Measurement, Outcome, Results, Status

# By place among the backends, so that each keeps its look from one report to the next.
COLOURS = (
    *("#d55e00", "#0072b2", "#9a9a00", "#7f3fbf", "#e69f00", "#56b4e9"),
    *("#8c564b", "#e0218a", "#009e73", "#8a8a8a", "#222222", "#cc79a7", "#00a0a0"),
)
MARKERS = "Dos^vPX<>hp*d"
ERROR_TOP = 1.15  # Larger errors, NaN among them, are drawn here.
RATIO_RANGE = 2  # The heat map's colours end at this ratio and at its inverse.
VECTOR_POINTS = 300  # More than these are drawn as pixels, which keeps the page small.
STYLE: Any = {"text.parse_math": False, "font.size": 10, "axes.titlesize": 11, "svg.fonttype": "none"}

type Point = Callable[[Measurement, Outcome], tuple[float, float] | None]


@matplotlib.rc_context(STYLE)
def latency_and_error(results: Results, measurements: Sequence[Measurement], *, by_step: bool) -> str:
    """Against the step, or else against the case's size in whatever bounds it."""
    if by_step:
        size, label = (lambda each: max(each.case.kv_lens)), "Step (tokens in the cache)"
    elif all(each.case.decode for each in measurements):
        size, label = (lambda each: each.work.bytes), "Useful bytes"
    else:
        size, label = (lambda each: each.work.flops), "Useful floating-point operations"

    def latency(measurement: Measurement, outcome: Outcome) -> tuple[float, float] | None:
        return (size(measurement), outcome.timing.latency_us.median) if outcome.timing else None

    def error(measurement: Measurement, outcome: Outcome) -> tuple[float, float] | None:
        if outcome.status == Status.WRONG:
            return size(measurement), min(outcome.allowance_used or math.inf, ERROR_TOP)
        return None if outcome.allowance_used is None else (size(measurement), outcome.allowance_used)

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    for axes, point in ((left, latency), (right, error)):
        for xs, ys, style in _series(results, measurements, point):
            axes.plot(xs, ys, linestyle="-" if by_step else "", linewidth=1.2, **style)
        axes.set_xlabel(label)
        if not by_step:
            _logarithmic(axes, "x")
    _published(left, measurements, size)
    where = results.environment.device_kind if results.environment.on_gpu else "the CPU"
    left.set_title(f"Latency on {where}, µs (lower is better)")
    if left.lines:
        _logarithmic(left, "y")
    right.set(title="Share of the error allowance used (above 1 fails)", ylim=(0, ERROR_TOP + 0.05))
    right.axhline(1, color="#b00020", linestyle="--", linewidth=1)
    return _finish(figure)


@matplotlib.rc_context(STYLE)
def heat_map(versus: PeerRatios, ratios: Sequence[Ratio], title: str) -> str:
    """Each cell is the geometric mean of the cases whose batch and longest sequence round up to it."""
    cells = defaultdict(list)
    for ratio in ratios:
        case = ratio.measurement.case
        cells[(case.batch - 1).bit_length(), (max(case.kv_lens) - 1).bit_length()].append(ratio.value)
    batches, lengths = (sorted(set(powers)) for powers in zip(*cells, strict=True))
    means = np.full((len(batches), len(lengths)), np.nan)
    figure = Figure(figsize=(11, 1.6 + 0.32 * len(batches)), layout="constrained")
    axes = figure.subplots()
    for (batch, length), values in cells.items():
        row, column = batches.index(batch), lengths.index(length)
        means[row, column] = mean = statistics.geometric_mean(values)
        colour = "white" if abs(math.log(mean, RATIO_RANGE)) > 0.6 else "black"
        axes.text(column + 0.5, row + 0.5, f"{mean:.2f}", ha="center", va="center", color=colour, fontsize=9)
    norm = LogNorm(1 / RATIO_RANGE, RATIO_RANGE)
    axes.set_facecolor("#e9ebee")
    mesh = axes.pcolormesh(means, cmap="RdBu_r", norm=norm, edgecolors="white", linewidth=1)
    axes.set_xticks(np.arange(len(lengths)) + 0.5, [_binary(power) for power in lengths])
    axes.set_yticks(np.arange(len(batches)) + 0.5, [_binary(power) for power in batches])
    axes.set(xlabel="KV length, up to", ylabel="Batch, up to")
    axes.set_title(
        f"{title}: {versus.subject} over the fastest peer (blue: faster; red: slower; grey: no case)"
    )
    bar = figure.colorbar(mesh, ticks=[1 / RATIO_RANGE, 1, RATIO_RANGE], format="{x:g}", pad=0.015, aspect=10)
    bar.minorticks_off()
    return _url(figure)


@matplotlib.rc_context(STYLE)
def roofline(results: Results, ceilings: Ceilings) -> str:
    def point(measurement: Measurement, outcome: Outcome) -> tuple[float, float] | None:
        work, timing = measurement.work, outcome.timing
        return (
            (work.flops / work.bytes, figures.rates(work, timing, None).tflop_per_s * 1e12)
            if timing
            else None
        )

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    axes = figure.subplots()
    ridge = ceilings.tflop_per_s * 1e3 / ceilings.gb_per_s
    intensities = [ridge / 4, ridge * 4]
    for xs, ys, style in _series(results, results.measurements, point):
        axes.plot(xs, ys, linestyle="", **style)
        intensities += xs
    corners = np.array([min(intensities) / 1.5, ridge, max(intensities) * 1.5])
    roof = np.minimum(corners, ridge) * ceilings.gb_per_s * 1e9
    axes.plot(corners, roof, color="black", linewidth=1.5, label="ceiling, measured in this run")
    axes.set(xlabel="Useful operations per useful byte", ylabel="Useful FLOP/s")
    _logarithmic(axes, "x")
    _logarithmic(axes, "y")
    return _finish(figure)


def _series(
    results: Results, measurements: Sequence[Measurement], point: Point
) -> Iterator[tuple[Sequence[float], Sequence[float], dict[str, Any]]]:
    """For each backend with any points: their xs in order, their ys, and its style."""
    for number, backend in enumerate(results.backends):
        own = (each for each in measurements if backend.name in each.outcomes)
        if points := sorted(filter(None, (point(each, each.outcomes[backend.name]) for each in own))):
            xs, ys = zip(*points, strict=True)
            style = {"label": summary.label(backend), "zorder": 30 - number, **_dots(len(points))}
            yield (
                xs,
                ys,
                style | {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]},
            )


def _published(axes: Axes, measurements: Sequence[Measurement], size: Callable[[Measurement], float]) -> None:
    by_origin = defaultdict(list)
    for each in measurements:
        if found := each.case.published:
            by_origin[f"published: {found.source} on {found.device}"[:80]].append(
                (size(each), found.latency_us)
            )
    for marker, (label, points) in zip(itertools.cycle("x+12"), by_origin.items(), strict=False):
        style = _dots(len(points))
        style["markersize"] *= 2
        xs, ys = zip(*points, strict=True)
        axes.plot(xs, ys, marker, color="#777777", markerfacecolor="none", label=label, **style)


def _dots(points: int) -> dict[str, Any]:
    crowded = points > VECTOR_POINTS
    return {"markersize": 2 if crowded else 4.5, "alpha": 0.6 if crowded else 0.85, "rasterized": crowded}


def _logarithmic(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    if high < 100 * low:  # Otherwise there may be only one power of ten to label.
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 3 * low else MaxNLocator(5))
    axis.set_major_formatter(EngFormatter(sep="") if high > 1e5 else "{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def _binary(power: int) -> str:
    return f"{2 ** (power - 10)}k" if power >= 10 else str(2**power)


def _finish(figure: Figure) -> str:
    legend: dict[str, Artist] = {}
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=6, frameon=False)
    return _url(figure)


def _url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=150)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
