"""`attn-parity model`, on a tiny random checkpoint."""

import json

import pytest

from jax_attn._src import cli
from jax_attn.cache import PagedKVCache
from parity._src.commands import model as model_command
from tests.jax_attn.models import checkpoints


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(checkpoints.save(tmp_path_factory.mktemp("model"), "qwen2", num_hidden_layers=3))


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_model_passes(model, dtype, capsys):
    assert model_command.run(model, "Hello", 6, dtype, None, as_json=False) == cli.Exit.SUCCESS
    printed = capsys.readouterr().out
    assert "logits" in printed and "Passed: at most" in printed


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.full)])
def test_a_fault_is_placed_at_its_first_step_and_layer(model, dtype, monkeypatch, capsys):
    attend = PagedKVCache.attend

    def wrong_from_the_eighth_token_in_layer_1(cache, q, k, v, step, layer, **options):
        out, cache = attend(cache, q, k, v, step, layer, **options)
        return out * ((layer != 1) | (step.positions < 7))[:, None, None], cache

    monkeypatch.setattr(PagedKVCache, "attend", wrong_from_the_eighth_token_in_layer_1)
    assert model_command.run(model, "Hello", 6, dtype, None, as_json=True) == cli.Exit.MISMATCH
    record = json.loads(capsys.readouterr().out)
    assert (record["passed"], record["step"], record["layer"]) == (False, 3, 1)
    assert [len(layers) for layers in record["errors"]] == [4] * 7


def test_bad_input(model):
    with pytest.raises(cli.BadInput, match="context of 256"):
        model_command.run(model, "Hello", 300, None, None, as_json=True)
