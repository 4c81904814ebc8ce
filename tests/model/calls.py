"""Makes a benchmark case's call in the emulator, at its real size, and meters a sample of the blocks.

No count depends on the values, so they are zeros, and the sequences share a small pool.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from bench._src import row_arrays
from bench._src.shape import FP8
from tests import emulator

SAMPLE = 4_000_000  # warp instructions of each launch
_SHARED_PAGES = 64


def sample_for(shape, gpu):
    """A B200's prefill has many blocks of every length, and the longest alone would fill the usual sample."""
    return SAMPLE * (20 if gpu == "B200" and not shape.decode else 1)


def metadata(shape):
    """The table, the lengths, the sums of the query counts, and how many pages the pool needs.

    A page that gains a token belongs to one sequence. Forks have the same pages as far as they share tokens,
    and no other neighbours do.
    """
    size, rows = shape.page_size, shape.batch + shape.empty_rows
    columns = np.arange(max(shape.table_width, -(-max(shape.kv_lens) // size)))
    sequences = np.arange(rows)[:, None]
    owners = np.where(columns < shape.shared_pages, sequences // shape.forks, sequences)
    table, pages = (owners + columns) % _SHARED_PAGES, _SHARED_PAGES
    for row, (q_len, kv_len) in enumerate(shape.lengths if shape.append else ()):
        written = table[row, (kv_len - q_len) // size : -(-kv_len // size)]
        written[:] = pages + np.arange(len(written))
        pages += len(written)
    empty = (0,) * shape.empty_rows
    sums = [0, *itertools.accumulate(shape.q_lens + empty)]
    return *(np.array(each, np.int32) for each in (table, shape.kv_lens + empty, sums)), pages


def ours(shape, rows=None, *, gpu="H100", **settings):
    """The launches. With `rows`, q is padded to so many, and even a decode step passes `cu_q_lens`.

    Raises NotImplementedError, with the reason, if no kernel serves the call.
    """
    call = functools.partial(_packed if shape.packed else _paged, shape, rows, gpu)
    _, launches = emulator.call(call, gpu=gpu, garbage=0, **{"sample": sample_for(shape, gpu)} | settings)
    if shape.backward:  # The forward pass runs first, for its residuals.
        return [each for each in launches if each.name.startswith("paged_backward")]
    return launches


def _paged(shape, rows, gpu):
    table, kv_lens, cu_q_lens, pages = metadata(shape)
    lists = table, kv_lens, cu_q_lens if rows or not shape.decode else None
    rows = rows or sum(shape.q_lens)
    q = jnp.zeros((rows, shape.q_heads, shape.head_dim), FP8.get(shape.dtype, shape.dtype))
    pools = _keys_and_values(shape, (pages, shape.page_size), FP8.get(shape.cache_dtype, shape.cache_dtype))
    if shape.quantized:
        pools = jax.tree.map(lambda x: jax_attn.Quantized(x, jnp.ones((*x.shape[:-1], 1))), pools)
    new = _keys_and_values(shape, (rows,), shape.out_dtype) if shape.append else ()
    step = functools.partial(
        jax_attn.append_and_attend if shape.append else jax_attn.paged_attention,
        share_prefixes=shape.share_prefixes,
        **_options(shape, gpu),
    )
    jax.block_until_ready(jax.jit(step)(q, *pools, *new, *lists, **row_arrays.of(shape)))


def _packed(shape, _, gpu):
    def step(q, k, v, d_out, bounds, arrays):
        def attend(*tensors):
            return jax_attn.varlen_attention(*tensors, *bounds, **arrays, **_options(shape, gpu))

        return jax.vjp(attend, q, k, v)[1](d_out) if shape.backward else attend(q, k, v)

    rows = sum(shape.q_lens), shape.q_heads
    q, d_out = (jnp.zeros((*rows, width), shape.dtype) for width in (shape.head_dim, shape.out_dim))
    k, v = _keys_and_values(shape, (sum(shape.kv_lens),), shape.dtype)
    bounds = [np.cumsum([0, *lengths], dtype=np.int32) for lengths in (shape.q_lens, shape.kv_lens)]
    jax.block_until_ready(jax.jit(step)(q, k, v, d_out, bounds, row_arrays.of(shape)))


def _keys_and_values(shape, axes, dtype):
    widths = shape.head_dim, None if shape.latent else shape.out_dim
    return [width and jnp.zeros((*axes, shape.kv_heads, width), dtype) for width in widths]


def _options(shape, gpu):
    names = "causal", "window_size", "attention_chunk", "softcap", "topk_block_size", "batch_invariant"
    return {name: getattr(shape, name) for name in names} | {
        "v_head_dim": shape.v_head_dim if shape.latent else None,
        "implementation": jax_attn.Pallas(gpu=gpu),
    }


def as_served(shape):
    """The case and its rows of q, padded to sglang-jax's default sizes, with a table for 131,072 tokens."""
    tokens, batch = sum(shape.q_lens), 1 << (shape.batch - 1).bit_length()
    rows, batch = (
        (batch, batch) if shape.decode else (max(64, 1 << (tokens - 1).bit_length()), max(256, batch))
    )
    width = max(131072, 1 << (max(shape.kv_lens) - 1).bit_length()) // shape.page_size
    return dataclasses.replace(shape, empty_rows=batch - shape.batch, table_width=width), rows
