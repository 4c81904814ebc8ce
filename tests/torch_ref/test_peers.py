"""The adapters, as far as a CPU can take them. The GPU kernels are replaced by their documented meaning."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from parity._src.cases.case import Case
from torch_ref import paged_attention
from torch_ref.peers import PEERS, Problem, flash_mla, flashinfer
from torch_ref.peers.cudnn import CUDNN
from torch_ref.peers.flash_attn_2 import FLASH_ATTN_2
from torch_ref.peers.flash_attn_3 import FLASH_ATTN_3
from torch_ref.peers.flash_attn_4 import FLASH_ATTN_4
from torch_ref.peers.flashinfer import FLASHINFER
from torch_ref.peers.peer import needs_module
from torch_ref.peers.sdpa import SDPA
from torch_ref.peers.torch_flash import TORCH_FLASH

LENGTHS = {
    "decode": ((1, 1, 1), (300, 300, 300)),
    "ragged-decode": ((1, 1, 1), (1, 257, 70)),
    "prefill": ((33, 33), (33, 33)),
    "chunks": ((5, 5), (260, 260)),
    "chunks-on-ragged-prefixes": ((5, 5), (258, 9)),
    "mixed": ((1, 40, 7), (300, 40, 129)),
}
OPTIONS = {
    "causal": {},
    "append": {"append": True, "scale": 0.2},
    "full": {"causal": False},
    "window": {"window_size": (6, -1)},
    "two-sided": {"causal": False, "window_size": (3, 2)},
    "softcap": {"softcap": 0.5, "append": True},
    "alibi": {"alibi_slopes": torch.linspace(0.1, 0.6, 6)},
    "sinks": {"sinks": torch.linspace(-1, 4, 6)},
    "fp8": {"k_scale": torch.tensor(0.5), "v_scale": torch.tensor(0.25), "append": True},
}
TAKEN_BY = {
    "softcap": ("flash-attn-2", "flash-attn-3", "flash-attn-4", "flashinfer"),
    "alibi": ("flash-attn-2",),
    "sinks": ("flash-attn-4",),
    "fp8": ("flashinfer",),
}


def pose(q_lens, kv_lens, dtype=torch.float64, head_dim=8, **options):
    """A problem with NaN in every unused slot and -1 in every unused entry, and its dense K and V."""
    rng = torch.Generator().manual_seed(0)
    page_size, width = 16, max(kv_lens) // 16 + 2
    table = torch.randperm(len(kv_lens) * width, generator=rng).int().view(-1, width)
    caches = torch.full((2, table.numel(), page_size, 2, head_dim), torch.nan, dtype=dtype)
    dense = [torch.randn(2, n, 2, head_dim, generator=rng).to(dtype) for n in kv_lens]
    for row, kv in zip(table, dense, strict=True):
        for token in range(kv.shape[1]):
            caches[:, row[token // page_size], token % page_size] = kv[:, token]
        row[-(-kv.shape[1] // page_size) :] = -1
    q = torch.randn(sum(q_lens), 6, head_dim, generator=rng).to(dtype)
    if "k_scale" in options:
        caches, scales = caches.to(torch.float8_e4m3fn), torch.stack([options["k_scale"], options["v_scale"]])
        dense = [kv.to(caches.dtype).to(dtype) * scales.view(2, 1, 1, 1) for kv in dense]
    return Problem(q, *caches, table, q_lens, kv_lens, **options), dense


def attend(q, k, v, scale, causal, window_size, softcap=None, slopes=None, sinks=None, chunk=None, seen=None):
    left, right = (float("inf") if side is None or side < 0 else side for side in window_size)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - slopes.to(q.dtype)[:, None, None] * ahead.abs()
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    if chunk:
        key = torch.arange(len(k))
        scores = scores.masked_fill(key // chunk != (key - ahead) // chunk, -torch.inf)
    if seen is not None:
        scores = scores.masked_fill(~seen.view(ahead.shape), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


def sequences(tokens, cumulative):
    if cumulative is None:
        assert tokens.ndim == 4
        return list(tokens)
    assert (tokens.ndim, cumulative.dtype, cumulative[0]) == (3, torch.int32, 0)
    return tokens.split(cumulative.diff().tolist())


def attend_paged(q, cu_q_lens, k_cache, v_cache, table, kv_lens, *options, masks=None):
    assert table.dtype == kv_lens.dtype == torch.int32
    masks = masks or [None] * len(table)
    # The kernels load whole tiles.
    assert k_cache[table].isfinite().all() and v_cache[table].isfinite().all()
    outs = [
        attend(queries, k_cache[row].flatten(0, 1)[:n], v_cache[row].flatten(0, 1)[:n], *options, seen=seen)
        for queries, row, n, seen in zip(sequences(q, cu_q_lens), table, kv_lens, masks, strict=True)
    ]
    return torch.cat(outs).view(*q.shape[:-1], -1)


def attend_unpaged(q, k, v, cu_q, cu_k, *options):
    each = zip(sequences(q, cu_q), sequences(k, cu_k), sequences(v, cu_k), strict=True)
    return torch.cat([attend(*tensors, *options) for tensors in each]).view(*q.shape[:-1], -1)


def without_pages(paged=None, *, keywords, with_lse=False):
    """A version's `flash_attn_func` and `flash_attn_varlen_func`, which need those further keywords."""

    def batched(q, k, v, bounds=(None, None), *, softmax_scale, causal, window_size, softcap, **own):
        assert list(own) == keywords
        own = map(own.get, ("alibi_slopes", "learnable_sink", "attention_chunk"))
        out = attend_unpaged(q, k, v, *bounds, softmax_scale, causal, window_size, softcap, *own)
        return (out, None) if with_lse else out

    def varlen(q, k, v, **options):
        if k.ndim == 4:
            return paged(q, k, v, **options)
        bounds = [options.pop(f"cu_seqlens_{name}") for name in "qk"]
        assert [options.pop(f"max_seqlen_{name}") for name in "qk"] == [each.diff().max() for each in bounds]
        return batched(q, k, v, bounds, **options)

    return {"flash_attn_func": batched, "flash_attn_varlen_func": varlen}


