"""Keeps the result of each stage of compilation on disk. It is always safe to delete the folder."""

import fcntl
import gzip
import hashlib
import os
import pathlib
import pickle

from tests.gate import environments

FOLDER = pathlib.Path(os.environ.get("GATE_CACHE", environments.FOLDER / "cache"))


def key(*parts):
    """A path stands for the file's content. Give the `__file__` of the code that makes the value as one."""
    contents = [part.read_bytes() if isinstance(part, pathlib.Path) else part for part in parts]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:32]


def remembered(stage, key, make):
    """The value that `make` gave for this key. Of two processes that ask at once, one waits for the other."""
    path = FOLDER / stage / key
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".part")
            unfinished.write_bytes(gzip.compress(pickle.dumps(make()), compresslevel=1))
            unfinished.replace(path)
    return pickle.loads(gzip.decompress(path.read_bytes()))
