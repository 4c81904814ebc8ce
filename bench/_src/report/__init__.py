"""Results for people: a terminal table, a web page and a CSV file."""

from pathlib import Path

from bench._src.report import page, spreadsheet, table
from bench._src.report.changes import Comparison
from bench._src.results import Results, Status
from jax_attn._tools import cli

FILES = ("report.html", "results.csv")


def publish(results: Results, out: Path, comparison: Comparison | None = None) -> None:
    page_path, csv_path = (out / name for name in FILES)
    page_path.write_text(page.render(results, comparison), "utf-8")
    spreadsheet.write(results, csv_path)
    table.show(results, comparison)


def exit_status(results: Results) -> cli.Exit:
    if results.having(Status.WRONG):
        return cli.Exit.MISMATCH
    return cli.Exit.OUR_FAULT if results.faults else cli.Exit.SUCCESS
