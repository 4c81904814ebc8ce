"""`append_kv`'s `implementation`: the append kernel when Pallas is asked for, and otherwise XLA."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import Pallas
from jax_attn._src.kernels import append
from jax_attn.sharding import shard_heads
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.calls import METADATA, PREFILL, arrays, assert_same_bits

H100 = Pallas(gpu="H100")


def inputs(**fields):
    case = dataclasses.replace(PREFILL, append=True, **fields)
    return jax.device_get(arrays(case, "k_cache", "v_cache", "k_new", "v_new", *METADATA))


def appended(arguments, implementation, wrap=lambda function: function):
    function = functools.partial(wrap(jax_attn.append_kv), implementation=implementation)
    return jax.device_get(jax.jit(function)(**arguments))


def assert_as_xla(got, arguments):
    for pool, want in zip(got, appended(arguments, "xla"), strict=True):
        assert_same_bits(pool, want)


@needs_linux
def test_pallas_runs_the_append_kernel():
    arguments = inputs(kv_dtype="float8_e4m3fn") | {"k_scale": np.float32([0.5, 0.03])}
    got, launches = emulator.call(appended, arguments, H100)
    assert [launch.name for launch in launches] == ["paged_append"]
    assert_as_xla(got, arguments)


def by_heads(function):
    return shard_heads(function, jax.make_mesh((2,), ("heads",)), "heads")


def mapped_over_k(function):
    def mapped(k_new, **rest):
        return jax.tree.map(
            lambda x: x[1], jax.vmap(lambda k: function(k_new=k, **rest))(jnp.stack([-k_new, k_new]))
        )

    return mapped


@pytest.mark.full
@needs_linux
@pytest.mark.parametrize("wrap", [by_heads, mapped_over_k])
def test_under_shard_map_and_vmap(wrap):
    got, launches = emulator.call(appended, inputs(), H100, wrap)
    assert [launch.name for launch in launches] == ["paged_append"] * 2
    assert_as_xla(got, inputs())


@pytest.mark.parametrize("implementation", [None, "interpret", Pallas(interpret=True, check=True)])
def test_the_default_and_the_interpreter_take_xla(implementation):
    arguments = inputs(dtype="float32", head_dim=5)
    assert_as_xla(appended(arguments, implementation), arguments)


@pytest.mark.parametrize(
    ("implementation", "fields", "tokens", "reason"),
    [
        ("pallas", {}, None, "need an NVIDIA GPU"),
        (H100, {"dtype": "float32"}, None, "16 bits or FP8, and k_cache has dtype float32"),
        (H100, {"head_dim": 12}, None, r"multiple of 8, and the tokens have \[12, 12\]"),
        (H100, {}, jnp.float8_e5m2, "tokens that come in FP8"),
    ],
)
def test_a_request_that_the_kernel_cannot_serve_raises(implementation, fields, tokens, reason):
    arguments = inputs(**fields)
    arguments["k_new"] = arguments["k_new"].astype(tokens or arguments["k_new"].dtype)
    with pytest.raises(NotImplementedError, match=reason):
        appended(arguments, implementation)


def test_check_judges_an_append_alone(monkeypatch):
    def stand_in(call, card):
        return dataclasses.replace(call, new=(call.new[0], sign * call.new[1])).appended()

    monkeypatch.setattr(append, "appended", stand_in)
    sign = 1
    assert_as_xla(appended(inputs(), Pallas(gpu="H100", num_sms=1, check=True)), inputs())
    sign = -1
    with pytest.raises(jax.errors.JaxRuntimeError, match="v_cache is wrong in 58 vector"):
        appended(inputs(), Pallas(gpu="H100", num_sms=2, check=True))
    with contextlib.suppress(
        jax.errors.JaxRuntimeError
    ):  # JAX keeps a callback's error for the next barrier.
        jax.effects_barrier()
