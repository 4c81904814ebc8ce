"""The append as a kernel of its own: one launch for K and V, with a warp for each new token."""

import dataclasses

import jax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import rem
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels.blocks.append import WARPS, Append, NewTokens
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Index


def appended(call: Call, card: Target) -> Call:
    """XLA stands in where the kernel cannot run."""
    new = NewTokens.of(call.new or (), call.params)
    if card.interpret or not new.convertible(call.cache):
        return call.appended()
    return dataclasses.replace(call, cache=append(call.cache, new, call.meta, card), new=None)


def append(cache: Cache, new: NewTokens, meta: Metadata, card: Target) -> Cache:
    total_q, written = new.tokens[0].shape[0], kernel_refs(cache.arrays)
    blocks = pl.cdiv(total_q, WARPS)

    def kernel(block: Index, cache: Cache, new: NewTokens, meta: Metadata, scratch: object) -> None:
        cache, thread = dataclasses.replace(cache, arrays=written), ptx.thread()
        sequences = Sequences.checked(meta, total_q, rem(thread, ptx.LANES))
        Append(cache, new, sequences, thread, card).rows(block * WARPS, blocks * WARPS)

    launch = card.launch(kernel, name="paged_append", blocks=blocks)
    unmasked = dataclasses.replace(meta, key_range=None, tree=None, topk=None)
    launch(dataclasses.replace(cache, arrays=()), new, unmasked)
    return dataclasses.replace(cache, arrays=jax.tree.map(jax.freeze, written))
