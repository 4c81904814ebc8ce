"""FlashAttention-3's `flash_attn_with_kvcache`, which takes ragged queries and can also append."""

import functools
from typing import Any

import torch

from torch_ref.peers import unpaged
from torch_ref.peers.peer import Peer, Prepared, appending_first, needs_ampere, needs_module, repaged_to
from torch_ref.peers.problem import Option, Problem

MODULE = "flash_attn_interface"
PAGE_SIZE = 128  # It loads by TMA only if a page is a multiple of its key tile.


def obstacle(device: torch.device) -> str | None:
    return needs_ampere(device) or needs_module(MODULE, "flash-attn-3")


def prepare(problem: Problem, *, planned: bool, fused: bool) -> Prepared:
    fp8: tuple[Option, ...] = ("an FP8 pool", "FP8 queries")  # It takes neither without the other.
    fp8 = fp8 if problem.q.dtype == torch.float8_e4m3fn and not (problem.append or problem.latent) else ()
    problem.allow("softcap", "chunks", "a V unlike K", "a latent pool", "packed K and V", *fp8)
    if problem.packed:
        if planned or not fused:
            raise NotImplementedError("a packed call has no plan and no append")
        if problem.attention_chunk and problem.d_out is not None:
            raise NotImplementedError("its backward pass has no chunks")
        options = {"softcap": problem.softcap or 0.0, "attention_chunk": problem.attention_chunk or 0}
        return unpaged.flash_attn(MODULE, problem, window_size=problem.window_size, **options)
    paged = problem.repaged(PAGE_SIZE)
    adapt = functools.partial(with_kvcache, planned=planned, differences=repaged_to(PAGE_SIZE, problem))
    return adapt(paged) if fused else appending_first(paged, adapt)


def with_kvcache(problem: Problem, *, planned: bool, differences: tuple[str, ...]) -> Prepared:
    from flash_attn_interface import flash_attn_with_kvcache, get_scheduler_metadata

    qv = None
    if problem.latent:
        problem, qv = problem.absorbed()
        qv = qv if problem.ragged_q else problem.batched(qv)
    max_q = max(problem.q_lens)
    cu_q_lens = problem.cumulative(problem.q_lens) if problem.ragged_q else None
    cached = problem.int32(problem.kv_lens)
    tokens = [problem.q]
    if problem.append:
        tokens += problem.take_out_new_tokens()
        cached -= problem.int32(problem.q_lens)
    q, *new = tokens if problem.ragged_q else map(problem.batched, tokens)
    # The plan is valid only for a call with these same arguments.
    shared: dict[str, Any] = {
        "cache_seqlens": cached,
        "cu_seqlens_q": cu_q_lens,
        "cu_seqlens_k_new": cu_q_lens if new else None,
        "max_seqlen_q": max_q,
        "causal": problem.causal,
        "window_size": problem.window_size,
        "attention_chunk": problem.attention_chunk or 0,
        "num_splits": 0,  # Its own heuristic.
    }
    descales = {
        name.replace("scale", "descale"): scale.expand(problem.batch, problem.k_cache.shape[2]).contiguous()
        for name, scale in problem.arrays.items()
        if name.endswith("_scale")
    }
    schedule = None

    def plan() -> None:
        nonlocal schedule
        schedule = get_scheduler_metadata(
            batch_size=problem.batch,
            max_seqlen_k=problem.page_table.shape[1] * PAGE_SIZE,
            num_heads_q=q.shape[-2],
            num_heads_kv=problem.k_cache.shape[2],
            headdim=q.shape[-1],
            headdim_v=problem.v_cache.shape[-1],
            qkv_dtype=q.dtype,
            page_size=PAGE_SIZE,
            max_seqlen_k_new=max_q if new else 0,
            has_softcap=bool(problem.softcap),
            **shared,
        )

    def call() -> torch.Tensor:
        return flash_attn_with_kvcache(
            q,
            problem.k_cache,
            problem.v_cache,
            *new,
            qv=qv,
            page_table=problem.page_table,
            softmax_scale=problem.scale,
            softcap=problem.softcap or 0.0,
            scheduler_metadata=schedule,
            **descales,
            **shared,
        )

    return Prepared(call, lambda out: out.reshape(problem.out_shape), differences, plan if planned else None)


FLASH_ATTN_3 = tuple(
    Peer("flash-attn-3", obstacle, functools.partial(prepare, planned=planned, fused=fused), plan + append)
    for fused, append in ((True, ""), (False, ", separate append"))
    for planned, plan in ((True, "planned ahead"), (False, "planned in the call"))
)
