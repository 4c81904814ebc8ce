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
from bench._src.shape import FP8
from tests import emulator
from tests.model.timing import GPU

SAMPLE = 4_000_000  # warp instructions of each launch
_SHARED_PAGES = 64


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


def ours(shape, rows=None, **settings):
    """The launches. With `rows`, q is padded to so many, and even a decode step passes `cu_q_lens`."""
    call = functools.partial(_attend, shape, rows)
    return emulator.call(call, gpu=GPU, garbage=0, **{"sample": SAMPLE} | settings)[1]


def _attend(shape, rows):
    table, kv_lens, cu_q_lens, pages = metadata(shape)
    lists = table, kv_lens, cu_q_lens if rows or not shape.decode else None
    rows, widths = rows or sum(shape.q_lens), (shape.head_dim, None if shape.latent else shape.out_dim)

    def keys_and_values(*axes, dtype):
        return [width and jnp.zeros((*axes, shape.kv_heads, width), dtype) for width in widths]

    q = jnp.zeros((rows, shape.q_heads, shape.head_dim), shape.dtype)
    pools = keys_and_values(pages, shape.page_size, dtype=FP8.get(shape.kv_dtype, shape.dtype))
    new = keys_and_values(rows, dtype=shape.dtype) if shape.append else ()
    step = functools.partial(
        jax_attn.append_and_attend if shape.append else jax_attn.paged_attention,
        softcap=shape.softcap,
        share_prefixes=shape.share_prefixes,
        v_head_dim=shape.v_head_dim if shape.latent else None,
        implementation=jax_attn.Pallas(gpu=GPU),
    )
    jax.block_until_ready(jax.jit(step)(q, *pools, *new, *lists))


def as_served(shape):
    """The case and its rows of q, padded to sglang-jax's default sizes, with a table for 131,072 tokens."""
    tokens, batch = sum(shape.q_lens), 1 << (shape.batch - 1).bit_length()
    rows, batch = (
        (batch, batch) if shape.decode else (max(64, 1 << (tokens - 1).bit_length()), max(256, batch))
    )
    width = max(131072, 1 << (max(shape.kv_lens) - 1).bit_length()) // shape.page_size
    return dataclasses.replace(shape, empty_rows=batch - shape.batch, table_width=width), rows
