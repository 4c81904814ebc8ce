"""Cases for the options: each alone, then seeded combinations. docs/parity.md lists them."""

import dataclasses
import math
import random
from collections.abc import Iterator
from typing import Any

from parity._src.calls import Arguments
from parity._src.cases import edits
from parity._src.cases.case import Case
from parity._src.cases.workloads import Size
from torch_ref.pool import LAYOUTS
from torch_ref.reference import MAX_Q_OFFSET

GARBAGE = (edits.fill_unseen_slots(math.nan), edits.fill_unseen_table_entries(-1))
COMBINATIONS, MASK_COMBINATIONS = 12, 8
HEAD_DIMS = (32, 80, 96, 192, 256)
ODD_HEAD_DIMS = (8, 72, 112, 160, 512)
MLA: Arguments = {"head_dim": 576, "v_head_dim": 512, "latent": True, "kv_heads": 1, "scale": 192**-0.5}
PAGE_SIZES = (1, 8, 12, 48, 1000)

ALONE: dict[str, Arguments] = {
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi": "heads"},
    "alibi-by-sequence": {"alibi": "batch", "causal": False},
    "sinks": {"sinks": True, "edits": (*GARBAGE, edits.overwrite("sinks", 1, -math.inf))},
    "sinks-window-splits": {"sinks": True, "window_size": (100, 0), "num_splits": 3},
    "fp8-e4m3fn": {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads"},
    "fp8-e5m2": {"kv_dtype": "float8_e5m2", "kv_scales": "scalar", "dtype": "float16"},
    "fp8-unscaled": {"kv_dtype": "float8_e4m3fn"},
    "fp8-saturating": {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads", "edits": (edits.loud_new_values,)},
    "kv-scales": {"kv_scales": "heads"},
    **{f"layout-{layout}": {"layout": layout} for layout in LAYOUTS[1:]},
    "layer": {"layers": 3, "layer": 1},
    "layer-out-of-range": {"layers": 2, "edits": (edits.overwrite("layer", (), 2),)},
    "page-starts": {"flat_table": True},
    "page-start-negative": {"flat_table": True, "edits": (edits.overwrite("page_starts", 2, -1),)},
    "pages-past-flat-table": {"flat_table": True, "edits": (edits.overwrite("kv_lens", 0, 200),)},
    "q-offsets": {"q_offsets": (70, 4, -3), "window_size": (40, 0)},
    "q-offsets-outside": {"q_offsets": (MAX_Q_OFFSET, 0, -MAX_Q_OFFSET)},
    "q-offset-too-far": {"q_offsets": (500, 0, MAX_Q_OFFSET + 1)},
    "out-float32": {"out_dtype": "float32"},
    "out-float16": {"out_dtype": "float16"},
    "traced-scale": {"scale": 0.2, "traced_scale": True},
    "batch-invariant": {"batch_invariant": True},
    "traced-window": {"window_size": (40, 3), "traced_window": True, "causal": False, "page_size": 16},
    "traced-window-negative": {"traced_window": True, "edits": (edits.overwrite("window_size", 0, -2),)},
    "chunk": {"attention_chunk": 35, "page_size": 16},
    "key-range-blocks": {"key_range": "blocks", "causal": False},
    "key-range-scattered": {"key_range": "scattered", "page_size": 8},
    "tree": {"tree_columns": 21},
    "tree-window-alibi": {"tree_columns": 40, "window_size": (3, 0), "alibi": "heads", "page_size": 8},
    "tree-too-narrow": {"tree_columns": 9, "edits": ()},
    "narrow-v": {"head_dim": 192, "v_head_dim": 128},
    "latent-16-heads": MLA | {"q_heads": 16},
    "latent-128-heads": MLA | {"q_heads": 128},
    "latent-fp8": MLA | {"q_heads": 16, "kv_dtype": "float8_e4m3fn", "kv_scales": "scalar"},
    **{f"head-dim-{head_dim}": {"head_dim": head_dim} for head_dim in HEAD_DIMS + ODD_HEAD_DIMS},
    **{f"page-size-{page_size}": {"page_size": page_size} for page_size in PAGE_SIZES},
}


def cases(size: Size) -> tuple[Case, ...]:
    every = (
        *_alone(),
        *map(mask_combination, range(MASK_COMBINATIONS)),
        *map(_combination, range(COMBINATIONS)),
    )
    if size != "interpreter":
        return every
    return tuple(
        dataclasses.replace(
            case, q_heads=4, kv_heads=2, scaled=f"4/2 heads for {case.q_heads}/{case.kv_heads}"
        )
        for case in every
    )


def with_random_options(case: Case, rng: random.Random) -> Case:
    """Turns each option on about half the time."""

    def maybe[T](*values: T) -> T | None:
        return rng.choice(values) if rng.random() < 0.5 else None

    layers, scale = maybe(1, 3), maybe(0.05, -0.1)
    offsets = tuple(
        rng.randint(-n - 2, kv + 20) for n, kv in zip(case.query_counts, case.kv_lens, strict=True)
    )
    return dataclasses.replace(
        case,
        scale=scale or case.scale,
        traced_scale=scale is not None,
        softcap=maybe(2.0, 30.0),
        alibi=maybe("heads", "batch"),
        sinks=bool(maybe(True)),
        kv_dtype=maybe("float8_e4m3fn", "float8_e5m2"),
        kv_scales=maybe("scalar", "heads"),
        layers=layers,
        layer=rng.randrange(layers or 1),
        layout=rng.choice(LAYOUTS),
        flat_table=bool(maybe(True)),
        q_offsets=maybe(offsets),
        out_dtype=maybe("float32", "bfloat16", "float16"),
        batch_invariant=bool(maybe(True)),
    )


def mask_combination(number: int) -> Case:
    """Decode, speculative decode or prefill, with random masks and widths among the other options."""
    rng = random.Random(f"masks {number}")
    q_lens = ((21, 2, 9), (7, 0, 4), None, (37, 3, 40))[number % 4]
    head_dim, v_head_dim = rng.choice(((64, None), (72, None), (96, 64), (48, 80), (80, 64), (192, 128)))
    case = Case(
        name=f"options/masks-{number:02}",
        kv_lens=(150, 0, 37),
        q_lens=q_lens,
        q_heads=6,
        kv_heads=2,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        latent=v_head_dim == 64,
        page_size=rng.choice((1, 8, 16, 48)),
        causal=rng.random() < 0.6,
        window_size=rng.choice(((-1, -1), (60, 5), (4, -1))),
        traced_window=rng.random() < 0.5,
        attention_chunk=rng.choice((None, None, 7, 64)),
        key_range=rng.choice((None, None, "blocks", "scattered")),
        tree_columns=rng.choice((None, max(q_lens or (1,)) + rng.randrange(3))),
        num_splits=rng.choice((None, 2)),
        append=True,
        padded_rows=rng.randrange(3) if q_lens else 0,
        edits=GARBAGE,
        seed=number,
    )
    case = with_random_options(case, rng)
    return dataclasses.replace(case, layout="NHD") if v_head_dim and case.layout == "NH2D" else case


def _alone() -> Iterator[Case]:
    for name, fields in ALONE.items():
        yield _case(f"{name}-decode", decode=True, **fields)
        yield _case(f"{name}-prefill", decode=False, **fields)


def _combination(number: int) -> Case:
    rng = random.Random(f"options {number}")
    case = _case(
        f"combination-{number:02}",
        decode=number % 2 == 0,
        head_dim=rng.choice((64, 128, *HEAD_DIMS)),
        page_size=rng.choice((16, 64, *PAGE_SIZES)),
        dtype=rng.choice(("bfloat16", "float16")),
        causal=rng.random() < 0.7,
        window_size=rng.choice(((-1, -1), (60, 5))),
        num_splits=rng.choice((None, 2)),
    )
    return with_random_options(case, rng)


def _case(name: str, *, decode: bool, **fields: Any) -> Case:
    q_lens = None if decode else (21, 2, 9)
    fields = {"edits": GARBAGE} | fields
    return Case(name=f"options/{name}", kv_lens=(150, 0, 37), q_lens=q_lens, append=True, **fields)
