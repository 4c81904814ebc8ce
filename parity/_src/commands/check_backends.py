"""Runs our implementations and the peers on a saved call that has no output."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

import jax_attn
from jax_attn._tools import kernel_name, tuning, untried
from parity._src import bridge, calls, runner
from parity._src.user_kernel import POSITIONAL
from torch_ref.peers import PEERS, Peer, Problem
from torch_ref.reference import Call

MAX_INTERPRETED_SCORES = 2**20  # Unless it is asked for by name.
MAX_CPU_PEER_MASK = 2**26  # SDPA holds a sequence's whole mask.
PEER_OPTIONS = {*POSITIONAL, "scale", "causal", "window_size", "softcap", "attention_chunk", "out_dtype"}

# Gives the output, the LSE and our kernel's name. Raises NotImplementedError for a call that it cannot take.
Run = Callable[[], tuple[Tensor, Tensor | None, str | None]]


def available(call: Call, implementations: Sequence[str]) -> Iterator[tuple[str, Run]]:
    device = bridge.default_device()
    small = int(calls.key_ranges(call).keys.sum()) * call.q.shape[1] <= MAX_INTERPRETED_SCORES
    default = ("pallas", "xla") if device == "cuda" else ("xla", "interpret")[: 1 + small]
    for implementation in implementations or default:
        yield implementation, functools.partial(_ours, call, implementation)
    for peer in () if implementations else PEERS:
        if peer.obstacle(torch.device(device)) is None:
            yield f"{peer.name} {peer.setting}".strip(), functools.partial(_peer, call, peer, device)


def _ours(call: Call, implementation: Any) -> tuple[Tensor, Tensor, str]:
    if call.q.dtype == torch.float64:
        raise NotImplementedError("q is float64")
    device, arguments = runner.device_for(implementation), calls.keywords(call)
    implementation = untried(implementation, call.q.shape[-1])
    arrays = {name: bridge.to_jax(x.to(device)) for name, x in arguments.items() if isinstance(x, Tensor)}
    static = {name: x for name, x in arguments.items() if name not in arrays}
    if call.out_dtype:
        static["out_dtype"] = str(call.out_dtype).removeprefix("torch.")
    attend = jax.jit(
        functools.partial(jax_attn.paged_attention, **static, return_lse=True, implementation=implementation)
    )
    try:
        attend.trace(**arrays)
    except tuning.BadTable:
        raise
    except (TypeError, ValueError) as refusal:  # Such as a pool of another dtype than q's.
        raise NotImplementedError(str(refusal).splitlines()[0]) from refusal
    out, lse = attend(**arrays)
    q, k_cache, v_cache, *metadata = (arrays.pop(name, static.pop(name, None)) for name in POSITIONAL)
    kernel = kernel_name(
        (q, (k_cache, v_cache), (), metadata), arrays, **static, implementation=implementation
    )
    return bridge.to_torch(out).cpu(), bridge.to_torch(lse).cpu(), kernel


def _peer(call: Call, peer: Peer, device: str) -> tuple[Tensor, None, None]:
    call = calls.canonical(call)
    q_lens, (k, v) = calls.cu_q_lens(call).diff(), calls.pools(call)
    if extra := sorted(calls.keywords(call).keys() - PEER_OPTIONS):
        raise NotImplementedError(f"its adapter does not pass {', '.join(extra)}")
    if {k.dtype, v.dtype, call.out_dtype or k.dtype} != {call.q.dtype} or q_lens.sum() != len(call.q):
        raise NotImplementedError("its adapter takes one dtype, and no padding rows")
    if device == "cpu" and (q_lens * call.kv_lens).max() > MAX_CPU_PEER_MASK:
        raise NotImplementedError("a sequence is too long for it on a CPU")
    try:
        problem = Problem(
            q=call.q.to(device),
            k_cache=k.contiguous().to(device),
            v_cache=v.contiguous().to(device),
            page_table=call.page_table.clamp(0, len(k) - 1).to(device),
            q_lens=tuple(q_lens.tolist()),
            kv_lens=tuple(call.kv_lens.tolist()),
            scale=call.softmax_scale,
            causal=call.causal,
            window_size=(int(call.window_size[0]), int(call.window_size[1])),
            softcap=call.softcap,
            attention_chunk=call.attention_chunk,
        )
    except ValueError as refusal:
        raise NotImplementedError(str(refusal)) from refusal
    prepared = peer.prepare(problem)
    if prepared.plan:
        prepared.plan()
    return prepared.output(prepared.call()).cpu(), None, None
