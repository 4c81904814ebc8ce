"""A JAX backend's step: the append, if there is one, and the attention in one `jit`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

import jax_attn
from bench._src.backends import command_buffers
from jax_attn._tools import Implementation
from parity._tools import bridge
from torch_ref.peers import Prepared, Problem

type Attend = Callable[..., Array]


def ours(implementation: Implementation, problem: Problem) -> Prepared:
    return step(jax_attn.paged_attention, problem, implementation=implementation)


def step(attend: Attend, problem: Problem, **options: Any) -> Prepared:
    """`attend` takes the arguments of `jax_attn.paged_attention`, and the static `options`."""
    new: tuple[Array, ...] = ()
    if problem.append:
        problem = dataclasses.replace(
            problem, k_cache=problem.k_cache.clone(), v_cache=problem.v_cache.clone()
        )
        new = tuple(map(bridge.to_jax, problem.take_out_new_tokens()))
    cu_q_lens = None if problem.decode else problem.cumulative(problem.q_lens)
    metadata = problem.page_table, problem.int32(problem.kv_lens), cu_q_lens
    q, caches, metadata = jax.tree.map(
        bridge.to_jax, (problem.q, (problem.k_cache, problem.v_cache), metadata)
    )
    options |= {"scale": problem.scale, "causal": problem.causal, "window_size": problem.window_size}
    attend_only, append_and_attend = jitted(attend, **options)
    if not new:
        return prepared(attend_only, q, *caches, *metadata)

    def call() -> Array:
        nonlocal caches
        out, *caches = append_and_attend(q, *caches, *new, *metadata)
        return out

    return Prepared(
        call, bridge.to_torch, (), None, lambda: _peak_bytes(append_and_attend, q, *caches, *new, *metadata)
    )


def prepared(program: Any, *arguments: Any, differences: tuple[str, ...] = ()) -> Prepared:
    reserved = functools.partial(_peak_bytes, program, *arguments)
    return Prepared(functools.partial(program, *arguments), bridge.to_torch, differences, None, reserved)


def jit(function: Callable[..., Any], **options: Any) -> Any:
    return jax.jit(function, compiler_options=command_buffers.OPTIONS, **options)


@functools.cache
def jitted(attend: Attend, **options: Any) -> tuple[Any, Any]:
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
    *metadata: Any,
    **options: Any,
) -> tuple[Array, ...]:
    caches = jax_attn.append_kv(k_cache, v_cache, k_new, v_new, *metadata, implementation="xla")
    return attend(q, *caches, *metadata, **options), *caches


def _peak_bytes(program: Any, *arguments: Any) -> int:
    """XLA plans every buffer of a call when it compiles. An output that reuses a donated input is free."""
    plan = program.lower(*arguments).compile().memory_analysis()
    return plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
