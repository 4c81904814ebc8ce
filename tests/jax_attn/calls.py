"""Small calls for the library's tests, as keyword arguments."""

import functools
import types

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._src import dispatch
from parity._src import bridge, rule
from parity._src.cases.case import Case

on_both = pytest.mark.parametrize("implementation", ["xla", "interpret"])
on_both_in_full = pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("interpret", marks=pytest.mark.full)]
)

DECODE = Case(name="decode", kv_lens=(70, 5, 33), q_heads=4, kv_heads=2, head_dim=64, page_size=16)
PREFILL = Case(
    name="prefill", kv_lens=(70, 33), q_lens=(9, 20), q_heads=4, kv_heads=2, head_dim=64, page_size=16
)
either_kernel = pytest.mark.parametrize("case", [DECODE, PREFILL], ids=lambda case: case.name)
# The interpreter has one kernel, so its prefill stands for its decode.
every_route = pytest.mark.parametrize(
    ("case", "implementation"),
    [(DECODE, "xla"), (PREFILL, "xla"), pytest.param(PREFILL, "interpret", marks=pytest.mark.full)],
    ids=["decode-xla", "prefill-xla", "prefill-interpret"],
)

METADATA = ("page_table", "kv_lens", "cu_q_lens")


def arrays(case, *names):
    """The case's inputs on the device; by default, those of `paged_attention`."""
    inputs = case.inputs()
    tensors = {name: getattr(inputs, name) for name in names or ("q", "k_cache", "v_cache", *METADATA)}
    return {name: bridge.to_jax(tensor) for name, tensor in tensors.items() if tensor is not None}


def with_host_metadata(arguments):
    return arguments | {name: np.array(arguments[name]) for name in METADATA if name in arguments}


def pretend_gpu(monkeypatch, name, compute_capability, shared_kib=227):
    device = types.SimpleNamespace(
        platform="gpu",
        device_kind=name,
        compute_capability=compute_capability,
        core_count=114,
        shared_memory_per_block_optin=shared_kib * 1024,
    )
    monkeypatch.setattr(dispatch, "_host_device", lambda: device)
    dispatch._warn_once.cache_clear()


def program(case, platform, **options):
    attend = jax.jit(functools.partial(jax_attn.paged_attention, **options))
    return attend.trace(**arrays(case)).lower(lowering_platforms=(platform,)).as_text()


def assert_passes(case, out, lse=None):
    verdict = rule.expect(case, case.inputs()).judge(
        *(bridge.to_torch(x) for x in (out, lse) if x is not None)
    )
    assert verdict.passed, verdict


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.asarray(got).tobytes() == np.asarray(want).tobytes()
