"""The stacks themselves, each in the environment that `make test-stacks` gives it."""

import json
import os
import pathlib
import re
import subprocess

import numpy as np
import pytest

from bench._src.qualify import sglang_step
from tests.jax_attn.models import checkpoints
from tests.stacks import checkpoint

ROOT = pathlib.Path(__file__).parents[2]
VARIABLES = {
    "PYTHONPATH": str(ROOT),
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "HF_HUB_OFFLINE": "1",
}


def run(stack, *arguments, **variables):
    command = ROOT / f".venv-stacks/{stack}/bin/python", *arguments
    env = os.environ | VARIABLES | variables
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=550)
    assert done.returncode == 0, done.stdout
    return done.stdout


def generate(stack, folder, *options):
    script = ROOT / "tests/stacks/generate.py"
    printed = run(stack, script, stack, folder, folder / "out", *options, CALLS=str(folder / "calls"))
    assert ("jax_attn attends" in printed) != ("--unpatched" in options)
    return json.loads((folder / "out").read_text())


# The stack alone is no judge: on a CPU, sglang-jax fails at this head_dim, and has given wrong tokens at 128.
@pytest.mark.parametrize("stack", ["sglang-jax", "levanter"])
def test_an_engine_gives_transformers_tokens(stack, tmp_path):
    checkpoint.write(tmp_path)
    want = checkpoints.greedy(tmp_path, checkpoint.PROMPTS, checkpoint.NEW_TOKENS)
    assert [len(tokens) for tokens in want] == [12] * 3 and all(len(set(tokens)) > 6 for tokens in want)
    assert generate(stack, tmp_path, "--devices=2") == want


def test_tunixs_sampler_gives_the_same_tokens_with_the_patch(tmp_path):
    want = generate("tunix", tmp_path, "--devices=2", "--unpatched")
    assert [len(tokens) for tokens in want] == [12] * 3 and all(len(set(tokens)) > 6 for tokens in want)
    assert generate("tunix", tmp_path, "--devices=2") == want


def test_sglang_jax_passes_the_arrays_that_qualify_builds(tmp_path):
    checkpoint.write(tmp_path)
    generate("sglang-jax", tmp_path, "--dtype=bfloat16")
    server, kinds = sglang_step.Server(max_total_tokens=512, max_running_requests=8, context_length=64), set()
    for line in (tmp_path / "calls").read_text().splitlines():
        shapes, metadata = json.loads(line)
        theirs = sglang_step.Metadata(*metadata)
        decode, live = theirs.distribution[0] > 0, theirs.distribution[2]
        pages = np.split(theirs.page_indices, theirs.cu_kv_lens[1 : live + 1])[:-1]
        rows, ours = server.padded(np.diff(theirs.cu_q_lens)[:live], pages, decode=decode)
        assert shapes == [[rows, 4, 64], [rows, 2, 64], [rows, 2, 64], list(server.pool_shape(2, 64))]
        used = sum(theirs.kv_lens)  # What follows is left over from earlier steps.
        theirs.page_indices[used:] = [0] * len(theirs.page_indices[used:])
        assert [each.tolist() for each in ours] == metadata
        kinds.add((decode, live < len(theirs.kv_lens)))
    assert kinds >= {(False, True), (True, True)}


def test_the_flax_example():
    """sglang-jax's environment has a Flax and a JAX that suit each other."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/stacks.md").read_text(), re.DOTALL)
    example = [block for block in blocks if "def left_padded_attention" in block or "nnx" in block]
    run("sglang-jax", "-c", "".join(example) + FLAX_CHECK)


# Flax's own attention over the whole of each sequence, without its padding.
FLAX_CHECK = """
for row, first in enumerate(padding.tolist()):
    q, k, v = (project(x[row, first:]) for project in (layer.q, layer.k, layer.v))
    mask = jnp.tri(len(q), dtype=bool)
    want = layer.out(nnx.dot_product_attention(q, k.repeat(2, 1), v.repeat(2, 1), mask=mask))
    got = jnp.concatenate([prompt_out[row, first:], next_out[row]])
    assert abs(got - want).max() < 1e-5 < abs(want).max()
"""
