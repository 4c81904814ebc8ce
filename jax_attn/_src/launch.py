"""The way into the kernels, for a call with queries and for an append alone, which has no query heads."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_attn._src.call import Call
from jax_attn._src.cotangents import Backward, Gradients
from jax_attn._src.kernels import append, backward, decode_sm80, mla_sm100, select
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.append import NewTokens
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private import lowering

_MAX_VECTORS = 2**31  # The append counts them in an int32.


def kernel_name(call: Call, target: Target) -> str | None:
    """Raises NotImplementedError with the reason if none serves the call. None if it needs no kernel."""
    if any(map(jax.export.is_symbolic_dim, shape := call.cache.arrays[0].shape)):
        raise NotImplementedError(f"the Pallas kernels need a pool of fixed size, and {shape} is symbolic")
    if call.q.shape[1]:
        name = select.name_of(select.kernel_for(call, target))
    elif call.new is not None and not target.interpret:  # The interpreter's append is XLA's.
        name = _append_kernel(call, target)
    else:
        return None
    return name if len(call.q) else None


def variant(call: Call, target: Target) -> tuple[object, ...]:
    """The kernel's name, and the choices in its code that follow from the call's size."""
    name = kernel_name(call, target)
    if name == select.name_of(mla_sm100):
        config = mla_sm100.Config.of(call, target)
        return name, config.blocks, config.streams
    return name, name == select.name_of(decode_sm80) and bool(decode_sm80.Config.of(call, target).prompts)


def for_a_sample(call: Call, target: Target) -> Target:
    """On a whole card, no block of a small call would take a second work tile as it does in a large one."""
    streams = (
        kernel_name(call, target) == select.name_of(mla_sm100) and mla_sm100.Config.of(call, target).streams
    )
    return dataclasses.replace(target, num_sms=8) if streams else target


def attend(call: Call, target: Target) -> select.Results:
    def kernels(call: Call) -> select.Results:
        if call.q.shape[1]:
            return select.attend(call, target)
        out = jnp.zeros((len(call.q), 0, call.cache.v_head_dim), jnp.float32)
        return out, out[..., 0], append.appended(call, target).cache

    return lowering.with_kernels(kernels, call, interpret=target.interpret)


class BackwardVariant(NamedTuple):
    """What decides the backward kernels' code, beside the call's options."""

    of_q: bool
    of_pools: bool
    splits: int


def backward_variant(given: Backward, target: Target) -> BackwardVariant:
    """Of a call that a forward kernel serves. Raises NotImplementedError with the reason if there is none."""
    if need := backward.refusal(given.call, target):
        raise NotImplementedError(f"the Pallas kernels need {need}")
    return BackwardVariant(given.of_q, given.of_pools, backward.splits(given.call, target))


def gradients(given: Backward, target: Target, splits: int) -> Gradients:
    return lowering.with_kernels(lambda own: backward.gradients(own, target, splits), given, interpret=False)


@contextlib.contextmanager
def usual_settings() -> Iterator[None]:
    """For tracing a kernel. JAX's leak checker trips on the refs that Pallas's own scoped memory holds."""
    with (
        jax.check_tracer_leaks(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def _append_kernel(call: Call, card: Target) -> str:
    cache, new = call.cache, NewTokens.of(call.new or (), call.params)
    widths, vectors = [x.shape[-1] for x in new.tokens], cache.arrays[0].size // cache.head_dim
    limits = {
        f"compute capability 8.0 to 12.x, and the {card.name} has {card.compute_capability}": card.is_known,
        f"a pool of 16 bits or FP8, and k_cache has dtype {cache.dtype}": cache.dtype.itemsize <= 2,
        f"a head_dim that is a multiple of 8, and the tokens have {widths}": all(x % 8 == 0 for x in widths),
        "tokens that come in FP8 to have the pool's dtype and no scale": new.convertible(cache),
        f"k_cache to hold under {_MAX_VECTORS} vectors, and it holds {vectors}": vectors < _MAX_VECTORS,
    }
    if need := next((need for need, met in limits.items() if not met), None) or kv_tile.refusal(call):
        raise NotImplementedError(f"the Pallas kernels need {need}")
    return "append"
