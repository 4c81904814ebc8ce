"""Runs a case through JAX and through the reference, and judges every step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from torch import Tensor

import jax_attn
from jax_attn._tools import Implementation, is_interpreted, kernel_name, untried
from parity._src import bridge, rule
from parity._src.calls import Arguments
from parity._src.cases.case import APPEND_OPTIONS, Case, Inputs
from parity._src.result import Result, Step

Caches = tuple[Array, Array | None]


@dataclasses.dataclass(frozen=True)
class Subject:
    """The functions under test. They take jax_attn's arguments, and are traced under `jit`."""

    paged_attention: Callable[..., tuple[Array, Array]]
    append_kv: Callable[..., Caches]
    append_and_attend: Callable[..., Any] | None = None  # If given, it serves the steps that append.


UNFUSED = Subject(jax_attn.paged_attention, jax_attn.append_kv)
LIBRARY = dataclasses.replace(UNFUSED, append_and_attend=jax_attn.append_and_attend)


def device_for(implementation: str | Implementation) -> str:
    return "cpu" if is_interpreted(cast(Implementation, implementation)) else bridge.default_device()


def static_options(case: Case) -> Arguments:
    """With `Inputs.arrays`, these are the library's keywords for the case."""
    invariance = {"batch_invariant": True} if case.batch_invariant else {}
    return case.options | {"num_splits": case.num_splits} | invariance


def run_case(case: Case, implementation: str, subject: Subject = LIBRARY) -> Result:
    """Each framework keeps its own caches from step to step, as a server would."""
    device = device_for(implementation)
    static = (subject, untried(implementation, case.head_dim), tuple(static_options(case).items()))
    each_step = case.each_step(device)
    first = next(each_step)
    caches = jax.tree.map(bridge.to_jax, (first.k_cache, first.v_cache))
    try:
        # A refusal comes while tracing. The same exception from a later stage is a fault, and propagates.
        _append_and_attend.trace(*static, caches, *_arguments(first))
    except NotImplementedError as refusal:
        return Result(case, implementation, device, reason=str(refusal))

    kernel, steps = kernel_of(case, first, implementation), []
    for inputs in itertools.chain([first], each_step):
        out, lse, caches = jax.block_until_ready(_append_and_attend(*static, caches, *_arguments(inputs)))
        verdict = rule.expect(case, inputs).judge(bridge.to_torch(out), bridge.to_torch(lse))
        steps.append(Step(verdict, _same_caches(caches, inputs) if case.append else None))
    return Result(case, implementation, device, tuple(steps), kernel=kernel)


def kernel_of(case: Case, inputs: Inputs, implementation: str | Implementation) -> str:
    def like(tensor: Tensor) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tensor.shape, jnp.dtype(str(tensor.dtype).removeprefix("torch.")))

    new = () if inputs.k_new is None else (inputs.k_new, inputs.v_new)
    arguments = inputs.q, (inputs.k_cache, inputs.v_cache), new, inputs.metadata
    shapes, arrays = jax.tree.map(like, (arguments, inputs.arrays))
    return kernel_name(shapes, arrays, **static_options(case), implementation=implementation)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="caches")
def _append_and_attend(
    subject: Subject,
    implementation: str,
    options: tuple[tuple[str, object], ...],
    caches: Caches,
    q: Array,
    new: tuple[Array | None, ...],
    metadata: tuple[Array, ...],
    arrays: dict[str, Array],
) -> tuple[Array, Array, Caches]:
    keywords = {**dict(options), **arrays, "return_lse": True, "implementation": implementation}
    if new and subject.append_and_attend:
        out, lse, k_cache, v_cache = subject.append_and_attend(q, *caches, *new, *metadata, **keywords)
        caches = k_cache, v_cache
    else:
        if new:
            storage = {name: keywords[name] for name in APPEND_OPTIONS if name in keywords}
            caches = subject.append_kv(*caches, *new, *metadata, **storage, implementation=implementation)
        out, lse = subject.paged_attention(q, *caches, *metadata, **keywords)
    dtype = keywords.get("out_dtype", q.dtype)
    if (out.dtype, lse.dtype) != (dtype, "float32"):
        raise TypeError(f"got {out.dtype} output and {lse.dtype} LSE; they must be {dtype} and float32")
    return out, lse, caches


def _arguments(inputs: Inputs) -> tuple[Array, tuple[Array | None, ...], tuple[Array, ...], dict[str, Array]]:
    def present(*tensors: Tensor | None) -> tuple[Array, ...]:
        return tuple(bridge.to_jax(tensor) for tensor in tensors if tensor is not None)

    arrays = jax.tree.map(bridge.to_jax, inputs.arrays)
    new = () if inputs.k_new is None else jax.tree.map(bridge.to_jax, (inputs.k_new, inputs.v_new))
    return bridge.to_jax(inputs.q), new, present(*inputs.metadata), arrays


def _same_caches(caches: Caches, inputs: Inputs) -> bool:
    return all(map(rule.same_bits, map(bridge.to_torch, jax.tree.leaves(caches)), inputs.caches))
