"""Other libraries' names and shapes."""

import dataclasses
import math
import types

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

from tests.parity import ports
from tests.parity.saving import refusal, saved, with_output


def dense(q_len=5, kv_len=12, q_heads=4):
    """In SDPA's order, with the bottom-right causal output and its LSE."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(2, *shape, 16, generator=generator) for shape in ((q_heads, q_len), *[(2, kv_len)] * 2)
    )
    mask = torch.ones(q_len, kv_len, dtype=torch.bool).tril(kv_len - q_len)
    scores = (q @ k.repeat_interleave(q_heads // 2, 1).mT / 4).masked_fill(~mask, -math.inf)
    return q, k, v, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True), scores.logsumexp(-1)


def in_other_conventions():
    *heads_first, lse = dense()
    q, k, v, out = (x.transpose(1, 2) for x in heads_first)
    flash = {"q": q, "out": out, "softmax_lse": lse, "causal": True}
    packed = {"q": q.flatten(0, 1), "out": out.flatten(0, 1)}
    varlen = packed | {"cu_seqlens_q": torch.tensor([0, 5, 10]), "cu_seqlens_k": torch.tensor([0, 12, 24])}
    varlen |= {"causal": True, "softmax_lse": lse.transpose(0, 1).flatten(1)}
    pools = [F.pad(x, (0, 0, 0, 0, 0, 3)).reshape(6, 5, 2, 16).flip(0) for x in (k, v)]
    table = torch.arange(6).flip(0).reshape(2, 3)
    flashinfer = packed | {"qo_indptr": torch.tensor([0, 5, 10]), "kv_indptr": torch.tensor([0, 3, 6])}
    flashinfer |= {"kv_indices": table.flatten(), "lse": lse.transpose(1, 2).flatten(0, 1) / math.log(2)}
    flashinfer |= {"kv_last_page_len": torch.tensor([2, 2, 0]), "sm_scale": 0.25}
    padded = [F.pad(x, (0, 0, 0, 0, 3, 2)).flip(0) for x in (k, v)]
    erased = [F.pad(x[:, :7], (0, 0, 0, 0, 0, 9)) for x in (k, v)]
    square = dict(zip(("q", "k", "v", "out"), dense(6, 6, 2), strict=False))
    return {
        "dense": {"q": q, "k": k, "v": v, "out": out, "lse": lse},
        "dense, heads first": dict(zip(("query", "key", "value", "output"), heads_first, strict=True)),
        "dense, either order fits the shapes": square,
        "dense, one sequence": {"q": q[0], "k": k[0], "v": v[0], "out": out[0]},
        "flash paged": flash
        | {"k_cache": pools[0], "v_cache": pools[1], "block_table": table, "cache_seqlens": 12},
        "flash append": flash
        | {"k_cache": erased[0], "v_cache": erased[1], "k": k[:, 7:], "v": v[:, 7:], "cache_seqlens": 7},
        "flash left padding": flash
        | {"k_cache": padded[0], "v_cache": padded[1], "cache_seqlens": torch.tensor([15, 15])}
        | {"cache_leftpad": torch.tensor([3, 3]), "cache_batch_idx": torch.tensor([1, 0])},
        "flash varlen": varlen | {"k": k.flatten(0, 1), "v": v.flatten(0, 1)},
        "flash varlen paged": varlen | {"k": pools[0], "v": pools[1], "block_table": table},
        "flashinfer": flashinfer | {"k_cache": pools[0], "v_cache": pools[1]},
        "flashinfer pair": flashinfer | {"paged_kv_cache": tuple(pools), "pos_encoding_mode": "NONE"},
        "flash decode, no token axis": {"q": q[:, -1], "out": out[:, -1], "cache_seqlens": 12}
        | {"k_cache": pools[0], "v_cache": pools[1], "block_table": table},
        "flashinfer fused HND": flashinfer
        | {"paged_kv_cache": torch.stack(pools, 1).transpose(2, 3), "kv_layout": "HND"},
    }


@pytest.mark.parametrize("convention", list(in_other_conventions()))
def test_other_conventions_are_understood(verdict, convention):
    named = in_other_conventions()[convention]
    name = "call.pt" if convention == "flashinfer pair" else "call.safetensors"
    assert verdict(named, name=name)["passed"]
    assert verdict(named, "--scale=0.4", name=name)["cause"] == "scale"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        *(
            (name, lambda x: None, f"{name} is missing")
            for name in ("q", "k_cache", "v_cache", "page_table", "kv_lens")
        ),
        *(
            (name, lambda x: x[1:], f"{name} has shape")
            for name in ("out", "lse", "v_cache", "page_table", "cu_q_lens")
        ),
        ("q", lambda x: x[0], "q has shape [6, 32]"),
        ("q", lambda x: x.int(), "q is int32"),
        ("q", lambda x: x * math.nan, "NaN or Inf in q"),
        ("k_cache", lambda x: x[..., :8], "k_cache has shape"),
        ("cu_q_lens", lambda x: None, "give cu_q_lens"),
        ("cu_q_lens", lambda x: x + 1, "must start at 0"),
        ("kv_lens", lambda x: x.float(), "integers"),
        ("kv_lens", lambda x: x * 10, "kv_lens[0] is 700"),
        ("page_table", lambda x: x * 0 + 10, "sequence 0 page 10"),
        ("window_size", lambda x: 15, "such as 15,0"),
        ("sinks", lambda x: torch.ones(5), "sinks has shape [5] and needs [6]"),
        ("rotary_cos", lambda x: torch.ones(5), "rotary_cos is not supported"),
        ("pos_encoding_mode", lambda x: "ROPE_LLAMA", "pos_encoding_mode is not supported"),
        ("block_table", lambda x: torch.ones(5).int(), "given twice"),
        ("format_version", lambda x: 2, "format_version is 2"),
    ],
)
def test_a_bad_argument_is_named(command, tmp_path, name, change, cause):
    named = with_output()
    assert cause in refusal(command, saved(tmp_path / "call.pt", named | {name: change(named.get(name))}))


def paged(**fields):
    named = with_output(dataclasses.replace(ports.PREFILL, **fields))
    return {
        name: named[name] for name in ("q", "k_cache", "v_cache", "page_table", "kv_lens", "cu_q_lens", "out")
    }


def in_servers_names():
    q, k, v, table, lengths, bounds, out = paged(window_size=(7, 0), scale=0.3, softcap=4.0).values()
    vllm = {"block_tables": table, "seq_lens": lengths, "query_start_loc": bounds, "scale": 0.3}
    vllm |= {"query": q, "output": out, "logits_soft_cap": 4.0, "context_lens": lengths - bounds.diff()}
    flat = {"query": q.flatten(1), "output": out.flatten(1)}
    ragged = {"q": F.pad(q, (0, 0, 0, 0, 0, 3)), "o": F.pad(out, (0, 0, 0, 0, 0, 3), value=math.nan)}
    ragged |= {"kv_pages": torch.stack([k, v], 3).flatten(2, 3), "page_indices": F.pad(table, (0, 0, 0, 1))}
    ragged |= {
        "kv_lens": F.pad(lengths, (0, 1)),
        "cu_q_lens": F.pad(bounds, (0, 1)),
        "num_seqs": torch.tensor([2]),
    }
    return {
        "vllm": vllm | {"key_cache": k, "value_cache": v, "sliding_window": 8},
        "vllm, K and V first": vllm | flat | {"kv_cache": torch.stack([k, v]), "sliding_window": (7, 0)},
        "vllm, pages first": vllm | {"kv_cache": torch.stack([k, v], 1), "sliding_window": 8},
        "sglang": {"Q": q, "k_buffer": k, "v_buffer": v, "page_table": table, "seq_lens": lengths, "o": out}
        | {"qo_indptr": bounds, "sliding_window_size": 7, "scaling": 0.3, "logit_cap": 4.0},
        "ragged": ragged | {"sm_scale": 0.3, "soft_cap": 4.0, "sliding_window": 8},
    }


@pytest.mark.parametrize("server", list(in_servers_names()))
def test_servers_names_are_understood(verdict, server):
    named = in_servers_names()[server]
    assert verdict(named)["passed"]
    assert verdict(named, "--window_size=8,0")["cause"] == "window"


def eager(queries, keys, pads=(0, 0), ends=(0, 0)):
    """transformers' own function, with a window of 3 keys. Also returns the tokenizer's mask."""
    q, k, v, *_ = dense(queries, keys)
    key = torch.arange(keys)
    tokens = (key >= torch.tensor(pads)[:, None]) & (key < keys - torch.tensor(ends)[:, None])
    band = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries).triu(keys - queries - 2)
    mask = torch.where(band & tokens[:, None, None], 0, torch.finfo(torch.float32).min)
    layer = types.SimpleNamespace(num_key_value_groups=2, training=False)
    out, _ = eager_attention_forward(layer, q, k, v, mask, scaling=0.4, softcap=3.0)
    named = {
        "query_states": q,
        "key_states": k,
        "value_states": v,
        "attn_output": out,
        "attention_mask": mask,
    }
    return named | {"scaling": 0.4, "attn_logit_softcapping": 3.0, "dropout": 0.0}, tokens


@pytest.mark.parametrize(
    "shape", [(5, 12), (4, 4), (1, 6), (7, 7, (0, 3)), (7, 7, (0, 0), (2, 3)), (2, 9, (8, 1))]
)
def test_transformers_names_are_understood(verdict, shape):
    named, tokens = eager(*shape)
    options = {"sliding_window": 3, "is_causal": True}
    padded = options | {"attention_mask": tokens.long(), "attn_output": named["attn_output"].flatten(2)}
    for changes in ({}, options, padded, *([options | {"attention_mask": None}] if tokens.all() else [])):
        assert verdict(named | changes)["passed"], list(changes)
        assert not verdict(named | changes | {"scaling": 0.5})["passed"]


def test_jax_nn_names_are_understood(verdict):
    q, k, v = (x.transpose(1, 2) for x in dense(9, 12)[:3])
    options = {"local_window_size": (2, 1), "query_seq_lengths": torch.tensor([9, 4]).int()}
    options |= {"key_value_seq_lengths": torch.tensor([5, 12]).int()}
    arrays = jax.tree.map(lambda x: x.numpy() if torch.is_tensor(x) else x, ((q, k, v), options))
    out = jax.jit(lambda: jax.nn.dot_product_attention(*arrays[0], **arrays[1]))()
    named = {"query": q, "key": k, "value": v, "out": torch.tensor(np.asarray(out))} | options
    record = verdict(named)
    assert (record["passed"], record["rows"]) == (True, 7 + 4)
    assert verdict(named | {"local_window_size": 2})["cause"] == "window"


def test_scalars_in_other_spellings(verdict):
    named = with_output(dataclasses.replace(ports.PREFILL, scale=0.25, kv_scales="scalar"))
    named |= {"causal": 1, "softcap": 0.0, "scale": torch.tensor([0.25]), "k_scale": named["k_scale"][None]}
    assert verdict(named | {"scaling": 0.25, "sliding_window": 0})["passed"]


def test_a_call_with_no_queries_passes_only_with_an_empty_output(verdict, command, tmp_path):
    q, cache = torch.zeros(0, 3, 4, 16), torch.zeros(0, 16, 2, 16)
    named = {"q": q, "k_cache": cache, "v_cache": cache, "cache_seqlens": torch.zeros(0).int()}
    assert verdict(named | {"out": q}, f"--out={tmp_path}")["rows"] == 0
    assert "out has shape" in refusal(
        command, saved(tmp_path / "x.pt", named | {"out": torch.ones(1, 3, 4, 16)})
    )


@pytest.mark.parametrize(
    "keys",
    [
        dict.fromkeys("kv", torch.zeros(2, 0, 2, 16)) | {"layout": "NHD"},
        dict.fromkeys(("k_cache", "v_cache"), torch.zeros(2, 0, 2, 16)) | {"cache_seqlens": 0},
        dict.fromkeys(("k_cache", "v_cache"), torch.zeros(0, 8, 2, 16))
        | {"page_table": torch.zeros(2, 0).int(), "kv_lens": [0, 0]},
    ],
)
def test_a_call_with_no_keys_must_give_zeros(verdict, keys):
    q = torch.ones(2, 3, 4, 16)
    assert (
        verdict({"q": q, "out": q * 0} | keys)["passed"] and not verdict({"q": q, "out": q} | keys)["passed"]
    )
