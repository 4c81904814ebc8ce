"""What the tasks do in their child processes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_attn
from bench._src.backends import command_buffers, jitted_step
from bench._src.backends.backend import named_kernel
from bench._src.process.finding import Finding, Result
from jax_attn._tools import Implementation, untried
from parity._tools import Case, Inputs, Size, all_cases, bridge, rule, runner


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    """One of parity's cases by name, because the functions that edit its inputs cannot be pickled."""

    size: Size
    name: str


def parity(case: Case | BuiltIn, implementation: Any, subject: runner.Subject = runner.LIBRARY) -> Finding:
    """Output, LSE, caches and any gradients against PyTorch, at every step."""
    result = runner.run_case(_resolve(case), implementation, subject)
    if result.reason is not None:
        return Finding(Result.UNSUPPORTED, result.reason)
    step = result.steps[result.decisive_step]
    detail = (
        f"step {result.decisive_step + 1} of {len(result.steps)}: {describe(step.verdict, step.gradients)}"
    )
    if step.cache_matches is False:
        detail = f"the caches differ after the append; {detail}"
    kernel = named_kernel(result.kernel or "", backward=bool(result.case.gradients))
    return Finding(Result.PASSED if step.passed else Result.FAILED, detail, kernel=kernel)


def repeat(case: Case | BuiltIn, implementation: Implementation, runs: int, torch_device: str) -> Finding:
    """The first run must pass the rule, and the others must have its bits.

    The caches are not donated, so every run appends to them as they were, and a stale read would show.
    """
    case = _resolve(case)
    implementation, inputs = untried(implementation, case.head_dim), case.inputs(torch_device)
    step = jax.jit(functools.partial(_step, case, implementation))
    others = inputs.arrays, case.cotangents(inputs) if case.gradients else None
    arrays = arguments(inputs), *jax.device_put(jax.tree.map(bridge.to_jax, others), jax.devices()[0])
    try:
        step.trace(*arrays)
    except NotImplementedError as refusal:
        return Finding(Result.UNSUPPORTED, str(refusal))

    def results() -> Any:
        return jax.tree.map(lambda array: bridge.to_torch(array).to(torch_device), step(*arrays))

    kernel = named_kernel(runner.kernel_of(case, inputs, implementation), backward=bool(case.gradients))
    found = functools.partial(Finding, kernel=kernel)
    out, lse, caches, gradients = first = results()
    call = rule.call_of(case, inputs)
    verdict = rule.expect_call(call).judge(out, lse)
    verdicts = (
        runner.gradient_rule.expect(call, case.cotangents(inputs)).judge(gradients) if gradients else {}
    )
    if not verdict.passed or any(worst.share > 1 for worst in verdicts.values()):
        return found(Result.FAILED, describe(verdict, verdicts))
    if not all(map(rule.same_bits, jax.tree.leaves(caches), jax.tree.leaves(inputs.pools))):
        return found(Result.FAILED, "the caches differ after the append")
    for run in range(2, runs + 1):
        if not all(map(rule.same_bits, jax.tree.leaves(results()), jax.tree.leaves(first))):
            return found(Result.FAILED, f"run {run} has other bits than run 1")
    return found(Result.PASSED, f"{runs} run(s); {describe(verdict, verdicts)}")


def _step(
    case: Case, implementation: Any, given: Any, arrays: dict[str, Any], cotangents: Any
) -> tuple[Any, ...]:
    """The output, the LSE, the caches if it appends, and the gradients if there are cotangents."""
    options: dict[str, Any] = (
        runner.static_options(case) | arrays | {"return_lse": True, "implementation": implementation}
    )
    if case.append:
        out, lse, *caches = jax_attn.append_and_attend(*given, **options)
        return out, lse, caches, None
    q, k_cache, v_cache, table, kv_lens, cu_q_lens = given
    starts = options.pop("page_starts") if case.packed else None

    def attend(q: Any, k: Any, v: Any, **changes: Any) -> Any:
        if starts is None:
            return jax_attn.paged_attention(q, k, v, table, kv_lens, cu_q_lens, **options | changes)
        cu_kv_lens = jnp.append(starts, kv_lens.sum())
        return jax_attn.varlen_attention(q, k[:, 0], v[:, 0], cu_q_lens, cu_kv_lens, **options | changes)

    if cotangents is None:
        return *attend(q, k_cache, v_cache), (), None
    out, lse, gradients = runner.differentiated(
        attend, q, (k_cache, v_cache), arrays.get("sinks"), cotangents
    )
    return out, lse, (), gradients


def program(case: Case, implementation: Implementation) -> Finding:
    """The program that is timed must leave the pools where they lie, and its kernels in command buffers."""
    implementation = untried(implementation, case.head_dim)
    arrays = arguments(inputs := case.inputs(bridge.default_device()))
    _, step = jitted_step.jitted(jax_attn.paged_attention, implementation=implementation, **case.options)
    try:
        lowered = step.lower(*arrays)
    except NotImplementedError as refusal:
        return Finding(Result.UNSUPPORTED, str(refusal))

    found = functools.partial(Finding, kernel=runner.kernel_of(case, inputs, implementation))
    pools = arrays[1:3]
    pool_bytes, addresses = pools[0].nbytes, [pool.unsafe_buffer_pointer() for pool in pools]
    if [pool.unsafe_buffer_pointer() for pool in step(*arrays)[1:]] != addresses:
        return found(Result.FAILED, "the donated pools came back in other memory")
    if (temporary := jitted_step.memory_plan(lowered).temp_size_in_bytes) >= pool_bytes:
        return found(Result.FAILED, f"its {temporary:,} temporary bytes could hold a copy of a pool")
    calls = command_buffers.captured(command_buffers.dumped_thunks(lowered))
    if not calls:
        return found(Result.NOT_RUN, "the pools stay in place; XLA's dump lists no kernel to be captured")
    detail = f"the pools stay in place; command buffers hold {sum(calls)} of {len(calls)} kernel(s)"
    return found(Result.PASSED if all(calls) else Result.FAILED, detail)


def arguments(inputs: Inputs) -> tuple[jax.Array, ...]:
    """Those of `append_and_attend` if there are new tokens, and otherwise of `paged_attention`."""
    new = () if inputs.k_new is None else (inputs.k_new, inputs.v_new)
    q, *rest = jax.tree.map(bridge.to_jax, (inputs.q, *new, *inputs.metadata))
    return jax.device_put((q, *map(bridge.pool_to_jax, inputs.pools), *rest), jax.devices()[0])


def _resolve(case: Case | BuiltIn) -> Case:
    return all_cases(case.size)[case.name] if isinstance(case, BuiltIn) else case


def describe(verdict: rule.Verdict, gradients: runner.gradient_rule.Verdicts | None = None) -> str:
    places = [
        (name, worst.share, f"row {worst.row}, head {worst.head}")
        for name, worst in (("output", verdict.out), ("LSE", verdict.lse))
        if worst
    ]
    places += [(name, worst.share, str(list(worst.index))) for name, worst in (gradients or {}).items()]
    return "; ".join(f"{name} used {share:.1%} of its allowance at {place}" for name, share, place in places)
