"""Keeps what a run has measured, and lets a later one carry on from there."""

import dataclasses
import time
from pathlib import Path

from bench._src import archive, results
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


def continued(fresh: Results, path: Path, *, required: bool) -> Results:
    """An interrupted run that belongs with this one, or if `required` any such run. Others are set aside."""
    if not path.exists():
        return fresh
    try:
        old = results.load(path, Results)
    except cli.BadInput:
        if required:
            raise
        old = None
    if old and (required or not old.finished):
        if not (changed := old.differences(fresh)):
            cli.progress(f"Continuing after the {len(old.measurements):,} cases in {path}")
            return dataclasses.replace(old, finished=False)
        if required:
            raise cli.BadInput(
                f"--resume: {path} was made with other {' and '.join(changed)}; use another --out"
            )
    if old is None or old.measurements:  # A start that measured nothing must not push a real run aside.
        if (previous := path.with_name(PREVIOUS)).exists():
            archive.keep(previous, path.parent, path.stem)
        cli.progress(f"Starting afresh; {path} is now {path.replace(previous)}")
    return fresh
