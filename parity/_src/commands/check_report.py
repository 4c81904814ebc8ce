"""report.html for `attn-parity check`: one file that needs no network and no script."""

import base64
import io
from collections.abc import Sequence

import jinja2
import torch
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from parity._src.commands import check_result
from parity._src.commands.check_result import Checked
from parity._src.diagnosis.finding import Finding, percent

HEAT_MAPS = 12
COLUMNS = 512  # Of a heat map. Past that, each shows the worst of several rows.
LOW, HIGH = 0.01, 100  # The shares at the ends of the colour scale.
CEILING = 1e6  # NaN is drawn here.
COLOURS = LinearSegmentedColormap.from_list(
    "share", [(0, "#f3f8fd"), (0.5, "#6aa5d9"), (0.5, "#ffb14e"), (1, "#8f0018")]
)
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("parity._src.commands", ""), autoescape=True, undefined=jinja2.StrictUndefined
)


def render(results: list[Checked]) -> str:
    outputs = [output for result in results for output in result.titled_findings]
    drawn = [output for output in outputs if len(output[1].rows)]
    shown = sorted(drawn, key=lambda output: output[1].passed)[:HEAT_MAPS]
    return TEMPLATES.get_template("check_report.html.jinja").render(
        passed=all(finding.passed for _, finding in outputs),
        summary=check_result.summary(results),
        by_step=_by_step(results) if len(results) > 1 else None,
        shown=[(title, finding, _heat_maps(finding)) for title, finding in shown],
        outputs=outputs,
        percent=percent,
    )


def _by_step(results: Sequence[Checked]) -> str:
    figure = Figure((9, 3), layout="constrained")
    axes = figure.subplots()
    stepped = all(result.step is not None for result in results)
    lines: dict[int | None, list[tuple[int | None, float]]] = {}
    for index, result in enumerate(results):
        point = result.step if stepped else index, min(max(result.decisive.share, LOW), CEILING)
        lines.setdefault(result.layer if stepped else None, []).append(point)
    for layer, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=None if layer is None else f"layer {layer}")
    axes.axhline(1, color="#8f0018", linestyle="--", label="allowance")
    axes.set(xlabel="step" if stepped else "file, in order", ylabel="worst share", yscale="log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:,.0%}")
    axes.yaxis.set_minor_formatter("")
    if len(lines) <= 10:
        figure.legend(loc="outside right upper", frameon=False)
    return _png(figure)


def _heat_maps(finding: Finding) -> list[str]:
    """The output's, and those of the gradients that fail."""
    of_q = "row of q" + finding.sampled * " (sampled)"
    maps = [_heat_map(finding.shares, finding.rows, of_q, "head", "output" * bool(finding.gradients))]
    for name, gradient in finding.gradients.items():
        if gradient.share > 1 and name == "dq":
            maps.append(_heat_map(gradient.shares, finding.rows, of_q, "head", name))
        elif gradient.share > 1 and name != "dsinks":
            slots = torch.arange(len(gradient.shares))
            maps.append(_heat_map(gradient.shares, slots, "slot of the pool, or row of K", "KV head", name))
    return maps


def _heat_map(shares: torch.Tensor, numbers: torch.Tensor, across: str, down: str, title: str) -> str:
    span = -(-len(numbers) // COLUMNS)
    shares = torch.stack([part.amax(0) for part in shares.clamp(LOW, HIGH).split(span)])
    rows = numbers[::span].tolist()
    figure = Figure((9, 2.6), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        shares.T.numpy(), aspect="auto", interpolation="nearest", cmap=COLOURS, norm=LogNorm(LOW, HIGH)
    )
    axes.set(xlabel=across, ylabel=down, title=title)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(lambda x, _: str(rows[int(x)]) if 0 <= x < len(rows) else "")
    figure.colorbar(image, label="share of allowance", format=FuncFormatter(lambda share, _: f"{share:,.0%}"))
    return _png(figure)


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
