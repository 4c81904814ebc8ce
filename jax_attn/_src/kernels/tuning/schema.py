"""Turns the JSON of a table's entries into dataclasses, and names the key or value that does not fit."""

import dataclasses
import difflib
import json
import typing
from collections.abc import Collection
from typing import Any

# Any other count is at least 1, unless its default is 0.
_RANGES = {
    "block_kv": range(16, 257, 16),  # A product is 16 keys deep, and at most 256 wide.
    "cluster": range(1, 17),
}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def entries[T](cls: type[T], stored: Any, path: str) -> T:
    """Each field of `cls` is an entry, whose `values` hold a dataclass. Other keys are notes."""

    def entry(field: dataclasses.Field[Any], entry: Any, path: str) -> Any:
        (kind,) = filter(dataclasses.is_dataclass, (field.type, *typing.get_args(field.type)))
        return _filled(kind, member(entry, "values", path), f"{path}.values", _value)

    return _filled(cls, stored, path, entry)


def member(stored: Any, key: str, path: str) -> Any:
    if key not in as_object(stored, path):
        raise ValueError(f"{path} lacks {json.dumps(key)}; it has {_listed(stored)}")
    return stored[key]


def as_object(stored: Any, path: str) -> dict[str, Any]:
    if not isinstance(stored, dict):
        raise ValueError(f"{path} is {json.dumps(stored)[:40]}; it must be an object, {{...}}")
    return stored


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's parser would keep the last in silence, and an edit of the first would change nothing."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{json.dumps(key)} is given twice in one object; keep one")
        members[key] = value
    return members


def _filled(cls: Any, stored: Any, path: str, convert: Any) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for key in as_object(stored, path):
        if key not in fields:
            close = difflib.get_close_matches(key.lower(), fields, n=1)
            hint = f"did you mean {_listed(close)}?" if close else f"the keys are {_listed(fields)}"
            raise ValueError(f"{path} has the unknown key {json.dumps(key)}; {hint}")
    for name, field in fields.items():
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            member(stored, name, path)
    return cls(**{name: convert(fields[name], value, f"{path}.{name}") for name, value in stored.items()})


def _value(field: dataclasses.Field[Any], value: Any, path: str) -> Any:
    def need(what: str) -> ValueError:
        return ValueError(f"{path} is {json.dumps(value)}; it must be {what}")

    kind: Any = field.type
    if typing.get_origin(kind) is typing.Literal:
        if value not in (allowed_values := typing.get_args(kind)):
            raise need(f"one of {_listed(allowed_values)}")
        return allowed_values[allowed_values.index(value)]  # 64.0 is 64.
    if kind in (int, float) and type(value) in (int, float) and (kind is float or float(value).is_integer()):
        value = kind(value)  # Some programs write every number with a point.
    if type(value) is not kind:
        raise need(_KINDS[kind])
    if (allowed := _RANGES.get(field.name)) and value not in allowed:
        step = f"a multiple of {allowed.step} " if allowed.step > 1 else ""
        raise need(f"{step}from {allowed[0]} to {allowed[-1]}")
    if kind is int and value < (least := 0 if field.default == 0 else 1):
        raise need(f"at least {least}")
    return value


def _listed(names: Collection[Any]) -> str:
    return ", ".join(map(json.dumps, names)) or "nothing"
