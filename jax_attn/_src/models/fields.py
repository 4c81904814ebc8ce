"""Takes a value out of a checkpoint's JSON, or raises ValueError and names its key."""

import math
from typing import Any

type Json = dict[str, Any]


def need(key: str, value: object, *known: object) -> None:
    if value not in known:
        raise ValueError(
            f"{key} is {value!r}, which the decoder lacks; it takes {', '.join(map(repr, known))}"
        )


def size(given: Json, key: str, default: int | None = None) -> int:
    value = default if given.get(key) is None else given[key]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {value!r}; it must be a positive integer")
    return value


def real(given: Json, key: str, default: float | None = None) -> float:
    value = default if given.get(key) is None else given[key]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{key} is {value!r}; it must be a positive number")
    return value


def flag(given: Json, key: str, default: bool = False) -> bool:
    """The text "false" would otherwise count as true."""
    value = default if given.get(key) is None else given[key]
    if value not in (True, False):
        raise ValueError(f"{key} is {value!r}; it must be true or false")
    return bool(value)


def section(given: Json, key: str) -> Json:
    if not isinstance(value := given.get(key) or {}, dict):
        raise ValueError(f"{key} is {value!r}; it must be an object")
    return value
