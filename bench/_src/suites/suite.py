"""What every suite has, and the model that most take from flags."""

import collections
import dataclasses
import functools
import hashlib
import pickle
from collections.abc import Sequence
from typing import Any

from bench._src.results import Coverage
from bench._src.shape import Shape
from bench._src.suites import sampling, sizing

type Field = Any  # The value of one of `Shape`'s fields, passed on by its name.

MAX_SEQUENCES = 20_000_000  # Over all of a suite's cases.
MODEL: dict[str, Field] = {"q_heads": 32, "kv_heads": 8}  # Llama 3 8B's, with the defaults of `Shape`.
MLA: dict[str, Field] = {"kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True}  # DeepSeek's.


@dataclasses.dataclass(frozen=True)
class Suite:
    name: str
    about: str
    cases: Sequence[Shape]  # No two share a name.
    landmarks: tuple[str, ...] = ()  # Cases with well-known timings, which a sample takes first, in order.
    interpret: bool = False  # It is for the Pallas interpreter alone.

    def in_order(self, memory: int) -> list[Shape]:
        """The cases that can run, in the order to run them."""
        able = sampling.spanning([case for case in self.cases if not sizing.obstacle(case, memory)])
        names = self.landmarks
        return sorted(able, key=lambda case: names.index(case.name) if case.name in names else len(names))

    def coverage(self, memory: int) -> Coverage:
        """As it is before anything has been measured."""
        skipped = collections.Counter(filter(None, (sizing.obstacle(case, memory) for case in self.cases)))
        digest = hashlib.sha256(pickle.dumps(list(self.cases))).hexdigest()
        left_out = len(self.cases) - skipped.total()
        return Coverage(self.name, self.about, len(self.cases), left_out, dict(skipped), digest)


def uniform(batch: int, q_len: int, kv_len: int, **fields: Field) -> Shape:
    """A case whose sequences are all alike, named after its sizes unless it is given a name."""
    case = Shape(q_lens=_repeat(q_len, batch), kv_lens=_repeat(kv_len, batch), **MODEL | fields)
    return case if case.name else dataclasses.replace(case, name=case.outline)


def named_apart(cases: Sequence[Shape]) -> list[Shape]:
    """The cases, with a number after each name that is taken already."""
    by_name: dict[str, Shape] = {}
    repeats: collections.Counter[str] = collections.Counter()
    for case in cases:
        name = stem = case.name or case.outline
        while name in by_name:
            repeats[stem] += 1
            name = f"{stem} ({repeats[stem] + 1})"
        by_name[name] = case if name == case.name else dataclasses.replace(case, name=name)
    return list(by_name.values())


@functools.lru_cache(maxsize=4096)
def _repeat(length: int, batch: int) -> tuple[int, ...]:
    return (length,) * batch
