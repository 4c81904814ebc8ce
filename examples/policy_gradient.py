"""Samples a group of rollouts from forks of one prompt, and takes a policy-gradient step on them.

With `batch_invariant`, the trainer's attention has the sampler's bits, on packed rows or on the same pages.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn
from jax_attn.cache import PageAllocator, PagedKVCache, Step, StepBuilder

GROUP, LENGTH, PAGE_SIZE = 4, 6, 16
type Weights = dict[str, Array]
type Attend = Callable[[Array, Array, Array], Array]


def random_weights() -> Weights:
    """Two layers, with 4 query heads and 2 KV heads of size 64."""
    shapes = {"embedding": (100, 256), "qkv": (2, 256, 4 + 2 + 2, 64), "head": (256, 100)}
    rng = np.random.default_rng(0)
    return {name: jnp.float32(rng.normal(0, 1 / 16, shape)) for name, shape in shapes.items()}


def model(weights: Weights, tokens: Any, attend: Callable[..., Array]) -> tuple[Array, Array]:
    """The rows' log-probabilities, and the layers' q, k, v and output: [layers, rows, 4 + 2 + 2 + 4, 64]."""
    x, seen = 16 * weights["embedding"][tokens], []
    for layer, projection in enumerate(weights["qkv"]):
        qkv = jnp.tensordot(x, projection, 1).astype(jnp.bfloat16)
        out = attend(layer, *jnp.split(qkv, (4, 6), axis=1))
        seen.append(jnp.concatenate([qkv, out], axis=1))
        x += out.reshape(x.shape)
    return jax.nn.log_softmax(x @ weights["head"]), jnp.stack(seen)


class Group(NamedTuple):
    """What the sampler computed. Its rows are the prompt's, then each rollout's but for its last token."""

    tokens: np.ndarray  # [rows]
    seen: np.ndarray  # as `model` returns it
    rows: np.ndarray  # [GROUP, positions], the row at each position of each rollout
    chosen: np.ndarray  # [GROUP, LENGTH]
    page_table: np.ndarray  # [GROUP, pages]


def sample(weights: Weights, prompt: list[int], key: Array, **options: Any) -> Group:
    width = -(-(len(prompt) + LENGTH) // PAGE_SIZE)
    pages = width + 2 * GROUP
    cache = PagedKVCache.create(num_layers=2, kv_heads=2, head_dim=64, num_pages=pages, page_size=PAGE_SIZE)
    allocator, builder = PageAllocator(pages, PAGE_SIZE), StepBuilder(width, [GROUP], [len(prompt)])

    @jax.jit(donate_argnames="cache")
    def forward(weights: Weights, cache: PagedKVCache, step: Step) -> tuple[Array, Array, PagedKVCache]:
        def attend(layer: int, q: Array, k: Array, v: Array) -> Array:
            nonlocal cache
            out, cache = cache.attend(q, k, v, step, layer, **options)
            return out

        return *model(weights, step.tokens, attend), cache

    def run(new: dict[Any, list[int]]) -> tuple[Array, Array]:
        nonlocal cache
        allocator.grow_all({seq: len(tokens) for seq, tokens in new.items()})
        cache = cache.copy(allocator.pending_copies)
        logprobs, seen, cache = forward(weights, cache, builder.build(allocator, new))
        return logprobs, seen

    allocator.add("prompt")
    logprobs, of_prompt = run({"prompt": prompt})
    for rollout in range(GROUP):
        allocator.fork("prompt", rollout)
    first, *keys = jax.random.split(key, LENGTH)
    drawn, steps = [jax.random.categorical(first, logprobs[-1], shape=(GROUP,)).tolist()], []
    for subkey in keys:
        logprobs, seen = run({rollout: [token] for rollout, token in enumerate(drawn[-1])})
        drawn.append(jax.random.categorical(subkey, logprobs).tolist())
        steps.append(seen)

    chosen, own_rows = np.transpose(drawn), len(prompt) + np.arange(GROUP * len(steps)).reshape(GROUP, -1)
    return Group(
        np.concatenate([prompt, chosen[:, :-1].ravel()]),
        np.concatenate([of_prompt, np.stack(steps, axis=2).reshape(2, -1, 12, 64)], axis=1),
        np.array([[*range(len(prompt)), *own] for own in own_rows]),
        chosen,
        np.array([allocator.pages(rollout) for rollout in range(GROUP)]),
    )


def packed(group: Group, **options: Any) -> Attend:
    """Each rollout is a sequence of its own, with a copy of the prompt."""
    rows, bounds = group.rows.ravel(), np.arange(GROUP + 1) * group.rows.shape[1]
    _, first_copies = np.unique(rows, return_index=True)

    def attend(q: Array, k: Array, v: Array) -> Array:
        return jax_attn.varlen_attention(q[rows], k[rows], v[rows], bounds, **options)[first_copies]

    return attend


def on_pages(group: Group, **options: Any) -> Attend:
    """The sampler's page table, so the prompt is computed once. Its pages add up the rollouts' gradients."""
    positions = np.arange(length := group.rows.shape[1])
    row_in_slot = np.zeros((group.page_table.max() + 1, PAGE_SIZE), int)
    row_in_slot[group.page_table[:, positions // PAGE_SIZE], positions % PAGE_SIZE] = group.rows
    # The first rollout has the prompt's queries too.
    metadata = group.page_table, [length] * GROUP, [0, *group.rows[:, -1] + 1]
    return lambda q, k, v: jax_attn.paged_attention(q, k[row_in_slot], v[row_in_slot], *metadata, **options)


def under_grad(attend: Attend, seen: np.ndarray) -> list[np.ndarray]:
    """From the sampler's q, k and v in each layer: the gradient of the trainer's output, and that output."""

    def loss(qkv: Array) -> tuple[Array, Array]:
        out = attend(*jnp.split(qkv, (4, 6), axis=1))
        return out.sum(), out

    layer = jax.jit(jax.grad(loss, has_aux=True))
    return [np.stack(each) for each in zip(*map(layer, seen[:, :, :8]), strict=True)]


def objective(weights: Weights, group: Group, advantages: np.ndarray, attend: Attend) -> Array:
    logprobs, _ = model(weights, group.tokens, lambda _, q, k, v: attend(q, k, v))
    return (advantages[:, None] * logprobs[group.rows[:, -LENGTH:], group.chosen]).mean()


if __name__ == "__main__":
    weights = random_weights()
    group = sample(weights, list(range(37)), jax.random.key(0), batch_invariant=True)
    rewards = (group.chosen < 50).mean(axis=1)  # The task is to choose small tokens.
    advantages = (rewards - rewards.mean()) / rewards.std()
    for trainer in packed, on_pages:
        attend = trainer(group, batch_invariant=True)
        _, out = under_grad(attend, group.seen)
        assert out.tobytes() == group.seen[:, :, 8:].tobytes()
        value = functools.partial(objective, group=group, advantages=advantages, attend=attend)
        step = jax.jit(jax.value_and_grad(value))
        before, gradient = step(weights)
        after, _ = step(jax.tree.map(lambda weight, slope: weight + 0.01 * slope, weights, gradient))
        assert after > before
        print(f"{trainer.__name__} has the sampler's bits, and its step gains {after - before:.2f}")
