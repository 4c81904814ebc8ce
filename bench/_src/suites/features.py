"""A suite for each kind of call beyond plain serving. Each runs in order, so a sample keeps its pairs."""

import dataclasses
from collections.abc import Sequence

from bench._src.shape import Shape
from bench._src.suites.suite import MLA, MODEL, Field, Suite, uniform

LONG = 16384
DOCUMENTS = (5120, 311, 2900, 1024, 77, 4200, 1850, 902)  # As many tokens as `LONG`.
# Each is a batch and a length. The goal names the first three.
INVARIANT = ((1, 32768), (8, 8192), (64, 4096), (1, 4096), (2, 16384), (4, 8192), (16, 4096), (32, 4096))


def training(**model: Field) -> Suite:
    def case(lengths: Sequence[int], *, backward: bool) -> Shape:
        own = tuple(lengths)
        found = Shape(q_lens=own, kv_lens=own, packed=True, backward=backward, **MODEL | model)
        return dataclasses.replace(found, name=found.outline)

    cases = [case(lengths, backward=each) for lengths in ([LONG], DOCUMENTS) for each in (False, True)]
    cases.append(case([LONG // 10], backward=True))  # For the growth of memory.
    cases += [case([n] * (LONG // n), backward=each) for n in (4096, 1024) for each in (False, True)]
    return _in_order("training", "Packed causal sequences: the forward pass, and the backward alone.", cases)


def invariant_decode(**model: Field) -> Suite:
    cases = [
        uniform(batch, 1, length, append=True, batch_invariant=invariant, **model)
        for batch, length in INVARIANT
        for invariant in (False, True)
    ]
    about = "Append one token, then attend, at batch 1 to 64: without batch_invariant and with it."
    return _in_order("invariant-decode", about, cases)


def sparse() -> Suite:
    deepseek: dict[str, Field] = {"q_heads": 128, "topk": 2048, **MLA}
    minimax: dict[str, Field] = {"q_heads": 64, "kv_heads": 4, "topk": 16, "topk_block_size": 128}
    cases = [
        uniform(128, 1, 8192, **deepseek),
        uniform(1, 2048, 8192, **deepseek),
        uniform(64, 1, 8192, topk=512),
        uniform(64, 1, 8192),
        uniform(1, 4096, 16384, **minimax),
        uniform(32, 1, 32768, **minimax),
        uniform(1, 4096, 8192, topk=512),
    ]
    about = "Top-k in decode and prefill: MLA with 2,048 tokens, and GQA with 512 or with 16 blocks of 128."
    return _in_order("sparse", about, cases)


def eight_bit() -> Suite:
    def decode(**pool: Field) -> Shape:
        return uniform(64, 1, 4096, append=True, **pool)

    def prefill(**pool: Field) -> Shape:
        return uniform(1, LONG, LONG, **pool)

    scaled_fp8: dict[str, Field] = {"kv_dtype": "fp8", "token_scales": True}
    cases = [decode(), decode(kv_dtype="int8"), decode(**scaled_fp8)]
    cases += [prefill(), prefill(kv_dtype="fp8"), prefill(dtype="fp8")]
    cases += [decode(kv_dtype="fp8"), prefill(kv_dtype="int8"), prefill(**scaled_fp8)]
    about = "Decode with its append, and prefill: from int8 and FP8 pools, with FP8 queries, and in bfloat16."
    return _in_order("eight-bit", about, cases)


def wide_heads() -> Suite:
    sizes: dict[str, dict[str, Field]] = {
        "192x128": {"q_heads": 32, "kv_heads": 32, "head_dim": 192, "v_head_dim": 128},
        "512": {"q_heads": 16, "kv_heads": 2, "head_dim": 512},
        "256": {"head_dim": 256},
    }
    cases = [
        dataclasses.replace(case := uniform(1, n, n, **fields), name=f"{case.name}-d{label}")
        for n in (8192, 2048)
        for label, fields in sizes.items()
    ]
    return _in_order(
        "wide-heads", "Causal prefill at head_dim 192 with a V of 128, at 256 and at 512.", cases
    )


def masks() -> Suite:
    prompt, drafts = (1, 8192, 8192), (32, 64, 8192)
    ranges = uniform(*prompt, causal=False, range_block=64)  # Blocks that end within a causal tile.
    cases = [uniform(*prompt), ranges, uniform(*drafts), uniform(*drafts, tree=True)]
    return _in_order("masks", "Key ranges and trees, each beside the causal call on the same tiles.", cases)


def _in_order(name: str, about: str, cases: Sequence[Shape]) -> Suite:
    return Suite(name, about, cases, tuple(case.name for case in cases))
