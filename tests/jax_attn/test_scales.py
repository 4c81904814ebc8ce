"""A `k_scale` or `v_scale` that cannot divide is refused where it is known, and shows where it is traced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn.sharding import shard_heads
from tests import emulator
from tests.gate.environments import needs_linux

POOL = np.zeros((1, 16, 2, 64), jnp.float8_e4m3fn)
NEW = np.full((1, 2, 64), 3, jnp.bfloat16)
METADATA = [[0]], [1]
FUNCTIONS = {
    "append_kv": functools.partial(jax_attn.append_kv, POOL, POOL, NEW, NEW, *METADATA),
    "paged_attention": functools.partial(jax_attn.paged_attention, NEW, POOL, POOL, *METADATA),
    "append_and_attend": functools.partial(jax_attn.append_and_attend, NEW, POOL, POOL, NEW, NEW, *METADATA),
}
either_scale = pytest.mark.parametrize("name", ["k_scale", "v_scale"])


@either_scale
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.filterwarnings("error")
def test_a_known_scale_must_be_finite_and_above_zero(function, name):
    spellings = [0, 1e-40, 1e40, np.int32([1, 0]), jnp.bfloat16(0)]
    for bad in (0.0, -2.0, np.inf, np.nan):
        spellings += [bad, [bad], [1, bad], np.float64([1, bad]), [jnp.float32(1), jnp.float32(bad)]]
        spellings += [jnp.float32(bad), jnp.full((1, 1), bad), jnp.array([1, bad])]
    for scale in spellings:
        call = functools.partial(function, **{name: scale})
        for run in (call, jax.jit(call)):
            with pytest.raises(ValueError, match=f"{name} holds .*; a scale must be finite and above 0"):
                run()
    with pytest.raises(ValueError, match=f"{name} holds 0"):
        jax.jit(lambda traced: function(**{name: [traced, 0.0]}))(1.0)


@either_scale
def test_so_must_one_that_is_sharded(name):
    sharded = shard_heads(
        jax_attn.append_kv, jax.make_mesh((2,), ("heads",), (jax.sharding.AxisType.Auto,)), "heads"
    )
    for scale in [1.0, 0.0], np.float32([np.inf, 1]), jnp.array([1.0, -1.0]):
        with pytest.raises(ValueError, match=f"{name} holds"):
            sharded(POOL, POOL, NEW, NEW, *METADATA, **{name: scale})


def test_a_scale_on_the_device_passes_the_transfer_guard():
    with jax.transfer_guard_device_to_host("disallow"):
        k_cache, _ = FUNCTIONS["append_kv"](k_scale=jnp.array([0.5, 2]))
    assert np.float32(k_cache)[0, 0, :, 0].tolist() == [6, 1.5]


@either_scale
def test_a_traced_scale_that_cannot_divide_gives_nan_for_its_head(name):
    append, step = (jax.jit(FUNCTIONS[each]) for each in ("append_kv", "append_and_attend"))
    half = name == "v_scale"
    for bad in (0.0, -0.0, 1e-40, np.inf, -np.inf, np.nan):
        scale = {name: np.float32([bad, -0.5])}
        out, *pools = step(**scale)
        assert np.isnan(np.float32(out[0, 0])).all() and (out[0, 1] == 3).all()
        for pool in (pools[half], append(**scale)[half]):
            np.testing.assert_array_equal(np.float32(pool)[0, 0, :, 0], [np.nan, -6])


@either_scale
def test_each_index_of_a_mapped_scale_appends_with_its_own(name):
    out, *pools = jax.vmap(lambda scale: FUNCTIONS["append_and_attend"](**{name: scale}))(jnp.array([0.5, 2]))
    assert (out == 3).all()
    assert np.float32(pools[name == "v_scale"])[:, 0, 0, :, 0].tolist() == [[6, 6], [1.5, 1.5]]


def test_the_one_append_of_mapped_queries_shows_a_bad_scale_too():
    def step(q, scale):
        return jax_attn.append_and_attend(q, POOL, POOL, NEW, NEW, *METADATA, v_scale=scale)

    out, _, v_cache = jax.jit(jax.vmap(step, (0, None)))(np.stack([NEW, NEW]), 0.0)
    assert np.isnan(np.float32(out)).all() and np.isnan(np.float32(v_cache)[:, 0, 0]).all()


def outputs_of_the_kernel(scales):
    step = jax.jit(
        functools.partial(FUNCTIONS["append_and_attend"], implementation=jax_attn.Pallas(gpu="H100"))
    )
    return [np.float32(step(k_scale=k, v_scale=v)[0]) for k, v in scales]


@pytest.mark.full
@needs_linux
def test_nor_does_the_kernel_give_a_finite_result():
    scales = [pair for bad in (0.0, np.inf, np.nan) for pair in ((bad, 1.0), (1.0, bad))]
    (right, *wrong), _ = emulator.call(outputs_of_the_kernel, [(-0.5, -0.5), *scales])
    assert (right == 3).all() and not np.isfinite(wrong).any()
