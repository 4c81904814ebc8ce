"""The hook through which a tool sees every attention call, with its arguments and its results."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jax_attn._src.core.metadata import Unpaged

# Gets `paged_attention`'s arguments by name (the pools as they are after any append), `out` and `lse`.
type Observer = Callable[[dict[str, Any]], None]

_OBSERVERS: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Calls `observer` as each call is traced. What JAX has already traced does not pass through here."""
    _OBSERVERS.append(observer)
    try:
        yield
    finally:
        _OBSERVERS.remove(observer)


def notify(call: dict[str, Any]) -> None:
    if _OBSERVERS and isinstance(table := call["page_table"], Unpaged):
        call = call | {"page_table": np.arange(table.size, dtype=np.int32)}
    for observer in _OBSERVERS:
        observer(call)
