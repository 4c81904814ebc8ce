"""A JAX backend's step: the append, if there is one, and the attention in one `jit`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array
from torch.nn.functional import pad

import jax_attn
from bench._src.backends import command_buffers
from bench._src.backends.backend import OurPrepared, OurProblem
from jax_attn._tools import Implementation, kernel_name, untried
from parity._tools import bridge
from torch_ref.peers import Prepared, Problem

type Attend = Callable[..., Array]
type Program = jax.stages.Wrapped


def ours(implementation: Implementation, problem: Problem) -> Prepared:
    implementation, options = untried(implementation, problem.q.shape[-1]), {}
    if isinstance(problem, OurProblem):
        options = {"share_prefixes": problem.share_prefixes, "empty_rows": problem.empty_rows}
    return step(jax_attn.paged_attention, problem, implementation=implementation, **options)


def step(attend: Attend, problem: Problem, *, empty_rows: int = 0, **options: Hashable) -> Prepared:
    """`attend` takes the arguments of `jax_attn.paged_attention`, and the static `options`."""
    new: tuple[Any, ...] = ()
    if problem.append:
        problem = dataclasses.replace(
            problem, k_cache=problem.k_cache.clone(), v_cache=problem.v_cache.clone()
        )
        k_new, v_new = map(bridge.to_jax, problem.real(*problem.take_out_new_tokens()))
        new = k_new, None if problem.latent else v_new
    empty = (0,) * empty_rows
    cu_q_lens = None if problem.decode and not empty else problem.cumulative(problem.q_lens + empty)
    table = pad(problem.page_table, (0, 0, 0, empty_rows), value=-1)
    metadata = table, problem.int32(problem.kv_lens + empty), cu_q_lens
    q, caches, metadata = jax.tree.map(
        bridge.to_jax, (problem.q, (problem.k_cache, None if problem.latent else problem.v_cache), metadata)
    )
    options |= {"scale": problem.scale, "causal": problem.causal, "window_size": problem.window_size}
    options |= {"softcap": problem.softcap} if problem.softcap else {}
    options |= {"attention_chunk": problem.attention_chunk} if problem.attention_chunk else {}
    options |= {"v_head_dim": problem.v_cache.shape[-1]} if problem.latent else {}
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
