"""One case for each row of an attention table from NVIDIA's aiconfigurator."""

import re
from pathlib import Path

from bench._src.readers import table, text
from bench._src.readers.table import Row
from bench._src.shape import LIMITS, MAX_BATCH, MAX_LENGTH, Published, Shape
from bench._src.suites.suite import MAX_SEQUENCES, Suite, named_apart, uniform
from jax_attn._tools import BadInput

COLUMNS = (
    *("framework", "version", "device", "op_name", "batch_size", "isl", "step", "latency"),
    *("num_heads", "num_key_value_heads", "head_dim", "attn_dtype", "kv_cache_dtype"),
)
SUITE_OF = {"generation_attention": "decode-grid", "context_attention": "prefill-grid"}
DTYPES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float16": "float16", "fp16": "float16", "fp8": "fp8"}
FRAMEWORKS = ("vllm", "sglang", "trtllm")
# Two collectors did not do what their tables say.
STEP_IS_THE_KV_LENGTH = ("vllm", "0.12.0")
FLOAT16_WAS_BFLOAT16 = ("sglang", "0.5.5.post3")


def read(*, published: Path) -> Suite:
    rows = list(table.parse(text.read(published), published, COLUMNS).rows())
    name = _choice(rows[0], "op_name", SUITE_OF)
    if sum(row.whole("batch_size", 1, MAX_BATCH) for row in rows) > MAX_SEQUENCES:
        raise BadInput(f"{published}: batch_size adds up to over {MAX_SEQUENCES:,}, the limit; pass a part")
    cases = named_apart([_case(row, name) for row in rows])
    about = f"One case for each row of {published.name}. As in that table, each call appends, then attends."
    return Suite(name, about, cases)


def _case(row: Row, suite: str) -> Shape:
    if _choice(row, "op_name", SUITE_OF) != suite:
        raise row.bad("op_name", "the first row has another; keep decode and prefill in separate tables")
    if row.table.has("beam_width"):
        row.whole("beam_width", 1, 1)
    collector = _collector(row)
    isl, step = row.whole("isl", 1, MAX_LENGTH), row.whole("step", 0, MAX_LENGTH)
    decode = suite == "decode-grid"
    kv_len = isl + step - (decode and collector == STEP_IS_THE_KV_LENGTH)
    dtypes = DTYPES | ({"float16": "bfloat16"} if collector == FLOAT16_WAS_BFLOAT16 else {})
    dtype, kv_dtype = _choice(row, "attn_dtype", dtypes), _choice(row, "kv_cache_dtype", dtypes)
    window = row.whole("window_size", 0, MAX_LENGTH) if row.table.has("window_size") else 0
    source = f"{row.text('framework')} {row.text('version')}"
    try:
        return uniform(
            row.whole("batch_size", 1, MAX_BATCH),
            1 if decode else isl,
            kv_len,
            q_heads=row.whole("num_heads", 1, LIMITS["q_heads"]),
            kv_heads=row.whole("num_key_value_heads", 1, LIMITS["kv_heads"]),
            head_dim=row.whole("head_dim", 1, LIMITS["head_dim"]),
            dtype=dtype,
            kv_dtype=None if kv_dtype == dtype else kv_dtype,
            window_size=(window - 1, 0) if window else (-1, -1),  # The table counts the query's own token.
            append=True,
            published=Published(row.number("latency", fractional=True) * 1e3, row.text("device"), source),
        )
    except ValueError as error:
        raise BadInput(f"{row.place}: {error}") from error


def _collector(row: Row) -> tuple[str, str]:
    """Where a row's meaning depends on these two, a misspelling must not pass for another collector."""
    framework, version = row.text("framework").lower(), row.text("version").lower().removeprefix("v")
    if not re.fullmatch(r"\d+\.\d+\.\d([\w.+-]*\w)?", version, re.ASCII):
        raise row.bad("version", "it must be a version such as 0.12.0, because the KV length depends on it")
    if version in (STEP_IS_THE_KV_LENGTH[1], FLOAT16_WAS_BFLOAT16[1]) and framework not in FRAMEWORKS:
        raise row.bad("framework", f"at version {version} it must be one of {', '.join(FRAMEWORKS)}")
    return framework, version


def _choice(row: Row, column: str, meanings: dict[str, str]) -> str:
    if meaning := meanings.get(row.text(column).lower()):
        return meaning
    raise row.bad(column, f"it must be one of {', '.join(meanings)}")
