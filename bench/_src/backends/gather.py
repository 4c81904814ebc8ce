"""What JAX users do today: gather the pages, pad the batch, and call `jax.nn.dot_product_attention`."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from bench._src import environment
from bench._src.backends import jitted_step
from torch_ref.peers import Peer, Prepared, Problem, needs_ampere

type Implementation = Literal["xla", "cudnn"]


def prepare(problem: Problem, *, backend: Implementation) -> Prepared:
    problem.allow("an FP8 pool")
    max_q, square = max(problem.q_lens), problem.q_lens == problem.kv_lens
    explicit_mask = problem.windowed or (problem.causal and not (problem.decode or square))
    _, q_heads, _ = problem.q.shape
    slots = problem.page_table.numel() * problem.page_size
    score_bytes = max_q * (8 * q_heads if backend == "xla" else 4 * explicit_mask)
    padded_bytes = slots * (score_bytes + 4 * problem.k_cache[0, 0].numel() * problem.q.element_size())
    if padded_bytes > environment.memory_bytes(problem.q.device.type) / 4:
        raise NotImplementedError("its padded keys and scores would take over a quarter of the memory")
    return jitted_step.step(attend, problem, backend=backend, max_q=max_q, explicit_mask=explicit_mask)


def attend(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    kv_lens: Array,
    cu_q_lens: Array | None,
    *,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    backend: Implementation,
    max_q: int,
    explicit_mask: bool,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> Array:
    batch = len(kv_lens)
    k, v = (cache[page_table].reshape(batch, -1, *cache.shape[2:]) for cache in (k_cache, v_cache))
    if k_scale is not None and v_scale is not None:
        k, v = (x.astype(q.dtype) * factor.astype(q.dtype) for x, factor in ((k, k_scale), (v, v_scale)))
    cu_q_lens = jnp.arange(batch + 1) if cu_q_lens is None else cu_q_lens
    starts, q_lens, token = cu_q_lens[:-1], jnp.diff(cu_q_lens), jnp.arange(max_q)
    ragged = len(q) != batch * max_q
    padded = q.at[starts[:, None] + token].get(mode="clip") if ragged else q.reshape(batch, -1, *q.shape[1:])

    mask = None
    if explicit_mask:  # Its own causal mask and window start at the top left.
        left, right = (k.shape[1] if side < 0 else side for side in window_size)
        ahead = jnp.arange(k.shape[1]) - ((kv_lens - q_lens)[:, None] + token)[:, None, :, None]
        mask = (ahead >= -left) & (ahead <= (0 if causal else right))
    out = jax.nn.dot_product_attention(
        padded,
        k,
        v,
        mask=mask,
        scale=scale,
        is_causal=causal and max_q > 1 and not explicit_mask,
        key_value_seq_lengths=kv_lens,
        implementation=backend,
    )
    if not ragged:
        return out.reshape(q.shape)
    sequence = jnp.repeat(jnp.arange(batch), q_lens, total_repeat_length=len(q))
    return out[sequence, jnp.arange(len(q)) - starts[sequence]]


SETTINGS = (
    Peer("jax-gather", needs_ampere, functools.partial(prepare, backend="cudnn"), "cuDNN backend"),
    Peer("jax-gather", lambda device: None, functools.partial(prepare, backend="xla"), "XLA backend"),
)
