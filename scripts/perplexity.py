"""SmolLM2-135M's perplexity with each kind of pool: the table in docs/serving.md. It needs `.[generate]`.

The text is Python's own documentation of the language, which ships with it as `pydoc_data.topics`.
It is by the Python Software Foundation, under the PSF licence, and changes a little between releases.
"""

import hashlib
import platform
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import transformers

import jax_attn.models
from jax_attn.cache import PageAllocator, PagedKVCache, Step, StepBuilder

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOPICS, LENGTH, CHUNK, PAGE_SIZE = ("compound", "specialnames"), 2048, 512, 64
POOLS = ("bfloat16", "int8", "float8_e4m3fn")


@jax.jit(donate_argnames="cache")
def predict(decoder: Any, cache: PagedKVCache, step: Step) -> tuple[jax.Array, PagedKVCache]:
    logits, cache = decoder(cache, step._replace(last_rows=jnp.arange(len(step.tokens))))
    return jax.nn.log_softmax(logits), cache


@jax.jit
def judged(logprobs: jax.Array, plain: jax.Array, following: np.ndarray) -> jax.Array:
    """For each token: its loss, the divergence from the plain pool's prediction, and whether both agree."""
    loss = -logprobs[jnp.arange(len(following)), following]
    divergence = (jnp.exp(plain) * (plain - logprobs)).sum(axis=1)
    return jnp.stack([loss, divergence, logprobs.argmax(axis=1) == plain.argmax(axis=1)])


def measure(decoder: Any, texts: np.ndarray) -> dict[str, np.ndarray]:
    """Each row of `texts` is a sequence. Every key is read from the pool, a step's own too, as in decode."""
    pages = texts.shape[1] // PAGE_SIZE
    allocator, builder = PageAllocator(pages, PAGE_SIZE), StepBuilder(pages, (1,), (CHUNK,))
    caches = {pool: decoder.new_cache(pages, PAGE_SIZE, dtype=pool) for pool in POOLS}
    results: dict[str, list[jax.Array]] = {pool: [] for pool in POOLS}
    for text in texts:
        allocator.add("text")
        for start in range(0, len(text) - 1, CHUNK):
            allocator.grow("text", CHUNK)
            step, logprobs = builder.build(allocator, {"text": text[start : start + CHUNK].tolist()}), {}
            for pool in POOLS:
                logprobs[pool], caches[pool] = predict(decoder, caches[pool], step)
                results[pool].append(judged(logprobs[pool], logprobs[POOLS[0]], text[start + 1 :][:CHUNK]))
        allocator.free("text")
    return {pool: np.concatenate(own, axis=1).astype(np.float64) for pool, own in results.items()}


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    words = [" ".join(topics[name].split()) for name in TOPICS]
    texts = np.array(tokenizer(words, truncation=True, max_length=LENGTH + 1).input_ids)
    digest = hashlib.sha256(texts.astype("<i4").tobytes()).hexdigest()[:8]
    print(f"Python {platform.python_version()}, tokens {digest}, on {jax.devices()[0].device_kind}")
    measured = measure(jax_attn.models.load(MODEL), texts)
    for pool, (loss, divergence, agrees) in measured.items():
        change = loss - measured[POOLS[0]][0]
        print(
            f"{pool:14} perplexity {np.exp(loss.mean()):.3f} "
            f"({np.expm1(change.mean()):+.2%} +- {change.std() / len(change) ** 0.5:.2%})  "
            f"KL divergence {divergence.mean():.4f}  same first choice {agrees.mean():.1%}"
        )
