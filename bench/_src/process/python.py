"""How to start one of this package's modules in another Python process."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from bench._src.sources import ROOT


def command(module: str, *arguments: str, interpreter: str = sys.executable) -> list[str]:
    # Without -P the working folder comes first on the path, and a user's bench.py or jax.py is imported.
    return [interpreter, "-P", "-u", "-X", "faulthandler", "-m", module, *arguments]


def environment(changes: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **changes}


def output(words: Sequence[str], env: Mapping[str, str]) -> str:
    """Runs a command to its end, and gives all that it printed."""
    return subprocess.run(
        words,
        env=environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ).stdout
