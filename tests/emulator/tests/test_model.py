"""A real model, called as sglang-jax calls it, with its attention executed from the compiled kernels' PTX."""

from unittest import mock

import pytest

import parity
from bench._src.process.finding import Result
from bench._src.qualify import greedy_tokens
from jax_attn import Pallas
from jax_attn._tools import DEFAULT_MODEL
from parity._src.recording import jax_hooks
from tests import emulator
from tests.gate.environments import needs_linux

pytestmark = pytest.mark.optimised
LAYERS = 30
SGLANGS_JAX = "0.10.2"


def generate(gpu, steps):
    """The finding, and the rows and slots of each call of attention. Each call must pass the rule."""
    calls = []
    with jax_hooks.installed(calls.append), mock.patch.object(greedy_tokens, "DECODE_STEPS", steps):
        found = greedy_tokens.compare(DEFAULT_MODEL, Pallas(gpu=gpu))
    for call in calls:
        parity.assert_matches(**call)
    return found, [(len(call["q"]), len(call["kv_lens"])) for call in calls]


@needs_linux
@pytest.mark.full
@pytest.mark.parametrize(("gpu", "product", "steps"), [("H100", "wgmma", 3), ("B200", "tcgen05.mma", 0)])
def test_the_tokens_are_transformers_and_every_layer_passes_the_rule(gpu, product, steps):
    (found, calls), launches = emulator.call(generate, gpu, steps, gpu=gpu, jax=SGLANGS_JAX)
    first = next(launch for launch in launches if launch.name == "paged_prefill")
    assert any(opcode.startswith(product) for opcode in first.by_opcode)
    assert found.result == Result.PASSED and found.detail.startswith(f"all {3 * (1 + steps)} tokens"), (
        found.detail
    )
    assert calls == [(256, 16)] * LAYERS + [(4, 4)] * steps * LAYERS
    prefill = ["paged_append", "paged_prefill", *["paged_combine"] * (gpu == "H100")] * LAYERS
    names = [launch.name for launch in launches if launch.name != "paged_plan"]
    assert names == prefill + ["paged_decode"] * steps * LAYERS
