"""Replaces a function of JAX's for one thread and one block of code, so that no other program can tell."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Replacements must be undone in the reverse of their order, so only one thread has any at a time.
_LOCK = threading.RLock()


@contextlib.contextmanager
def replaced(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original before its arguments. Other threads still reach the original."""
    with _LOCK:
        original, thread = getattr(owner, name), threading.get_ident()

        @functools.wraps(original)
        def by_thread(*args: Any, **keywords: Any) -> Any:
            if threading.get_ident() == thread:
                return replacement(original, *args, **keywords)
            return original(*args, **keywords)

        setattr(owner, name, by_thread)
        try:
            yield
        finally:
            setattr(owner, name, original)
