"""Checks a user's JSON against a type. Only `validated` imports pydantic."""

import functools
import json
import reprlib
from typing import Any, Literal


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The parser would keep the last in silence, and an edit of the first would change nothing."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice")
        members[key] = value
    return members


def _number(text: str) -> float:
    """Some programs write every number with a point."""
    return int(number) if (number := float(text)).is_integer() else number


JSON_HOOKS: dict[str, Any] = {"object_pairs_hook": _without_repeats, "parse_float": _number}


def validated(kind: Any, value: object, unknown_keys: Literal["ignore", "forbid"] = "ignore") -> Any:
    """Parsed JSON as that type. Raises ValueError with the place and the cause of the first fault."""
    import pydantic

    try:
        return _adapter(kind, unknown_keys).validate_json(json.dumps([value]))[0]
    except pydantic.ValidationError as error:
        # A misspelt key is both unknown and missing, and the first says more.
        fault = min(error.errors(), key=lambda fault: fault["type"] not in _UNKNOWN)
    place = ".".join(map(str, fault["loc"][1:]))
    if fault["type"] in _UNKNOWN:
        raise ValueError(f"the key {place} is unknown")
    if fault["type"] == "missing":
        raise ValueError(f"the key {place} is missing")
    if fault["type"] == "value_error":
        raise ValueError(f"{place}{place and ': '}{fault['ctx']['error']}")
    raise ValueError(f"{place or 'it'} is {reprlib.repr(fault['input'])}: {fault['msg']}")


_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")


@functools.cache
def _adapter(kind: Any, unknown_keys: Literal["ignore", "forbid"]) -> Any:
    import pydantic

    config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, extra=unknown_keys)
    return pydantic.TypeAdapter(list[kind], config=config)  # A dataclass takes a config only from outside.
