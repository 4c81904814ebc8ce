"""A few cases that between them put each option, head size and class of page on each card and kernel."""

import dataclasses
import functools
import itertools
import random

from jax_attn._tools import LAYOUTS
from parity._src.cases import options
from parity._src.cases.case import Case

# The cards of a group differ only in their tables' numbers and in how they convert FP8, so they take turns.
# But a B200's turn at prefill goes to its own kernel.
GPUS = {"H100": ("H100",), "A100": ("A100", "B200"), "L40S": ("L40S", "A10", "RTX5090")}
SIZES = {"head_dim": (64, 128, *options.HEAD_DIMS), "page_size": (16, 64, *options.PAGE_SIZES)}
OPTIONS = {
    "dtype": ("bfloat16", "float16"),
    "causal": (True, False),
    "window_size": ((-1, -1), (60, 5)),
    "traced_scale": (False, True),
    "softcap": (None, 1.5),
    "alibi": (None, "heads", "batch"),
    "sinks": (False, True),
    "kv_dtype": (None, "float8_e4m3fn", "float8_e5m2"),
    "kv_scales": (None, "scalar", "heads"),
    "layers": (None, 3),
    "layout": tuple(LAYOUTS),
    "flat_table": (False, True),
    "q_offsets": (None, (70, 4, -3)),
    "out_dtype": (None, "float32", "float16"),
    "num_splits": (None, 3),
    "append": (False, True),
}
KERNELS = {"decode": (None, (3, 1, 4)), "prefill": ((21, 2, 9),)}  # the values of q_lens that reach each


def in_turn(group, number):
    return GPUS[group][number % len(GPUS[group])]


def _covers(gpu, kernel, values):
    """Each value on each card, and on some card each pair of options' values."""
    alone = {(gpu, kernel, item) for item in values.items()}
    return alone | {(kernel, pair) for pair in itertools.combinations(list(values.items())[len(SIZES) :], 2)}


@functools.cache
def cases():
    """The group of cards, the kernel and the case, chosen greedily from seeded random ones."""
    base = Case(name="", kv_lens=(150, 0, 37), q_heads=10, kv_heads=2, edits=options.GARBAGE)
    rng, chosen = random.Random(0), []
    for kernel, q_lens in KERNELS.items():
        factors, candidates = SIZES | OPTIONS | {"q_lens": q_lens}, []
        for gpu in [*GPUS] * 200:
            values = {name: rng.choice(each) for name, each in factors.items()}
            case = dataclasses.replace(base, **values, layer=1 if values["layers"] else 0)
            candidates.append((gpu, case, _covers(gpu, kernel, values)))
        wanted = set().union(*(covered for *_, covered in candidates))
        while wanted:
            # A size has the most values, so it decides how many cases are needed.
            sizes = {each for each in wanted if len(each) == 3 and each[2][0] in SIZES}
            gpu, case, covered = max(candidates, key=lambda x: (len(x[2] & sizes), len(x[2] & wanted)))
            wanted -= covered
            name = f"{kernel}-head-dim-{case.head_dim}-page-size-{case.page_size}"
            chosen.append((gpu, kernel, dataclasses.replace(case, name=name, seed=len(chosen))))
    return chosen
