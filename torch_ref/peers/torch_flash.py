"""The FlashAttention-2 kernels that ship inside torch. They take no page table."""

import functools

import torch

from torch_ref.peers.peer import Peer, Prepared, needs_ampere, no_append
from torch_ref.peers.problem import Problem


def prepare(problem: Problem) -> Prepared:
    problem.allow()
    q, (k, v) = problem.q, problem.gathered()
    cu_q_lens = cu_kv_lens = None
    if problem.ragged:
        cu_q_lens, cu_kv_lens = problem.cumulative(problem.q_lens), problem.cumulative(problem.kv_lens)
    else:  # The batched entry point may split the keys whatever the number of queries.
        q, k, v = map(problem.batched, (q, k, v))
    # Any window, even one that hides nothing, stops decode from packing a group's heads together.
    left, right = (None if side < 0 else side for side in problem.window_size)
    call = functools.partial(
        torch.ops.aten._flash_attention_forward.default,
        q,
        k,
        v,
        cum_seq_q=cu_q_lens,
        cum_seq_k=cu_kv_lens,
        max_q=max(problem.q_lens),
        max_k=max(problem.kv_lens),
        dropout_p=0.0,
        is_causal=problem.causal,  # Bottom-right here, unlike the flag of that name in SDPA.
        return_debug_mask=False,
        scale=problem.scale,
        window_size_left=left,
        window_size_right=right,
    )
    return Prepared(
        call, lambda results: results[0].reshape(problem.q.shape), ("unpaged", *no_append(problem))
    )


TORCH_FLASH = Peer("torch-flash", needs_ampere, prepare)