def fa2_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    k,
    v,
    cache_seqlens,
    block_table,
    softmax_scale,
    causal,
    window_size,
    softcap,
    alibi_slopes,
):
    assert k_cache.shape[1] % 256 == 0
    if k is not None:
        for row, start, k_new, v_new in zip(block_table, cache_seqlens, k, v, strict=True):
            position = start + torch.arange(len(k_new))
            slots = row[position // k_cache.shape[1]], position % k_cache.shape[1]
            k_cache[slots], v_cache[slots] = k_new, v_new
        cache_seqlens = cache_seqlens + k.shape[1]
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    return attend_paged(q, None, k_cache, v_cache, block_table, cache_seqlens, *options)


def fa2_varlen(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size,
    softcap,
    alibi_slopes,
    block_table,
):
    assert k.shape[1] % 256 == 0
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    return attend_paged(q, cu_seqlens_q, k, v, block_table, cu_seqlens_k.diff(), *options)


def fa4_varlen(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    max_seqlen_q,
    max_seqlen_k,
    seqused_k,
    page_table,
    softmax_scale,
    causal,
    window_size,
    softcap,
    learnable_sink,
):
    assert (max_seqlen_q, max_seqlen_k) == (max(map(len, sequences(q, cu_seqlens_q))), seqused_k.max())
    options = softmax_scale, causal, window_size, softcap, None, learnable_sink
    return attend_paged(q, cu_seqlens_q, k, v, page_table, seqused_k, *options), None


def fa3_schedule(*, batch_size, max_seqlen_k, num_heads_q, num_heads_kv, headdim, qkv_dtype, **rest):
    return {"sizes": (batch_size, max_seqlen_k, num_heads_q, num_heads_kv, headdim, qkv_dtype), **rest}


def fa3_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, *, qv, page_table, softmax_scale, softcap, **shared
):
    schedule, page_size = shared.pop("scheduler_metadata"), k_cache.shape[1]
    kv_lens, new, dtype = shared["cache_seqlens"], [0], q.dtype
    if dtype == torch.float8_e4m3fn:
        descales = [shared.pop(f"{name}_descale") for name in "qkv"]
        assert {each.shape for each in descales} == {(len(kv_lens), k_cache.shape[2])}
        q, k_cache, v_cache = (
            x.double() * y[0, 0] for x, y in zip((q, k_cache, v_cache), descales, strict=True)
        )
    if k is not None:
        new = [len(each) for each in sequences(k, shared["cu_seqlens_k_new"])]
        tokens = [(i, start + j) for i, start in enumerate(kv_lens.tolist()) for j in range(new[i])]
        for (i, position), *kv in zip(tokens, k.flatten(0, -3), v.flatten(0, -3), strict=True):
            slot = page_table[i, position // page_size], position % page_size
            k_cache[slot], v_cache[slot] = kv
        kv_lens = kv_lens + torch.tensor(new, dtype=torch.int32)
    if schedule is not None:
        shared |= {"has_softcap": softcap > 0, "headdim_v": v_cache.shape[-1]}
        sizes = len(kv_lens), page_table.shape[1] * page_size, q.shape[-2], *k_cache.shape[2:], dtype
        assert schedule == {"sizes": sizes, "page_size": page_size, "max_seqlen_k_new": max(new), **shared}
    assert shared["max_seqlen_q"] == max(map(len, sequences(q, shared["cu_seqlens_q"])))
    options = softmax_scale, shared["causal"], shared["window_size"], softcap
    options += None, None, shared["attention_chunk"]
    if qv is not None:
        q, k_cache = torch.cat([q, qv], -1), torch.cat([k_cache, v_cache], -1)
    return attend_paged(q, shared["cu_seqlens_q"], k_cache, v_cache, page_table, kv_lens, *options)


class FlashInferPrefill:
    def __init__(self, float_workspace_buffer, kv_layout, *, backend):
        assert (float_workspace_buffer.dtype, kv_layout) == (torch.uint8, "NHD")

    def plan(
        self,
        cu_q,
        indptr,
        indices,
        in_last_page,
        *sizes,
        causal,
        sm_scale,
        window_left,
        q_data_type,
        kv_data_type,
        logits_soft_cap,
        custom_mask=None,
    ):
        assert indptr[-1] == len(indices) and in_last_page.min() >= 1 and in_last_page.max() <= sizes[-1]
        table = torch.nn.utils.rnn.pad_sequence(sequences(indices[:, None, None], indptr), batch_first=True)
        self.cu_q, self.sizes = cu_q, (*sizes, q_data_type, kv_data_type)
        self.rest = table[..., 0, 0], (indptr.diff() - 1) * sizes[-1] + in_last_page
        self.masks = None if custom_mask is None else custom_mask.split((cu_q.diff() * self.rest[1]).tolist())
        causal = causal and custom_mask is None
        self.rest += sm_scale, causal, (window_left, -1), logits_soft_cap

    def run(self, q, caches, k_scale=1, v_scale=1):
        _, page_size, kv_heads, head_dim = caches[0].shape
        assert self.sizes == (q.shape[1], kv_heads, head_dim, page_size, q.dtype, caches[0].dtype)
        return attend_paged(
            q,
            self.cu_q,
            caches[0].to(q.dtype) * k_scale,
            caches[1].to(q.dtype) * v_scale,
            *self.rest,
            masks=self.masks,
        )


class FlashInferDecode(FlashInferPrefill):
    def __init__(self, *args, use_tensor_cores, backend):
        super().__init__(*args, backend=backend)

    def plan(self, indptr, *args, **options):
        super().plan(torch.arange(len(indptr), dtype=torch.int32), indptr, *args, causal=False, **options)


class FlashInferMla:
    def __init__(self, float_workspace_buffer, *, backend):
        assert backend in ("fa2", "fa3")

    def plan(self, cu_q, indptr, indices, kv_lens, heads, ckv, kpe, page_size, causal, sm_scale, *dtypes):
        table = torch.nn.utils.rnn.pad_sequence(sequences(indices[:, None, None], indptr), batch_first=True)
        self.cu_q, self.sizes = cu_q, (heads, ckv, page_size, kpe, *dtypes)
        self.rest = table[..., 0, 0], kv_lens, sm_scale, causal, (-1, -1)

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache):
        assert self.sizes == (*q_nope.shape[1:], *kpe_cache.shape[1:], q_nope.dtype, ckv_cache.dtype)
        q, k = torch.cat([q_nope, q_pe], -1), torch.cat([ckv_cache, kpe_cache], -1)
        return attend_paged(q, self.cu_q, k[:, :, None], ckv_cache[:, :, None], *self.rest)


