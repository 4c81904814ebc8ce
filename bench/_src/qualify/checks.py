"""What the tasks do in their child processes."""

import dataclasses
import functools
from typing import Any

import jax

import jax_attn
from bench._src.backends import command_buffers, jitted_step
from bench._src.process.finding import Finding, Result
from jax_attn._tools import Implementation, untried
from parity._tools import Case, Inputs, Size, all_cases, bridge, rule, runner


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    """One of parity's cases by name, because the functions that edit its inputs cannot be pickled."""

    size: Size
    name: str


def parity(case: Case | BuiltIn, implementation: Any, subject: runner.Subject = runner.LIBRARY) -> Finding:
    """Output, LSE and caches against PyTorch, at every step."""
    result = runner.run_case(_resolve(case), implementation, subject)
    if result.reason is not None:
        return Finding(Result.UNSUPPORTED, result.reason)
    step = result.steps[result.decisive_step]
    detail = f"step {result.decisive_step + 1} of {len(result.steps)}: {describe(step.verdict)}"
    if step.cache_matches is False:
        detail = f"the caches differ after the append; {detail}"
    return Finding(Result.PASSED if step.passed else Result.FAILED, detail, kernel=result.kernel or "")


def repeat(case: Case | BuiltIn, implementation: Implementation, runs: int, torch_device: str) -> Finding:
    """The first run must pass the rule, and the others must have its bits.

    The caches are not donated, so every run appends to them as they were, and a stale read would show.
    """
    case = _resolve(case)
    implementation, inputs = untried(implementation, case.head_dim), case.inputs(torch_device)
    arrays = arguments(inputs)
    options: dict[str, Any] = runner.static_options(case) | {"return_lse": True}
    function: Any = jax_attn.append_and_attend if case.append else jax_attn.paged_attention
    attend = jax.jit(functools.partial(function, implementation=implementation, **options))
    try:
        attend.trace(*arrays)
    except NotImplementedError as refusal:
        return Finding(Result.UNSUPPORTED, str(refusal))

    found = functools.partial(Finding, kernel=runner.kernel_of(case, inputs, implementation))
    first = [bridge.to_torch(array) for array in attend(*arrays)]
    out, lse, *caches = (tensor.to(torch_device) for tensor in first)
    verdict = rule.expect(case, inputs).judge(out, lse)
    if not verdict.passed:
        return found(Result.FAILED, describe(verdict))
    if not all(map(rule.same_bits, caches, inputs.caches)):
        return found(Result.FAILED, "the caches differ after the append")
    for run in range(2, runs + 1):
        if not all(map(rule.same_bits, map(bridge.to_torch, attend(*arrays)), first)):
            return found(Result.FAILED, f"run {run} has other bits than run 1")
    return found(Result.PASSED, f"{runs} run(s); {describe(verdict)}")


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
    arrays = jax.tree.map(bridge.to_jax, (inputs.q, inputs.k_cache, inputs.v_cache, *new, *inputs.metadata))
    return jax.device_put(arrays, jax.devices()[0])


def _resolve(case: Case | BuiltIn) -> Case:
    return all_cases(case.size)[case.name] if isinstance(case, BuiltIn) else case


def describe(verdict: rule.Verdict) -> str:
    return "; ".join(
        f"{name} used {worst.share:.1%} of its allowance at row {worst.row}, head {worst.head}"
        for name, worst in (("output", verdict.out), ("LSE", verdict.lse))
        if worst
    )
