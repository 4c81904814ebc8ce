"""Runs a case through JAX and through the reference, and judges every step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

import jax_attn
from jax_attn._tools import Implementation, Unpaged, is_interpreted, kernel_name, untried
from parity._src import bridge, gradient_rule, rule
from parity._src.calls import Arguments
from parity._src.cases.case import APPEND_OPTIONS, Case, Inputs
from parity._src.result import Result, Step
from torch_ref.backward import Gradients

Caches = tuple[Any, Any]  # Pools of any format. The second may be None.


@dataclasses.dataclass(frozen=True)
class Subject:
    """The functions under test. They take jax_attn's arguments, and are traced under `jit`."""

    paged_attention: Callable[..., tuple[Array, Array]]
    append_kv: Callable[..., Caches]
    append_and_attend: Callable[..., Any] | None = None  # If given, it serves the steps that append.
    varlen_attention: Callable[..., tuple[Array, Array]] = jax_attn.varlen_attention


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
    caches = tuple(map(bridge.pool_to_jax, first.pools))
    try:
        # A refusal comes while tracing. The same exception from a later stage is a fault, and propagates.
        _append_and_attend.trace(*static, caches, *_arguments(case, first, 0))
    except NotImplementedError as refusal:
        return Result(case, implementation, device, reason=str(refusal))

    kernel, steps = kernel_of(case, first, implementation), []
    for step, inputs in enumerate(itertools.chain([first], each_step)):
        results = _append_and_attend(*static, caches, *_arguments(case, inputs, step))
        out, lse, caches, gradients = jax.block_until_ready(results)
        call, verdicts = rule.call_of(case, inputs), {}
        verdict = rule.expect_call(call).judge(bridge.to_torch(out), bridge.to_torch(lse))
        if gradients:
            expected = gradient_rule.expect(call, case.cotangents(inputs, step))
            verdicts = expected.judge(jax.tree.map(bridge.to_torch, gradients))
        steps.append(Step(verdict, _same_caches(caches, inputs) if case.append else None, verdicts))
    return Result(case, implementation, device, tuple(steps), kernel=kernel)


def kernel_of(case: Case, inputs: Inputs, implementation: str | Implementation) -> str:
    def like(tensor: Tensor) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tensor.shape, jnp.dtype(str(tensor.dtype).removeprefix("torch.")))

    new = () if inputs.k_new is None else (inputs.k_new, inputs.v_new)
    q, new, (table, *lengths), arrays = jax.tree.map(like, (inputs.q, new, inputs.metadata, inputs.arrays))
    caches = tuple(bridge.pool_to_jax(cache, like) for cache in inputs.pools)
    shapes = q, caches, new, (Unpaged(len(inputs.k_cache)) if case.packed else table, *lengths)
    return kernel_name(shapes, arrays, **static_options(case), implementation=implementation)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="caches")
def _append_and_attend(
    subject: Subject,
    implementation: str,
    options: tuple[tuple[str, object], ...],
    caches: Caches,
    q: Array,
    new: tuple[Array | None, ...],
    metadata: tuple[Array | None, ...],
    arrays: dict[str, Array],
    cotangents: tuple[Array, Array | None] | None,
) -> tuple[Array, Array, Caches, Gradients | None]:
    """Without a table in `metadata`, the sequences are packed."""
    keywords = {**dict(options), **arrays, "return_lse": True, "implementation": implementation}

    def attend(q: Array, k_cache: Any, v_cache: Any, **changes: Array) -> tuple[Array, Array]:
        if metadata[0] is not None:
            return subject.paged_attention(q, k_cache, v_cache, *metadata, **keywords | changes)
        k, v = jax.tree.map(lambda x: x[:, 0], (k_cache, v_cache))
        return subject.varlen_attention(q, k, v, *metadata[1:], **keywords | changes)

    gradients = None
    if new and subject.append_and_attend and not cotangents:
        out, lse, k_cache, v_cache = subject.append_and_attend(q, *caches, *new, *metadata, **keywords)
        caches = k_cache, v_cache
    else:
        if new:
            storage = {name: keywords[name] for name in APPEND_OPTIONS if name in keywords}
            caches = subject.append_kv(*caches, *new, *metadata, **storage, implementation=implementation)
        if cotangents:
            out, lse, gradients = differentiated(attend, q, caches, arrays.get("sinks"), cotangents)
        else:
            out, lse = attend(q, *caches)
    dtype = keywords.get("out_dtype", "bfloat16" if q.itemsize == 1 else q.dtype)
    if (out.dtype, lse.dtype) != (dtype, "float32"):
        raise TypeError(f"got {out.dtype} output and {lse.dtype} LSE; they must be {dtype} and float32")
    return out, lse, caches, gradients


def differentiated(
    attend: Callable[..., tuple[Array, Array]],
    q: Array,
    caches: Caches,
    sinks: Array | None,
    cotangents: tuple[Array, Array | None],
) -> tuple[Array, Array, Gradients]:
    """The output, the LSE and the gradients of `attend(q, *caches, sinks=sinks)`. An 8-bit pool has none."""
    fixed, (d_out, d_lse) = caches[0].dtype.itemsize == 1, cotangents

    def function(q: Array, k: Any, v: Any, sinks: Array | None) -> tuple[tuple[Array, Array | None], Array]:
        out, lse = attend(q, *(caches if fixed else (k, v)), **({} if sinks is None else {"sinks": sinks}))
        return (out, None if d_lse is None else lse), lse

    k, v = (None, None) if fixed else caches
    results, pull_back, lse = jax.vjp(function, q, k, v, sinks, has_aux=True)
    out, used = results
    return out, lse, Gradients(*pull_back((d_out.astype(out.dtype), None if used is None else d_lse)))


def _arguments(case: Case, inputs: Inputs, step: int) -> tuple[Any, ...]:
    """Those of `_append_and_attend` after the caches."""
    metadata: tuple[Tensor | None, ...] = tuple(x for x in inputs.metadata if x is not None)
    arrays = dict(inputs.arrays)
    if case.packed:
        starts, cu_q_lens = arrays.pop("page_starts"), inputs.cu_q_lens
        if cu_q_lens is None:
            cu_q_lens = torch.arange(len(starts) + 1, dtype=torch.int32, device=starts.device)
        cu_kv_lens = torch.cat([starts, starts[-1:] + inputs.kv_lens[-1:]])
        metadata = None, cu_q_lens, None if torch.equal(cu_q_lens, cu_kv_lens) else cu_kv_lens
    new = () if inputs.k_new is None else (inputs.k_new, inputs.v_new)
    cotangents = tuple(case.cotangents(inputs, step)) if case.gradients else None
    return jax.tree.map(bridge.to_jax, (inputs.q, new, metadata, arrays, cotangents))


def _same_caches(caches: Caches, inputs: Inputs) -> bool:
    pairs = zip(jax.tree.leaves(caches), jax.tree.leaves(inputs.pools), strict=True)
    return all(rule.same_bits(bridge.to_torch(got), want) for got, want in pairs)
