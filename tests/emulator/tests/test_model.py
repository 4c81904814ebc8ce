"""A real model generates with its attention executed from the H100's PTX."""

import pytest

import parity
from jax_attn import Pallas, models
from jax_attn._tools import Text
from parity._src.recording import jax_hooks
from tests import emulator
from tests.gate.environments import needs_linux

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = """The Seine rises in Burgundy and flows north-west for 777 kilometres to the English Channel.
On its way it passes through the capital of France. What is the capital of France?"""
NEW_TOKENS = 10


def generate():
    """The text, and for each call of attention its layer and whether it was decode."""
    text, calls = Text(SMOL), []
    engine = models.Engine(
        models.load(SMOL, dtype="bfloat16"),
        num_pages=8,
        page_size=16,
        max_batch=1,
        implementation=Pallas(gpu="H100"),
    )
    prompt = text.encode(PROMPT, chat=True)
    request = engine.add(prompt, NEW_TOKENS)
    with jax_hooks.installed(calls.append):
        while engine.busy:
            engine.step()
    for call in calls:
        parity.assert_matches(**call)
    answer = "".join(text.continuation(prompt, request.generated))
    return answer, [(int(call["layer"]), call["cu_q_lens"] is None) for call in calls]


@needs_linux
@pytest.mark.full
def test_every_layer_of_prefill_and_decode_passes_the_rule():
    (answer, calls), launches = emulator.call(generate)
    layers, steps = 30, len(calls) // 30
    assert calls == [(layer, step > 0) for step in range(steps) for layer in range(layers)] and steps > 3
    kernels = [launch.name for launch in launches]
    assert (kernels.count("paged_prefill"), kernels.count("paged_decode")) == (layers, layers * (steps - 1))
    assert "Paris" in answer
