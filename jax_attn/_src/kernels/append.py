"""The append as a kernel of its own: one launch for K and V, with a block for each new token."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels.blocks.append import NewTokens
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import THREADS
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.schedule.work import Sequences


def appended(call: Call, card: Target) -> Call:
    """XLA stands in where the kernel cannot run."""
    new = NewTokens.of(call.new or (), call.params)
    if card.interpret or not new.convertible(call.cache):
        return call.appended()
    return dataclasses.replace(call, cache=append(call.cache, new, call.meta, card), new=None)


def append(cache: Cache, new: NewTokens, meta: Metadata, card: Target) -> Cache:
    total_q, written = new.tokens[0].shape[0], kernel_refs(cache.arrays)

    def kernel(row: Index, cache: Cache, new: NewTokens, meta: Metadata, scratch: object) -> None:
        cache, thread = dataclasses.replace(cache, arrays=written), ptx.thread()
        lane = rem(thread, ptx.LANES)
        sequences = Sequences.checked(meta, total_q, lane)
        owner = sequences.owner(row, lane)
        (first_row, rows), seq = sequences.rows(owner), jnp.minimum(owner, meta.batch - 1)
        entry = meta.entries[seq]
        position = jnp.maximum(entry.kv_len, 0) - (first_row + rows - row)

        @pl.when((owner == seq) & ~meta.lacks_place(entry, position, cache) & ~cache.lacks_layer())
        def _() -> None:
            page = meta.page(meta.table_start(seq, entry), div(position, cache.page_size))

            @pl.loop(0, pl.cdiv(cache.kv_heads * new.vectors, THREADS))
            def _(turn: Index) -> None:
                index = turn * THREADS + thread
                head, vector, slot = (
                    div(index, new.vectors),
                    rem(index, new.vectors),
                    rem(position, cache.page_size),
                )
                wanted = cache.holds(page) & (head < cache.kv_heads)
                pl.when(wanted)(lambda: new.write(cache, row, head, vector, page, slot))

    launch = card.launch(kernel, name="paged_append", blocks=total_q)
    launch(dataclasses.replace(cache, arrays=()), new, dataclasses.replace(meta, key_range=None, tree=None))
    return dataclasses.replace(cache, arrays=jax.tree.map(jax.freeze, written))
