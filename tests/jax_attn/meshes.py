"""Attention on meshes of four CPU devices, which need a process of their own.

Given a port and a rank, the process is one of two, with two of the devices.
"""

import functools
import re
import sys

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

import jax_attn
from jax_attn.sharding import shard_heads

POOLS, TOKENS = ("k_cache", "v_cache"), ("q", "k_new", "v_new")
SINKS, SCALES = np.linspace(-1, 2, 8, dtype=np.float32), np.array([0.5, 2], np.float32)
OPTIONS = {"sinks": SINKS, "k_scale": SCALES, "q_scale": SCALES[::-1], "return_lse": True}


def batch(seed):
    """Two sequences, with 8 query heads on 2 KV heads."""
    rng = np.random.default_rng(seed)
    shapes = {"q": (6, 8, 16), "k_new": (6, 2, 16), "v_new": (6, 2, 16)} | dict.fromkeys(POOLS, (8, 4, 2, 16))
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} | {
        "page_table": np.int32(rng.permutation(8).reshape(2, 4)),
        "kv_lens": rng.integers(5, 17, 2, np.int32),
        "cu_q_lens": np.array([0, 1 + seed, 5], np.int32),
        "alibi_slopes": rng.random((2, 8), np.float32),
        "topk_indices": rng.integers(-1, 9, (6, 2, 7), np.int32),
    }


@jax.jit
def on_one_device(given):
    return jax_attn.append_and_attend(**given, **OPTIONS)


def check(given, want, mesh, specs, **axes):
    def place(name, x):
        sharding = jax.NamedSharding(mesh, specs.get(name, P(axes.get("data_axis"))))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    placed = {name: place(name, x) for name, x in given.items()}
    step = functools.partial(shard_heads(jax_attn.append_and_attend, mesh, "heads", **axes), **OPTIONS)
    program = jax.jit(step, donate_argnames=POOLS).lower(**placed).compile()
    assert not re.findall(
        r"all-gather|all-reduce|all-to-all|collective-\w+|reduce-scatter", program.as_text()
    )
    held = sum(placed[name].addressable_shards[0].data.nbytes for name in POOLS)
    assert program.memory_analysis().alias_size_in_bytes == held
    for got, expected in zip(program(**placed), want, strict=True):
        assert got.shape == expected.shape
        for shard in got.addressable_shards:
            np.testing.assert_allclose(shard.data, expected[shard.index], rtol=0, atol=1e-5)


def two_kv_heads_on_four_devices(kind, repeated):
    given, mesh = batch(0), jax.make_mesh((4,), ("heads",), axis_types=(kind,))
    want, specs = list(map(np.asarray, on_one_device(given))), {"q": P(None, "heads")}
    if repeated:
        given |= {name: given[name].repeat(2, axis=2) for name in POOLS}
        want[2:] = [pool.repeat(2, axis=2) for pool in want[2:]]
        specs |= dict.fromkeys(POOLS, P(None, None, "heads"))
    check(given, want, mesh, specs)


def data_and_heads(kind):
    batches, mesh = [batch(0), batch(1)], jax.make_mesh((2, 2), ("data", "heads"), axis_types=(kind,) * 2)
    given, want = (
        jax.tree.map(lambda *parts: np.concatenate(parts), *each)
        for each in (batches, map(on_one_device, batches))
    )
    specs = dict.fromkeys(TOKENS, P("data", "heads")) | dict.fromkeys(POOLS, P("data", None, "heads"))
    check(given, want, mesh, specs, data_axis="data")


def an_axis_that_is_not_named(kind):
    given, mesh = batch(0), jax.make_mesh((2, 2), ("data", "heads"), axis_types=(kind,) * 2)
    want, specs = list(map(np.asarray, on_one_device(given))), dict.fromkeys(TOKENS, P(None, "heads"))
    check(given, want, mesh, specs | dict.fromkeys(POOLS, P(None, None, "heads")))
    with np.testing.assert_raises_regex(Exception, "_cache is sharded as .* would be gathered"):
        check(given, want, mesh, specs | dict.fromkeys(POOLS, P("data", None, "heads")))


def packed_sequences(kind):
    """Two KV heads on four devices, and then two batches. The gradients of a shared head must add up."""
    batches = [batch(0), batch(1)]
    for shape, count in ((1, 4), 1), ((2, 2), 2):
        mesh = jax.make_mesh(shape, ("data", "heads"), axis_types=(kind,) * 2)
        sharded = shard_heads(jax_attn.varlen_attention, mesh, "heads", data_axis="data")
        own = [[each[name] for name in (*TOKENS, "cu_q_lens")] for each in batches[:count]]
        want = [with_gradients(jax_attn.varlen_attention, *each) for each in own]
        with jax.set_mesh(mesh):
            got = with_gradients(sharded, *map(np.concatenate, zip(*own, strict=True)))
        for result, *parts in zip(got, *want, strict=True):
            np.testing.assert_allclose(result, np.concatenate(parts), rtol=0, atol=1e-5)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(attend, q, k, v, cu_q_lens):
    out, pull_back = jax.vjp(lambda *own: attend(*own, cu_q_lens, sinks=SINKS), q, k, v)
    return out, *pull_back(out)


def join(port, rank):
    from jax._src.lib import _jax

    # Gloo would listen on the address of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    assert (jax.device_count(), jax.local_device_count()) == (4, 2)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
    if sys.argv[1:]:
        join(*sys.argv[1:])
        data_and_heads(AxisType.Auto)
    else:
        for kind in AxisType.Auto, AxisType.Explicit:
            an_axis_that_is_not_named(kind)
            two_kv_heads_on_four_devices(kind, repeated=False)
            two_kv_heads_on_four_devices(kind, repeated=True)
            data_and_heads(kind)
            packed_sequences(kind)
