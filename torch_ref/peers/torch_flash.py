"""The FlashAttention-2 kernels that ship inside torch. They take no page table."""

import functools
from collections.abc import Callable

import torch

from torch_ref.peers import unpaged
from torch_ref.peers.peer import Peer, Prepared, needs_ampere
from torch_ref.peers.problem import Problem


def prepare(problem: Problem) -> Prepared:
    problem.allow("packed K and V")
    cu_q_lens = cu_kv_lens = None
    if problem.ragged:  # The batched entry point may split the keys whatever the number of queries.
        cu_q_lens, cu_kv_lens = problem.cumulative(problem.q_lens), problem.cumulative(problem.kv_lens)
    # Any window, even one that hides nothing, stops decode from packing a group's heads together.
    left, right = (None if side < 0 else side for side in problem.window_size)

    def bind(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Callable[[], torch.Tensor]:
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
        return lambda: call()[0]

    return unpaged.prepared(problem, bind, unpaged.tokens_first(problem))


TORCH_FLASH = Peer("torch-flash", needs_ampere, prepare)
