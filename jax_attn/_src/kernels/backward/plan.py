"""What each block of the backward kernels does, worked out by XLA.

All sequences' keys get numbers on one line, and a query sees a range of those. So the kernels know nothing
of masks or sequences. A *row* is a token's query on one head of a group: `token * group + head`.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, owner, rem
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.scheduler.tiles import KVTiles, query_tiles

NOWHERE = 2**31 - 1  # the number of a key that no query sees


@dataclasses.dataclass(frozen=True)
class Sights:
    """For each token of q, in the keys' numbers. It sees from `first` to before `end`."""

    seq: Array
    first: Array
    end: Array
    position: Array

    @classmethod
    def of(cls, call: Call) -> "Sights":
        meta, token = call.meta, jnp.arange(len(call.q), dtype=jnp.int32)
        each, _ = query_tiles(meta, call.cache, call.mask, len(token), 1)
        query = QueryRow.of(meta, call.mask, each.seq, token, each.position, each.end_key)
        zero, padding = _key_zero(call, each.seq), token >= meta.row_bounds(len(token))[0][-1]
        ends = jnp.minimum(query.first, each.end_key), query.end
        first, end = (jnp.where(padding, jnp.int32(NOWHERE), zero + x) for x in ends)
        return cls(each.seq, first, end, zero + query.position)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryTiles:
    """Rows of one sequence, and the keys that they see. A step takes keys from `first_key` on."""

    first_row: Array
    end_row: Array
    table_start: Array
    key_zero: Array  # the number of the sequence's first key
    first_key: Array  # in the sequence
    end_key: Array
    steps: KVTiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visits:
    """One sequence's rows that see some keys of a tile. A step takes rows from `end_row` down."""

    first_row: Array
    end_row: Array
    key_zero: Array  # the number of the tile's first key, as this sequence would have it
    first_key: Array  # The sequence has the keys with these numbers.
    end_key: Array
    steps: KVTiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyTiles:
    """Keys of one sequence. The tile gives the whole gradient of those whose pages the sequence owns."""

    table_start: Array
    first_key: Array  # in the sequence
    end_key: Array
    first_visit: Array
    end_visit: Array


