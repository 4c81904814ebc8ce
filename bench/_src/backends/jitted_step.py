"""A JAX backend's step: the append, if there is one, and the attention in one `jit`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array
from torch import Tensor
from torch.nn.functional import pad

import jax_attn
from bench._src.backends import command_buffers
from bench._src.backends.backend import OurPrepared, OurProblem, named_kernel
from jax_attn._tools import Implementation, Unpaged, kernel_name, untried
from parity._tools import bridge
from torch_ref.peers import Prepared, Problem

type Attend = Callable[..., Array]
type Program = jax.stages.Wrapped


def ours(implementation: Implementation, problem: Problem) -> Prepared:
    options: dict[str, Any] = {"implementation": untried(implementation, problem.q.shape[-1])}
    if isinstance(problem, OurProblem):
        names = (
            ("batch_invariant",) if problem.packed else ("batch_invariant", "share_prefixes", "empty_rows")
        )
        options |= {name: getattr(problem, name) for name in names}
    if not problem.packed:
        return step(jax_attn.paged_attention, problem, **options)
    bounds = {
        "cu_q_lens": problem.cumulative(problem.q_lens),
        "cu_kv_lens": problem.cumulative(problem.kv_lens),
    }
    options |= _static_options(problem)
    kernel = named_kernel(_packed_kernel(problem, options), backward=problem.d_out is not None)
    found = packed(functools.partial(jax_attn.varlen_attention, **options), problem, bounds | problem.arrays)
    return OurPrepared(**vars(found), kernel=kernel)


def _packed_kernel(problem: Problem, options: dict[str, Any]) -> str:
    """To the kernels, packed K and V are pools with pages of one token."""
    q, total = bridge.to_jax(problem.q), sum(problem.kv_lens)
    pools = tuple(
        jax.ShapeDtypeStruct((total, 1, *x.shape[2:]), q.dtype) for x in (problem.k_cache, problem.v_cache)
    )
    lengths, bounds = (jax.ShapeDtypeStruct((problem.batch + more,), "int32") for more in (0, 1))
    arrays = jax.tree.map(bridge.to_jax, problem.arrays) | {"page_starts": lengths}
    return kernel_name((q, pools, (), (Unpaged(total), lengths, bounds)), arrays, **options)


def packed(attend: Attend, problem: Problem, keywords: dict[str, Tensor]) -> Prepared:
    """`attend` takes q, K and V without pages, and those arrays. A backward pass is timed alone."""
    tensors, arrays = jax.tree.map(bridge.to_jax, ((problem.q, *problem.gathered()), keywords))
    if problem.d_out is None:
        return prepared(jit(attend), *tensors, **arrays)
    forward = jit(lambda tensors, arrays: jax.vjp(functools.partial(attend, **arrays), *tensors)[1])
    backward = jit(lambda pull_back, d_out: pull_back(d_out))
    found = prepared(backward, jax.block_until_ready(forward(tensors, arrays)), bridge.to_jax(problem.d_out))
    return dataclasses.replace(found, output=functools.partial(jax.tree.map, bridge.to_torch))


def step(attend: Attend, problem: Problem, *, empty_rows: int = 0, **options: Hashable) -> Prepared:
    """`attend` takes the arguments of `jax_attn.paged_attention`, and the static `options`."""
    new: tuple[Any, ...] = ()
    if problem.append:
        problem, new = _before_the_append(problem)
    empty = (0,) * empty_rows
    cu_q_lens = None if problem.decode and not empty else problem.cumulative(problem.q_lens + empty)
    table = pad(problem.page_table, (0, 0, 0, empty_rows), value=-1)
    metadata = table, problem.int32(problem.kv_lens + empty), cu_q_lens
    q, caches, metadata = jax.tree.map(
        bridge.to_jax, (problem.q, (problem.k_cache, None if problem.latent else problem.v_cache), metadata)
    )
    if problem.token_scales:
        scales = (*map(bridge.to_jax, problem.token_scales), None)
        caches = tuple(
            x if y is None else jax_attn.Quantized(x, y) for x, y in zip(caches, scales, strict=False)
        )
    options |= _static_options(problem)
    arrays = jax.tree.map(bridge.to_jax, problem.arrays)
    attend_only, append_and_attend = jitted(attend, **options)
    kernel = ""
    if attend is jax_attn.paged_attention:
        kernel = kernel_name((q, caches, new, metadata), arrays, **options)
    if not new:
        return OurPrepared(**vars(prepared(attend_only, q, *caches, *metadata, **arrays)), kernel=kernel)

    def call() -> Array:
        nonlocal caches
        out, *caches = append_and_attend(q, *caches, *new, *metadata, **arrays)
        return out

    return OurPrepared(
        call,
        bridge.to_torch,
        (),
        None,
        lambda: _peak_bytes(append_and_attend, q, *caches, *new, *metadata, **arrays),
        kernel,
    )


def _before_the_append(problem: Problem) -> tuple[Problem, tuple[Array | None, ...]]:
    """With pools of its own from which the queries' tokens are erased, and those tokens."""
    k_cache, v_cache, *scales = (x.clone() for x in (problem.k_cache, problem.v_cache, *problem.token_scales))
    problem = dataclasses.replace(problem, k_cache=k_cache, v_cache=v_cache, token_scales=tuple(scales))
    k_new, v_new = problem.real(*problem.take_out_new_tokens())
    new = (
        problem.new
        if scales and isinstance(problem, OurProblem)
        else (k_new, None if problem.latent else v_new)
    )
    return problem, jax.tree.map(bridge.to_jax, new)


