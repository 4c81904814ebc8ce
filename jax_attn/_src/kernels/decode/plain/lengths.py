"""Every sequence's entry of the metadata, in the registers of a warpgroup."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.core.metadata import Entry
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.refs import GmemRef

_THREADS = 128
MAX_BATCH = 32 * _THREADS
# Up to here, each thread adding up all the lengths costs less than a sum across the threads.
_MAX_SCALAR_BATCH = 24


def load(entries: Entry) -> Iterator[tuple[Array, Entry]]:
    """Sequence numbers and entries: one a thread, or scalars if they are few. Numbers may pass the batch."""
    (batch,) = entries.kv_len.shape
    # At a known address, LLVM would widen three adjacent loads to four, and read past the end.
    zero = lax.optimization_barrier(jnp.int32(0))
    if batch <= _MAX_SCALAR_BATCH:
        yield from ((jnp.int32(seq), entries[zero + seq]) for seq in range(batch))
        return
    layout = plgpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)
    thread = plgpu.broadcasted_iota(jnp.int32, (_THREADS,), 0, layout=layout)

    def vector(first: int, ref: GmemRef) -> Array:
        if first + _THREADS <= batch:
            return versions.load(ref.at[pl.ds(first, _THREADS)], layout=layout, optimized=False)
        values = thread
        for seq in range(first, batch):  # A vector load would read past the end.
            values = jnp.where(thread == seq - first, ref[zero + seq], values)
        return values

    for first in range(0, batch, _THREADS):
        yield thread + first, jax.tree.map(functools.partial(vector, first), entries)
