"""JSON to dataclasses and back."""

import dataclasses
import json
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from bench._src.readers import text
from jax_attn._tools import BadInput, validation

NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # Joining files with `cat` leaves byte order marks between them.
KEY = "alias"  # In a field's metadata: its key in the file, if that is not its name. pydantic reads it too.


def read(path: Path, max_bytes: int = text.MAX_BYTES) -> Iterator[tuple[str, object]]:
    return parse(text.read(path, max_bytes), path)


def parse(content: str, path: Path) -> Iterator[tuple[str, object]]:
    """Each value with its place, whether there is one a line, they are indented, or an array holds them."""
    decoder = json.JSONDecoder(**validation.JSON_HOOKS)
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


def build(kind: type, value: object, place: str, unknown_keys: Literal["ignore", "forbid"] = "ignore") -> Any:
    try:
        return validation.validated(kind, value, unknown_keys)
    except ValueError as error:
        raise BadInput(f"{place}: {error}") from error


def plain(value: object) -> Any:
    """Like `dataclasses.asdict`, which would spend most of its time copying tuples of lengths."""
    if dataclasses.is_dataclass(value):
        return {_key(field): plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def restore(kind: Any, value: Any) -> Any:
    """The inverse of `plain`. It converts and does not check, so it is not for a user's file."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else restore(parts[0], value)
    if origin in (list, tuple):
        return origin(restore(parts[0], item) for item in value)
    if origin is dict:
        return {key: restore(parts[1], item) for key, item in dict(value).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{f.name: restore(f.type, value[_key(f)]) for f in dataclasses.fields(kind)})
    return kind(value)


def _key(field: dataclasses.Field[object]) -> str:
    return field.metadata.get(KEY, field.name)