def of_queries(call: Call, sights: Sights, size: int, step: int) -> QueryTiles:
    """Padding has tiles too. The last come first, because under a causal mask they take longest."""
    meta, group, total_q = call.meta, call.group, len(call.q)
    bounds = jnp.append(meta.row_bounds(total_q)[0], jnp.int32(total_q)) * group
    seq, start, stop = (x[::-1] for x in _cut(jnp.diff(bounds), size, total_q * group))
    first_row, end_row, seq = bounds[seq] + start, bounds[seq] + stop, jnp.minimum(seq, meta.batch - 1)
    token = div(first_row, group)[:, None] + jnp.arange((size - 1) // group + 2, dtype=jnp.int32)[None]
    token = jnp.clip(token, 0, jnp.maximum(div(end_row - 1, group), 0)[:, None])
    first, end, zero = sights.first[token], sights.end[token], _key_zero(call, seq)
    end_key = jnp.where(first < end, end, zero[:, None]).max(axis=1)
    first_key = jnp.minimum(jnp.where(first < end, first, NOWHERE).min(axis=1), end_key)
    steps = _steps(end_key - first_key, first.max(axis=1) - first_key, end.min(axis=1) - first_key, step)
    table_start = meta.table_start(seq, meta.entries[seq])
    return QueryTiles(first_row, end_row, table_start, zero, first_key - zero, end_key - zero, steps)


def of_packed_keys(call: Call, sights: Sights, size: int, step: int) -> tuple[KeyTiles, Visits]:
    seq, start, stop = _cut(jnp.maximum(call.meta.entries.kv_len, 0), size, call.cache.num_pages)
    zero, index = _key_zero(call, seq), jnp.arange(len(seq), dtype=jnp.int32)
    visits = _Readers.of(call, sights).visits(zero + start, zero + start, zero + stop, True, step)
    return KeyTiles(zero, start, stop, index, index + 1), visits


def of_paged_keys(call: Call, sights: Sights, size: int, step: int) -> tuple[KeyTiles, Visits, Array]:
    """Also the table with -1 for each page that an earlier entry owns.

    A *bundle* is as many entries as fill a tile, or one large page, which has a tile for each *part*.
    Each run of entries that names consecutive pages of an owner's bundle is a visit to that bundle.
    """
    cache, width, page = call.cache, call.meta.max_pages, call.meta.page_table.ravel()
    page_size, readers, count = cache.page_size, _Readers.of(call, sights), len(page)
    per_bundle, part = max(size // page_size, 1), jnp.arange(0, page_size, size, dtype=jnp.int32)[:, None]
    across, entry = -(-width // per_bundle), jnp.arange(count, dtype=jnp.int32)
    bundles = call.meta.batch * across

    first_token, end_token = readers.tokens(entry * page_size, (entry + 1) * page_size)[:2]
    seen = cache.holds(page) & (first_token < end_token)
    page = jnp.where(seen, page, cache.num_pages)
    owners = jnp.full(cache.num_pages + 1, count, jnp.int32).at[page].min(entry)[page]
    bundle = jnp.where(seen, div(owners, width) * across + div(rem(owners, width), per_bundle), bundles)
    owns = seen & (owners == entry)
    owned = jnp.zeros(bundles + 1, jnp.int32).at[bundle].add(owns.astype(jnp.int32))

    goes_on = (rem(entry, width) > 0) & (bundle == jnp.roll(bundle, 1)) & (owners == jnp.roll(owners, 1) + 1)
    next_start = jnp.append(jnp.where(goes_on, count, entry)[1:], jnp.int32(count))
    length = lax.cummin(next_start, reverse=True) - entry
    runs = jnp.where(goes_on, bundles, bundle), entry, length, rem(rem(owners, width), per_bundle)
    visited, start, length, place = lax.sort(runs, num_keys=2)
    zero = ((start - place) * page_size)[None] + part
    first = jnp.maximum(zero, start[None] * page_size)
    end = jnp.minimum(zero + size, (start + length)[None] * page_size)
    visits = readers.visits(zero, first, end, (length == owned[visited])[None], step)

    (used,) = jnp.nonzero(owned[:-1], size=min(bundles, cache.num_pages), fill_value=bundles)
    used = used.astype(jnp.int32)
    column = (rem(used, across) * per_bundle)[None]
    first_key = column * page_size + part
    end_key = jnp.minimum(jnp.minimum(column + per_bundle, width) * page_size, first_key + size)
    earlier = (
        jnp.searchsorted(visited, used, side, method="scan_unrolled").astype(jnp.int32)[None]
        for side in ("left", "right")
    )
    fields = jnp.broadcast_arrays(
        div(used, across)[None],
        first_key,
        jnp.where(used[None] < bundles, end_key, 0),
        *(x + div(part, size) * count for x in earlier),
    )
    table = jnp.where(owns, page, -1).reshape(-1, width)
    return KeyTiles(*(x.T.ravel() for x in fields)), jax.tree.map(jnp.ravel, visits), table


@dataclasses.dataclass(frozen=True)
class _Readers:
    """Finds the tokens that see given keys, in bounds on their sights that never fall from token to token."""

    group: int
    bounds: Array  # [4, total_q]: `end` from above and `first` from below, and then the other way round

    @classmethod
    def of(cls, call: Call, sights: Sights) -> "_Readers":
        first, end = sights.first, sights.end
        if call.meta.key_range is None:
            return cls(call.group, jnp.stack([end, first, end, first]))
        outer = jnp.where(first < end, end, 0), jnp.where(first < end, first, NOWHERE)
        above = lax.cummax(jnp.stack([outer[0], first]), axis=1)
        below = lax.cummin(jnp.stack([outer[1], end]), axis=1, reverse=True)
        return cls(call.group, jnp.stack([above[0], *below, above[1]]))

    def tokens(self, first: Array, end: Array) -> Array:
        """Where those that may see any of the keys start and stop, and then those that see them all."""

        def search(bound: Array, key: Array) -> Array:
            return jnp.searchsorted(bound, key, "right", method="scan_unrolled").astype(jnp.int32)

        return jax.vmap(search)(self.bounds, jnp.stack([first, end - 1, end - 1, first]))

    def visits(self, zero: Array, first: Array, end: Array, whole: Array | bool, step: int) -> Visits:
        """A visit that does not have the `whole` tile needs a mask at every step."""
        start, stop, inner_start, inner_stop = self.tokens(first, end) * self.group
        steps = _steps(stop - start, stop - inner_stop, jnp.where(whole, stop - inner_start, 0), step)
        return Visits(start, stop, zero, first, end, steps)


def _key_zero(call: Call, seq: Array) -> Array:
    meta = call.meta
    return meta.entries.page_start[seq] if meta.is_packed else seq * (meta.max_pages * call.cache.page_size)


def _cut(lengths: Array, size: int, total: int) -> tuple[Array, Array, Array]:
    """Each tile's owner, start and stop, for `lengths` of at most `total` in all. Spare tiles are empty."""
    bounds = jnp.cumulative_sum(cdiv(lengths, size), include_initial=True, dtype=jnp.int32)
    index = jnp.arange(min(total, (total + len(lengths) * (size - 1)) // size), dtype=jnp.int32)
    which = jnp.minimum(owner(bounds, index), len(lengths) - 1)
    start = jnp.minimum((index - bounds[which]) * size, lengths[which])
    return which, start, jnp.minimum(start + size, lengths[which])


def _steps(count: Array, inner_start: Array, inner_stop: Array, step: int) -> KVTiles:
    """Through so many keys or rows, of which those between the other two need no mask."""
    count = jnp.maximum(count, 0)
    inner_start, inner_stop = jnp.clip(inner_start, 0, count), jnp.clip(inner_stop, 0, count)
    return KVTiles(0 * count, cdiv(inner_start, step), div(inner_stop, step), cdiv(count, step))
