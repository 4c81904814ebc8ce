"""The library under JAX's strictest settings: no implicit broadcast or promotion, 64-bit mode, no leak."""

import dataclasses
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import Pallas, compat
from jax_attn.cache import PagedKVCache, Step
from parity._src import bridge, runner
from tests.jax_attn.calls import DECODE, METADATA, PREFILL, arrays, assert_passes
from tests.jax_attn.test_vmap import compat_calls
from tests.marks import full

STRICT = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_enable_x64": True,
    "jax_check_tracer_leaks": True,
}
SCORES = {"alibi": "batch", "sinks": True, "softcap": 9.0, "window_size": (40, 0), "num_splits": 2}
STORAGE = {"kv_scales": "heads", "layers": 2, "layout": "HND", "flat_table": True, "page_size": 12}
STORAGE |= {"scale": 0.1, "traced_scale": True}
FP8 = {"kv_dtype": "float8_e4m3fn"}


@pytest.fixture(autouse=True)
def strict():
    """Set for the process, because the interpreter's threads do not see a `with` block."""
    gc.collect()
    gc.freeze()  # The leak checker collects after every trace, and would walk all that earlier tests left.
    before = {name: getattr(jax.config, name) for name in STRICT}
    for name, value in STRICT.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


def step_of(case, fields, implementation):
    case = dataclasses.replace(case, append=True, **fields)
    given = arrays(case, "q", "k_cache", "v_cache", "k_new", "v_new", *METADATA)
    options = runner.static_options(case) | {"return_lse": True, "implementation": implementation}
    step = jax.jit(functools.partial(jax_attn.append_and_attend, **options))
    return case, step, given | jax.tree.map(bridge.to_jax, case.inputs().arrays)


@pytest.mark.parametrize(
    ("case", "fields", "implementation"),
    [
        (DECODE, SCORES | STORAGE | FP8, "xla"),
        full(PREFILL, SCORES, "xla"),
        full(DECODE, SCORES, Pallas(interpret=True, check=True)),
        full(PREFILL, STORAGE | FP8 | {"q_offsets": (0, 9), "batch_invariant": True}, "xla"),
        full(PREFILL, SCORES, "interpret"),
        full(PREFILL, STORAGE | FP8, "interpret"),
    ],
)
def test_the_results_are_right(case, fields, implementation):
    case, step, given = step_of(case, fields, implementation)
    assert_passes(case, *step(**given)[:2])


@pytest.mark.parametrize(
    ("gpu", "fields"),
    [("H100", SCORES), full("H100", STORAGE | FP8), full("A100", SCORES), full("A100", STORAGE)],
)
@pytest.mark.parametrize("case", [DECODE, full(PREFILL)], ids=lambda case: case.name)
def test_the_kernels_lower(case, gpu, fields):
    _, step, given = step_of(case, fields, Pallas(gpu=gpu))
    assert f"paged_{case.name}" in step.trace(**given).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", compat_calls(0))
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.full
def test_compat_traces(name, dtype):
    given = {
        n: np.asarray(x, dtype if "int" in str(np.asarray(x).dtype) else None)
        for n, x in compat_calls(0)[name].items()
    }
    out = jax.tree.leaves(jax.eval_shape(getattr(compat, name), **given))[0]
    assert (out.shape, out.dtype) == (given["q"].shape, np.float16)


@pytest.mark.full
def test_the_cache_merge_states_and_vmap_trace():
    def step(q, lengths):
        cache = PagedKVCache.create(num_layers=2, kv_heads=2, head_dim=8, num_pages=2).copy_pages([(0, 1)])
        out, lse, _ = cache.attend(q, q, q, Step([[0]], lengths, *[None] * 4), 1, return_lse=True, k_scale=2)
        return jax_attn.merge_states([out, out], [lse, lse])

    out, lse = jax.eval_shape(jax.vmap(step), jnp.zeros((3, 1, 2, 8), jnp.bfloat16), jnp.ones((3, 1), int))
    assert (out.dtype, lse.dtype, lse.shape) == (jnp.bfloat16, jnp.float32, (3, 1, 2))
