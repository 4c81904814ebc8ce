"""JSON to dataclasses and back, checked against their annotations."""

import dataclasses
import enum
import functools
import json
import re
import reprlib
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench._src.readers import text
from jax_attn._tools import BadInput

NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # Joining files with `cat` leaves byte order marks between them.
KEY = "key"  # In a field's metadata: its key in the file, if that is not its name.
NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def read(path: Path, max_bytes: int = text.MAX_BYTES) -> Iterator[tuple[str, object]]:
    return parse(text.read(path, max_bytes), path)


def parse(content: str, path: Path) -> Iterator[tuple[str, object]]:
    """Each value with its place, whether there is one a line, they are indented, or an array holds them."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    line, counted, end = 1, 0, 0
    while found := NEXT_VALUE.search(content, end):
        line, counted = line + content.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(content, found.start())
        except json.JSONDecodeError as error:
            raise BadInput(f"{path}, line {error.lineno}: this is not JSON ({error.msg})") from error
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {line}: {error}") from error
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def build(kind: Any, value: Any, place: str) -> Any:
    """The value as that type. Keys that a dataclass does not have are ignored."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else build(parts[0], value, place)
    if origin in (list, tuple):
        count = len(parts) if origin is tuple and ... not in parts else None
        _require(isinstance(value, list) and count in (None, len(value)), value, place, _a_list(count))
        if parts[0] is int and set(map(type, value)) == {int}:  # Lengths come in millions.
            return origin(value)
        return origin(build(parts[0], item, f"{place}[{i}]") for i, item in enumerate(value))
    if origin is dict:
        _require(isinstance(value, dict), value, place, "an object")
        return {
            build(str, key, place): build(parts[1], item, f"{place}: {key}") for key, item in value.items()
        }
    if dataclasses.is_dataclass(kind):
        return _instance(kind, value, place)
    if issubclass(kind, enum.Enum):
        _require(value in list(kind), value, place, f"one of {', '.join(kind)}")
        return kind(value)
    _require(_is_a(kind, value), value, place, NOUNS[kind])
    return kind(value)


def plain(value: object) -> Any:
    """Like `dataclasses.asdict`, which would spend most of its time copying tuples of lengths."""
    if dataclasses.is_dataclass(value):
        return {_key(field): plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def _instance(kind: Any, value: Any, place: str) -> Any:
    _require(isinstance(value, dict), value, place, "an object")
    fields = {}
    for field in dataclasses.fields(kind):
        if (key := _key(field)) in value:
            fields[field.name] = build(_hints(kind)[field.name], value[key], f"{place}: {key}")
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise BadInput(f"{place}: the key {key} is missing")
    try:
        return kind(**fields)
    except ValueError as error:
        raise BadInput(f"{place}: {error}") from error


def _key(field: dataclasses.Field[object]) -> str:
    return field.metadata.get(KEY, field.name)


def _is_a(kind: type, value: Any) -> bool:
    if kind in (int, float):
        return type(value) in (int, float) and abs(value) < 1e300 and (kind is float or value == int(value))
    # JSON can spell half of a surrogate pair, which no file or terminal takes.
    return type(value) is kind and not re.search("[\ud800-\udfff]", str(value))


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found


def _a_list(count: int | None) -> str:
    return f"a list of {count}" if count else "a list"


def _require(condition: bool, value: object, place: str, noun: str) -> None:
    if not condition:
        raise BadInput(f"{place} is {reprlib.repr(value)}; it must be {noun}")


_hints = functools.cache(typing.get_type_hints)
