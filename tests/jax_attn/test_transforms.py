"""The functions under jit, scan, shard_map and export."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_attn
from tests.jax_attn.calls import (
    DECODE,
    METADATA,
    PREFILL,
    arrays,
    assert_passes,
    assert_same_bits,
    either_kernel,
    every_route,
    on_both,
    on_both_in_full,
)


def decode_step(caches, q, new, page_table, kv_lens, implementation):
    caches = jax_attn.append_kv(*caches, new, new, page_table, kv_lens, implementation=implementation)
    return caches, jax_attn.paged_attention(q, *caches, page_table, kv_lens, implementation=implementation)


def counting_steps(count):
    """With q = 0 and V[t] = t, step t gives t / 2. Returns the caches, q, each step's token and the table."""
    pool = np.full((4, 16, 1, 64), np.nan, jnp.bfloat16)
    tokens = np.broadcast_to(np.arange(count)[:, None, None, None], (count, 1, 1, 64)).astype(pool.dtype)
    return (
        jax.device_put(((pool, pool.copy()), np.zeros((1, 2, 64), pool.dtype))),
        tokens,
        np.int32([[2, 0, 3, 1]]),
    )


@pytest.mark.parametrize(
    ("implementation", "jit", "steps"),
    [("xla", True, 50), ("xla", False, 50), pytest.param("interpret", True, 4, marks=pytest.mark.full)],
)
def test_decode_steps_compile_once(implementation, jit, steps, compilations):
    (caches, q), tokens, table = counting_steps(steps)
    step = functools.partial(decode_step, implementation=implementation)
    step = jax.jit(step, donate_argnums=0) if jit else step
    counts = []
    for index, token in enumerate(tokens):
        with jax.transfer_guard_device_to_host("disallow"):
            caches, out = step(caches, q, token, table, np.int32([index + 1]))
        assert (np.asarray(out) == index / 2).all()
        counts.append(len(compilations))
    assert counts[0] > 0 and counts == [counts[0]] * steps


@on_both
def test_scan_carries_the_caches(implementation):
    (caches, q), tokens, table = counting_steps(3)

    def step(caches, inputs):
        return decode_step(caches, q, inputs[0], table, inputs[1], implementation)

    _, outs = jax.lax.scan(step, caches, (tokens, jnp.int32([[1], [2], [3]])))
    assert [np.unique(np.float32(out)).tolist() for out in outs] == [[0], [0.5], [1]]


@every_route
def test_shard_map_over_heads_with_default_checks(case, implementation):
    case = dataclasses.replace(case, append=True)
    arguments = arrays(case, "q", "k_cache", "v_cache", "k_new", "v_new", *METADATA)
    specs = {
        name: P() if name in METADATA else P(*[None] * (x.ndim - 2), "heads") for name, x in arguments.items()
    }
    mesh = jax.make_mesh((2,), ("heads",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=(specs["q"], specs["q"], specs["k_cache"]))
    def step(arguments):
        options = {"return_lse": True, "num_splits": 2, "implementation": implementation}
        out, lse, *caches = jax_attn.append_and_attend(**arguments, **options)
        return out, lse, caches

    sharded = {name: jax.device_put(x, jax.NamedSharding(mesh, specs[name])) for name, x in arguments.items()}
    assert_passes(case, *jax.device_put(step(sharded)[:2], jax.devices()[0]))


@either_kernel
def test_export_survives_serialisation(case):
    exported = jax.export.export(jax.jit(jax_attn.paged_attention))(**arrays(case))
    assert_passes(case, exported.call(**arrays(case)))


@either_kernel
def test_the_kernels_export_from_a_host_without_a_gpu(case):
    attend = functools.partial(jax_attn.paged_attention, implementation=jax_attn.Pallas(gpu="H100"))
    module = jax.export.export(jax.jit(attend), platforms=["cuda"])(**arrays(case)).mlir_module()
    assert "mosaic_gpu" in module and f"paged_{case.name}" in module


def symbolic(function, spec, **arguments):
    specs = jax.export.symbolic_args_specs(arguments, dict.fromkeys(arguments) | spec)
    return jax.export.export(jax.jit(function))(**specs)


@pytest.mark.parametrize(
    "spec", [dict.fromkeys(("q", "page_table", "kv_lens"), "b, ..."), {"page_table": "_, width"}]
)
def test_a_symbolic_size_is_refused_as_such(spec):
    with pytest.raises(ValueError, match=r"has the symbolic shape .* must be a fixed size"):
        symbolic(jax_attn.paged_attention, spec, **arrays(DECODE))


def test_a_symbolic_batch_is_refused_by_append_and_compat():
    q, k, v, table, lengths = arrays(DECODE).values()
    with pytest.raises(ValueError, match="k_new has the symbolic shape"):
        symbolic(lambda x: jax_attn.append_kv(k, v, x, x, table, lengths), {"x": "b, ..."}, x=q[:, :2])
    with pytest.raises(ValueError, match="q has the symbolic shape"):
        symbolic(lambda x: jax_attn.compat.flash_attn_with_kvcache(x, k, v), {"x": "b, ..."}, x=q[:, None])


def test_xla_exports_for_any_number_of_pages_and_the_kernels_refuse():
    spec = dict.fromkeys(("k_cache", "v_cache"), "pages, ...")
    assert_passes(DECODE, symbolic(jax_attn.paged_attention, spec, **arrays(DECODE)).call(**arrays(DECODE)))
    with pytest.raises(NotImplementedError, match="symbolic"):
        symbolic(
            functools.partial(jax_attn.paged_attention, implementation="interpret"), spec, **arrays(DECODE)
        )


@on_both_in_full
def test_the_same_inputs_give_the_same_bits(implementation):
    attend = functools.partial(jax_attn.paged_attention, **arrays(PREFILL), implementation=implementation)
    assert_same_bits(attend(), attend())
