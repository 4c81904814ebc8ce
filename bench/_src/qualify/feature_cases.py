"""Small cases for the kernels and features beyond plain prefill and decode, the most telling first."""

import dataclasses
from typing import Any

from parity._tools import Case

FP8 = "float8_e4m3fn"
_LATENT: dict[str, Any] = {"q_heads": 128, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True}
# Ragged, and long enough for the KV pipeline to reuse its buffers.
_PREFILL = Case(name="prefill", q_lens=(3, 145, 1), kv_lens=(3, 900, 70), q_heads=10, kv_heads=2)
_DECODE = Case(name="decode", kv_lens=(3, 2500, 70), q_heads=10, kv_heads=2, append=True)
_PACKED = dataclasses.replace(_PREFILL, name="packed", q_lens=(3, 700, 70), kv_lens=(3, 700, 70), packed=True)
_BACKWARD = dataclasses.replace(_PACKED, name="backward", gradients=True)
MLA = dataclasses.replace(_DECODE, name="mla", **_LATENT)


def _with(case: Case, label: str, **fields: Any) -> Case:
    return dataclasses.replace(case, name=f"{case.name}-{label}", **fields)


# One for each kernel and each way of loading K and V. The sanitizer takes these too.
PATHS = (
    _BACKWARD,
    MLA,
    _PACKED,
    _with(_DECODE, "topk", topk=200),
    _with(_DECODE, "int8", kv_dtype="int8", scale_groups=1),
    _with(_PREFILL, "fp8-queries", dtype=FP8, kv_scales="heads"),
    _with(MLA, "topk", topk=300),
    _with(_PREFILL, "topk-blocks", topk=5, topk_block_size=16, topk_heads=True),
    _with(_PREFILL, "int8", kv_dtype="int8", scale_groups=1, append=True),
    _with(_DECODE, "invariant", batch_invariant=True, kv_lens=(3, 9000, 70)),
    _with(_PREFILL, "head-dim-512", head_dim=512),
    _with(_BACKWARD, "paged", packed=False, q_lens=_PREFILL.q_lens, page_size=16),
)
VARIETIES = (
    _with(_PREFILL, "192x128", head_dim=192, v_head_dim=128),
    _with(_PREFILL, "ranges", key_range="blocks", causal=False),
    _with(_PREFILL, "tree", q_lens=(3, 64, 1), tree_columns=64),
    _with(_PREFILL, "fp8", kv_dtype=FP8, kv_scales="heads"),
    _with(_DECODE, "scaled-fp8", kv_dtype=FP8, scale_groups=2),
    _with(MLA, "16-heads", q_heads=16),
    _with(MLA, "64-heads", q_heads=64),
    _with(MLA, "drafts-and-a-chunk", q_lens=(2, 40, 1), page_size=1),
    _with(MLA, "topk-packed-pool", q_lens=(2, 9, 1), topk=300, packed_latent=True),
    _with(MLA, "fp8", kv_dtype=FP8, kv_scales="scalar"),
    _with(_BACKWARD, "scores", softcap=30.0, alibi="heads", sinks=True, window_size=(200, 0)),
    _with(_BACKWARD, "head-dim-256", head_dim=256, attention_chunk=300),
    _with(_BACKWARD, "192x128", head_dim=192, v_head_dim=128, key_range="blocks", causal=False),
    _with(_BACKWARD, "head-dim-64-float16", head_dim=64, dtype="float16"),
    _with(_PREFILL, "head-dim-256", head_dim=256),
    _with(_PREFILL, "scaled-fp8-page-1", kv_dtype=FP8, scale_groups=1, page_size=1),
    _with(_DECODE, "fp8-queries", dtype=FP8, kv_scales="scalar"),
)
# Enough blocks to fill the card several times, for the same bits on every run.
_LONG, _MANY = (2049, 1, 333, 1500), tuple(range(1, 4000, 61))
BUSY = (
    dataclasses.replace(_BACKWARD, q_lens=_LONG, kv_lens=_LONG, q_heads=32, kv_heads=8),
    dataclasses.replace(MLA, kv_lens=_MANY),
    _with(MLA, "topk", q_lens=(300, 1), kv_lens=(3000, 9000), topk=512),
    _with(_DECODE, "int8", kv_lens=_MANY, q_heads=32, kv_heads=8, kv_dtype="int8", scale_groups=1),
    _with(_PREFILL, "fp8-queries", q_lens=_LONG, kv_lens=_LONG, q_heads=32, kv_heads=8, dtype=FP8),
    _with(_DECODE, "invariant", kv_lens=(30001, 5, 9000), q_heads=32, kv_heads=8, batch_invariant=True),
)
# Its sequences are longer than the parts into which invariant decode splits them.
INVARIANT = Case(name="same-bits", q_lens=(9000, 70, 1300), kv_lens=(9000, 70, 1300), q_heads=8, kv_heads=2)
