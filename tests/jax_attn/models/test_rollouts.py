"""Sampling, forks, new weights and trees of drafts, on a model with a global and a window layer."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jax_attn import models
from jax_attn._src.models.sampling import Sampling, draw
from jax_attn.cache import PageAllocator, StepBuilder
from tests.jax_attn.models import checkpoints

PROMPT = random.Random(0).choices(range(256), k=19)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sliding = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    return checkpoints.save(tmp_path_factory.mktemp("qwen2"), "qwen2", **sliding)


@pytest.fixture(scope="module")
def decoder(folder):
    return models.load(folder, dtype=jnp.float32)


def engine(decoder):
    served = models.Engine(decoder, num_pages=10, page_size=4, max_batch=4, max_tokens=16)
    served._builder = dataclasses.replace(served._builder, batch_sizes=(4,))  # One program fewer.
    return served


def finished(served, *requests):
    checkpoints.finish(served, [], 0)
    assert served._pages.free_pages == served._pages.num_pages
    return [(request.generated, request.logprobs) for request in requests]


@pytest.mark.full
def test_samples_have_transformers_logprobs_whatever_the_batch(folder, decoder, monkeypatch):
    computed, build, served = [], StepBuilder.build, engine(decoder)
    monkeypatch.setattr(StepBuilder, "build", lambda *given: computed.append(given[2]) or build(*given))
    options = {"temperature": 0.7, "top_p": 0.9, "seed": 3}
    requests = served.sample(PROMPT, 16, n=6, **options)
    samples = finished(served, *requests)
    assert [list(map(len, step.values())) for step in computed[:3]] == [[16], [2], [1] * 4]
    assert len({tuple(tokens) for tokens, _ in samples}) == 6 and any(r.preemptions for r in requests)

    ids = torch.tensor([PROMPT + tokens for tokens, _ in samples])
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits.detach()
    theirs = (logits[:, 18:-1] / 0.7).log_softmax(-1).gather(2, ids[:, 19:, None])[..., 0]
    np.testing.assert_allclose([logprobs for _, logprobs in samples], theirs, atol=1e-4)

    again = [served.sample(PROMPT, 16, **options | {"seed": seed})[0] for seed in (4, 3)]
    other, same = finished(served, *again)
    assert other[0] != samples[0][0] == same[0]


def test_a_prompt_of_one_token_forks_too(decoder):
    served = engine(decoder)
    assert [len(tokens) for tokens, _ in finished(served, *served.sample([5], 2, n=3))] == [2] * 3


def test_new_weights_meet_no_old_key(decoder):
    def rest(served, prompt):
        return finished(served, *served.sample(prompt, 5))[0]

    trained = dataclasses.replace(decoder, layers=jax.tree.map(lambda w: 1.2 * w, decoder.layers))
    served = engine(decoder)
    before, (running,) = rest(served, PROMPT), served.sample(PROMPT[:9], 9, top_p=1e-6)
    while len(running.generated) < 4:
        served.step()
    served.update_weights(trained)
    after, fresh = rest(served, PROMPT), rest(engine(trained), PROMPT)
    assert after[0] == fresh[0] and after[1] == pytest.approx(fresh[1], abs=1e-4) and after != before
    served = engine(trained)
    ((_, logprobs),) = finished(served, *served.sample(running.tokens[:13], 5, top_p=1e-6))
    assert running.logprobs[4:] == pytest.approx(logprobs, abs=1e-4)
    with pytest.raises(ValueError, match="shapes and dtype"):
        served.update_weights(jax.tree.map(lambda w: np.asarray(w, np.float16), decoder))


@pytest.mark.parametrize(
    "bad",
    [{"n": 0}, {"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_p": "1"}, {"seed": -1}],
    ids=str,
)
def test_a_bad_setting_queues_nothing(decoder, bad):
    served = engine(decoder)
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(bad))} is"):
        served.sample(PROMPT, 1, **bad)
    assert not served.busy


def test_draws_follow_the_temperature_and_the_nucleus():
    p, size = np.float32([0.1, 0.4, 0.2, 0.3]), 4000
    cases = {
        (1, 1): p,
        (0.5, 1): p**2 / 0.3,
        (1, 0.6): [0, 4 / 7, 0, 3 / 7],
        (0.5, 0.9): [0, 16 / 29, 4 / 29, 9 / 29],
        (1e-30, 1): [0, 1, 0, 0],
        (0, 1): [0, 1, 0, 0],
    }
    each = [Sampling.of(*settings, 0, [1], 0) for settings in cases]
    sampling = Sampling.batch([own for own in each for _ in range(size)], size * len(cases))
    rows = np.arange(size * len(cases))
    tokens, _ = jax.jit(draw)(np.tile(np.log(p), (len(rows), 1)), rows, sampling)
    for own, expected in zip(np.reshape(tokens, (-1, size)), cases.values(), strict=True):
        shares = np.bincount(own, minlength=4) / size
        assert shares == pytest.approx(expected, abs=0.03) and np.array_equal(shares > 0, np.sign(expected))


def test_greedy_speculation_with_a_tree_gives_the_greedy_tokens(folder, decoder):
    prompt, rng, parents = PROMPT[:3], random.Random(0), [-1, 0, 0, 1, 2, 2, 5]
    (expected,) = checkpoints.greedy(folder, [prompt], 44)
    allocator, cache = PageAllocator(20, 4, decoder.groups), decoder.new_cache(20, 4, decoder.groups)
    builder, model = StepBuilder(16, (1,), (8,)), jax.jit(type(decoder).__call__, donate_argnums=1)

    def choices(tokens, parents):
        nonlocal cache
        allocator.grow(0, len(tokens))
        step = builder.build_tree(allocator, {0: tokens}, parents)
        logits, cache = model(decoder, cache, step._replace(last_rows=np.arange(8)))
        return np.argmax(np.asarray(logits), -1).tolist()

    allocator.add(0)
    generated, paths = [choices(prompt, {})[2]], set()
    while len(generated) < 40:
        guesses = (expected[len(generated) + depth] for depth in (0, 0, 1, 1, 1, 2))
        nodes = [generated[-1], *(token if rng.random() < 0.6 else rng.randrange(256) for token in guesses)]
        chosen, path = choices(nodes, {0: parents}), [0]
        for node, parent in enumerate(parents):
            if parent == path[-1] and nodes[node] == chosen[parent]:
                path.append(node)
        cache = cache.copy_slots(allocator.accept(0, len(nodes), path))
        allocator.release_behind(0)
        generated += [chosen[node] for node in path]
        paths.add(tuple(path))
    assert generated[:40] == expected[:40]
    assert len(paths) >= 4 and allocator.pages(0, 1)[0] == -1
