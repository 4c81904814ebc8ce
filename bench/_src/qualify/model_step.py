"""A whole decode step of a model with random weights: with our attention, and with a gather and JAX's own."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn
from bench._src.backends import gather, jitted_step
from bench._src.process import interim
from bench._src.process.finding import Finding, Result
from bench._src.qualify.record import ModelStep
from bench._src.timing import clock, framework
from jax_attn._tools import Config, Decoder, Implementation, untried
from jax_attn.cache import PageAllocator, PagedKVCache, Step, StepBuilder
from parity._tools import bridge

OURS = "jax_attn"
PAGE_SIZE = 64
# Of the logits, by 2-norm. Through 40 narrow layers on a CPU, rounding gave 5% and a wrong window 149%.
MAX_DIFFERENCE = 0.25
Q_GAIN = 1.5  # With flatter scores the output would be near 0, whichever keys were read.


@dataclasses.dataclass(frozen=True)
class Stack:
    name: str
    sizes: dict[str, int]  # as in a config.json
    lengths: tuple[int, ...]


def _sizes(*values: int) -> dict[str, int]:
    keys = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    )
    return dict(zip(keys.split(), values, strict=True))


QWEN3_14B = Stack("Qwen3-14B", _sizes(40, 5120, 17408, 40, 8, 151936), tuple(range(4096, 0, -128)))
TINY = Stack("a tiny Qwen3", _sizes(2, 64, 128, 5, 1, 256), (130, 70))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatheredCache(PagedKVCache):
    def attend(
        self,
        q: Array,
        k_new: Array | None,
        v_new: Array | None,
        step: Step,
        layer: int | Array,
        **options: Any,
    ) -> tuple[Array, "GatheredCache"]:
        assert k_new is not None
        metadata = step.page_table, step.kv_lens
        k, v = jax_attn.append_kv(self.k, self.v, k_new, v_new, *metadata, layer=layer)
        # The layers are viewed as one long pool, so that only this one's live pages are gathered.
        k_pool, v_pool = (pool.reshape(-1, *pool.shape[2:]) for pool in (k, v))
        table = jnp.maximum(step.page_table, 0) + layer * self.num_pages
        plain = functools.partial(gather.attend, scale=None, causal=True, window_size=(-1, -1), max_q=1)
        out = plain(q, k_pool, v_pool, table, step.kv_lens, None, explicit_mask=False, **options)
        return out, GatheredCache(k, v)


def measure(stack: Stack, implementation: Implementation) -> Finding:
    device = bridge.default_device()
    decoder, step = _decoder(stack), _step(stack)
    pools = [_normal(seed, shape=_pool_shape(decoder, stack), deviation=1) for seed in (-1, -2)]

    def step_with(kind: type[PagedKVCache], **options: Any) -> Callable[[], Array]:
        program = jitted_step.jit(functools.partial(Decoder.__call__, **options), donate_argnums=(1,))

        def call() -> Array:
            logits, cache = program(decoder, kind(*pools), step)
            pools[:] = cache.k, cache.v
            return logits

        return call

    calls = {OURS: step_with(PagedKVCache, implementation=untried(implementation, decoder.config.head_dim))}
    try:
        ours = np.asarray(calls[OURS]())
    except NotImplementedError as refusal:
        return Finding(Result.UNSUPPORTED, str(refusal))
    notes, lengths = [], stack.lengths
    about = f"{stack.name}, {len(lengths)} sequences of {min(lengths):,} to {max(lengths):,} tokens"
    for backend in ("xla", "cudnn") if device == "cuda" else ("xla",):
        name, call = f"gather, {backend} backend", step_with(GatheredCache, backend=backend)
        try:
            theirs = np.asarray(call())
        except (NotImplementedError, ValueError, RuntimeError) as error:
            if backend == "xla":
                raise
            notes.append(f"{name} could not run: {error}")
            continue
        difference = (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()
        notes.append(f"the logits differ by {difference:.1%} from those of {name}")
        if not difference <= MAX_DIFFERENCE:
            return Finding(Result.FAILED, notes[-1])
        calls[name] = call
        # Timed as each joins, so that a later one cannot take these times with it if it crashes.
        timings = clock.time_in_turns([clock.Timed(call, framework.JAX) for call in calls.values()], device)
        found = ModelStep(about, dict(zip(calls, timings, strict=True)))
        interim.send(found)
    return Finding(Result.PASSED, "; ".join(notes), found)


def _decoder(stack: Stack) -> Decoder:
    config, seeds = Config.parse({"model_type": "qwen3", **stack.sizes}), itertools.count()

    def weight(name: str, shape: tuple[int, ...]) -> Array:
        if "norm" in name:
            return jnp.full(shape, Q_GAIN if "q_norm" in name else 1, jnp.bfloat16)
        return _normal(next(seeds), shape=shape, deviation=shape[-1] ** -0.5)

    outer = {name: weight(name, shape) for name, shape in config.outer_shapes.items()}
    layers = {name: weight(name, (config.layers, *shape)) for name, shape in config.layer_shapes.items()}
    return Decoder(outer, layers, config)


def _step(stack: Stack) -> Step:
    allocator = PageAllocator(_pages(stack), PAGE_SIZE)
    for seq, length in enumerate(stack.lengths):
        allocator.add(seq)
        allocator.grow(seq, length)
        allocator.mark_written(seq)  # The pools are random.
    builder = StepBuilder(-(-max(stack.lengths) // PAGE_SIZE), batch_sizes=(len(stack.lengths),))
    return jax.device_put(builder.build(allocator, {seq: [seq] for seq in range(len(stack.lengths))}))


def _pages(stack: Stack) -> int:
    return sum(-(-length // PAGE_SIZE) for length in stack.lengths)


def _pool_shape(decoder: Decoder, stack: Stack) -> tuple[int, ...]:
    return decoder.config.layers, _pages(stack), PAGE_SIZE, decoder.config.kv_heads, decoder.config.head_dim


@jax.jit(static_argnames="shape")
def _normal(seed: int, *, shape: tuple[int, ...], deviation: float) -> Array:
    """A layer at a time, so that the random bits take little memory."""

    def draw(key: Array) -> Array:
        return (deviation * jax.random.normal(key, shape[len(shape) > 2 :])).astype(jnp.bfloat16)

    key = jax.random.key(seed)
    return jax.lax.map(draw, jax.random.split(key, shape[0])) if len(shape) > 2 else draw(key)