def _static_options(problem: Problem) -> dict[str, Any]:
    rare = {
        "softcap": problem.softcap,
        "attention_chunk": problem.attention_chunk,
        "v_head_dim": problem.latent and problem.v_cache.shape[-1],
        "topk_block_size": problem.topk_indices is not None and problem.topk_block_size,
    }
    always = {"scale": problem.scale, "causal": problem.causal, "window_size": problem.window_size}
    return always | {name: value for name, value in rare.items() if value}


def prepared(
    program: Program, *arguments: Array | None, differences: tuple[str, ...] = (), **arrays: Array
) -> Prepared:
    reserved = functools.partial(_peak_bytes, program, *arguments, **arrays)
    return Prepared(
        functools.partial(program, *arguments, **arrays), bridge.to_torch, differences, None, reserved
    )


def jit(function: Callable[..., object], donate_argnums: tuple[int, ...] = ()) -> Program:
    return jax.jit(function, compiler_options=command_buffers.OPTIONS, donate_argnums=donate_argnums)


@functools.cache
def jitted(attend: Attend, **options: Any) -> tuple[Program, Program]:
    """The programs that are timed. They take the arguments of `paged_attention` and `append_and_attend`."""
    ours = attend is jax_attn.paged_attention
    both = jax_attn.append_and_attend if ours else functools.partial(_scatter_and_attend, attend)
    return jit(functools.partial(attend, **options)), jit(
        functools.partial(both, **options), donate_argnums=(1, 2)
    )


def _scatter_and_attend(
    attend: Attend,
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k_new: Array,
    v_new: Array,
    *metadata: Array,
    **options: Any,
) -> tuple[Array, ...]:
    scales = {name: options[name] for name in ("k_scale", "v_scale") if name in options}
    caches = jax_attn.append_kv(k_cache, v_cache, k_new, v_new, *metadata, **scales, implementation="xla")
    return attend(q, *caches, *metadata, **options), *caches


def _peak_bytes(program: Program, *arguments: Array | None, **arrays: Array) -> int:
    """XLA plans every buffer of a call when it compiles. An output that reuses a donated input is free."""
    plan = memory_plan(program.lower(*arguments, **arrays))
    return plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes


def memory_plan(lowered: jax.stages.Lowered) -> Any:
    return lowered.compile().memory_analysis()
