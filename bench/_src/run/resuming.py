"""Keeps what a run has measured, and lets a later one carry on from there."""

import dataclasses
import time
from pathlib import Path

from bench._src import results
from bench._src.results import Results
from jax_attn._tools import cli

MEASURING_PER_SAVING = 20
PREVIOUS = "previous.json"


@dataclasses.dataclass
class Checkpoints:
    """Saves after every case, until the file is so large that saving would take over 5% of the time."""

    found: Results
    path: Path
    due: float = 0

    def __call__(self) -> None:
        if (started := time.monotonic()) >= self.due:
            results.save(self.found, self.path)
            self.due = time.monotonic() + MEASURING_PER_SAVING * max(0, time.monotonic() - started - 0.1)


def earlier(path: Path, *, required: bool) -> Results | None:
    """What is there to continue: an interrupted run, or with --resume any run."""
    try:
        found = results.load(path) if path.exists() else None
    except cli.BadInput:
        if required:
            raise
        return None
    return found if found and (required or not found.finished) else None


def continued(old: Results | None, fresh: Results, path: Path, *, required: bool) -> Results:
    """The old results if they belong with this run. Otherwise their file is set aside."""
    if old:
        old_marks, marks = _marks(old), _marks(fresh)
        changed = " and ".join(what for what in marks if marks[what] != old_marks[what])
        if not changed:
            cli.progress(f"Continuing after the {len(old.measurements):,} cases in {path}")
            return dataclasses.replace(old, finished=False)
        if required:
            raise cli.BadInput(f"--resume: {path} was made with other {changed}; use another --out")
    if path.exists():
        cli.progress(f"Starting afresh; {path} is now {path.replace(path.with_name(PREVIOUS))}")
    return fresh


def _marks(found: Results) -> dict[str, object]:
    """What must be the same for measurements to belong together."""
    environment = found.environment
    return {
        "cases": [(suite.name, suite.digest) for suite in found.suites],
        "hardware": (environment.device_kind, environment.memory_bytes, environment.host),
        "library versions": environment.versions,
        "XLA flags": environment.xla_flags,
        "kernel sources": environment.kernel_hash,
    }
