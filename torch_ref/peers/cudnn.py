"""cuDNN's fused attention, through the operator behind torch's SDPA, so that nothing else can stand in."""

import functools
from collections.abc import Callable

import torch

from torch_ref.peers import unpaged
from torch_ref.peers.peer import Peer, Prepared, needs_ampere
from torch_ref.peers.problem import Problem


def prepare(problem: Problem, *, heads_as_rows: bool) -> Prepared:
    problem.allow("a V unlike K", "packed K and V")
    if problem.ragged:
        raise NotImplementedError("it takes only sequences of one length")
    causal = problem.causal and not problem.decode
    if problem.windowed or (causal and problem.q_lens != problem.kv_lens):
        raise NotImplementedError("torch offers no window and no bottom-right causal mask with it")
    if heads_as_rows and not problem.decode:
        raise NotImplementedError("heads can be rows only in decode")

    def bind(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Callable[[], torch.Tensor]:
        if heads_as_rows:
            q = q.view(problem.batch, k.shape[1], -1, q.shape[-1])
        call_as_posed = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
        if not torch.backends.cuda.can_use_cudnn_attention(call_as_posed):
            raise NotImplementedError("torch says that cuDNN cannot take this shape")
        call = functools.partial(
            torch.ops.aten._scaled_dot_product_cudnn_attention.default,
            q,
            k,
            v,
            attn_bias=None,
            compute_log_sumexp=problem.d_out is not None,
            is_causal=causal,
            scale=problem.scale,
        )
        return lambda: call()[0]

    return unpaged.prepared(problem, bind, unpaged.heads_first(problem))


CUDNN = (
    Peer("cudnn", needs_ampere, functools.partial(prepare, heads_as_rows=False), "its own GQA"),
    Peer("cudnn", needs_ampere, functools.partial(prepare, heads_as_rows=True), "a group's heads as rows"),
)
