"""What is searched, and on which cases."""

import dataclasses
from collections.abc import Sequence

from bench._src.shape import Shape
from bench._src.suites.suite import MODEL, uniform

type Values = dict[str, int]


def _each(field: str, *values: int) -> list[Values]:
    return [{field: value} for value in values]


def _pipelines(*choices: tuple[int, ...]) -> list[Values]:
    """These fields share an SM's shared memory, so they move together."""
    return [dict(zip(("block_kv", "stages", "blocks_per_sm"), each, strict=False)) for each in choices]


# Each is applied to the best entry so far. The variants come first, so that a short budget judges them.
MOVES = {
    "prefill": [
        *_each("overlap", False, True),
        *_each("ping_pong", False, True),
        *_each("narrow", False, True),
        *_pipelines((128, 2), (64, 4), (64, 3)),
        *_each("min_tiles_per_split", 4, 2, 8),
    ],
    "decode": [
        *_each("fused_append", False, True),
        *_each("cluster", 1, 8, 4),  # CUDA promises no cluster of more than 8.
        *_pipelines((64, 2, 2), (64, 4, 1), (64, 3, 1), (128, 2, 1)),
        *_each("min_tiles_per_split", 4, 2, 8),
    ],
}


def cases(kernel: str, head_dim: int) -> Sequence[Shape]:
    """One for each way in which the kernel shares out its work, the cheapest first."""

    def ragged(name: str, *lengths: tuple[int, int]) -> Shape:
        q_lens, kv_lens = zip(*lengths, strict=True)
        return Shape(name=name, q_lens=q_lens, kv_lens=kv_lens, **MODEL)

    if kernel == "decode":
        skewed = ragged("skewed", (1, 100_000), *((1, 50 + 3 * i) for i in range(200)))
        shapes = [uniform(4, 1, 1024), uniform(1, 1, 32768), skewed, uniform(64, 1, 4096)]
    else:
        mixed = ragged("mixed", *((1, 300 + 97 * i) for i in range(48)), (512, 2048))
        shapes = [uniform(1, 1024, 1024), uniform(2, 4, 16384), mixed, uniform(1, 8192, 8192)]
    return [dataclasses.replace(each, head_dim=head_dim, append=kernel == "decode") for each in shapes]
