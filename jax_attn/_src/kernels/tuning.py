"""Tile sizes, pipeline depths and kernel variants: defaults, each card's differences, then the user's table.

No value here has been measured. docs/tuning.md gives the reasons for them.
"""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any, Literal

from jax_attn._src.core import validation

FORMAT_VERSION = 3
FOLDER_VARIABLE = "JAX_ATTN_TUNING_DIR"
HEAD_DIMS = (32, 64, 80, 96, 128, 192, 256)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prefill:
    block_kv: int = 128  # keys in a tile
    stages: int = 2  # tiles of K, and of V, in shared memory
    min_tiles_per_split: int = 4  # A block gets no fewer, and up to twice as many are never split.
    overlap: bool = True  # A tile's softmax runs beside the previous tile's product with V.
    ping_pong: bool = True  # The two consumers take turns at the tensor cores.
    narrow: bool = True  # A tile of few queries is left to one consumer.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MmaPrefill:
    block_q: Literal[64, 128] = 128  # rows in a tile; fewer if registers or shared memory do not hold them
    block_kv: Literal[16, 32, 64, 128] = 64  # keys in a tile; likewise
    min_tiles_per_split: int = 8  # A block gets about as many, or more.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tcgen05:
    min_tiles_per_split: int = 4  # A block gets about as many, or more.
    polynomial: bool = True  # An eighth of the exponentials are taken off the special function unit.
    lazy_rescale: bool = True  # The output is rescaled only when a weight would pass 256.
    pairs: bool = True  # On a latent pool, two blocks share their products.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode:
    stages: int = 2  # of 32 KiB of K and V each, in a block's shared memory
    blocks_per_sm: int = 2  # at most; fewer if they do not fit
    min_tiles_per_split: int = 2  # A block gets no fewer.
    fused_append: bool = True
    dependent_launch: bool = True  # The launch overlaps the end of the previous kernel, where the card can.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """A card's entries for one head_dim."""

    prefill: Prefill = Prefill()
    decode: Decode = Decode()
    mma_prefill: MmaPrefill = MmaPrefill()
    tcgen05: Tcgen05 = Tcgen05()

    def changed(self, entry: str, values: dict[str, Any]) -> "Tuning":
        return dataclasses.replace(self, **{entry: dataclasses.replace(getattr(self, entry), **values)})


# A difference from the defaults: the head sizes that it is for, the entry, and its values.
type _Difference = tuple[tuple[int, ...], str, dict[str, Any]]

_EVERY_CARD: list[_Difference] = [
    ((32, 64), "prefill", {"stages": 4}),
    ((192, 256), "prefill", {"block_kv": 64}),
    ((192, 256), "mma_prefill", {"block_q": 64}),
]
_HALF_TILES = {"block_kv": 32, "min_tiles_per_split": 16}
_SM8X: _Difference = (HEAD_DIMS, "decode", {"dependent_launch": False})
_99_KIB: list[_Difference] = [
    (HEAD_DIMS, "decode", {"stages": 3, "blocks_per_sm": 1}),
    ((80, 96, 128, 192), "mma_prefill", _HALF_TILES),
]
CARDS: dict[str, list[_Difference]] = {
    "H100": [],
    "H200": [],
    "A100": [_SM8X, ((256,), "mma_prefill", _HALF_TILES)],
    "L40S": [_SM8X, *_99_KIB],
    "B200": [(HEAD_DIMS, "decode", {"stages": 3})],
    "RTX5090": _99_KIB,
}


def look_up(card: str, head_dim: int) -> Tuning:
    """A head size that is not one of `HEAD_DIMS` takes the entries of the next larger, or of the largest."""
    size = min((size for size in HEAD_DIMS if size >= head_dim), default=HEAD_DIMS[-1])
    tuned = Tuning()
    for sizes, entry, values in _EVERY_CARD + CARDS[card]:
        if size in sizes:
            tuned = tuned.changed(entry, values)
    table = _read_once(path_of(card))
    return overridden(overridden(tuned, table, size), table, head_dim)


# The user's table.

_ENTRIES = {field.name: field.type for field in dataclasses.fields(Tuning)}
_RETIRED = "plain_decode"  # Its kernel is gone. A table keeps the entry, and nothing reads it.
_VERSION_1_NAMES = {"keys": "block_kv", "least_tiles": "min_tiles_per_split"}


class BadTable(ValueError):
    pass


@dataclasses.dataclass
class _Entry:
    values: dict[str, Any] | None = None  # Its other keys say how they were found.


@dataclasses.dataclass
class _Table:
    format_version: Literal[1, 2, 3]
    head_dim: dict[str, dict[str, _Entry]]


def path_of(card: str) -> Path:
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    folder = os.environ.get(FOLDER_VARIABLE) or settings / "jax-attn" / "tuning"
    return Path(os.path.expanduser(folder), f"{card}.json")  # noqa: PTH111 (Path's raises without a home.)


def read(path: Path) -> dict[str, Any]:
    """In the current format, whichever it was stored in. Without a file, the table is empty."""
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises under a home that may not be entered.)
        return {"format_version": FORMAT_VERSION, "head_dim": {}}
    try:
        table = json.loads(path.read_bytes(), **validation.JSON_HOOKS)
        validation.validated(_Table, table)
        for head_dim, entries in table["head_dim"].items():
            if not head_dim.isdecimal():
                raise ValueError(f"head_dim has the key {head_dim!r}; its keys must be whole numbers")
            _migrate(entries, table["format_version"])
            for name in entries:
                _check(name, entries[name], f"head_dim.{head_dim}.{name}")
    except (OSError, ValueError, RecursionError, ImportError) as error:
        cause = f"it is not JSON ({error})" if isinstance(error, json.JSONDecodeError) else error
        raise BadTable(f"the tuning table {path} cannot be used: {cause}") from None
    return table | {"format_version": FORMAT_VERSION}


_read_once = functools.cache(read)  # So that all of a process's traces agree.


def overridden(tuned: Tuning, table: dict[str, Any], head_dim: int) -> Tuning:
    for name, entry in table["head_dim"].get(str(head_dim), {}).items():
        if name != _RETIRED:
            tuned = tuned.changed(name, entry["values"])
    return tuned


def _migrate(entries: dict[str, Any], version: int) -> None:
    if version == 1:
        for entry in entries.values():
            if values := entry.get("values"):
                entry["values"] = {_VERSION_1_NAMES.get(key, key): value for key, value in values.items()}
        if "decode" in entries:
            entries[_RETIRED] = entries.pop("decode")
    if "plain" in (decode := entries.get("decode", {}).get("values") or {}):
        entries.setdefault(_RETIRED, {})["chosen"] = decode.pop("plain")


def _check(name: str, entry: dict[str, Any], place: str) -> None:
    if name == _RETIRED:
        return
    if name not in _ENTRIES:
        raise ValueError(f"the key {place} is unknown; choose from: {', '.join(_ENTRIES)}")
    try:
        if (values := entry.get("values")) is None:
            raise ValueError("the key is missing")
        validation.validated(_ENTRIES[name], values, "forbid")
        for field, value in values.items():
            if type(value) is int and value < 1:
                raise ValueError(f"{field} is {value}; it must be at least 1")
        if values.get("block_kv", 16) not in range(16, 257, 16):  # A product is 16 deep and at most 256 wide.
            raise ValueError(f"block_kv is {values['block_kv']}; it must be a multiple of 16 up to 256")
    except ValueError as error:
        raise ValueError(f"{place}.values: {error}") from None
