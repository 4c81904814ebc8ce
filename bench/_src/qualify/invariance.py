"""With `batch_invariant`, a token must have the same bits in training, prefill, a chunk and decode."""

import functools
from typing import Any

import jax
import numpy as np
import torch

import jax_attn
from bench._src.process.finding import Finding, Result
from bench._src.qualify import checks
from jax_attn._tools import Implementation, untried
from parity._tools import Case, bridge, rule, runner
from torch_ref.peers import Problem

CHUNK = 37


def check(case: Case, implementation: Implementation) -> Finding:
    """The case prefills whole sequences. Its output must pass the rule, and the others have its bits."""
    inputs = case.inputs(runner.device_for(implementation))
    options: dict[str, Any] = {
        "implementation": untried(implementation, case.head_dim),
        "batch_invariant": True,
    }
    paged = jax.jit(functools.partial(jax_attn.paged_attention, **options))
    q, *pools, table, kv_lens, bounds = checks.arguments(inputs)
    problem = Problem(
        inputs.q, inputs.k_cache, inputs.caches[-1], inputs.page_table, case.kv_lens, case.kv_lens
    )
    tensors = q, *map(bridge.to_jax, problem.gathered())
    packed = functools.partial(jax_attn.varlen_attention, cu_q_lens=bounds, **options)

    everything, ends = np.arange(len(q)), np.cumsum(case.kv_lens)
    counts = np.minimum(case.kv_lens, CHUNK)
    chunk = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)])
    try:
        prefill = bridge.to_torch(paged(q, *pools, table, kv_lens, bounds))
        others = {
            "decode": (ends - 1, paged(q[ends - 1], *pools, table, kv_lens)),
            "decode alone": (ends[:1] - 1, paged(q[ends[:1] - 1], *pools, table[:1], kv_lens[:1])),
            "a chunk": (chunk, paged(q[chunk], *pools, table, kv_lens, np.cumsum([0, *counts]))),
            "varlen_attention": (everything, jax.jit(packed)(*tensors)),
            "varlen_attention under a gradient": (
                everything,
                jax.jit(functools.partial(jax.vjp, packed))(*tensors)[0],
            ),
        }
    except NotImplementedError as refusal:
        return Finding(Result.UNSUPPORTED, str(refusal))
    if not (verdict := rule.expect(case, inputs).judge(prefill)).passed:
        return Finding(Result.FAILED, checks.describe(verdict))
    for name, (rows, out) in others.items():
        if not rule.same_bits(bridge.to_torch(out), prefill[torch.from_numpy(rows)]):
            return Finding(Result.FAILED, f"{name} has other bits than prefill")
    return Finding(Result.PASSED, f"prefill has the bits of {', '.join(others)}")
