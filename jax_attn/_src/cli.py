"""What the commands share: flag parsing, exit statuses and output. It imports nothing from an extra."""

import contextlib
import enum
import inspect
import json
import math
import os
import select
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from absl import flags

EXTRA_MODULES = (
    *("safetensors", "jinja2", "tokenizers", "huggingface_hub", "pydantic"),
    *("torch", "transformers", "rich", "matplotlib", "dateutil"),
)

type Command = Callable[..., Exit]


class Exit(enum.IntEnum):
    SUCCESS = 0
    MISMATCH = 1
    BAD_INPUT = 2
    OUR_FAULT = 3


class BadInput(Exception):
    """The user can put this right. The message is one line that names the cause."""


def run(
    tool: str,
    usage: str,
    flag_values: flags.FlagValues,
    commands: Command | Mapping[str, Command],
    extra: str = "all",
) -> NoReturn:
    """Runs the command that sys.argv names, or the only one, and exits with its status.

    A command that is declared with `*arguments` gets the words after its name. The others take only flags.
    """
    # Left alone, JAX takes most of a GPU's memory and leaves torch none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Torch's threads spin as they wait, which makes small operations 20 times slower if the cores are busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        if {"-h", "--help"} & set(sys.argv[1:]):
            print(f"{usage.strip()}\n\nFlags:\n{flag_values.get_help(include_special_flags=False)}")
            status = Exit.SUCCESS
        else:
            status = _call(flag_values(sys.argv)[1:], commands)
        sys.stdout.flush()
        sys.exit(status)
    except (BadInput, flags.Error) as error:
        cause = str(error)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _stdout_is_closed():
            os._exit(128 + signal.SIGPIPE)  # As other tools end when piped into `head`.
        if not (isinstance(error, ModuleNotFoundError) and error.name in EXTRA_MODULES):
            traceback.print_exc()
            sys.exit(Exit.OUR_FAULT)
        cause = f"{error.name} is not installed; it comes with the extra: pip install '.[{extra}]'"
    progress(f"{tool}: {' '.join(cause.split())}")
    sys.exit(Exit.BAD_INPUT)


@contextlib.contextmanager
def bad_input(*kinds: type[Exception]) -> Iterator[None]:
    """For a stretch of code in which these exceptions are the user's to put right."""
    try:
        yield
    except kinds as error:
        raise BadInput(str(error)) from error


def claim(folder: Path, *names: str) -> list[Path]:
    """The paths of these files in the folder that --out names. Finds out early if they cannot be written."""
    paths = [folder / name for name in names]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for path in filter(Path.exists, paths):
            path.open("a").close()
    except OSError as error:
        raise BadInput(f"--out={folder} cannot be written: {error}") from error
    return paths


def save(path: Path, text: str) -> None:
    """Writes and then renames, so that an interruption leaves the old file or the new one, whole."""
    unfinished = path.with_name(f".{path.name}.partial")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def to_json(value: Any) -> str:
    """One line of strict JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite(value), allow_nan=False)


def _call(words: list[str], commands: Command | Mapping[str, Command]) -> Exit:
    if not isinstance(commands, Mapping):
        return _call(["it", *words], {"it": commands})
    if not words or words[0] not in commands:
        got = f"unknown command {words[0]!r}" if words else "no command given"
        raise BadInput(f"{got}; choose from: {', '.join(commands)}")
    name, *arguments = words
    if arguments and not inspect.signature(commands[name]).parameters:
        raise BadInput(f"{name} takes only flags, and got {arguments[0]!r}")
    return commands[name](*arguments)


def _stdout_is_closed() -> bool:
    """Tells that from a broken pipe to a child process, which is a fault."""
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
