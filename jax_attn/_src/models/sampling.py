"""Draws each sequence's next token. A draw depends on neither the batch nor a preemption."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._src.cache.counts import count


class Sampling(NamedTuple):
    """One request's settings, or a batch of them. The default is greedy."""

    temperature: Any = 0.0
    top_p: Any = 1.0
    key: Any = (0, 0)  # Threefry's two words

    @classmethod
    def of(cls, temperature: float, top_p: float, seed: int, prompt: Sequence[int], sample: int) -> Self:
        """The prompt is part of the key, so that prompts with one seed do not share their noise."""
        for name, value in ("temperature", temperature), ("top_p", top_p):
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{name} is {value!r}; it must be a number")
        if not 0 <= temperature < math.inf:
            raise ValueError(
                f"temperature is {temperature}; it must be finite and at least 0, which is greedy"
            )
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p is {top_p}; it must be above 0 and at most 1")
        entropy = np.random.SeedSequence(count("seed", seed, 0), spawn_key=(sample, *prompt))
        return cls(temperature, top_p, tuple(entropy.generate_state(2).tolist()))

    @classmethod
    def batch(cls, each: Sequence["Sampling"], size: int) -> Self | None:
        """None if all are greedy, which spares the step a sort of the vocabulary."""
        if not any(own.temperature for own in each):
            return None
        temperature, top_p, key = zip(*each, *[cls()] * (size - len(each)), strict=True)
        return cls(np.array(temperature, np.float32), np.array(top_p, np.float32), np.array(key, np.uint32))


def draw(logits: Array, positions: Array, sampling: Sampling | None) -> tuple[Array, Array]:
    """Each row's token, and its log-probability at that temperature (1 if greedy), before top-p."""
    tokens = logits.argmax(-1)
    if sampling is not None:
        greedy = sampling.temperature == 0
        logits -= logits.max(-1, keepdims=True)  # A small temperature then cannot overflow.
        logits /= jnp.where(greedy, 1, sampling.temperature)[:, None]
        drawn = jax.vmap(_from_the_nucleus)(logits, sampling.top_p, sampling.key, positions)
        tokens = jnp.where(greedy, tokens, drawn)
    return tokens, jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], axis=1)[:, 0]


def _from_the_nucleus(logits: Array, top_p: Array, key: Array, position: Array) -> Array:
    """The nucleus is the fewest likeliest tokens that reach `top_p`, and any that tie with the last."""
    falling = jnp.sort(logits, descending=True)
    before = jnp.cumulative_sum(jax.nn.softmax(falling), include_initial=True)[:-1]
    least = jnp.where((before < top_p) | (top_p == 1), falling, falling[0]).min()
    key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
    return jax.random.categorical(key, jnp.where(logits >= least, logits, -jnp.inf))