def flashinfer_append(k, v, batch_indices, positions, caches, kv_indices, kv_indptr, kv_last_page_len):
    page_size = caches[0].shape[1]
    slots = kv_indices[kv_indptr[batch_indices] + positions // page_size], positions % page_size
    caches[0][slots], caches[1][slots] = k, v


def mla_with_kvcache(q, k_cache, table, kv_lens, width, *plan, softmax_scale, causal):
    assert k_cache.shape[1:3] == (64, 1) and plan == (q.shape[1] * q.shape[2], 1)
    options = softmax_scale, causal, (-1, -1)
    return attend_paged(q, None, k_cache, k_cache[..., :width], table, kv_lens, *options), None


def mla_sparse(q, kv, indices, sm_scale, d_v):
    assert (indices.dtype, indices.shape[:2], kv.ndim) == (torch.int32, (len(q), 1), 3)
    keys = (kv[slots[slots >= 0]] for slots in indices[:, 0])
    outs = [attend(x[None], k, k[..., :d_v], sm_scale, False, (-1, -1)) for x, k in zip(q, keys, strict=True)]
    return torch.cat(outs), None, None


class TorchKernelsOnCpu(TorchDispatchMode):
    """Catches the calls after torch has checked them against the operators' schemas."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default:
            d_out, q, k, v, _, lse, *_, causal = args
            assert lse.numel(), "the forward pass did not compute the LSE"
            return gradients(
                d_out, (q, k, v), scaled_dot_product_attention, is_causal=causal, enable_gqa=True, **kwargs
            )
        if op is torch.ops.aten._flash_attention_backward.default:
            d_out, q, k, v, _, _, cu_q, cu_k, _, _, _, causal, *_ = args
            options = kwargs.get("scale"), causal, [kwargs.get(f"window_size_{s}") for s in ("left", "right")]
            return gradients(d_out, (q, k, v), attend_unpaged, cu_q, cu_k, *options)
        if op is torch.ops.aten._scaled_dot_product_cudnn_attention.default:
            causal = len(args) > 6 and args[6]
            out = scaled_dot_product_attention(*args[:3], is_causal=causal, enable_gqa=True, **kwargs)
            return (
                out,
                torch.empty(int(args[4])),
                *map(torch.empty, [0] * 2),
                0,
                0,
                *map(torch.empty, [0] * 3),
            )
        if op is not torch.ops.aten._flash_attention_forward.default:
            return op(*args, **kwargs)
        q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, _ = args
        qs, ks = sequences(q, cu_q), sequences(k, cu_k)
        assert (max_q, max_k, dropout) == (max(map(len, qs)), max(map(len, ks)), 0)
        options = kwargs.get("scale"), causal, [kwargs.get(f"window_size_{s}") for s in ("left", "right")]
        return attend_unpaged(q, k, v, cu_q, cu_k, *options), *(torch.empty(0) for _ in range(4))


def gradients(d_out, tensors, function, *arguments, **keywords):
    """In a thread of its own, because autograd is off below the dispatcher's modes."""

    def find():
        leaves = [x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(function(*leaves, *arguments, **keywords), leaves, d_out)

    with ThreadPoolExecutor() as thread:
        return thread.submit(find).result()


@pytest.fixture
def kernels(monkeypatch):
    fa2 = types.SimpleNamespace(
        flash_attn_with_kvcache=fa2_with_kvcache, **without_pages(fa2_varlen, keywords=["alibi_slopes"])
    )
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", fa2)
    fa4 = types.SimpleNamespace(**without_pages(fa4_varlen, keywords=["learnable_sink"], with_lse=True))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", fa4)
    fa3 = types.SimpleNamespace(
        flash_attn_with_kvcache=fa3_with_kvcache,
        get_scheduler_metadata=fa3_schedule,
        **without_pages(keywords=["attention_chunk"]),
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", fa3)
    mla = types.SimpleNamespace(
        flash_mla_with_kvcache=mla_with_kvcache,
        flash_mla_sparse_fwd=mla_sparse,
        get_mla_metadata=lambda kv_lens, rows, kv_heads: (rows, kv_heads),
    )
    monkeypatch.setitem(sys.modules, "flash_mla", mla)
    wrappers = types.SimpleNamespace(
        BatchDecodeWithPagedKVCacheWrapper=FlashInferDecode,
        BatchPrefillWithPagedKVCacheWrapper=FlashInferPrefill,
        append_paged_kv_cache=flashinfer_append,
        mla=types.SimpleNamespace(BatchMLAPagedAttentionWrapper=FlashInferMla),
    )
    monkeypatch.setitem(sys.modules, "flashinfer", wrappers)
    monkeypatch.setattr(flashinfer, "WORKSPACE_BYTES", 16)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda params: True)
    return fa2


def takes(peer, lengths, options):
    if peer.name not in TAKEN_BY.get(options, {peer.name} - {"flash-mla"}):
        return False
    if "separate append" in peer.setting:
        return "append" in OPTIONS[options]
    if peer.setting in ("CUDA cores", "a group's heads as rows") and "decode" not in lengths:
        return False
    if peer.name == "cudnn":
        square_or_unmasked = lengths in ("decode", "prefill") or (lengths, options) == ("chunks", "full")
        return square_or_unmasked and "window_size" not in OPTIONS[options]
    return (peer.name, options) != ("flashinfer", "two-sided")


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("peer", PEERS, ids=lambda peer: f"{peer.name} {peer.setting}".strip())
def test_adapter_poses_the_same_problem_or_refuses_it(kernels, peer, lengths, options):
    problem, dense = pose(*LENGTHS[lengths], **OPTIONS[options])
    if not takes(peer, lengths, options):
        with pytest.raises(NotImplementedError):
            peer.prepare(problem)
        return
    before = problem.k_cache.clone()
    options = problem.scale, problem.causal, problem.window_size, problem.softcap
    options += problem.alibi_slopes, problem.sinks
    queries = problem.q.split(problem.q_lens)
    expected = torch.cat([attend(q, *kv, *options) for q, kv in zip(queries, dense, strict=True)])
    prepared = peer.prepare(problem)
    if prepared.plan:
        prepared.plan()
    for _ in range(2):
        with TorchKernelsOnCpu():
            result = prepared.call()
        torch.testing.assert_close(prepared.output(result), expected)
    torch.testing.assert_close(problem.k_cache.double(), before.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("lengths", ["ragged-decode", "chunks", "mixed"])
@pytest.mark.parametrize(
    ("fields", "takers"),
    [
        ({"v_head_dim": 6, "latent": True}, ["flash-attn-3", "flashinfer"]),
        ({"v_head_dim": 6}, ["flash-attn-3", "flash-attn-4", "sdpa"]),
        ({"attention_chunk": 50}, ["flash-attn-3"]),
        ({"key_range": "blocks", "causal": False}, ["flashinfer"]),
        ({"tree_columns": 40, "window_size": (3, 0)}, ["flashinfer"]),
    ],
    ids=str,
)
def test_a_mask_or_a_width_is_passed_on_or_refused(kernels, fields, takers, lengths):
    q_lens, kv_lens = LENGTHS[lengths]
    sizes = {"q_heads": 4, "kv_heads": 1, "head_dim": 8, "dtype": "float64"}
    case = Case(name="", q_lens=q_lens, kv_lens=kv_lens, **sizes, **fields)
    inputs, options, took = case.inputs(), case.options, set()
    expected = paged_attention(
        inputs.q, inputs.k_cache, inputs.v_cache, *inputs.metadata, **options, **inputs.arrays
    )
    arrays = inputs.q, inputs.k_cache, inputs.caches[-1][..., : case.v_head_dim], inputs.page_table
    options |= {"latent": bool(options.pop("v_head_dim", None)), "append": True, **inputs.arrays}
    for peer in PEERS:
        with contextlib.suppress(NotImplementedError):
            prepared = peer.prepare(Problem(*arrays, q_lens, kv_lens, **options))
            if prepared.plan:
                prepared.plan()
            torch.testing.assert_close(prepared.output(prepared.call()), expected)
            took.add(peer.name)
    assert took == set(takers)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("lengths", "options", "takers"),
    [
        ("prefill", {"scale": 0.2}, "2 3 4 torch-flash cudnn sdpa"),
        ("mixed", {"window_size": (6, -1)}, "2 3 4 torch-flash sdpa"),
        ("chunks", {"causal": False}, "2 3 4 torch-flash cudnn sdpa"),
        ("mixed", {"softcap": 0.5}, "2 3 4"),
        ("prefill", OPTIONS["alibi"], "2"),
        ("mixed", OPTIONS["sinks"], "4"),
    ],
    ids=["square", "window", "full", "softcap", "alibi", "sinks"],
)
def test_a_packed_pass_is_posed_or_refused(kernels, lengths, options, takers, backward):
    problem, dense = pose(*LENGTHS[lengths], packed=True, **options)
    tensors, bounds = (problem.q, *torch.cat(dense, 1)), map(problem.cumulative, LENGTHS[lengths])
    rest = *bounds, problem.scale, problem.causal, problem.window_size, problem.softcap
    rest += problem.alibi_slopes, problem.sinks
    expected, took = attend_unpaged(*tensors, *rest), set()
    if backward:
        problem = dataclasses.replace(problem, d_out=expected.flip(0))
        expected = gradients(problem.d_out, tensors, attend_unpaged, *rest)
    for peer in PEERS:
        with contextlib.suppress(NotImplementedError), TorchKernelsOnCpu():
            prepared = peer.prepare(problem)
            for _ in range(2):
                torch.testing.assert_close(prepared.output(prepared.call()), expected)
            assert "unpaged" not in prepared.differences
            took.add(peer.name.removeprefix("flash-attn-"))
    assert took == set(takers.split())


@pytest.mark.parametrize(("lengths", "topk"), [("chunks-on-ragged-prefixes", None), ("mixed", 9)])
def test_flash_mla_poses_the_same_problem_and_alone_takes_a_top_k(kernels, monkeypatch, lengths, topk):
    monkeypatch.setattr(flash_mla, "WIDTHS", (8, 6))
    q_lens, kv_lens = LENGTHS[lengths]
    sizes = {"q_heads": 4, "kv_heads": 1, "head_dim": 8, "v_head_dim": 6, "latent": True, "page_size": 16}
    inputs = Case(name="", q_lens=q_lens, kv_lens=kv_lens, dtype="float64", topk=topk, **sizes).inputs()
    q, pool, arrays = inputs.q, inputs.k_cache, inputs.arrays
    problem = Problem(q, pool, pool[..., :6], inputs.page_table, q_lens, kv_lens, latent=True, **arrays)
    prepared = flash_mla.prepare(problem)
    expected = paged_attention(q, pool, None, *inputs.metadata, v_head_dim=6, **arrays)
    torch.testing.assert_close(prepared.output(prepared.call()), expected)
    for peer in PEERS[:-1] if topk else ():
        with pytest.raises(NotImplementedError, match="top-k"):
            peer.prepare(problem)


def test_only_flash_attn_3_takes_fp8_queries_and_no_peer_takes_token_scales(kernels):
    problem, dense = pose(*LENGTHS["mixed"], **OPTIONS["fp8"] | {"append": False})
    q = problem.q.to(torch.float8_e4m3fn)
    queries = (q.double() / 8).split(problem.q_lens)
    expected = torch.cat([attend(x, *kv, None, True, (-1, -1)) for x, kv in zip(queries, dense, strict=True)])
    took = set()
    for peer in PEERS:
        with pytest.raises(NotImplementedError, match="a scale for each token"):
            peer.prepare(dataclasses.replace(problem, token_scales=(torch.ones(1),) * 2))
        with contextlib.suppress(NotImplementedError):
            prepared = peer.prepare(dataclasses.replace(problem, q=q, q_scale=torch.tensor(1 / 8)))
            if prepared.plan:
                prepared.plan()
            torch.testing.assert_close(prepared.output(prepared.call()), expected)
            took.add(peer.name)
    assert took == {"flash-attn-3"}


def test_flash_attn_2_is_right_only_if_it_appends(kernels):
    def forgetful(*args, k, v, cache_seqlens, **options):
        return fa2_with_kvcache(*args, k=None, v=None, cache_seqlens=cache_seqlens + 1, **options)

    problem, _ = pose((1,), (3,), append=True)
    right = FLASH_ATTN_2[0].prepare(problem).call()
    kernels.flash_attn_with_kvcache = forgetful
    assert not torch.allclose(FLASH_ATTN_2[0].prepare(problem).call(), right)


def test_a_separate_append_writes_tokens_that_were_not_there():
    problem = pose(*LENGTHS["mixed"], append=True)[0].repaged(16)
    attention, append = problem.with_separate_append()
    assert not attention.append and not attention.k_cache[attention.last_slots(problem.q_lens)].any()
    append()
    torch.testing.assert_close(attention.gathered(), problem.gathered(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("peer", "lengths", "differences"),
    [
        (FLASH_ATTN_2[0], "decode", ("repaged to 256",)),
        (FLASH_ATTN_2[0], "mixed", ("repaged to 256", "no append")),
        (FLASH_ATTN_4, "decode", ("repaged to 128", "no append")),
        (FLASH_ATTN_3[0], "mixed", ("repaged to 128",)),
        (FLASH_ATTN_3[2], "mixed", ("repaged to 128",)),
        (FLASH_ATTN_2[1], "mixed", ("repaged to 256",)),
        (FLASHINFER[0], "mixed", ()),
        (CUDNN[0], "decode", ("unpaged", "no append")),
        (TORCH_FLASH, "decode", ("unpaged", "no append")),
        (SDPA, "mixed", ("unpaged", "no append", "one call per sequence")),
    ],
)
def test_differences_are_named(kernels, peer, lengths, differences):
    problem, _ = pose(*LENGTHS[lengths], append=True)
    assert peer.prepare(problem).differences == differences


def test_nothing_differs_where_the_work_is_the_same(kernels):
    problem, _ = pose(*LENGTHS["decode"])
    assert FLASH_ATTN_2[0].prepare(problem.repaged(256)).differences == ()


@pytest.mark.parametrize("lengths", LENGTHS)
def test_torch_flash_passes_the_operators_shape_rules(lengths):
    problem, _ = pose(*LENGTHS[lengths], dtype=torch.bfloat16, head_dim=64)
    arrays = {name: getattr(problem, name).to("meta") for name in ("q", "k_cache", "v_cache", "page_table")}
    prepared = TORCH_FLASH.prepare(dataclasses.replace(problem, **arrays))
    out = prepared.output(prepared.call())
    assert (out.shape, out.dtype) == (problem.q.shape, torch.bfloat16)


def test_every_peer_but_sdpa_says_why_a_cpu_will_not_do():
    obstacles = {peer.name: peer.obstacle(torch.device("cpu")) for peer in PEERS}
    assert obstacles.pop("sdpa") is None
    others = "flash-attn-2", "flash-attn-3", "flash-attn-4", "flashinfer", "torch-flash", "cudnn", "flash-mla"
    assert obstacles == dict.fromkeys(others, "needs an NVIDIA GPU")


def test_a_broken_package_is_a_reason(tmp_path, monkeypatch):
    (tmp_path / "built_for_another_torch.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "peer (OSError: undefined symbol)" in needs_module("built_for_another_torch", "peer")
    assert needs_module("json", "json") is None


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 4), (5, 4)])
def test_lengths_the_peers_disagree_on_are_refused(q_len, kv_len):
    with pytest.raises(ValueError, match="sequence 1"):
        pose((1, q_len), (1, kv_len))


COMPILE_FA4 = """
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only
from flash_attn.cute import interface
from torch_ref.peers import Problem
from torch_ref.peers.flash_attn_4 import FLASH_ATTN_4

def on_gpu(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

for compiled, (q_lens, q_heads) in enumerate([((1, 1), 16), ((70, 3), 20)], 1):
    q = torch.zeros(sum(q_lens), q_heads, 128, dtype=torch.bfloat16)
    cache, table = q.new_zeros(10, 64, 4, 128), torch.zeros(2, 5, dtype=torch.int32)
    options = {"softcap": 50.0, "sinks": torch.zeros(q_heads)} if compiled == 1 else {}
    prepared = FLASH_ATTN_4.prepare(Problem(q, cache, cache, table, q_lens, (300, 70), **options))
    with FakeTensorMode():
        args, keywords = tree_map_only(torch.Tensor, on_gpu, (prepared.call.args, prepared.call.keywords))
        out = prepared.output(prepared.call.func(*args, **keywords))
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert len(interface._flash_attn_fwd.compile_cache.cache) == compiled
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="FlashAttention-4 installs only on Linux")
def test_flash_attn_4_accepts_the_calls_and_compiles_them_for_hopper():
    hopper = {"FLASH_ATTENTION_ARCH": "sm_90", "CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_NUM_SMS": "132"}
    child = subprocess.run(
        [sys.executable, "-c", COMPILE_FA4],
        env=os.environ | hopper,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
