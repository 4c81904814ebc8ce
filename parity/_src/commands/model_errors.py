"""A checkpoint in transformers and in `jax_attn.models`, on the same tokens: the error by layer and step."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
import transformers

from jax_attn._tools import Decoder
from jax_attn.cache import PageAllocator, StepBuilder
from parity._src import bridge

PAGE_SIZE = 16
# The allowance is this many times transformers' own rounding error, as in flash-attn's tests,
TIMES_THEIRS = 3
# and at least this. In float32 it is all there is, since transformers is then the reference.
FLOAT32_ALLOWANCE = 1e-4

# Each layer's output and then the logits, for every token: a list of [tokens, width].
type States = list[np.ndarray]
type Model = Any  # transformers' annotations hide a causal model's layers and its `generate`.


@dataclasses.dataclass(frozen=True)
class Errors:
    """Step 0 is the prompt, and each later step decodes one token. The last layer is the logits."""

    ours: np.ndarray  # [steps, layers + 1]
    allowance: np.ndarray  # [layers + 1]
    same_tokens: np.ndarray  # [steps]: whether our greedy token is transformers'

    @property
    def failures(self) -> list[tuple[int, int]]:
        """(step, layer), in the order of computing. NaN fails."""
        return [(int(step), int(layer)) for step, layer in np.argwhere(~(self.ours <= self.allowance))]


def compare(
    model: str, decoder: Decoder, prompt: Sequence[int], steps: int, implementation: str | None
) -> Errors:
    """Both sides are fed the greedy tokens of transformers in float32, so that a flipped tie stays local."""
    dtype = str(decoder.outer["model.norm.weight"].dtype)
    tokens, exact = _continued(_transformers(model, "float32"), list(prompt), steps)
    allowance = np.full(len(exact), FLOAT32_ALLOWANCE)
    if dtype != "float32":
        theirs = _errors(_their_states(_transformers(model, dtype), tokens, len(prompt)), exact, len(prompt))
        allowance = np.maximum(allowance, TIMES_THEIRS * np.nan_to_num(theirs, posinf=0).max(axis=0))
    by_step = list(_our_steps(decoder, tokens, len(prompt), implementation))
    ours = [np.concatenate(layer) for layer in zip(*by_step, strict=True)]
    return Errors(_errors(ours, exact, len(prompt)), allowance, ours[-1].argmax(-1) == exact[-1].argmax(-1))


def _transformers(model: str, dtype: str) -> Model:
    transformers.logging.disable_progress_bar()
    loaded: Model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    return loaded.to(bridge.default_device())


@torch.no_grad()
def _continued(model: Model, prompt: list[int], steps: int) -> tuple[list[int], States]:
    ids = torch.tensor([prompt], device=model.device)
    # In place of the checkpoint's own settings, which may sample, penalise repeats or stop early.
    model.generation_config = transformers.GenerationConfig(max_new_tokens=steps)
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids))[0].tolist()
    return tokens, _their_states(model, tokens, len(prompt))


@torch.no_grad()
def _their_states(model: Model, tokens: list[int], prompt: int) -> States:
    """In one pass with no cache. By hooks, because the last of `hidden_states` has been normalised."""
    states: list[torch.Tensor] = []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _layer, _inputs, output: states.append(output))
    ids = torch.tensor([tokens], device=model.device)
    logits = model(ids, use_cache=False, logits_to_keep=len(tokens) - prompt + 1).logits
    return [each[0].float().cpu().numpy() for each in (*states, logits)]


def _our_steps(
    decoder: Decoder, tokens: list[int], prompt: int, implementation: str | None
) -> Iterator[States]:
    pages = -(-len(tokens) // PAGE_SIZE)
    allocator, cache = PageAllocator(pages, PAGE_SIZE), decoder.new_cache(pages, PAGE_SIZE)
    builder = StepBuilder(pages, batch_sizes=(1,), token_counts=(prompt,))
    run = jax.jit(functools.partial(Decoder.with_states, implementation=implementation), donate_argnums=1)
    allocator.add(0)
    for chunk in [tokens[:prompt], *([token] for token in tokens[prompt:])]:
        allocator.grow(0, len(chunk))
        logits, cache, states = run(decoder, cache, builder.build(allocator, {0: chunk}))
        yield [*np.asarray(states, np.float32), np.asarray(logits)]


def _errors(got: States, exact: States, prompt: int) -> np.ndarray:
    """A token's error is relative, by 2-norm. A step's is its worst token's."""
    by_layer = []
    for own, reference in zip(got, exact, strict=True):
        size = np.maximum(np.linalg.norm(reference, axis=1), np.finfo(np.float32).tiny)
        by_token = np.linalg.norm(own - reference, axis=1) / size
        first = 1 if reference is exact[-1] else prompt
        by_layer.append([by_token[:first].max(), *by_token[first:]])
    return np.array(by_layer).T
