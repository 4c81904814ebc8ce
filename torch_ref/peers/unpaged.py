"""The forward or the backward pass of a kernel that takes no pages."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_ref.peers.peer import Prepared, no_append
from torch_ref.peers.problem import Problem

type Bind = Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]  # From q, K and V to the kernel's call.


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a kernel takes [tokens, heads, dim]: as one tensor for each of its calls."""

    split: Callable[[Tensor, Sequence[int]], list[Tensor]]  # It is given the sequences' lengths too.
    tokens_of: Callable[[Tensor], Tensor]  # One call's tensor, as [tokens, heads, dim] again.


def tokens_first(problem: Problem) -> Layout:
    """As they are if the lengths differ, and otherwise [batch, length, heads, dim]."""
    return Layout(lambda x, _: [x if problem.ragged else problem.batched(x)], lambda x: x.flatten(0, -3))


def heads_first(problem: Problem) -> Layout:
    return Layout(lambda x, _: [problem.batched(x).transpose(1, 2).contiguous()], ONE_BY_ONE.tokens_of)


ONE_BY_ONE = Layout(
    lambda x, lengths: [each.transpose(0, 1)[None].contiguous() for each in x.split(list(lengths))],
    lambda x: x.transpose(1, 2).flatten(0, 1),
)


def prepared(problem: Problem, bind: Bind, layout: Layout, differences: tuple[str, ...] = ()) -> Prepared:
    """A call's output may have any shape that has the elements in q's order."""
    differences = (*["unpaged"] * (not problem.packed), *no_append(problem), *differences)
    queries = layout.split(problem.q, problem.q_lens)
    operands = [queries, *(layout.split(x, problem.kv_lens) for x in problem.gathered())]
    if problem.d_out is not None:
        operands = [[x.detach().requires_grad_() for x in each] for each in operands]
    calls = list(map(bind, *operands))

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(map(layout.tokens_of, tensors)))

    def output(outs: Sequence[Tensor]) -> Tensor:
        return joined([out.reshape(*q.shape[:-1], -1) for out, q in zip(outs, queries, strict=True)])

    def gradients(found: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(joined(found[start : start + len(calls)]) for start in range(0, len(found), len(calls)))

    if problem.d_out is None:
        return Prepared(lambda: [call() for call in calls], output, differences)
    outs = [call() for call in calls]
    d_outs = list(map(Tensor.view_as, layout.split(problem.d_out, problem.q_lens), outs))
    leaves = [x for each in operands for x in each]
    backward = functools.partial(torch.autograd.grad, outs, leaves, d_outs, retain_graph=True)
    return Prepared(backward, gradients, differences)


def flash_attn(module: str, problem: Problem, **options: object) -> Prepared:
    """Versions 2, 3 and 4 share these two functions. Their backward passes add dq in any order."""
    version = importlib.import_module(module)
    attend = version.flash_attn_varlen_func if problem.ragged else version.flash_attn_func
    if problem.ragged:
        for name, lengths in ("q", problem.q_lens), ("k", problem.kv_lens):
            options |= {f"cu_seqlens_{name}": problem.cumulative(lengths), f"max_seqlen_{name}": max(lengths)}

    def call(*tensors: Tensor) -> Tensor:
        found = attend(*tensors, softmax_scale=problem.scale, causal=problem.causal, **options)
        return found if isinstance(found, Tensor) else found[0]  # Version 4 returns the LSE too.

    differences = ("not deterministic",) * (problem.d_out is not None)
    return prepared(
        problem, lambda *tensors: functools.partial(call, *tensors), tokens_first(problem), differences
    )
