"""Results in the terminal, with the verdict last, where the eye lands."""

import shutil

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table

from bench._src.report import grids, summary
from bench._src.report.changes import Comparison
from bench._src.results import Results
from bench._src.suites.sampling import spread

ROWS, PEERS = 9, 3
PIPE_WIDTH = 200


def show(results: Results, comparison: Comparison | None = None) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=10_000)

    def say(*lines: str, style: str | None = None) -> None:
        printable = ("".join(c if c.isprintable() else "?" for c in line) for line in lines)
        console.print(*printable, sep="\n", style=style, soft_wrap=True)

    for suite in results.suites:
        measurements = sorted(results.of(suite.name), key=lambda each: each.work.flops)
        say("", f"{suite.name}: {suite.about}", style="bold")
        say(summary.coverage(results, suite))
        _draw(console, grids.latencies(results, spread(measurements, ROWS), most_peers=PEERS))
        if len(measurements) > ROWS:
            say(f"These are {ROWS} of {len(measurements):,} rows.")
    say("")
    _draw(console, grids.standings(results))

    verdict = summary.verdict(results)
    say("", summary.setting(results), summary.ceilings(results), *summary.caveats(results), "")
    _draw(console, grids.scoreboard(results))
    say("", verdict.speed, style="bold")
    say(verdict.headline, style="bold green" if verdict.good else "bold red")
    if comparison:
        headline, *lines = summary.changed(results, comparison)
        say("", *lines)
        _draw(console, grids.regressions(comparison, 2 * ROWS))
        say(headline, style="bold red" if comparison.regressions else "bold")


def _draw(console: Console, grid: grids.Grid) -> None:
    if not grid.rows:
        return
    # A figure folded over two lines cannot be read, so only headings wrap.
    widths = [
        max(map(cell_len, (*heading.split(), *cells)))
        for heading, *cells in zip(grid.header, *grid.rows, strict=True)
    ]
    columns, room = list(range(len(widths))), shutil.get_terminal_size((PIPE_WIDTH, 0)).columns
    for heading in grid.spare:
        if sum(widths[column] + 2 for column in columns) - 2 > room:
            columns.remove(grid.header.index(heading))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        justify: JustifyMethod = "left" if grid.holds_words(column) else "right"
        table.add_column(grid.header[column], justify=justify, width=widths[column])
    for row in grid.rows:
        table.add_row(*(row[column] for column in columns))
    console.print(f"{grid.caption}:", table, sep="\n")
