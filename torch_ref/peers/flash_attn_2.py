"""flash-attn 2. On pages: `flash_attn_with_kvcache`, or `flash_attn_varlen_func` if query lengths differ."""

import functools

import torch

from torch_ref.peers import unpaged
from torch_ref.peers.peer import (
    Peer,
    Prepared,
    appending_first,
    needs_ampere,
    needs_module,
    no_append,
    repaged_to,
)
from torch_ref.peers.problem import Problem

MODULE = "flash_attn.flash_attn_interface"
PAGE_SIZE = 256  # The smallest it accepts.


def obstacle(device: torch.device) -> str | None:
    # FlashAttention-4 also installs a package named flash_attn, without this module.
    return needs_ampere(device) or needs_module(MODULE, "flash-attn")


def prepare(problem: Problem, *, fused: bool) -> Prepared:
    problem.allow("softcap", "ALiBi", "packed K and V")
    if problem.packed and fused:
        options = {"softcap": problem.softcap or 0.0, "alibi_slopes": problem.alibi_slopes}
        return unpaged.flash_attn(MODULE, problem, window_size=problem.window_size, **options)
    paged = problem.repaged(PAGE_SIZE)
    adapt = functools.partial(
        varlen if problem.ragged_q else with_kvcache, differences=repaged_to(PAGE_SIZE, problem)
    )
    return adapt(paged) if fused else appending_first(paged, adapt)


def with_kvcache(problem: Problem, differences: tuple[str, ...]) -> Prepared:
    from flash_attn.flash_attn_interface import flash_attn_with_kvcache

    k_new = v_new = None
    cache_seqlens = problem.int32(problem.kv_lens)
    if problem.append:
        k_new, v_new = map(problem.batched, problem.take_out_new_tokens())
        cache_seqlens -= problem.q_lens[0]
    call = functools.partial(
        flash_attn_with_kvcache,
        problem.batched(problem.q),
        problem.k_cache,
        problem.v_cache,
        k=k_new,
        v=v_new,
        cache_seqlens=cache_seqlens,
        block_table=problem.page_table,
        softmax_scale=problem.scale,
        causal=problem.causal,
        window_size=problem.window_size,
        softcap=problem.softcap or 0.0,
        alibi_slopes=problem.alibi_slopes,
    )
    return Prepared(call, lambda out: out.flatten(0, 1), differences)


def varlen(problem: Problem, differences: tuple[str, ...]) -> Prepared:
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    call = functools.partial(
        flash_attn_varlen_func,
        problem.q,
        problem.k_cache,
        problem.v_cache,
        cu_seqlens_q=problem.cumulative(problem.q_lens),
        cu_seqlens_k=problem.cumulative(problem.kv_lens),
        max_seqlen_q=max(problem.q_lens),
        max_seqlen_k=max(problem.kv_lens),
        softmax_scale=problem.scale,
        causal=problem.causal,
        window_size=problem.window_size,
        softcap=problem.softcap or 0.0,
        alibi_slopes=problem.alibi_slopes,
        block_table=problem.page_table,
    )
    return Prepared(call, lambda out: out, differences + no_append(problem))


FLASH_ATTN_2 = (
    Peer("flash-attn-2", obstacle, functools.partial(prepare, fused=True)),
    Peer("flash-attn-2", obstacle, functools.partial(prepare, fused=False), "separate append"),
)
