"""Rewrites the README's hardware table from the records in bench/results.

Usage: python -m bench._src.qualify.hardware README.md
"""

import collections
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import jax

from bench._src import results
from bench._src.process.finding import FAULTS, Result
from bench._src.qualify import code_hash
from bench._src.qualify.record import Check, Record
from bench._src.sources import ROOT, kernel_hash
from jax_attn._tools import cli

RECORDS = ROOT / "bench" / "results"
OTHER_JAX = ROOT / ".venv-gate"  # The Makefile's environments, by version.
BLOCK = re.compile(r"(?<=<!-- hardware:start -->\n).*?(?=<!-- hardware:end -->)", re.DOTALL)
KERNELS = ("paged_prefill", "paged_decode", "paged_mla", "paged_backward")


def updated(readme: str, folder: Path = RECORDS) -> str:
    text, blocks = BLOCK.subn(lambda _: table(gpu_records(folder)), readme)
    if blocks != 1:
        raise ValueError("the README needs one <!-- hardware:start --> and one <!-- hardware:end --> line")
    return text


def gpu_records(folder: Path) -> list[Record]:
    paths = (
        path for path in sorted(folder.glob("*.json")) if b'"checks"' in path.read_bytes()
    )  # Not `run`'s.
    records = (results.load(path, Record) for path in paths)
    return [record for record in records if record.environment.on_gpu and not record.rehearsal]


def table(records: list[Record]) -> str:
    if not records:
        return "**No kernel has run on any GPU:** `bench/results/` holds no qualification record.\n"
    header = [
        "GPU",
        *(f"`{kernel}`" for kernel in KERNELS),
        "compute-sanitizer",
        "The 8.x kernels on Hopper",
        "Record",
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *map(_row, records)))


def _row(record: Record) -> list[str]:
    environment = record.environment
    others = [check for check in record.checks if check.stage != "sanitizer"]
    made = [environment.date[:10], f"JAX {environment.versions['jax']}"]
    made += dict.fromkeys(f"ptxas {each.version}" for each in record.ptxas)
    made += ["with a tuning table of its own"] * bool(environment.tuning_hash)
    return [
        environment.device_kind,
        *(_tally(check for check in others if check.kernel == kernel) for kernel in KERNELS),
        _tally(check for check in record.checks if check.stage == "sanitizer"),
        _tally(check for check in others if check.stage == "ampere"),
        ", ".join(made) + _staleness(record),
    ]


def _staleness(record: Record) -> str:
    if record.environment.kernel_hash == kernel_hash():
        return ""
    if not record.code_hash:
        return "; **stale**: the sources have changed since"
    # The generated code can be compared only under the JAX that made the record.
    version = record.environment.versions["jax"]
    interpreter = (
        Path(sys.executable) if version == jax.__version__ else OTHER_JAX / version / "bin" / "python"
    )
    if not interpreter.exists():
        return f"; **perhaps stale**: the sources have changed since, and only JAX {version} can tell"
    changed = code_hash.changed(record.code_hash, str(interpreter))
    return "; **stale**: the generated code has changed since" if changed else ""


def _tally(checks: Iterable[Check]) -> str:
    counts = collections.Counter(check.result for check in checks)
    parts = [f"**{counts[result]} {result}**" for result in FAULTS if counts[result]]
    parts += [f"{counts[result]} {result}" for result in Result if counts[result] and result not in FAULTS]
    return ", ".join(parts) or "not run"


if __name__ == "__main__":
    (readme,) = map(Path, sys.argv[1:])
    cli.save(readme, updated(readme.read_text("utf-8")))
