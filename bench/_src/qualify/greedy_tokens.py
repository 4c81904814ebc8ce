"""A real model, called as sglang-jax calls it, must give transformers' greedy tokens."""

import importlib.util
import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch

from bench._src.process.finding import Finding, Result
from bench._src.qualify.sglang_step import Pools, Server
from jax_attn import models
from jax_attn._tools import DEFAULT_MODEL, Decoder, Implementation, Text, untried

# The stack itself limits this model to 16 requests. Only the pool is smaller than it would be.
SERVER = Server(max_total_tokens=1024, max_running_requests=16, context_length=8192)
DECODE_STEPS = 8
# Each goes on with words from far back, and so surely that rounding to 16 bits does not change them.
PROMPTS = (
    "The Seine rises in Burgundy, passes through Troyes, Paris and Rouen, and flows for 777 kilometres to "
    "the English Channel. The Loire rises in the Massif Central, passes through Nevers, Tours and Nantes, "
    "and flows for 1,006 kilometres to the Bay of Biscay. Once more: The Seine rises in Burgundy, passes",
    "Shopping list: pears, two candles, blue string, rice, a kettle, seven stamps and honey.\n"
    "Again, the shopping list: pears, two candles,",
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday. January, February, March, April,",
)


def check(implementation: Implementation) -> Finding:
    """With the checkpoint in the Hugging Face cache, because a download could look like a hang."""
    if not importlib.util.find_spec("transformers"):
        return Finding(Result.NOT_RUN, "transformers is not installed")
    import huggingface_hub

    weights = huggingface_hub.try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors")
    if not isinstance(weights, str):
        return Finding(Result.NOT_RUN, f"{DEFAULT_MODEL} is not in the cache; attn-generate downloads it")
    return compare(Path(weights).parent, implementation)


def compare(model: str | Path, implementation: Implementation, texts: Sequence[str] = PROMPTS) -> Finding:
    decoder, text = models.load(model, dtype="bfloat16"), Text(model)
    prompts = [text.encode(prompt) for prompt in texts]
    *_, width = SERVER.pool_shape(decoder.config.kv_heads, decoder.config.head_dim)
    try:
        ours = generate(decoder, prompts, untried(implementation, width))
    except NotImplementedError as refusal:
        return Finding(Result.UNSUPPORTED, str(refusal))
    for number, (own, theirs) in enumerate(zip(ours, transformers_tokens(model, prompts), strict=True), 1):
        if own != theirs:
            return Finding(Result.FAILED, f"prompt {number} gives {own}, and in transformers {theirs}")
    return Finding(Result.PASSED, f"all {np.size(ours)} tokens are transformers': {ours}")


def generate(
    decoder: Decoder, prompts: Sequence[list[int]], implementation: Implementation
) -> list[list[int]]:
    """All prompts in one step, and then the decode steps."""
    forward = jax.jit(partial(Decoder.__call__, implementation=implementation), donate_argnums=1)
    pools, free = Pools.of(SERVER, decoder.config), itertools.count(1)
    pages: list[list[int]] = [[] for _ in prompts]
    new, chosen = prompts, []
    for index in range(1 + DECODE_STEPS):
        for own, tokens in zip(pages, new, strict=True):
            own += itertools.islice(free, len(tokens))
        step, metadata = SERVER.step(new, pages, decode=index > 0)
        logits, pools = forward(decoder, pools, step, metadata=metadata)
        chosen.append(np.asarray(logits)[: len(prompts)].argmax(axis=1))
        new = chosen[-1][:, None].tolist()
    return np.stack(chosen, axis=1).tolist()


def transformers_tokens(model: str | Path, prompts: Sequence[list[int]]) -> list[list[int]]:
    """In float32 on the CPU, and a prompt at a time, so that padding plays no part."""
    import transformers

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    greedy = partial(loaded.generate, max_new_tokens=1 + DECODE_STEPS, do_sample=False)
    return [
        greedy(ids, attention_mask=torch.ones_like(ids))[0, ids.shape[1] :].tolist()
        for ids in (torch.tensor([prompt]) for prompt in prompts)
    ]
