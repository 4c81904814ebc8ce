"""Holds the gate's samples to the support table in docs/kernels.md."""

import re

import pytest

from tests.gate.environments import ROOT
from tests.gate.samples import MMA_CARDS, ON_HOPPER, ON_MMA_CARDS

SERVED = re.findall(r"(?m)^\| (.+?) \| (?:yes|converted) \|$", (ROOT / "docs/kernels.md").read_text())


def each(name, *values):
    return [{name: value} for value in values]


# What some sample must have. An option that is an array is among `features` by its name.
NEEDS = {
    "bfloat16 or float16 queries": each("dtype", "bfloat16", "float16"),
    "FP8 pool, e4m3fn or e5m2": [
        *each("cache_dtype", "float8_e4m3fn", "float8_e5m2"),
        *({"head_dim": size, "fp8": True} for size in (192, 256)),
    ],
    "FP8 queries, `q_scale`": [{"dtype": "float8_e4m3fn", "q_scale": True}],
    "`topk_indices`, `topk_block_size`": each("topk_indices", True),
    "`Quantized` pool, with a scale for each head or each multiple of 16 channels": each("scaled", True),
    "Packed K and V": each("packed", True),
    "head_dim 32, 64, 80, 96, 128, 192 or 256": each("head_dim", 32, 64, 80, 96, 128, 192, 256),
    "Any other multiple of 8 up to 512": each("head_dim", 72),
    "V of another width than K, such as 192/128": each("own_v_width", True),
    "`v_head_dim` up to 512, of up to 576 channels": [{"head_dim": 576, "v_head_dim": 512, "latent": True}],
    "`attention_chunk`, a traced `window_size`": [{"chunked": True}, {"traced_window": True}],
    "`key_range`, `tree_mask`": [{"key_range": True}, {"tree_mask": True}],
    "Up to 128 query heads a KV head": each("wide_group", True),
    "Page size a multiple of 8": each("odd_pages", False),
    "Any other page size, 1 included": [
        *each("page_size", 1, 12),
        *({"head_dim": size, "odd_pages": True} for size in (192, 256)),
    ],
    "`softcap` up to 1,000": each("capped", True),
    "`causal`, `window_size`, `alibi_slopes`, `sinks`": [
        *each("causal", True, False),
        *({name: True} for name in ("windowed", "alibi_slopes", "sinks")),
    ],
    "`k_scale`, `v_scale`, a traced `scale`": [{name: True} for name in ("k_scale", "v_scale", "scale")],
    "Every `layout`, `layer`, `page_starts`, `q_offsets`": [
        *each("layout", "NHD", "HND", "HPND", "NH2D"),
        *({name: True} for name in ("layer", "page_starts", "q_offsets")),
    ],
    "`out_dtype`, `num_splits`, `batch_invariant`, `share_prefixes`": [
        {"out_dtype": "float32"},
        {"num_splits": 2},
    ],
}


def features(call):
    derived = {
        "wide_group": call.q_heads // call.kv_heads > 64,
        "odd_pages": call.page_size % 8 != 0,
        "fp8": call.cache_dtype is not None,
        "own_v_width": call.v_head_dim is not None and not call.latent,
        "scaled": call.scale_groups is not None,
        "chunked": call.attention_chunk is not None,
        "traced_window": "window_size" in call.traced,
        "capped": call.softcap is not None,
        "windowed": call.window_size[0] >= 0,
    }
    return vars(call) | derived | dict.fromkeys(call.arrays, True)


def test_every_row_that_a_kernel_serves_is_listed():
    assert set(SERVED) == NEEDS.keys()


@pytest.mark.parametrize("kernel", ["prefill", "decode"])
@pytest.mark.parametrize("cards", [("H100",), *MMA_CARDS], ids="+".join)
def test_every_row_has_samples(cards, kernel):
    samples = [
        features(call).items()
        for call in ON_HOPPER + ON_MMA_CARDS
        if call.gpu in cards and (kernel == "prefill") == call.is_prefill
    ]
    applies = {
        "FP8 queries, `q_scale`": (cards, kernel) == (("H100",), "prefill"),  # The rest get them widened.
        "`topk_indices`, `topk_block_size`": kernel == "decode",
        "Packed K and V": kernel == "prefill",
    }
    needs = [need for row in SERVED if applies.get(row, True) for need in NEEDS[row]]
    needs += [{"batch_invariant": True}] * (kernel == "prefill")
    missing = [need for need in needs if not any(need.items() <= sample for sample in samples)]
    assert not missing, str(missing)
