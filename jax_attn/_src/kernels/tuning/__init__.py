"""Tile sizes, pipeline depths, split thresholds and kernel variants: one table a card, in `tables/`.

`attn-bench tune` measures entries and writes the table. docs/tuning.md gives the reasons for the others.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, Literal

from jax_attn._src.kernels.tuning import schema

FORMAT_VERSION = 2
HEAD_DIMS = (32, 64, 80, 96, 128, 192, 256)
TABLES = Path(__file__).with_name("tables")
# A card that does not take these has no entries for them. The interpreter runs them for it, with Hopper's.
_WARPGROUP_KERNELS, _HOPPER = {"prefill", "plain_decode"}, TABLES / "H100.json"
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
class MmaPrefill:
    block_q: Literal[64, 128]  # rows in a tile; fewer if the registers or shared memory do not hold them
    block_kv: Literal[16, 32, 64, 128]  # keys in a tile; likewise
    min_tiles_per_split: int  # A block gets about as many, or more.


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
    mma_prefill: MmaPrefill


@dataclasses.dataclass(frozen=True)
class _Version1:
    prefill: Prefill
    decode: PlainDecode


def table(card: str) -> dict[str, Any]:
    """In the current format, whichever it was stored in. Raises ValueError for the first fault in it."""
    path = TABLES / f"{card}.json"
    try:
        stored = _migrated(path.read_bytes())
        for head_dim in stored["head_dim"]:
            if not head_dim.isdigit():
                raise ValueError(f'head_dim has the key "{head_dim}"; its keys must be whole numbers')
            _tuning(stored, head_dim)
    except ValueError as error:
        raise ValueError(f"the tuning table {path}: {error}") from None
    return stored


@functools.cache
def look_up(card: str, head_dim: int) -> Tuning:
    """A head size that is not one of `HEAD_DIMS` takes the entry of the next larger, or of the largest."""
    stored = table(card)
    key = str(min((size for size in HEAD_DIMS if size >= head_dim), default=HEAD_DIMS[-1]))
    if key not in stored["head_dim"]:
        raise ValueError(f'the tuning table {TABLES / f"{card}.json"}: head_dim lacks "{key}"')
    return _tuning(stored, key)


def _tuning(stored: dict[str, Any], head_dim: str) -> Tuning:
    entries = schema.as_object(stored["head_dim"][head_dim], f"head_dim.{head_dim}")
    if not entries.keys() & _WARPGROUP_KERNELS:
        hopper = json.loads(_HOPPER.read_bytes())["head_dim"].get(head_dim, {})
        entries = {kernel: hopper[kernel] for kernel in _WARPGROUP_KERNELS & hopper.keys()} | entries
    return schema.entries(Tuning, entries, f"head_dim.{head_dim}")


def _migrated(text: bytes) -> dict[str, Any]:
    def renamed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return schema.without_repeats([(_VERSION_1_NAMES.get(key, key), value) for key, value in pairs])

    try:
        stored = json.loads(text, object_pairs_hook=renamed)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if (version := schema.member(stored, "format_version", "the table")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"format_version is {json.dumps(version)}; this release reads 1 to {FORMAT_VERSION}")
    for head_dim, entries in schema.as_object(
        schema.member(stored, "head_dim", "the table"), "head_dim"
    ).items():
        if version == 1:
            _split_decode(entries, f"head_dim.{head_dim}")
            mma = MmaPrefill(block_q=128, block_kv=64, min_tiles_per_split=8)  # It shrinks to fit any card.
            entries["mma_prefill"] = {"basis": "reasoned", "values": dataclasses.asdict(mma)}
    return stored | {"format_version": FORMAT_VERSION}


def _split_decode(entries: Any, path: str) -> None:
    """Version 1 had one decode kernel, which is now the plain variant. Its table still chooses that one."""
    plain = schema.entries(_Version1, entries, path).decode
    decode = Decode(
        stages=2,
        blocks_per_sm=plain.blocks_per_sm,
        min_tiles_per_split=plain.min_tiles_per_split,
        fused_append=plain.fused_append,
        dependent_launch=False,
        plain=True,
    )
    entries["plain_decode"] = entries["decode"]
    entries["decode"] = {"basis": "reasoned", "values": dataclasses.asdict(decode)}
