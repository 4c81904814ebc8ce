"""Planted mistakes of top-k, of scaled pools and of a backward get their cause."""

import dataclasses
import json

import pytest
import torch

import jax_attn
import parity
import torch_ref
from parity._src import bridge, calls, rule
from parity._src.cases import edits, options
from parity._src.diagnosis import finding, judging
from parity._src.dumps import conventions, files
from parity._src.dumps.dump import Dump
from tests.parity import flash_model, ports
from tests.parity.saving import refusal, saved
from torch_ref import scaled
from torch_ref.backward import Cotangents

TOPK, INT8 = {"topk": 12, "topk_heads": True}, {"kv_dtype": "int8", "scale_groups": 2}
FORKS = {"kv_lens": (60, 50), "q_lens": (9, 20), "edits": (edits.shared_prefix(1),)}


def posed(**fields):
    case = dataclasses.replace(ports.PREFILL, **fields)
    call = rule.call_of(case, inputs := case.inputs())
    return call, case.cotangents(inputs)


def answered(call, wrong=None):
    return calls.arguments(call) | {"out": flash_model.attention(wrong or call)[0]}


def with_gradients(call, cotangents, fault=None):
    found = cotangents._asdict() | flash_model.gradients(call, cotangents, fault)._asdict()
    return answered(call) | {name: x for name, x in found.items() if x is not None}


def examine(named):
    return finding.examine_readings(conventions.readings(named))


def only_q_scaled(_, inputs):
    return dataclasses.replace(inputs, arrays={"q_scale": torch.tensor([0.5, 2])})


def in_pool_order(call):
    return {"page_table": torch.arange(call.page_table.shape[1]).expand_as(call.page_table)}


def without_repeats(call):
    listed = call.topk_indices
    return {
        "topk_indices": listed.masked_fill((listed[..., None] == listed[..., None, :]).tril(-1).any(-1), -1)
    }


@pytest.mark.parametrize(
    ("fields", "mistake", "cause", "words"),
    [
        (TOPK, lambda call: {"topk_indices": None}, "topk_ignored", "indices ignored"),
        (TOPK, in_pool_order, "topk_slots", "physical slots taken for positions"),
        (TOPK, without_repeats, "topk_entries", "counted once"),
        (TOPK, lambda call: {"topk_indices": call.topk_indices.clamp(min=0)}, "topk_entries", "as 0"),
        (TOPK, lambda call: {"topk_indices": call.topk_indices[:, 0]}, "topk_entries", "first KV head"),
        (TOPK | {"edits": options.GARBAGE}, lambda call: {"scale": 1.0}, "scale", "no scale"),
        (INT8, lambda call: {"v_cache_scales": call.v_cache_scales**0}, "scales_ignored", "V's scales"),
        (
            INT8,
            lambda call: {"k_cache_scales": None, "v_cache_scales": None},
            "scales_ignored",
            "K's and V's",
        ),
        (INT8, lambda call: {"k_cache_scales": call.k_cache_scales.flip(2)}, "scales_misplaced", "head"),
        (
            INT8,
            lambda call: {"v_cache_scales": call.v_cache_scales[:, :1].expand_as(call.v_cache_scales)},
            "scales_misplaced",
            "another token",
        ),
        (
            {"dtype": "float8_e4m3fn", "edits": (only_q_scaled,)},
            lambda call: {"q_scale": None},
            "kv_scale",
            "q_scale",
        ),
    ],
)
def test_a_forward_mistake_gets_its_cause(fields, mistake, cause, words):
    call, _ = posed(**fields)
    assert examine(answered(call)).passed
    found = examine(answered(call, dataclasses.replace(call, **mistake(call))))
    assert (found.passed, found.cause) == (False, cause) and words in str(found), str(found)


@pytest.mark.parametrize(
    ("fault", "fields", "cause"),
    [
        ("no scale", {"layout": "NH2D", "layers": 2}, "gradient_factor"),
        ("sinks negated", {"sinks": True}, "gradient_factor"),
        ("no softcap derivative", {"softcap": 2.0}, "softcap_derivative"),
        ("forks not added", FORKS, "forks"),
        ("no LSE term", {"packed": True}, "lse_cotangent"),
        ("no row sum", TOPK | {"edits": options.GARBAGE}, "row_sum"),
        ("one head", {"v_head_dim": 24, "latent": True}, "gqa_sum"),
        ("a tile dropped", {"kv_lens": (150, 50), "q_lens": (9, 20), "softcap": 9.0, "sinks": True}, None),
        ("ds in FP8", INT8, None),
    ],
)
def test_a_backward_mistake_gets_its_cause(fault, fields, cause):
    call, cotangents = posed(**fields)
    assert examine(with_gradients(call, cotangents)).passed
    found = examine(with_gradients(call, cotangents, fault))
    assert (found.passed, found.cause, found.forward_share < 1) == (False, cause, True), str(found)


