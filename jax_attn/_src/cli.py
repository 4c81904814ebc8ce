"""What the commands share: parsing, exit statuses, signals and output. It imports nothing from an extra."""

import argparse
import contextlib
import enum
import json
import math
import os
import select
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from absl import flags

EXTRA_MODULES = (
    *("safetensors", "jinja2", "tokenizers", "huggingface_hub", "pydantic"),
    *("torch", "transformers", "rich", "matplotlib", "dateutil"),
)


class Exit(enum.IntEnum):
    SUCCESS = 0
    MISMATCH = 1
    BAD_INPUT = 2
    OUR_FAULT = 3


class BadInput(Exception):
    """The user can put this right. The message is one line that names the cause."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see {self.prog} --help")

    def print_help(self, file: Any = None) -> None:
        print(self.format_help(), end="", file=file)  # argparse would hide a closed pipe.

    def add_switch(self, name: str, about: str, default: bool | None = False) -> None:
        """--NAME and --noNAME."""
        self.add_argument(f"--{name}", action="store_true", default=default, help=about)
        self.add_argument(
            f"--no{name}", action="store_false", default=default, dest=name, help="The opposite."
        )


class Tool:
    """A program with subcommands. Each is a function of its parsed arguments."""

    def __init__(self, name: str, about: str) -> None:
        self._parser = Parser(prog=name, description=about)
        self._commands = self._parser.add_subparsers(dest="command", required=True)

    def add(self, name: str, command: Callable[[argparse.Namespace], Exit], epilog: str = "") -> Parser:
        about = command.__doc__
        parser = self._commands.add_parser(name, help=about, description=about, epilog=epilog)
        parser.set_defaults(run=command)
        return parser

    def run(self, *users_faults: type[Exception]) -> NoReturn:
        def call() -> Exit:
            name = self._parser.parse_known_args()[0].command
            words = sys.argv[1:]
            words.remove(name)
            # Only a command's own parser lets flags stand between its files.
            arguments = self._commands.choices[name].parse_intermixed_args(words)
            with bad_input(*users_faults):
                return arguments.run(arguments)

        _exit_after(call, self._parser.prog, "all")


def run(
    tool: str, usage: str, flag_values: flags.FlagValues, command: Callable[[], Exit], extra: str = "all"
) -> NoReturn:
    """Runs a program that has only flags."""

    def call() -> Exit:
        if {"-h", "--help"} & set(sys.argv[1:]):
            print(f"{usage.strip()}\n\nFlags:\n{flag_values.get_help(include_special_flags=False)}")
            return Exit.SUCCESS
        if words := flag_values(sys.argv)[1:]:
            raise BadInput(f"it takes only flags, and got {words[0]!r}")
        return command()

    _exit_after(call, tool, extra)


def _exit_after(call: Callable[[], Exit], tool: str, extra: str) -> NoReturn:
    # Left alone, JAX takes most of a GPU's memory and leaves torch none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Torch's threads spin as they wait, which makes small operations 20 times slower if the cores are busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        try:
            sys.exit(call())
        finally:
            sys.stdout.flush()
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
def stoppable() -> Iterator[Callable[[], None]]:
    """A signal unwinds the block, which can save what it has, and exits with the shell's status for it.

    Call what this yields between steps: JAX can swallow a handler's exception, or wrap it in its own.
    """
    received: list[int] = []

    def stop_if_asked() -> None:
        if received:
            sys.exit(128 + received[0])

    def handle(number: int, _: object) -> None:
        received.append(number)
        stop_if_asked()

    with contextlib.ExitStack() as stack:
        stack.callback(stop_if_asked)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield stop_if_asked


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
