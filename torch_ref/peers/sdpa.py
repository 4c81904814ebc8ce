"""torch's `scaled_dot_product_attention`, on whichever backend torch picks. It runs on CPUs too."""

import functools
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

from torch_ref.peers.peer import Peer, Prepared, no_append
from torch_ref.peers.problem import Problem


def prepare(problem: Problem) -> Prepared:
    problem.allow()
    k, v = problem.gathered()
    differences = ("unpaged", *no_append(problem))
    if problem.ragged:
        sequences = zip(
            problem.q.split(problem.q_lens), k.split(problem.kv_lens), v.split(problem.kv_lens), strict=True
        )
        calls = [dense_call(problem, *(x[None] for x in sequence)) for sequence in sequences]
        differences += ("one call per sequence",)
    else:
        calls = [dense_call(problem, *map(problem.batched, (problem.q, k, v)))]

    def output(outs: list[torch.Tensor]) -> torch.Tensor:
        _, q_heads, head_dim = problem.q.shape
        by_head = (out.reshape(len(out), q_heads, -1, head_dim) for out in outs)
        return torch.cat([out.transpose(1, 2).flatten(0, 1) for out in by_head])

    return Prepared(lambda: [call() for call in calls], output, differences)


def dense_call(
    problem: Problem, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """One call on tensors of [batch, length, heads, head_dim]."""
    (batch, q_len, _, head_dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    attend = functools.partial(scaled_dot_product_attention, scale=problem.scale)
    windowed = problem.windowed
    if q_len == 1 and not windowed:
        # With a group's heads as the rows, each key is read once.
        return functools.partial(attend, q.view(batch, kv_heads, -1, head_dim), k, v)
    attend = functools.partial(attend, q, k, v, enable_gqa=True)
    if not windowed and (q_len == kv_len or not problem.causal):
        return functools.partial(attend, is_causal=problem.causal)  # Top-left, which a square hides.
    if not windowed and q.is_cuda:
        from torch.nn.attention.bias import causal_lower_right  # Takes seconds: it imports dynamo.

        return functools.partial(attend, attn_mask=causal_lower_right(q_len, kv_len))
    return functools.partial(attend, attn_mask=visible(problem, q_len, kv_len))


def visible(problem: Problem, q_len: int, kv_len: int) -> torch.Tensor:
    left, right = problem.window_size
    right = 0 if problem.causal else right
    mask = torch.ones(q_len, kv_len, dtype=torch.bool, device=problem.q.device)
    if left >= 0:
        mask = mask.triu(kv_len - q_len - left)
    if right >= 0:
        mask = mask.tril(kv_len - q_len + right)
    return mask


SDPA = Peer("sdpa", lambda device: None, prepare)