def test_a_gradient_in_an_unused_slot_is_named_and_placed():
    named = with_gradients(*posed(kv_lens=(20,), q_lens=(5,), page_size=32))
    named["dv"][0, 25, 1] = torch.nan
    with pytest.raises(AssertionError, match=r"(?s)unused_slots.*slot 25, which no sequence uses, KV head 1"):
        parity.assert_matches(**named)


def test_a_sample_of_rows_still_judges_the_last_keys(monkeypatch):
    monkeypatch.setattr(judging, "SAMPLE_ABOVE", 2000)
    named = with_gradients(*posed(kv_lens=(200,), q_lens=(200,), packed=True, sinks=True))
    found = examine(named)
    assert found.passed and found.sampled and list(found.gradients) == ["dq", "dk", "dv"]
    named["dk"][195] *= 1.1
    assert "key 195" in examine(named).gradients["dk"].worst
    row = min(set(range(200)) - set(found.rows.tolist()))
    named["dq"][row, 0, 0] = named["dv"][3, ..., 0] = torch.nan
    found = examine(named).gradients
    assert f"token {row} " in found["dq"].worst and "key 3," in found["dv"].worst


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npz"])
def test_sdpa_with_its_gradients_under_the_names_that_users_give(verdict, suffix):
    q, k, v, d_out = torch.randn(4, 2, 3, 9, 16, generator=torch.Generator().manual_seed(0))
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    named = {
        "query": q,
        "key": k,
        "value": v,
        "is_causal": True,
        "result": out.detach(),
        "grad_output": d_out,
    }
    named |= dict(zip(("q_grad", "grad_k", "dv"), torch.autograd.grad(out, leaves, d_out), strict=True))
    record = verdict(named, name=f"call{suffix}")
    assert record["passed"] and list(record["gradients"]) == ["dq", "dk", "dv"] and not record["ignored"]
    record = verdict(named | {"grad_k": named["grad_k"] * 4}, name=f"call{suffix}")
    assert "dk 4 times the right one, as without the softmax's scale" in record["explanation"]
    record = verdict(named | {"grad_output": None}, name=f"call{suffix}")
    assert record["passed"] and sorted(record["ignored"]) == ["dv", "grad_k", "q_grad"]
    assert any("no gradient was judged" in note for note in record["notes"])
    record = verdict(named | dict.fromkeys(("q_grad", "grad_k", "dv")), name=f"call{suffix}")
    assert record["passed"] and record["ignored"] == ["grad_output"]


def test_assert_matches_takes_packed_sequences_and_either_librarys_scaled_pool():
    q, k, v, d_out = torch.randn(4, 9, 2, 16, generator=torch.Generator().manual_seed(0))
    bounds = torch.tensor([0, 4, 9])
    out = torch_ref.varlen_attention(q, k, v, bounds)
    dk = torch_ref.varlen_attention_gradients(d_out, q, k, v, bounds).dk
    parity.assert_matches(out, q, k, v, cu_q_lens=bounds, d_out=d_out, dk=dk)
    parity.assert_matches(out[4:], q[4:], k, v, cu_q_lens=[0, 0, 5], cu_kv_lens=bounds)
    with pytest.raises(AssertionError, match="dv: "):
        parity.assert_matches(out, q, k, v, cu_q_lens=bounds, d_out=d_out, dv=dk)
    with pytest.raises(TypeError, match="need d_out"):
        parity.assert_matches(out, q, k, v, cu_q_lens=bounds, dk=dk)
    named = answered(posed(**INT8)[0])
    pools = {name: bridge.pool_to_jax(named[name]) for name in ("k_cache", "v_cache")}
    assert isinstance(pools["k_cache"], jax_attn.Quantized)
    parity.assert_matches(**named | pools)


def test_flash_mlas_sparse_call_on_packed_bytes(verdict):
    generator = torch.Generator().manual_seed(0)
    pool = scaled.packed(torch.randn(3, 8, 1, 576, generator=generator))
    q, slots = torch.randn(2, 1, 4, 576, generator=generator), torch.tensor([[[17, -1, 3]], [[0, 23, 9]]])
    fp8, scales, rotary = pool.flatten(0, 2).split([512, 16, 128], 1)
    latent = fp8.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    keys = torch.cat([latent, rotary.view(torch.bfloat16).float()], 1)
    each = [keys[row[row >= 0]] for row in slots]
    out = torch.stack([(x @ k.T / 24).softmax(-1) @ k[:, :512] for x, k in zip(q, each, strict=True)])
    assert verdict({"q": q, "k_cache": pool, "indices": slots, "head_dim_v": 512, "out": out})["passed"]


