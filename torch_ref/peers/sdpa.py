"""torch's `scaled_dot_product_attention`, on whichever backend torch picks. It runs on CPUs too."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

from torch_ref.peers import unpaged
from torch_ref.peers.peer import Peer, Prepared
from torch_ref.peers.problem import Problem


def prepare(problem: Problem) -> Prepared:
    problem.allow("a V unlike K", "packed K and V")
    differences = ("one call per sequence",) * problem.ragged
    if problem.d_out is not None and problem.q.is_cpu and problem.q.itemsize == 2:
        # On a CPU its 16-bit dk and dv break the pass rule for a large GQA group.
        wide = {name: getattr(problem, name).float() for name in ("q", "k_cache", "v_cache", "d_out")}
        problem, differences = dataclasses.replace(problem, **wide), (*differences, "backward in float32")
    layout = unpaged.ONE_BY_ONE if problem.ragged else unpaged.heads_first(problem)
    return unpaged.prepared(problem, functools.partial(dense_call, problem), layout, differences)


def dense_call(
    problem: Problem, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """One call on tensors of [batch, heads, length, head_dim]."""
    (batch, _, q_len, head_dim), (_, kv_heads, kv_len, _) = q.shape, k.shape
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
