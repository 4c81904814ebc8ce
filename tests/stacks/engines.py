"""The stacks themselves, each in the environment that `make test-stacks` gives it."""

import json
import os
import pathlib
import re
import subprocess

import pytest

from tests.stacks import checkpoint

ROOT = pathlib.Path(__file__).parents[2]
VARIABLES = {
    "PYTHONPATH": str(ROOT),
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "HF_HUB_OFFLINE": "1",
}


def run(stack, *arguments):
    command = ROOT / f".venv-stacks/{stack}/bin/python", *arguments
    done = subprocess.run(command, env=os.environ | VARIABLES, stdout=subprocess.PIPE, text=True, timeout=550)
    assert done.returncode == 0, done.stdout
    return done.stdout


# Alone on a CPU, sglang-jax fails if head_dim is no multiple of 128.
@pytest.mark.parametrize(("stack", "head_dim"), [("sglang-jax", 128), ("levanter", 64)])
def test_an_engine_gives_the_tokens_that_it_gives_alone(stack, head_dim, tmp_path):
    checkpoint.write(tmp_path, head_dim)

    def generate(*options):
        printed = run(stack, ROOT / "tests/stacks/generate.py", stack, tmp_path, tmp_path / "out", *options)
        assert ("jax_attn attends" in printed) == ("--patch" in options)
        return json.loads((tmp_path / "out").read_text())

    alone = generate()
    assert [len(tokens) for tokens in alone] == [12] * 3 and all(len(set(tokens)) > 6 for tokens in alone)
    assert generate("--patch", "--devices=2") == alone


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
