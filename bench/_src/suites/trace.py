"""A request trace in Azure's or Mooncake's format, replayed as one case for each engine step."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench._src.readers import moments, records, table, text
from bench._src.readers.table import Row
from bench._src.shape import Shape
from bench._src.suites import engine
from bench._src.suites.engine import Request
from bench._src.suites.suite import MAX_SEQUENCES, MODEL, Field, Suite
from jax_attn._tools import BadInput

AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
MOONCAKE = ("timestamp", "input_length", "output_length")
MOONCAKE_BLOCK = 512  # Tokens for each of its hash_ids.
MAX_TOKENS = 2**24
MAX_STEPS = 300_000


def read(*, trace: Path, **model: Field) -> Suite:
    content = text.read(trace)
    if content.lstrip().startswith(("{", "[")):
        requests = list(_from_json(content, trace))
    else:
        found = table.parse(content, trace, AZURE, MOONCAKE)
        rows = list(found.rows())
        if all(map(found.has, AZURE)):
            requests = list(map(_azure, rows, moments.microseconds(rows, "TIMESTAMP")))
        else:
            requests = list(map(_mooncake, rows))
    return replay(requests, trace.name, **model)


def replay(requests: Sequence[Request], origin: str, **model: Field) -> Suite:
    if not requests:
        raise BadInput(f"{origin} holds no request")
    if sum(request.output for request in requests) > MAX_SEQUENCES:
        raise BadInput(f"{origin} generates over {MAX_SEQUENCES:,} tokens, the limit; pass a part of it")
    steps = list(itertools.islice(engine.steps(requests), MAX_STEPS + 1))
    if len(steps) > MAX_STEPS:
        raise BadInput(f"{origin} takes over {MAX_STEPS:,} engine steps, the limit; pass a part of it")
    cases = [
        Shape(name=f"step-{number}", q_lens=q_lens, kv_lens=kv_lens, append=True, **MODEL | model)
        for number, (q_lens, kv_lens) in enumerate(steps, 1)
    ]
    about = (
        f"The {len(requests):,} requests of {origin} through continuous batching with chunked prefill: "
        f"a step every {engine.STEP_US // 1000} ms, of at most {engine.TOKENS_PER_STEP:,} tokens and "
        f"{engine.MAX_RUNNING} sequences."
    )
    return Suite("trace", about, cases)


def _azure(row: Row, arrival_us: int) -> Request:
    prompt, output = row.whole("ContextTokens", 1, MAX_TOKENS), row.whole("GeneratedTokens", 0, MAX_TOKENS)
    return Request(arrival_us, prompt, output)


def _mooncake(row: Row) -> Request:
    prompt, output = row.whole("input_length", 1, MAX_TOKENS), row.whole("output_length", 0, MAX_TOKENS)
    cached = row.whole("prefix_hit_tokens", 0, MAX_TOKENS) if row.table.has("prefix_hit_tokens") else 0
    return Request(round(row.number("timestamp") * 1e3), prompt, output, cached)


@dataclasses.dataclass(frozen=True)
class MooncakeRecord:
    timestamp: float  # Milliseconds.
    input_length: int
    output_length: int
    hash_ids: tuple[int, ...] = ()
    prefix_hit_tokens: int = 0

    def __post_init__(self) -> None:
        for key, least in ("input_length", 1), ("output_length", 0), ("prefix_hit_tokens", 0):
            if not least <= getattr(self, key) <= MAX_TOKENS:
                raise ValueError(f"{key} is {getattr(self, key)}; it must be from {least} to {MAX_TOKENS:,}")


def _from_json(content: str, path: Path) -> Iterator[Request]:
    """The prefix cache is taken to keep every block that an earlier request had."""
    found = [records.build(MooncakeRecord, value, place) for place, value in records.parse(content, path)]
    seen: set[int] = set()
    for record in sorted(found, key=lambda record: record.timestamp):
        hits = len(list(itertools.takewhile(seen.__contains__, record.hash_ids)))
        seen.update(record.hash_ids)
        cached = record.prefix_hit_tokens or hits * MOONCAKE_BLOCK
        yield Request(round(record.timestamp * 1e3), record.input_length, record.output_length, cached)
