"""What is searched, and on which cases."""

import dataclasses
from collections.abc import Sequence

from bench._src.shape import Shape
from bench._src.suites.suite import MODEL, uniform

type Values = dict[str, int]

CLUSTERS = (1, 8, 4)  # CUDA promises no cluster of more than 8.
BLOCK_KV, MMA_BLOCK_KV, MMA_BLOCK_Q = range(16, 257, 16), range(16, 129, 16), (64, 128)
LEAST_STAGES = 2


def kernels(decode: Values, *, hopper: bool) -> list[str]:
    """The entries that such a card reads. The plain decode kernel's matters only where the table chose it."""
    return (
        ["prefill", "decode", *["plain_decode"] * decode.get("plain", False)]
        if hopper
        else ["mma_prefill", "decode"]
    )


def moves(entry: Values, *, hopper: bool) -> list[Values]:
    """Changes around a table's entry, so that they suit its card and its head size.

    Each is applied to the best entry so far. The variants come first, so that a short budget judges them.
    """
    tiles = entry["min_tiles_per_split"]
    switches = [
        field for field, value in entry.items() if isinstance(value, bool) and (hopper or field != "plain")
    ]
    variants: list[Values] = [{field: on} for field in switches for on in (False, True)]
    found = [
        *variants,
        *({"cluster": size} for size in CLUSTERS if hopper and "cluster" in entry),
        *(_pipelines(entry) if "stages" in entry else _mma_tiles(entry)),
        *({"min_tiles_per_split": count} for count in (tiles, max(1, tiles // 2), 2 * tiles)),
    ]
    return [move for place, move in enumerate(found) if move not in found[:place]]


def _pipelines(entry: Values) -> list[Values]:
    """These fields share an SM's shared memory, so they move together. Most keep the entry's bytes."""
    keys, stages, blocks = entry.get("block_kv", 0), entry["stages"], entry.get("blocks_per_sm", 1)
    choices = [(keys, stages + more, blocks) for more in (0, 1, -1)]
    if keys:
        choices += [(keys // 2, 2 * stages - fewer, blocks) for fewer in (0, 1)]
        choices += [(2 * keys, stages // 2, blocks), (2 * keys, stages, blocks // 2)]
    if "blocks_per_sm" in entry:
        choices += [(keys, 2 * stages - fewer, blocks // 2) for fewer in (0, 1)]
        choices.append((keys, stages // 2, 2 * blocks))
    fields = "block_kv", "stages", "blocks_per_sm"
    return [
        {field: value for field, value in zip(fields, choice, strict=True) if field in entry}
        for choice in choices
        if choice[1] >= LEAST_STAGES and choice[2] >= 1 and (not keys or choice[0] in BLOCK_KV)
    ]


def _mma_tiles(entry: Values) -> list[Values]:
    """The kernel shrinks a tile that its registers or shared memory cannot hold."""
    keys = [
        size
        for size in (entry["block_kv"], entry["block_kv"] // 2, 2 * entry["block_kv"])
        if size in MMA_BLOCK_KV
    ]
    return [{"block_q": rows, "block_kv": size} for size in keys for rows in MMA_BLOCK_Q]


def cases(kernel: str, head_dim: int) -> Sequence[Shape]:
    """One for each way in which the kernel shares out its work, the cheapest first."""

    def ragged(name: str, *lengths: tuple[int, int]) -> Shape:
        q_lens, kv_lens = zip(*lengths, strict=True)
        return Shape(name=name, q_lens=q_lens, kv_lens=kv_lens, **MODEL)

    if decode := kernel.endswith("decode"):
        skewed = ragged("skewed", (1, 100_000), *((1, 50 + 3 * i) for i in range(200)))
        shapes = [uniform(4, 1, 1024), uniform(1, 1, 32768), skewed, uniform(64, 1, 4096)]
    else:
        mixed = ragged("mixed", *((1, 300 + 97 * i) for i in range(48)), (512, 2048))
        shapes = [uniform(1, 1024, 1024), uniform(2, 4, 16384), mixed, uniform(1, 8192, 8192)]
    return [dataclasses.replace(each, head_dim=head_dim, append=decode) for each in shapes]
