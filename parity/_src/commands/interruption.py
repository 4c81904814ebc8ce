"""Lets a long command hand over what it has when it is stopped."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

from jax_attn._tools import cli

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def as_exit() -> Iterator[Callable[[], None]]:
    """A signal unwinds the block and exits with the shell's status for it.

    Call what this yields between steps: JAX's garbage-collection hook can swallow a handler's exception.
    """
    received: list[int] = []

    def stop_if_asked() -> None:
        if received:
            raise KeyboardInterrupt

    def handle(number: int, _: object) -> None:
        received.append(number)
        stop_if_asked()

    watched = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # As by nohup.
    previous = {number: signal.signal(number, handle) for number in watched}
    try:
        yield stop_if_asked
    except BaseException as error:  # Inside a host callback, JAX wraps the exception in one of its own.
        if not received and not isinstance(error, KeyboardInterrupt):
            raise
        number = received[0] if received else signal.SIGINT
        with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
            cli.progress(f"attn-parity: stopped by {signal.Signals(number).name}; the results are incomplete")
        sys.exit(128 + number)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
