"""What transformers loads is loaded, with the same meaning."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers
from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

from jax_attn import models
from jax_attn._src.models.config import Config
from jax_attn._src.models.text import Text
from tests.jax_attn.models import checkpoints

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def loaded(folder):
    return models.load(folder, dtype="float32")


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.replace(EMBEDDING, HEAD), lambda name: name.removeprefix("model.")],
    ids=["only the head", "a base model"],
)
def test_tied_weights_may_have_either_name(own_copy, rename):
    checkpoints.edit(own_copy / "config.json", tie_word_embeddings=True)
    weights = safetensors.numpy.load_file(path := own_copy / "model.safetensors")
    del weights[HEAD]
    safetensors.numpy.save_file(weights, path)
    usual = loaded(own_copy)
    safetensors.numpy.save_file({rename(name): x.astype("f8") for name, x in weights.items()}, path)
    assert_same(loaded(own_copy), usual)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(own_copy)
    for table in (theirs.lm_head, theirs.model.embed_tokens):
        np.testing.assert_array_equal(table.weight.detach(), usual.outer[EMBEDDING])


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
        {"rope_type": "yarn", "factor": 2},
        {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 4096},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.5, "beta_fast": None},
        {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_the_rotary_embedding_is_transformers(scaling):
    fields = checkpoints.SIZES | {"head_dim": 128, "rope_theta": 1e6, "max_position_embeddings": 32768}
    ours = Config.parse(fields | {"model_type": "qwen2", "rope_scaling": scaling})
    theirs = Qwen2RotaryEmbedding(transformers.Qwen2Config(**fields, rope_scaling=dict(scaling)))
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-6)
    assert ours.rope_gain == pytest.approx(theirs.attention_scaling)
    assert "type" not in scaling or ours.max_length == 131072


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_an_editor_on_windows_read_the_same(own_copy, qwen3, encoding):
    for path in own_copy.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent="\t", ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    template = own_copy / "chat_template.jinja"
    template.write_text(template.read_text(), "utf-8-sig", newline="\r\n")
    assert_same(loaded(own_copy), loaded(qwen3))
    assert Text(own_copy).encode("é", chat=True) == Text(qwen3).encode("é", chat=True)


def test_an_index_left_from_an_earlier_save_is_passed_over(own_copy, qwen3):
    (own_copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {HEAD: "gone"}}))
    assert_same(loaded(own_copy), loaded(qwen3))
