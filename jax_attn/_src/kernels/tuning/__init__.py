"""Tile sizes, pipeline depths, split thresholds and kernel variants: one table a card, in `tables/`.

`attn-bench tune` measures entries and writes the table. docs/tuning.md gives the reasons for the others.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2
TABLES = Path(__file__).with_name("tables")
_VERSION_1_NAMES = {"keys": "block_kv", "least_tiles": "min_tiles_per_split"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prefill:
    block_kv: int  # keys in a tile
    stages: int  # tiles of K, and of V, in shared memory
    min_tiles_per_split: int  # A block gets no fewer, and work tiles of up to twice as many are never split.
    overlap: bool  # A tile's softmax runs beside the previous tile's product with V.
    ping_pong: bool  # The two consumers take turns at the tensor cores.
    narrow: bool  # A tile of few queries is left to one consumer.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode:
    stages: int  # of 32 KiB of K and V each, in a block's shared memory
    blocks_per_sm: int  # at most; fewer if they do not fit
    min_tiles_per_split: int  # A block gets no fewer.
    fused_append: bool
    dependent_launch: bool  # The launch overlaps the end of the previous kernel, where the card can.
    plain: bool  # Take the plain variant, where the card has it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainDecode:
    block_kv: int
    stages: int
    blocks_per_sm: int
    min_tiles_per_split: int  # A block gets no fewer, and a cluster's block no more.
    cluster: int  # The most blocks that share a work tile and combine in the same launch. 1 is none.
    fused_append: bool


@dataclasses.dataclass(frozen=True)
class Tuning:
    """A card's entries for one head_dim."""

    prefill: Prefill
    decode: Decode
    plain_decode: PlainDecode


def table(card: str) -> dict[str, Any]:
    """In the current format, whichever it was stored in."""
    text = (TABLES / f"{card}.json").read_bytes()
    if json.loads(text)["format_version"] != 1:
        return json.loads(text)
    renamed = json.loads(text, object_hook=lambda old: {_VERSION_1_NAMES.get(k, k): old[k] for k in old})
    return renamed | {"format_version": FORMAT_VERSION}


@functools.cache
def look_up(card: str, head_dim: int) -> Tuning:
    entries = table(card)["head_dim"][str(head_dim)]
    return Tuning(
        **{field.name: field.type(**entries[field.name]["values"]) for field in dataclasses.fields(Tuning)}
    )
