"""Rewrites the README's hardware table from the records in bench/results.

Usage: python -m bench._src.qualify.hardware README.md
"""

import collections
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench._src.process.finding import Result
from bench._src.sources import ROOT, kernel_hash

RECORDS = ROOT / "bench" / "results"
BLOCK = re.compile(r"(?<=<!-- hardware:start -->\n).*?(?=<!-- hardware:end -->)", re.DOTALL)
KERNELS = ("paged_prefill", "paged_decode")


def updated(readme: str, records: Path = RECORDS) -> str:
    text, blocks = BLOCK.subn(lambda _: table(gpu_records(records), kernel_hash()), readme)
    if blocks != 1:
        raise ValueError("the README needs one <!-- hardware:start --> and one <!-- hardware:end --> line")
    return text


def gpu_records(folder: Path) -> list[dict[str, Any]]:
    records = (json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.json")))
    return [r for r in records if r.get("rehearsal") is False and r["environment"]["platform"] == "gpu"]


def table(records: list[dict[str, Any]], current_hash: str) -> str:
    header = [
        "GPU",
        *(f"`{kernel}`" for kernel in KERNELS),
        "compute-sanitizer",
        "The 8.x kernels on Hopper",
        "Record",
    ]
    rows = [_row(record, current_hash) for record in records]
    if not rows:
        return "**No kernel has run on any GPU:** `bench/results/` holds no qualification record.\n"
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _row(record: dict[str, Any], current_hash: str) -> list[str]:
    environment = record["environment"]
    sanitized = [check for check in record["checks"] if check["stage"] == "sanitizer"]
    others = [check for check in record["checks"] if check["stage"] != "sanitizer"]
    made = f"{environment['date'][:10]}, JAX {environment['versions']['jax']}"
    stale = (
        "" if environment["kernel_hash"] == current_hash else "; **stale**: the sources have changed since"
    )
    return [
        environment["device_kind"],
        *(_tally(check for check in others if check["kernel"] == kernel) for kernel in KERNELS),
        _tally(sanitized),
        _tally(check for check in others if check["stage"] == "ampere"),
        made + stale,
    ]


def _tally(checks: Iterable[dict[str, Any]]) -> str:
    counts = collections.Counter(check["result"] for check in checks)
    faults = (Result.FAILED, Result.CRASHED, Result.HUNG)
    parts = [f"**{counts[result]} {result}**" for result in faults if counts[result]]
    parts += [f"{counts[result]} {result}" for result in Result if counts[result] and result not in faults]
    return ", ".join(parts) or "not run"


if __name__ == "__main__":
    (readme,) = map(Path, sys.argv[1:])
    readme.write_text(updated(readme.read_text("utf-8")), "utf-8")
