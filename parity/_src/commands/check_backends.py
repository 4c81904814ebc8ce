"""Runs our implementations and the peers on a saved call that has no output."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

import jax_attn
from jax_attn._tools import kernel_name, tuning, untried
from parity._src import bridge, calls, runner
from parity._src.calls import Arguments
from parity._src.dumps.dump import Dump
from parity._src.user_kernel import POSITIONAL
from torch_ref.backward import Cotangents, Gradients
from torch_ref.peers import PEERS, Peer, Prepared, Problem

MAX_INTERPRETED_SCORES = 2**20  # Unless it is asked for by name.
MAX_CPU_PEER_MASK = 2**26  # SDPA holds a sequence's whole mask.
PEER_OPTIONS = {*POSITIONAL, "scale", "causal", "window_size", "softcap", "attention_chunk", "out_dtype"}

# Gives the dump with its results, and our kernel's name. Raises NotImplementedError for a refused call.
Run = Callable[[], tuple[Dump, str | None]]


def available(dump: Dump, implementations: Sequence[str]) -> Iterator[tuple[str, Run]]:
    """A dump that has cotangents gets gradients too."""
    device, call = bridge.default_device(), dump.call
    small = int(calls.key_ranges(call).keys.sum()) * call.q.shape[1] <= MAX_INTERPRETED_SCORES
    default = ("pallas", "xla") if device == "cuda" else ("xla", "interpret")[: 1 + small]
    for implementation in implementations or default:
        yield implementation, functools.partial(_ours, dump, implementation)
    for peer in () if implementations else PEERS:
        if peer.obstacle(torch.device(device)) is None:
            yield f"{peer.name} {peer.setting}".strip(), functools.partial(_peer, dump, peer, device)


def _ours(dump: Dump, implementation: Any) -> tuple[Dump, str]:
    if (call := dump.call).q.dtype == torch.float64:
        raise NotImplementedError("q is float64")
    device, arguments = runner.device_for(implementation), calls.arguments(call)

    def to_jax(x: Tensor) -> jax.Array:
        return bridge.to_jax(x.to(device))

    q, *caches = (bridge.pool_to_jax(arguments.pop(name), to_jax) for name in POSITIONAL[:3])
    metadata = jax.tree.map(to_jax, [arguments.pop(name, None) for name in POSITIONAL[3:]])
    arrays = {name: to_jax(x) for name, x in arguments.items() if isinstance(x, Tensor)}
    static = {name: x for name, x in arguments.items() if name not in arrays}
    static["implementation"] = untried(implementation, call.q.shape[-1])
    if call.out_dtype:
        static["out_dtype"] = str(call.out_dtype).removeprefix("torch.")

    @jax.jit
    def run(q: Any, caches: Any, metadata: Any, arrays: Any, cotangents: Any) -> tuple[Any, ...]:
        def attend(*own: Any, **changes: Any) -> Any:
            return jax_attn.paged_attention(*own, *metadata, **static | arrays | changes, return_lse=True)

        if cotangents is None:
            return *attend(q, *caches), None
        return runner.differentiated(attend, q, caches, arrays.get("sinks"), cotangents)

    cotangents = dump.cotangents and Cotangents(
        *map(_like, dump.cotangents, (call.out_dtype or call.dtype, torch.float32))
    )
    inputs = q, tuple(caches), metadata, arrays, jax.tree.map(to_jax, cotangents)
    try:
        run.trace(*inputs)
    except tuning.BadTable:
        raise
    except (TypeError, ValueError) as refusal:  # Such as a pool of another dtype than q's.
        raise NotImplementedError(str(refusal).splitlines()[0]) from refusal
    out, lse, gradients = jax.tree.map(lambda x: bridge.to_torch(x).cpu(), run(*inputs))
    kernel = kernel_name((q, tuple(caches), (), metadata), arrays, **static)
    return dataclasses.replace(dump, out=out, lse=lse, cotangents=cotangents, gradients=gradients), kernel


def _like(cotangent: Any, dtype: torch.dtype) -> Any:
    return None if cotangent is None else cotangent.to(dtype)


def _peer(dump: Dump, peer: Peer, device: str) -> tuple[Dump, None]:
    call = calls.canonical(dump.call)
    if dump.cotangents and dump.cotangents.d_lse is not None:
        raise NotImplementedError("its adapter does not pass d_lse")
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
    if dump.cotangents is None:
        return dataclasses.replace(dump, out=_result(peer.prepare(problem)).cpu()), None

    packed, d_out = dataclasses.replace(problem, packed=True), dump.cotangents.d_out.to(call.q.dtype)
    backward = peer.prepare(dataclasses.replace(packed, d_out=d_out.to(device)))
    dq, *of_tokens = (x.cpu() for x in _result(backward))
    slots = tuple(x.cpu() for x in problem.last_slots(problem.kv_lens))
    dk, dv = (
        torch.zeros(pool.shape).index_put_(slots, tokens.float(), accumulate=True)
        for pool, tokens in zip((k, v), of_tokens, strict=True)
    )
    results: Arguments = {"cotangents": Cotangents(d_out), "gradients": Gradients(dq, dk, dv)}
    results |= {"out": _result(peer.prepare(packed)).cpu(), "notes": dump.notes + backward.differences}
    return dataclasses.replace(dump, call=call, **results), None


def _result(prepared: Prepared) -> Any:
    if prepared.plan:
        prepared.plan()
    return prepared.output(prepared.call())
