"""Cases for top-k, for 8-bit formats and for training. docs/parity.md lists them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from parity._src.calls import Arguments
from parity._src.cases import edits
from parity._src.cases.case import Case, Inputs
from parity._src.cases.options import GARBAGE, MLA
from parity._src.cases.workloads import Size

E4M3 = "float8_e4m3fn"
INT8: Arguments = {"kv_dtype": "int8", "scale_groups": 1}
DEEPSEEK: Arguments = MLA | {"q_heads": 16, "packed_latent": True}
LONG: Arguments = {"kv_lens": (8192, 3000, 700)}
FORKS: Arguments = {"kv_lens": (300, 140, 260), "edits": (edits.shared_prefix(2), *GARBAGE)}


def _bad_selected_page(_: Case, inputs: Inputs) -> Inputs:
    inputs.page_table[0, 1] = len(inputs.k_cache)
    return inputs


TOPK: dict[str, Arguments] = {
    "keys": {"topk": 40},
    "by-head": {"topk": 17, "topk_heads": True, "page_size": 1},
    "blocks": {"topk": 4, "topk_block_size": 24, "topk_heads": True, "page_size": 16},
    "more-than-there-are": {"topk": 384, "sinks": True},
    "window-softcap-alibi": {"topk": 64, "window_size": (90, 0), "softcap": 1.5, "alibi": "heads"},
    "tree": {"topk": 64, "tree_columns": 70, "layout": "HND", "flat_table": True},
    "bad-page": {"topk": 3, "topk_heads": True, "edits": (_bad_selected_page,)},
    "int8": {"topk": 40} | INT8,
    "latent": {"topk": 128, "q_heads": 64} | MLA,
    "deepseek": {"topk": 128} | DEEPSEEK,
}
SCALED: dict[str, Arguments] = {
    "int8": INT8,
    "int8-groups": INT8 | {"scale_groups": 4, "dtype": "float16", "layout": "NH2D", "layers": 2, "layer": 1},
    "e4m3": {"kv_dtype": E4M3, "scale_groups": 1, "window_size": (90, 0), "layout": "HPND", "page_size": 8},
    "e5m2-and-fixed-scales": {"kv_dtype": "float8_e5m2", "scale_groups": 2, "kv_scales": "heads"},
    "infinite-value": INT8 | {"edits": (*GARBAGE, edits.loud_new_values)},
    "deepseek": DEEPSEEK,
    "fp8-queries": {"dtype": E4M3, "kv_scales": "heads"},
    "fp8-queries-unscaled": {"dtype": E4M3, "window_size": (90, 0), "sinks": True, "out_dtype": "float32"},
}
PACKED: dict[str, Arguments] = {
    "packed": {"q_lens": (300, 0, 37)},
    "packed-chunks": {"padded_rows": 5, "window_size": (90, 0), "sinks": True},
    "packed-narrow-v": {"head_dim": 192, "v_head_dim": 128, "causal": False},
}
GRADIENTS: dict[str, Arguments] = {
    "packed-from-the-output": {"packed": True, "q_lens": (300, 0, 37), "gradients": "out"},
    "packed-softcap-alibi": {"packed": True, "softcap": 1.5, "alibi": "batch", "dtype": "float16"},
    "packed-ranges": {"packed": True, "key_range": "blocks", "causal": False, "head_dim": 256},
    "forks": FORKS | {"padded_rows": 3},
    "forks-decode": FORKS | {"q_lens": None, "sinks": True, "layout": "NH2D", "layers": 2},
    "chunk-pages-of-1": {"attention_chunk": 35, "page_size": 1, "head_dim": 64, "out_dtype": "float32"},
    "large-scores": {"edits": (edits.times_q(8),)},
    "tree": {"tree_columns": 70, "kv_scales": "heads"},
    "topk": {"topk": 17, "topk_heads": True},
    "latent": MLA | {"q_heads": 16},
    "int8": INT8,
}


def topk(size: Size) -> tuple[Case, ...]:
    long = {
        "512-of-8192": LONG | {"topk": 512},
        "deepseek-2048": LONG | DEEPSEEK | {"topk": 2048, "q_heads": 128},
    }
    return _sized(size, *_decode_and_prefill("topk", TOPK | (long if size == "full" else {})))


def scaled(size: Size) -> tuple[Case, ...]:
    long = {"int8-long": LONG | INT8, "fp8-queries-long": LONG | SCALED["fp8-queries"]}
    loop = _case("scaled/int8-steps", q_lens=None, kv_lens=(70, 9), append=True, steps=9, edits=(), **INT8)
    return _sized(size, *_decode_and_prefill("scaled", SCALED | (long if size == "full" else {})), loop)


def training(size: Size) -> tuple[Case, ...]:
    """In `steps`, a prompt grows by a chunk at a time, and each chunk's gradients are judged."""
    long = {"packed-long": {"packed": True, "kv_lens": (4096, 1500), "q_lens": (4096, 1500)}}
    steps = {"steps": {"kv_lens": (150, 70), "q_lens": (40, 9), "append": True, "steps": 3, "edits": ()}}
    packed = {name: fields | {"packed": True} for name, fields in PACKED.items()}
    every: dict[str, Arguments] = packed | GRADIENTS | steps | (long if size == "full" else {})
    cases = (_case(f"training/{name}", **{"gradients": True} | fields) for name, fields in every.items())
    return _sized(size, *cases)


def _decode_and_prefill(suite: str, table: Mapping[str, Arguments]) -> Iterator[Case]:
    for name, fields in table.items():
        yield _case(f"{suite}/{name}-decode", append=True, q_lens=None, **fields)
        yield _case(f"{suite}/{name}-prefill", append=True, **fields)


def _case(name: str, **fields: Any) -> Case:
    usual: Arguments = {"kv_lens": (300, 0, 37), "q_lens": (70, 2, 9), "spare_pages": 2, "edits": GARBAGE}
    return Case(name=name, **usual | fields)


def _sized(size: Size, *cases: Case) -> tuple[Case, ...]:
    if size == "full":
        return cases
    return tuple(
        dataclasses.replace(
            case,
            q_heads=4,
            kv_heads=(kv_heads := min(2, case.kv_heads)),
            scaled=f"4/{kv_heads} heads for {case.q_heads}/{case.kv_heads}",
        )
        for case in cases
    )
