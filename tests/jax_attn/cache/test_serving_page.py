"""Runs the code of docs/serving.md."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
import jax_attn.models

DOCS = pathlib.Path(__file__).parents[3] / "docs"
MODEL, ROLLOUTS, TREES, WINDOWS, *SHARDED = re.findall(
    r"(?s)```python\n(.*?)```", (DOCS / "serving.md").read_text()
)


@jax.jit
def padded(weights, tokens, left):
    x, distance = weights["embedding"][tokens], np.subtract.outer(np.arange(96), np.arange(96))
    for qkv, window in zip(weights["qkv"], (left, 96), strict=True):
        q, k, v = jnp.split(jnp.tensordot(x, qkv, 1), (4, 6), axis=1)
        mask = ((distance >= 0) & (distance <= window))[None]
        x += jax.nn.dot_product_attention(q, k, v, mask=mask).reshape(x.shape) / 8
    return x @ weights["embedding"].T


def dense(weights, tokens, left=96):
    return np.asarray(padded(weights, np.pad(tokens, (0, 96 - len(tokens))), left))[: len(tokens)]


def greedy(weights, tokens, count):
    return (
        greedy(weights, [*tokens, int(dense(weights, tokens)[-1].argmax())], count - 1) if count else tokens
    )


@pytest.fixture(scope="module")
def page():
    """Each section runs on what the earlier ones left, and is judged by the names as they stood after it."""
    names, after = {}, {}
    for code in MODEL, ROLLOUTS, TREES:
        exec(code, names)
        after[code] = dict(names)
    return names, after


def test_the_model_gives_the_logits_of_dense_attention(page):
    weights, logits = (page[1][MODEL][name] for name in ("weights", "logits"))
    for row, prompt in enumerate([list(range(20)), [7, 8, 9]]):
        np.testing.assert_allclose(logits[row], dense(weights, greedy(weights, prompt, 4))[-1], atol=1e-5)


def test_the_last_rounds_logprobs_are_those_of_its_own_weights(page):
    names, weights = page[1][ROLLOUTS], jax.tree.map(lambda w: 0.9 * w, page[1][MODEL]["weights"])
    assert len(np.unique(np.asarray(names["tokens"]), axis=0)) == 4
    for tokens, logprobs in zip(names["tokens"].tolist(), names["logprobs"].tolist(), strict=True):
        expected = np.asarray(jax.nn.log_softmax(dense(weights, [*range(30), *tokens])[29:]))
        np.testing.assert_allclose(logprobs, expected[range(6), tokens], atol=1e-5)


def test_the_tree_gives_greedy_tokens_and_the_window_its_logits(page):
    names, _ = page
    expected = greedy(names["weights"], [7, 8, 9], 12)[3:]
    tokens = [names["first"], *names["accepted"]]
    assert tokens == expected[: len(tokens)]
    for _ in range(2):
        last, right, after, then = expected[len(tokens) - 1 :][:4]
        nodes = [last, (right + 1) % 100, right, after, after]
        assert names["verify"]("c", nodes, [-1, 0, 0, 1, 2]) == [right, after, then]
        tokens += [right, after, then]
    exec(WINDOWS, names)
    np.testing.assert_allclose(names["logits"][0], dense(names["weights"], range(96), 15)[-1], atol=1e-5)


def test_sharded_and_unsharded_results_agree():
    exec("\n".join(SHARDED), names := {})
    arguments = [names[name] for name in ("q", "pool", "pool", "page_table", "kv_lens")]
    for name, window_size in ("by_heads", (-1, -1)), ("in_parts", (50, 0)):
        whole = jax_attn.paged_attention(*arguments, window_size=window_size)
        np.testing.assert_allclose(names[name], whole, atol=1e-6)


@pytest.mark.parametrize("module", [jax_attn.cache, jax_attn.sharding, jax_attn.models])
def test_the_page_names_what_a_module_offers(module):
    (row,) = re.findall(rf"\| `{module.__name__}` \|(.*)", (DOCS / "serving.md").read_text())
    assert sorted(re.findall(r"`(\w+)`", row)) == module.__all__
