"""`parity.record(..., gradients=True)`."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import jax_attn
import parity
from parity._src import bridge
from parity._src.dumps import files
from tests.parity import ports

X = np.random.default_rng(0).standard_normal((9, 2, 16), np.float32)


def checked(command, folder):
    records = map(json.loads, command("check", folder, "--json")[1].splitlines())
    return [(x["layer"], x["passed"], " ".join(x.get("gradients", ()))) for x in records]


def two_layers_in_jax(x):
    for _ in range(2):
        x = x + jax_attn.varlen_attention(x, x, x, np.array([0, 9]))
    return jnp.sin(x).sum()


def two_layers_in_torch(factor=1):
    x = torch.tensor(X, requires_grad=True).transpose(0, 1)
    for _ in range(2):
        x = x + scaled_dot_product_attention(x, x, x, is_causal=True)
    (factor * x.sin()).sum().backward()


def test_a_training_step_is_recorded_in_both_frameworks_and_compared(command, tmp_path):
    programs = {"jax": lambda: jax.jit(jax.grad(two_layers_in_jax))(X), "torch": two_layers_in_torch}
    for name, program in (programs | {"other loss": lambda: two_layers_in_torch(2)}).items():
        with parity.record(tmp_path / name, gradients=True):
            program()
        want = [(0, True, ""), (1, True, ""), (1, True, "dq dk dv"), (0, True, "dq dk dv")]
        assert checked(command, tmp_path / name) == want
    assert command("diff", tmp_path / "jax", tmp_path / "torch")[0] == 0
    status, out, _ = command("diff", tmp_path / "jax", tmp_path / "other loss")
    assert status == 1 and "000002-step0-layer1-backward" in out and "d_out differs by 50%" in out


@pytest.mark.parametrize("layers", [None, 2])
def test_a_step_ends_with_its_backward_and_a_repeated_forward_keeps_its_place(tmp_path, layers):
    with parity.record(tmp_path, layers=layers, gradients=True):
        for _ in range(2):
            x = torch.tensor(X, requires_grad=True)
            for _ in range(2):
                scaled_dot_product_attention(x, x, x)
                x = x + scaled_dot_product_attention(x, x, x)
            x.sum().backward()
    one_step = "0", "0", "1", "1", "1-backward", "0-backward"
    want = [f"step{step}-layer{layer}" for step in (0, 1) for layer in one_step]
    assert [path.stem[7:] for path in files.listed(tmp_path)] == want


@pytest.mark.full
def test_shared_keys_under_vmap_and_checkpoint_get_each_calls_own_gradient(command, tmp_path):
    def loss(q, k, sinks):
        @jax.checkpoint
        def attend(q):
            pool, table = k.reshape(3, 3, 2, 16), jnp.array([[2, 0, 1]])
            out, lse = jax_attn.paged_attention(
                q, pool, pool, table, [9], [0, 9], sinks=sinks, return_lse=True
            )
            return out.sum() + lse.sum() + jax.nn.dot_product_attention(q, k, k).sum()

        return jax.vmap(attend)(q).sum()

    gradients, arguments = jax.jit(jax.grad(loss, (0, 1, 2))), (np.stack([X, -X]), X, np.ones(2, "f"))
    with parity.record(tmp_path, gradients=True):
        during = gradients(*arguments)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), during, gradients(*arguments))
    found = checked(command, tmp_path)
    assert all(passed for _, passed, _ in found)
    assert sorted(names for *_, names in found if names) == ["dq dk dv"] * 2 + ["dq dk dv dsinks"] * 2


@pytest.mark.full
def test_a_scaled_pool_and_a_top_k_are_recorded(command, tmp_path):
    fields = {"kv_dtype": "int8", "scale_groups": 2, "topk": 9, "layers": 2, "layout": "HND"}
    inputs = dataclasses.replace(ports.DECODE, **fields).inputs()
    q, metadata, arrays = jax.tree.map(bridge.to_jax, (inputs.q, inputs.metadata, inputs.arrays))
    pools = list(map(bridge.pool_to_jax, inputs.pools))
    with parity.record(tmp_path, gradients=True):
        jax.grad(lambda q: jax_attn.paged_attention(q, *pools, *metadata, layout="HND", **arrays).sum())(q)
    assert checked(command, tmp_path) == [(0, True, ""), (0, True, "dq")]
    assert files.read(files.listed(tmp_path)[0]).keys() >= {"k_cache_scales", "topk_indices"}


@pytest.mark.full
def test_a_backward_of_transformers_is_recorded_only_inside_the_block(command, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, attn_implementation="eager", **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.arange(4)[None]
    with parity.record(tmp_path, gradients=True):
        loss = model(tokens, labels=tokens).loss
        loss.backward(retain_graph=True)
    loss.backward()
    assert checked(command, tmp_path) == [(0, True, ""), (0, True, "dq dk dv")]
