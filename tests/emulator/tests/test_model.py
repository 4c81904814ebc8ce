"""A real model, called as sglang-jax calls it, with its attention executed from the H100's PTX."""

import pytest

import parity
from bench._src.process.finding import Result
from bench._src.qualify import greedy_tokens
from jax_attn import Pallas
from jax_attn._tools import DEFAULT_MODEL
from parity._src.recording import jax_hooks
from tests import emulator
from tests.gate.environments import needs_linux

LAYERS = 30
SGLANGS_JAX = "0.10.2"


def generate():
    """The finding, and the rows and slots of each call of attention. Each call must pass the rule."""
    calls = []
    with jax_hooks.installed(calls.append):
        found = greedy_tokens.compare(DEFAULT_MODEL, Pallas(gpu="H100"))
    for call in calls:
        parity.assert_matches(**call)
    return found, [(len(call["q"]), len(call["kv_lens"])) for call in calls]


@needs_linux
@pytest.mark.full
def test_the_tokens_are_transformers_and_every_layer_passes_the_rule():
    (found, calls), launches = emulator.call(generate, jax=SGLANGS_JAX)
    assert found.result == Result.PASSED and found.detail.startswith("all 27 tokens"), found.detail
    assert calls == [(256, 16)] * LAYERS + [(4, 4)] * 8 * LAYERS
    prefill, decode = ["paged_append", "paged_prefill"] * LAYERS, ["paged_decode"] * LAYERS
    assert [launch.name for launch in launches] == prefill + 8 * decode
