"""What each option costs: the kernels' time with it, beside their time without."""

import contextlib
import dataclasses
import fcntl
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import jax_attn
from bench._src.backends import jitted_step
from bench._src.process.finding import Finding, Result
from bench._src.qualify import checks
from bench._src.qualify.record import PLAIN, Cost
from bench._src.timing import clock, framework
from jax_attn._tools import Implementation, untried
from parity._tools import Case, bridge, rule, runner

CALLS = (
    Case(name="decode", kv_lens=(8192,) * 8, q_heads=32, kv_heads=8),
    Case(name="prefill", q_lens=(2048,), kv_lens=(4096,), q_heads=32, kv_heads=8),
)
OPTIONS: dict[str, dict[str, Any]] = {
    PLAIN: {},
    "fp8-e4m3fn": {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads"},
    "softcap": {"softcap": 50.0},
    "page-size-1": {"page_size": 1},
    "head-dim-256": {"head_dim": 256},
    "alibi": {"alibi": "heads"},
    "batch-invariant": {"batch_invariant": True},
    "sinks-window": {"sinks": True, "window_size": (2047, 0)},
    "layer-page-starts-traced-scale": {"layers": 2, "flat_table": True, "traced_scale": True},
    "traced-window": {"window_size": (2047, 0), "traced_window": True},
    "chunk": {"attention_chunk": 3000},
    "key-range": {"key_range": "blocks", "causal": False},
    "narrow-v": {"head_dim": 192, "v_head_dim": 128},
    "fp8-e5m2": {"kv_dtype": "float8_e5m2", "kv_scales": "scalar"},
    "out-float32": {"out_dtype": "float32"},
    **{f"layout-{layout}": {"layout": layout} for layout in ("NH2D", "HND", "HPND")},
    **{f"page-size-{size}": {"page_size": size} for size in (16, 48)},
    **{f"head-dim-{size}": {"head_dim": size} for size in (64, 96, 80, 192, 32, 72, 512)},
    "q-offsets": {"q_offsets": None},
}


def case(call: Case, option: str) -> Case:
    fields = dict(OPTIONS[option])
    if "q_offsets" in fields:  # Where the queries would be without it.
        fields["q_offsets"] = tuple(kv - q for kv, q in zip(call.kv_lens, call.query_counts, strict=True))
    return dataclasses.replace(call, **fields)


def measure(call: Case, option: str, implementation: Implementation) -> Finding:
    """Many children compile at once, and take turns at the device."""
    subject, device = case(call, option), bridge.default_device()
    implementation = untried(implementation, subject.head_dim)
    with _sole_use_of_the_device(device):
        inputs = subject.inputs(device)
        arrays, traced = jax.block_until_ready(
            (checks.arguments(inputs), jax.tree.map(bridge.to_jax, inputs.arrays))
        )
    options: dict[str, Any] = runner.static_options(subject) | {"implementation": implementation}
    try:
        lowered = jitted_step.jit(functools.partial(jax_attn.paged_attention, **options)).lower(
            *arrays, **traced
        )
    except NotImplementedError as refusal:
        return Finding(Result.UNSUPPORTED, str(refusal))
    attend = functools.partial(lowered.compile(), *arrays, **traced)
    with _sole_use_of_the_device(device):
        kernel = runner.kernel_of(subject, inputs, implementation)
        verdict = rule.expect(subject, inputs).judge(bridge.to_torch(jax.block_until_ready(attend())))
        if not verdict.passed:
            return Finding(Result.FAILED, checks.describe(verdict), kernel=kernel)
        (timing,) = clock.time_in_turns([clock.Timed(attend, framework.JAX)], device)
    return Finding(Result.PASSED, checks.describe(verdict), Cost(call.name, option, timing, kernel), kernel)


@contextlib.contextmanager
def _sole_use_of_the_device(device: str) -> Iterator[None]:
    """Among the children, which all have this file. The lock ends with a child that is killed."""
    with Path(__file__).open() as shared:
        fcntl.flock(shared, fcntl.LOCK_EX)
        yield
        framework.torch_on(device).wait(None)
