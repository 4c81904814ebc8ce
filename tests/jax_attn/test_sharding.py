"""Attention on CPU devices: by heads, by sequences, and one sequence in parts."""

import dataclasses
import functools
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jax_attn
from jax_attn.sharding import shard_heads
from parity._src import bridge, runner
from tests.jax_attn.calls import DECODE, METADATA, PREFILL, arrays, assert_passes, assert_same_bits, on_both

POOL_SPECS = {
    "NHD": P(None, None, "x"),
    "HND": P(None, "x"),
    "HPND": P("x"),
    "NH2D": P(None, None, "x"),
}
BY_HEAD = {"alibi": "batch", "sinks": True, "kv_scales": "heads"}
REPLICATED = {"flat_table": True, "traced_scale": True, "kv_scales": "scalar", "layers": 2, "layer": 1}
LATENT = {"kv_heads": 1, "latent": True, "v_head_dim": 48, "kv_scales": "heads", "sinks": True}
MASKS = {
    "window_size": (9, 0),
    "traced_window": True,
    "attention_chunk": 32,
    "key_range": "blocks",
    "tree_columns": 20,
}


def mesh_of(kind=AxisType.Explicit):
    return jax.make_mesh((2,), ("x",), axis_types=(kind,), devices=jax.devices()[:2])


def collectives(program):
    return set(
        re.findall(r"all-gather|all-reduce|all-to-all|collective-\w+|reduce-scatter", program.as_text())
    )


def gathered(tree):
    return jax.tree.map(lambda x: jnp.asarray(np.asarray(x)), tree)


def on_mesh(case, mesh):
    def spec(name):
        if case.kv_heads == 1 and name != "q":
            return P()
        if name.endswith("cache"):
            return P(*[None] * bool(case.layers), *POOL_SPECS[case.layout])
        return P(None, "x") if name in ("q", "k_new", "v_new") else P()

    given = arrays(case, "q", "k_cache", "v_cache", "k_new", "v_new", *METADATA)
    given |= jax.tree.map(bridge.to_jax, case.inputs().arrays)
    placed = {name: jax.device_put(x, jax.NamedSharding(mesh, spec(name))) for name, x in given.items()}
    absent = {"v_cache": None, "v_new": None} if case.latent else {"v_cache": None}
    return absent | given, absent | placed


@pytest.mark.parametrize(
    ("case", "fields", "kind", "implementation"),
    [
        (DECODE, BY_HEAD, AxisType.Explicit, "xla"),
        (PREFILL, REPLICATED | {"layout": "NH2D"}, AxisType.Auto, "xla"),
        (PREFILL, LATENT | MASKS, AxisType.Explicit, "xla"),
        *(
            pytest.param(*values, marks=pytest.mark.full)
            for values in [
                (PREFILL, BY_HEAD | {"layout": "HND"}, AxisType.Auto, "xla"),
                (DECODE, REPLICATED | {"layout": "HPND"}, AxisType.Explicit, "xla"),
                (DECODE, BY_HEAD, AxisType.Auto, "interpret"),
                (PREFILL, REPLICATED, AxisType.Explicit, "interpret"),
            ]
        ),
    ],
)
def test_by_heads_is_right_and_needs_no_collective(case, fields, kind, implementation):
    case, mesh = dataclasses.replace(case, append=True, **fields), mesh_of(kind)
    given, placed = on_mesh(case, mesh)
    options = runner.static_options(case) | {"return_lse": True}
    sharded = shard_heads(jax_attn.append_and_attend, mesh, "x")
    step = jax.jit(functools.partial(sharded, **options, implementation=implementation))
    out, lse, *caches = step(**placed)
    assert_passes(case, *gathered((out, lse)))
    assert caches[0].sharding.is_equivalent_to(placed["k_cache"].sharding, caches[0].ndim)
    jax.tree.map(assert_same_bits, caches, list(jax_attn.append_and_attend(**given, **options)[2:]))
    if implementation == "xla":  # The interpreter's callbacks have collectives of their own.
        assert not collectives(step.lower(**placed).compile())


def test_the_two_separate_calls_with_positional_and_host_arguments():
    case, mesh = dataclasses.replace(DECODE, append=True), mesh_of()
    given, placed = on_mesh(case, mesh)
    metadata = given["page_table"].tolist(), given["kv_lens"].tolist()
    append, attend = (shard_heads(f, mesh, "x") for f in (jax_attn.append_kv, jax_attn.paged_attention))

    @jax.jit
    def step(q, *pools_and_new):
        return attend(q, *append(*pools_and_new, *metadata), *metadata, sinks=[-np.inf] * 4)

    tensors = [placed[name] for name in ("q", "k_cache", "v_cache", "k_new", "v_new")]
    assert_passes(case, gathered(step(*tensors)))
    assert not collectives(step.lower(*tensors).compile())