@pytest.mark.parametrize(
    "fields",
    [INT8 | TOPK | {"layout": "HND"}, options.MLA | {"packed_latent": True, "q_lens": (2, 1), "q_heads": 1}],
)
def test_a_written_call_reads_back_and_can_append(tmp_path, fields):
    case = dataclasses.replace(ports.PREFILL, append=True, **fields)
    inputs, before = case.inputs(), rule.call_of(dataclasses.replace(case, append=False), plain(case))
    after = rule.call_of(case, inputs)
    files.write(path := tmp_path / "call.safetensors", Dump(before, flash_model.attention(after)[0]))
    named = files.read(path)
    assert named["k_cache"].itemsize == 1 and not examine(named).passed
    assert examine(named | {"k_new": inputs.k_new, "v_new": inputs.v_new}).passed


def plain(case):
    return dataclasses.replace(case.inputs(), k_new=None, v_new=None)


def unpacked(named):
    for name in ("k_cache", "v_cache"):
        if isinstance(named[name], scaled.Quantized):
            named[name], named[f"{name}_scales"] = named[name]
    return named


@pytest.mark.parametrize(
    ("fields", "change", "words"),
    [
        (INT8, lambda x: {"v_cache_scales": None}, "v_cache_scales is missing"),
        (INT8, lambda x: {"k_cache_scales": x["k_cache_scales"][1:]}, "k_cache_scales has shape"),
        (INT8, lambda x: {"k_cache_scales": torch.ones(*x["k_cache"].shape[:3], 5)}, "no multiple of 5"),
        (INT8, lambda x: {"dk": x["k_cache"].float()}, "8 bits has no gradient"),
        ({}, lambda x: {"k_scales": torch.ones(3)}, "needs a k_cache of int8 or FP8"),
        ({}, lambda x: {"k_cache": x["k_cache"].view(torch.uint8)}, "656 bytes"),
        ({}, lambda x: {"dq": x["dq"][1:]}, "dq has shape"),
        ({}, lambda x: {"d_out": x["d_out"] / 0}, "d_out or d_lse holds NaN"),
        ({}, lambda x: dict.fromkeys(("out", "d_out", "d_lse")), "dq is given and out is missing"),
        ({}, lambda x: {"dsinks": torch.ones(6)}, "sinks is missing"),
        (TOPK, lambda x: {"topk_indices": x["topk_indices"][1:]}, "topk_indices has shape"),
        (TOPK, lambda x: {"topk_block_size": 0}, "a positive integer"),
        (TOPK, lambda x: {"page_table": x["page_table"] + 99}, "and the pool has"),
    ],
)
def test_bad_input_is_named(command, tmp_path, fields, change, words):
    named = unpacked(with_gradients(*posed(**fields)))
    assert words in refusal(command, saved(tmp_path / "call.pt", named | change(named)))


def test_diff_compares_selections_and_gradients_by_meaning(command, tmp_path):
    call, cotangents = posed(topk=3, topk_block_size=2)

    def differs(named):
        sides = {"a.pt": with_gradients(call, cotangents), "b.pt": named}
        record = json.loads(command("diff", *(saved(tmp_path / x, sides[x]) for x in sides), "--json")[1])
        return record.get("explanation", "agree")

    blocks = call.topk_indices.clamp(-1, 1000)
    by_key = dataclasses.replace(
        call, topk_indices=torch.cat([2 * blocks + 1, 2 * blocks], 1), topk_block_size=1
    )
    assert differs(with_gradients(by_key, cotangents)) == "agree"
    other = dataclasses.replace(call, topk_indices=blocks.roll(1, 0))
    assert "topk_indices in sequence 0 selects other keys" in differs(with_gradients(other, cotangents))
    assert "look after" in differs(with_gradients(call, Cotangents(2 * cotangents.d_out, cotangents.d_lse)))
    assert "attention of B is wrong" in differs(with_gradients(call, cotangents, "no scale"))


@pytest.mark.full
@pytest.mark.parametrize(("fields", "ran"), [(FORKS, ["xla", "sdpa"]), (INT8 | TOPK, ["xla"])])
def test_a_file_with_a_cotangent_and_no_output_is_run_backward(verdict, monkeypatch, fields, ran):
    monkeypatch.setattr("parity._src.commands.check_backends.MAX_INTERPRETED_SCORES", 0)
    call, cotangents = posed(**fields)
    record = verdict(unpacked(calls.arguments(call)) | {"dout": cotangents.d_out})
    each = record["implementations"]
    assert record["passed"] and [name for name, found in each.items() if found["gradients"]] == ran
    assert [name for name, found in each.items() if "backward in float32" in found["notes"]] == ran[1:]
