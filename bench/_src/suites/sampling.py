"""Orders cases so that however soon a run ends, what it measured spans the suite."""

import itertools
import operator
import random
from collections.abc import Iterable, Sequence

from bench._src.shape import Shape


def spanning(cases: Sequence[Shape]) -> list[Shape]:
    """By size: the smallest, the largest, the median, the quartiles, the octiles and so on."""
    rng = random.Random(0)
    by_size = sorted(rng.sample(cases, len(cases)), key=_size)
    order = sorted({0, len(cases) - 1}) if cases else []
    gaps = [(0, len(cases) - 1)]
    while gaps := [(low, high) for low, high in gaps if high - low > 1]:
        rng.shuffle(gaps)
        order += [(low + high) // 2 for low, high in gaps]
        gaps = [half for low, high in gaps for half in itertools.pairwise((low, (low + high) // 2, high))]
    return [by_size[rank] for rank in order]


def interleave[T](groups: Iterable[Iterable[T]]) -> list[T]:
    """One from each group in turn, so that a deadline does not take a whole group."""
    return [item for turn in itertools.zip_longest(*groups) for item in turn if item is not None]


def spread[T](items: Sequence[T], count: int) -> list[T]:
    """At most `count` items at even intervals, the first and the last among them."""
    count = min(count, len(items))
    return [items[i * (len(items) - 1) // max(1, count - 1)] for i in range(count)]


def _size(case: Shape) -> int:
    return sum(map(operator.mul, case.q_lens, case.kv_lens)) * case.q_heads
