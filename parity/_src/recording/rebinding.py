"""Replaces functions in every module that has them, so that `from library import function` is reached too."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping

type Function = Callable[..., object]


@contextlib.contextmanager
def rebound(replacements: Mapping[Function, Function]) -> Iterator[None]:
    _rebind(replacements)
    try:
        yield
    finally:
        _rebind({new: old for old, new in replacements.items()})


def _rebind(replacements: Mapping[Function, Function]) -> None:
    by_id = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()) if by_id else ():
        names = getattr(module, "__dict__", {})
        for name in [name for name, value in list(names.items()) if id(value) in by_id]:
            names[name] = by_id[id(names[name])]
