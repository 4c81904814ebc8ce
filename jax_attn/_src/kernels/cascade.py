"""`share_prefixes`: a group's queries read its shared pages together, and each reads its own pages alone."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.integers import owner
from jax_attn._src.core.mask import MAX_POSITION, Mask
from jax_attn._src.core.metadata import Entry, Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.core.scores import with_sinks
from jax_attn._src.merge_states import merge
from jax_attn._src.scheduler.shared_prefixes import Groups

type Attend = Callable[[Call], tuple[Array, Array | None, Cache]]


def applies(call: Call) -> bool:
    meta = call.meta
    return call.share_prefixes and meta.batch > 1 and meta.key_range is None and meta.topk is None


def attend(call: Call, kernel: Attend) -> tuple[Array, Array, Cache]:
    """Two calls of `kernel` and their merge, in float32."""
    meta, params, rows = call.meta, call.params, jnp.arange(len(call.q), dtype=jnp.int32)
    bounds, _ = meta.row_bounds(len(call.q))
    seqlens = meta.seqlen_info(meta.entries, jnp.diff(bounds), call.mask, call.cache)
    groups = Groups.find(
        meta, call.cache, seqlens, _may_join(jnp.diff(bounds), seqlens.first_key, params.slopes)
    )
    seq = jnp.minimum(owner(bounds, rows), meta.batch - 1)
    shared = groups.tokens[seq]
    query = QueryRow.of(
        meta, call.mask, seq, rows, seqlens.position[seq] + rows - bounds[seq], seqlens.end_key[seq]
    )
    part = dataclasses.replace(
        call, params=dataclasses.replace(params, sinks=None), out_dtype=jnp.dtype(jnp.float32), with_lse=True
    )

    own_out, own_lse, cache = kernel(dataclasses.replace(part, meta=_past(meta, shared)))
    prefixes = _prefixes(
        meta, bounds, groups, jnp.stack([query.first, query.end], 1) if call.mask.hides_earlier_keys else None
    )
    out, lse, _ = kernel(
        dataclasses.replace(part, cache=cache, new=None, meta=prefixes, mask=Mask(), grouped=True)
    )
    assert lse is not None and own_lse is not None
    if params.slopes is not None:  # There a query stood right behind the prefix, in its group's order.
        moved = query.position - (shared + rows - bounds[groups.first[seq]])
        lse -= params.slopes[seq % len(params.slopes)] * moved[:, None].astype(jnp.float32)

    out, lse = merge(jnp.stack([out, own_out]), jnp.stack([lse, own_lse]))
    if params.sinks is not None:
        out, lse = with_sinks(out, lse, jnp.broadcast_to(params.sinks[None], lse.shape))
    return out, lse, cache


def _may_join(q_lens: Array, first_keys: Array, slopes: Array | None) -> Array:
    """Both must see the same keys of the prefix, or a NaN that one sees would reach the other."""
    both = (q_lens[1:] > 0) & (q_lens[:-1] > 0) & (first_keys[1:] == first_keys[:-1])
    return both if slopes is None or len(slopes) == 1 else both & jnp.all(slopes[1:] == slopes[:-1], axis=1)


def _past(meta: Metadata, first_keys: Array) -> Metadata:
    """Each query sees only the keys from its entry of `first_keys` on."""
    return dataclasses.replace(
        meta, key_range=jnp.stack([first_keys, jnp.full_like(first_keys, MAX_POSITION)], 1)
    )


def _prefixes(meta: Metadata, bounds: Array, groups: Groups, key_range: Array | None) -> Metadata:
    """A group's first sequence has all its queries and only its prefix. The others have no queries."""
    leads = groups.first == jnp.arange(meta.batch, dtype=jnp.int32)
    cu_q_lens = jnp.append(jnp.where(leads, bounds[:-1], bounds[groups.end]), bounds[-1])
    entries = Entry(groups.tokens, meta.entries.page_start, q_offset=groups.tokens)
    return Metadata(meta.page_table, entries, cu_q_lens, key_range)
