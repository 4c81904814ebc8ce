"""Holds the support table in docs/interface.md to what dispatch and the kernels do."""

import dataclasses
import inspect
import pathlib
import re

import jax
import pytest

import jax_attn
from jax_attn._src import dispatch
from jax_attn._src.core.kv_format import is_quantised
from parity._src import runner
from parity._src.cases import options
from tests.jax_attn.calls import DECODE, PREFILL

PAGE = (pathlib.Path(__file__).parents[2] / "docs/interface.md").read_text()
TABLE = {
    row: tuple(cells.split(" | "))
    for row, cells in re.findall(r"(?m)^\| (.+?) \| ((?:yes|no) \| .+) \|$", PAGE)
}


def each(field, *values):
    return [{field: value} for value in values]


EXAMPLES = {
    "bfloat16 or float16 queries": each("dtype", "bfloat16", "float16"),
    "float32 queries": each("dtype", "float32"),
    "FP8 pool, e4m3fn or e5m2": [
        *each("kv_dtype", "float8_e4m3fn", "float8_e5m2"),
        *({"head_dim": size, "kv_dtype": "float8_e4m3fn"} for size in (192, 256)),
    ],
    "head_dim 32, 64, 80, 96, 128, 192 or 256": each("head_dim", 32, 64, 80, 96, 128, 192, 256),
    "Any other multiple of 8 up to 512": each("head_dim", 8, 112, 512),
    "V of another width than K, such as 192/128": [{"head_dim": 192, "v_head_dim": 128}, {"v_head_dim": 96}],
    "`v_head_dim` up to 512, of up to 576 channels": [options.MLA | {"q_heads": 128}],
    "Any other head_dim": [*each("head_dim", 59, 520), {"v_head_dim": 12}, options.MLA | {"head_dim": 584}],
    "`attention_chunk`, a traced `window_size`": [{"attention_chunk": 9, "traced_window": True}],
    "`key_range`, `tree_mask`": [{"key_range": "blocks", "tree_columns": 20}],
    "Up to 128 query heads a KV head": each("q_heads", 2, 256),
    "More query heads a KV head": each("q_heads", 258),
    "Page size a multiple of 8": each("page_size", 8, 48, 1000),
    "Any other page size, 1 included": [
        *each("page_size", 1, 12, 100),
        *({"head_dim": size, "page_size": 12} for size in (32, 80, 96, 192, 256)),
    ],
    "`softcap` up to 1,000": each("softcap", 1.0, 1000.0),
    "A larger `softcap`": each("softcap", 1001.0),
    "`causal`, `window_size`, `alibi_slopes`, `sinks`": [
        {"causal": False, "window_size": (3, 1), "alibi": "batch", "sinks": True}
    ],
    "`k_scale`, `v_scale`, a traced `scale`": [{"kv_scales": "heads", "scale": 0.1, "traced_scale": True}],
    "Every `layout`, `layer`, `page_starts`, `q_offsets`": [
        *each("layout", "HND", "HPND", "NH2D"),
        {"layers": 2, "flat_table": True, "kv_lens": (70, 33), "q_offsets": (0, 99)},
    ],
    "`out_dtype`, `num_splits`, `batch_invariant`, `share_prefixes`": [
        {"out_dtype": "float32", "num_splits": 2, "batch_invariant": True}
    ],
}


class Dispatched(Exception):
    """Ends a call once its route is known. tests/parity checks the values."""


def route(case, implementation):
    try:
        assert runner.run_case(case, implementation).status == "unsupported"
    except Dispatched as dispatched:
        return dispatched.args[0]
    return "no"


def test_every_row_has_examples_and_every_option_a_row():
    assert TABLE.keys() == EXAMPLES.keys()
    parameters = inspect.signature(jax_attn.paged_attention).parameters.values()
    options = (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    unlisted = {name for name in options if f"`{name}`" not in " ".join(TABLE)}
    assert unlisted == {"return_lse", "implementation"}


@pytest.mark.parametrize("row", EXAMPLES)
def test_the_row_is_true(row, monkeypatch):
    def stop(call, *, target, check):
        raise Dispatched("converted" if target and is_quantised(call.cache.dtype) else "yes")

    monkeypatch.setattr(dispatch, "_attend", stop)
    jax.clear_caches()  # A call that another test traced would not be dispatched again.

    def cell(fields, implementation):
        decode, prefill = (
            route(dataclasses.replace(case, **fields), implementation) for case in (DECODE, PREFILL)
        )
        return decode if decode == prefill else "prefill differs"

    columns = (
        "xla",
        *(jax_attn.Pallas(gpu=card) for card in ("H100", "A100", "A10", "L40S", "B200", "RTX5090")),
    )
    for fields in EXAMPLES[row]:
        assert tuple(cell(fields, column) for column in columns) == TABLE[row], fields
