"""What is searched, and on which cases."""

import dataclasses
from collections.abc import Sequence

from bench._src.shape import Shape
from bench._src.suites.suite import MODEL, uniform
from jax_attn._tools import Target, select

type Values = dict[str, int]

WORKLOADS = ("prefill", "decode")
# Each kernel's entry in a table. An MLA kernel reads that of the prefill which it is built on.
ENTRIES = {
    "decode_sm80": "decode",
    "prefill_sm80": "mma_prefill",
    "prefill_sm90": "prefill",
    "mla_sm90": "prefill",
    "prefill_sm100": "tcgen05",
    "mla_sm100": "tcgen05",
}


def moves(kernel: str, card: Target, head_dim: int) -> list[Values]:
    """The kernel's own list of changes. Each is applied to the best entry so far."""
    (found,) = (
        each.tuning_space(card, head_dim) for each in select.KERNELS if select.name_of(each) == kernel
    )
    return [dict(move) for place, move in enumerate(found) if move not in found[:place]]


def cases(workload: str, head_dim: int) -> Sequence[Shape]:
    """One for each way in which the kernel shares out its work, the cheapest first."""

    def ragged(name: str, *lengths: tuple[int, int]) -> Shape:
        q_lens, kv_lens = zip(*lengths, strict=True)
        return Shape(name=name, q_lens=q_lens, kv_lens=kv_lens, **MODEL)

    if decode := workload == "decode":
        skewed = ragged("skewed", (1, 100_000), *((1, 50 + 3 * i) for i in range(200)))
        shapes = [uniform(4, 1, 1024), uniform(1, 1, 32768), skewed, uniform(64, 1, 4096)]
    else:
        mixed = ragged("mixed", *((1, 300 + 97 * i) for i in range(48)), (512, 2048))
        shapes = [uniform(1, 1024, 1024), uniform(2, 32, 16384), mixed, uniform(1, 8192, 8192)]
    return [dataclasses.replace(each, head_dim=head_dim, append=decode) for each in shapes]
