"""In examples/policy_gradient.py, each layer's attention in the trainer has the sampler's bits."""

import collections
import pathlib
import runpy

import jax
import numpy as np
import pytest

from jax_attn import Pallas
from jax_attn._src.kernels.blocks import segments
from tests import emulator
from tests.gate.environments import needs_linux

pytestmark = pytest.mark.optimised
EXAMPLE = str(pathlib.Path(__file__).parents[2] / "examples/policy_gradient.py")


def sample_and_train(gpu, prompt):
    example, options = runpy.run_path(EXAMPLE), {"batch_invariant": True, "implementation": Pallas(gpu=gpu)}
    group = example["sample"](example["random_weights"](), prompt, jax.random.key(0), **options)
    trainers = (example[name](group, **options) for name in ("packed", "on_pages"))
    return group.seen[:, :, 8:], [example["under_grad"](each, group.seen) for each in trainers]


@needs_linux
@pytest.mark.full
@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_the_trainers_have_the_samplers_bits(gpu):
    """The rollouts copy the prompt's last page, and then cross into a new page, tile and segment."""
    prompt = np.random.default_rng(0).integers(0, 100, segments.KEYS - 3).tolist()
    (sampled, trained), launches = emulator.call(lambda: sample_and_train(gpu, prompt), gpu=gpu)
    counts = collections.Counter(launch.name for launch in launches)
    # In each of two layers: the prompt, five steps of decode, and the two trainers.
    assert counts["paged_prefill"] == 2 * 8 and counts["paged_backward_q"] == 2 * 2
    assert sampled.shape == (2, len(prompt) + 4 * 5, 4, 64) and np.float32(sampled).std(axis=-1).min() > 0.01
    for _, out in trained:
        np.testing.assert_array_equal(out.view(np.uint16), sampled.view(np.uint16))
    # The shared pages add up what the packed copies of the prompt get. Each side rounds to bfloat16.
    packed, on_pages = (np.split(np.float32(gradient), (4, 6), axis=2) for gradient, _ in trained)
    for ours, theirs in zip(packed, on_pages, strict=True):
        assert np.linalg.norm(ours - theirs) < 2**-7 * np.linalg.norm(theirs)
