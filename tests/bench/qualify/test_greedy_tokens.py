"""The verdicts. tests/emulator/tests/test_model.py runs the real model through the kernels."""

import sys

import huggingface_hub.constants
import pytest

from bench._src.process.finding import Result
from bench._src.qualify import greedy_tokens
from jax_attn import compat
from tests.jax_attn.models import checkpoints

PROMPTS = "one", "and another", "a third"


def test_it_is_not_run_without_the_checkpoint_or_transformers(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    found = greedy_tokens.check("xla")
    assert found.result == Result.NOT_RUN and "is not in the cache" in found.detail
    monkeypatch.setitem(sys.modules, "transformers", None)
    found = greedy_tokens.check("xla")
    assert (found.result, found.detail) == (Result.NOT_RUN, "transformers is not installed")


@pytest.mark.full
def test_an_append_that_is_lost_fails(monkeypatch, tmp_path):
    attend, folder = compat.sglang_jax_ragged_paged_attention, checkpoints.save(tmp_path, "llama")
    assert greedy_tokens.compare(folder, "xla", PROMPTS).result == Result.PASSED

    def forgetful(q, k, v, pool, *rest, **options):
        return attend(q, k, v, pool, *rest, **options)[0], pool

    monkeypatch.setattr(compat, "sglang_jax_ragged_paged_attention", forgetful)
    found = greedy_tokens.compare(folder, "xla", PROMPTS)
    assert found.result == Result.FAILED and "in transformers" in found.detail
