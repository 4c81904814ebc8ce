"""Requests join and leave a running batch, and wait while the pool is full."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn.cache import OutOfPages, PageAllocator, PagedKVCache, Step, StepBuilder

# A model of one layer, with 4 query heads and 2 KV heads of size 16.
embedding = jax.random.normal(jax.random.key(0), (100, 64))
projection = jax.random.normal(jax.random.key(1), (64, 4 + 2 + 2, 16)) / 8


def project(tokens: jax.Array) -> list[jax.Array]:
    return jnp.split(jnp.tensordot(embedding[tokens], projection, 1), (4, 6), axis=1)


def greedy(out: jax.Array) -> jax.Array:
    return (out.reshape(-1, 64) @ embedding.T).argmax(-1)


@jax.jit(donate_argnames="cache")
def model(cache: PagedKVCache, step: Step) -> tuple[jax.Array, PagedKVCache]:
    out, cache = cache.attend(*project(step.tokens), step, layer=0)
    return greedy(out[step.last_rows]), cache


cache = PagedKVCache.create(
    num_layers=1, kv_heads=2, head_dim=16, num_pages=5, page_size=8, dtype=jnp.float32
)
allocator = PageAllocator(cache.num_pages, cache.page_size)
builder = StepBuilder(max_pages=3, batch_sizes=[4], token_counts=[64])

prompts = {"a": list(range(14)), "b": [7, 8, 9], "c": list(range(50, 60)), "d": [42] * 6}
texts, waiting, running = {name: list(prompt) for name, prompt in prompts.items()}, list(prompts), []
while waiting or running:
    if waiting:
        running.append(waiting.pop(0))
        allocator.add(running[-1])
    while True:
        new = {name: texts[name][allocator.length(name) :] for name in running}
        try:
            allocator.grow_all({name: len(tokens) for name, tokens in new.items()})
            break
        except OutOfPages:  # The latest request gives its pages up, and is computed again later.
            allocator.free(running[-1])
            waiting.insert(0, running.pop())
    cache = cache.copy(allocator.pending_copies)
    chosen, cache = model(cache, builder.build(allocator, new))
    for name, token in zip(new, chosen.tolist(), strict=False):  # The rest is padding.
        texts[name].append(token)
        if len(texts[name]) == 20:
            allocator.free(name)
            running.remove(name)

for name, text in texts.items():
    start, qkv = len(prompts[name]), project(jnp.array(text))
    with jax.default_matmul_precision("highest"):
        out = jax.nn.dot_product_attention(*qkv, is_causal=True)
    np.testing.assert_array_equal(text[start:], greedy(out)[start - 1 : -1])
    print(name, text[start:])
