"""No command overwrites a measurement: what it would replace goes into a folder beside it."""

import contextlib
import fcntl
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from jax_attn._tools import cli

FOLDER = "earlier"


def keep(path: Path, out: Path, stem: str | None = None) -> None:
    """Copies the file under the first free number."""
    names = (f"{stem or path.stem}-{number}{path.suffix}" for number in itertools.count(1))
    (copy,) = cli.claim(out / FOLDER, next(name for name in names if not (out / FOLDER / name).exists()))
    shutil.copy2(path, copy)
    cli.progress(f"Kept {path} as {copy}")


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Two commands with one file would each overwrite what the other saved."""
    lock = path.with_name(f".{path.name}.lock")
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise cli.BadInput(f"another attn-bench is writing {path}; use another --out") from None
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
