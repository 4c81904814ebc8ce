"""FlashAttention-4, which compiles a kernel on the first call of each kind."""

import functools

import torch

from torch_ref.peers import unpaged
from torch_ref.peers.peer import Peer, Prepared, needs_ampere, needs_module, no_append, repaged_to
from torch_ref.peers.problem import Problem

MODULE = "flash_attn.cute"
PAGE_SIZE = 128  # Its key tile on Hopper up to head_dim 128. Pages of any other size do not load by TMA.


def obstacle(device: torch.device) -> str | None:
    return needs_ampere(device) or needs_module(MODULE, "flash-attn-4")


def prepare(problem: Problem) -> Prepared:
    from flash_attn.cute import flash_attn_varlen_func

    problem.allow("softcap", "sinks", "a V unlike K", "packed K and V")
    window = tuple(None if side < 0 else side for side in problem.window_size)
    options = {"window_size": window, "softcap": problem.softcap or 0.0, "learnable_sink": problem.sinks}
    if problem.packed:
        return unpaged.flash_attn(MODULE, problem, **options)
    paged = problem.repaged(PAGE_SIZE)  # Also at the same size: it needs the unused rows to be finite.
    call = functools.partial(
        flash_attn_varlen_func,
        problem.q if problem.ragged_q else problem.batched(problem.q),
        paged.k_cache,
        paged.v_cache,
        cu_seqlens_q=problem.cumulative(problem.q_lens) if problem.ragged_q else None,
        max_seqlen_q=max(problem.q_lens),
        max_seqlen_k=max(problem.kv_lens),
        seqused_k=problem.int32(problem.kv_lens),
        page_table=paged.page_table,
        softmax_scale=problem.scale,
        causal=problem.causal,
        **options,
    )
    differences = repaged_to(PAGE_SIZE, problem) + no_append(problem)
    return Prepared(call, lambda out_and_lse: out_and_lse[0].reshape(problem.out_shape), differences)


FLASH_ATTN_4 = Peer("flash-attn-4", obstacle, prepare)