@pytest.mark.parametrize("heads", [(2,), pytest.param((), marks=pytest.mark.full)])
def test_a_scaled_pool_and_a_selection_on_the_host(heads):
    rng, mesh = np.random.default_rng(0), mesh_of()
    q, k, v = (np.float32(rng.normal(size=(3, count, 8))) for count in (4, 2, 2))
    pool = jax_attn.Quantized(
        rng.integers(-99, 99, (2, 3, 4, 8), np.int8), rng.random((2, 3, 4, 2), np.float32) / 50
    )
    options = {"page_table": [[2, 1, 0]], "kv_lens": [12], "cu_q_lens": [0, 3], "layout": "HPND"}
    options |= {"topk_block_size": 2, "q_scale": [0.5, 2]}
    options["topk_indices"] = rng.integers(-1, 6, (3, *heads, 4)).tolist()
    placed = jax.device_put(pool, jax.NamedSharding(mesh, P("x")))
    sharded = shard_heads(jax_attn.append_and_attend, mesh, "x")
    step = jax.jit(functools.partial(sharded, **options)).lower(q, placed, placed, k, v).compile()
    out, *pools = step(q, placed, placed, k, v)
    want, *stored = jax.jit(functools.partial(jax_attn.append_and_attend, **options))(q, pool, pool, k, v)
    np.testing.assert_allclose(out, want, atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, pools, stored)
    assert pools[1].scales.sharding.is_equivalent_to(placed.scales.sharding, 4) and not collectives(step)

    with pytest.raises(ValueError, match=r"sequence 0: page_table\[0, 0\] is -1"):
        sharded(q, placed, placed, k, v, **options | {"page_table": [[-1, 1, 0]]})
    by_slot = jax.device_put(pool.scales, jax.NamedSharding(mesh, P(None, None, "x")))
    with pytest.raises(ValueError, match=r"v_cache is sharded as .* would be gathered"):
        sharded(q, placed, jax_attn.Quantized(placed.values, by_slot), k, v, **options)


def test_a_collective_would_be_seen():
    x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh_of(), P("x")))
    assert collectives(jax.jit(jnp.sum).lower(x).compile()) == {"all-reduce"}


def test_refusals():
    with pytest.raises(TypeError, match="must be paged_attention"):
        shard_heads(jax_attn.merge_states, mesh_of(), "x")
    with pytest.raises(ValueError, match="the mesh has 'x'"):
        shard_heads(jax_attn.paged_attention, mesh_of(), "y")
    attend = shard_heads(jax_attn.paged_attention, mesh_of(), "x")
    with pytest.raises(ValueError, match="k_cache has 3 heads; that must be a multiple of the 2 devices"):
        attend(**arrays(dataclasses.replace(DECODE, q_heads=6, kv_heads=3)))
    with pytest.raises(ValueError, match="layout"):
        attend(**arrays(DECODE), layout="NDH")
    with pytest.raises(ValueError, match="data_axis is 'x'"):
        shard_heads(jax_attn.paged_attention, mesh_of(), "x", data_axis="x")


def test_a_pool_that_would_be_gathered_is_refused():
    given, by_slot = arrays(DECODE), jax.NamedSharding(mesh_of(), P(None, "x"))
    given["k_cache"] = jax.device_put(given["k_cache"], by_slot)
    attend = shard_heads(jax_attn.paged_attention, mesh_of(), "x")
    for call in attend, jax.jit(attend):
        with pytest.raises(ValueError, match=r"k_cache is sharded as .* would be gathered"):
            call(**given)


MESHES = [sys.executable, "-m", "tests.jax_attn.meshes"]


@pytest.mark.full
def test_fewer_kv_heads_than_devices_and_a_data_axis():
    subprocess.run(MESHES, check=True, timeout=500)


@pytest.mark.full
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with subprocess.Popen([*MESHES, port, "1"]) as second:
        try:
            subprocess.run([*MESHES, port, "0"], check=True, timeout=400)
            assert second.wait(60) == 0
        finally:
            second.kill()


@on_both
@pytest.mark.full
def test_by_sequences_with_their_own_pages(implementation):
    mesh, halves = mesh_of(), [dataclasses.replace(DECODE, seed=seed) for seed in (0, 1)]
    joined = jax.tree.map(lambda *own: jnp.concatenate(own), *map(arrays, halves))
    placed = jax.device_put(joined, jax.NamedSharding(mesh, P("x")))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def attend(own):
        return jax_attn.paged_attention(**own, implementation=implementation)

    for case, out in zip(halves, jnp.split(gathered(attend(placed)), 2), strict=True):
        assert_passes(case, out)
    assert implementation != "xla" or not collectives(attend.lower(placed).compile())
