"""The user's own shapes."""

from pathlib import Path

from bench._src.readers import records
from bench._src.shape import Shape
from bench._src.suites.suite import MODEL, Field, Suite, named_apart
from jax_attn._tools import BadInput


def from_flags(
    *, length: tuple[int, ...], queries: tuple[int, ...] = (1,), batch: int | None = None, **model: Field
) -> Suite:
    batch = batch or max(len(length), len(queries))
    for flag, values in ("length", length), ("queries", queries):
        if len(values) not in (1, batch):
            raise ValueError(
                f"--{flag} has {len(values)} entries; give one, or one for each of {batch} sequences"
            )
    q_lens, kv_lens = (values * (batch // len(values)) for values in (queries, length))
    case = Shape(q_lens=q_lens, kv_lens=kv_lens, **MODEL | model)
    return Suite(
        "custom", "The shape that the flags gave. The call attends and does not append.", named_apart([case])
    )


def read(*, cases: Path) -> Suite:
    # A misspelt key would leave its default in force, and so time another case than was meant.
    found = [records.build(Shape, value, place, "forbid") for place, value in records.read(cases)]
    if not found:
        raise BadInput(f"{cases} holds no case; it needs one JSON object a line, as `list` prints")
    return Suite("custom", f"The cases of {cases.name}.", named_apart(found))
