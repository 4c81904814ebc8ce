"""Flash attention as two XLA loops, over tiles of queries and over their keys, in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.scores import ScoreMod, with_sinks
from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.scheduler.tiles import QueryTile, query_tiles
from jax_attn._src.xla import blocking, reading, row_masks
from jax_attn._src.xla.blocking import Blocking, Platform
from jax_attn._src.xla.magnitudes import Magnitudes, norm


class _Rows(NamedTuple):
    out: Array
    lse: Array
    sizes: Magnitudes | None


class _State(NamedTuple):
    softmax: Softmax
    acc: Array
    sizes: Magnitudes | None


def attend(call: Call) -> tuple[Array, Array]:
    """The output, in the call's `out_dtype`, and the float32 LSE."""
    return _attend(call, measure=False)[:2]


def attend_and_measure(call: Call) -> tuple[Array, Array, Magnitudes]:
    """In float32, with every product at its full precision."""
    wide = dataclasses.replace(call, q=call.q.astype(jnp.float32), out_dtype=jnp.dtype(jnp.float32))
    out, lse, sizes = _attend(wide, measure=True)
    assert sizes is not None
    return out, lse, sizes


def _attend(call: Call, measure: bool) -> _Rows:
    def on(platform: Platform) -> _Rows:
        # What no tile writes belongs to no sequence.
        invalid = ~call.meta.row_bounds(len(call.q))[1] | call.cache.lacks_layer()
        zeros = jnp.zeros_like(call.q[..., 0], jnp.float32)
        out, lse = Softmax.empty(zeros).finish(_zero_values(zeros, call), invalid)
        rows = _Rows(out, lse, Magnitudes.empty(zeros) if measure else None)
        for blocks in blocking.blockings(call, platform):
            rows = _attend_sequences(call, blocks, rows)
        return rows._replace(out=rows.out.astype(call.out_dtype))

    return lax.platform_dependent(
        cpu=functools.partial(on, blocking.CPU), default=functools.partial(on, blocking.ACCELERATOR)
    )


def _attend_sequences(call: Call, blocks: Blocking, rows: _Rows) -> _Rows:
    """Fills in the rows of the sequences that `blocks` serves."""
    q, total_q = call.q, len(call.q)
    tiles = _tiles(call, blocks)
    if call.batch_invariant:  # With one tile, XLA would hoist the loop's body and fuse it otherwise.
        tiles = jax.tree.map(lambda field: jnp.pad(field, (0, 1)), tiles)
    token = jnp.arange(blocks.block_q, dtype=jnp.int32)[None]

    def attend_lanes(turn: Array, rows: _Rows) -> _Rows:
        # The last slice may overlap the one before it, and then writes the same rows again.
        lanes = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, turn * blocks.lanes, blocks.lanes), tiles)
        row = jnp.where(token < lanes.tokens[:, None], lanes.first_row[:, None] + token, total_q)
        found = _attend_tiles(q.at[row].get(mode="clip"), lanes, call, blocks, rows.sizes is not None)
        return jax.tree.map(lambda whole, part: whole.at[row].set(part, mode="drop"), rows, found)

    count = (tiles.tokens > 0).sum(dtype=jnp.int32)
    return _loop(attend_lanes, rows, count, len(tiles.tokens), blocks.lanes, blocks.static_turns)


def _tiles(call: Call, blocks: Blocking) -> QueryTile:
    """By falling number of keys, so that the lanes of a turn end together. The unused come last."""
    total_q, q_lens = len(call.q), blocks.q_lens
    tiles, _ = query_tiles(call.meta, call.cache, call.mask, total_q, blocks.block_q)
    bounds, _ = call.meta.row_bounds(total_q)
    q_len = jnp.diff(bounds)[tiles.seq]
    used = (
        (tiles.tokens > 0) & (tiles.first_row < bounds[-1]) & (q_len >= q_lens.start) & (q_len < q_lens.stop)
    )
    tiles = dataclasses.replace(
        tiles, tokens=jnp.where(used, tiles.tokens, 0), end_key=jnp.where(used, tiles.end_key, 0)
    )
    tiles = row_masks.with_bounds(call, tiles, blocks.block_q)
    first, end = tiles.key_range(call.mask)
    order = jnp.argsort(jnp.where(used, -jnp.maximum(end - first, 0), 1), stable=True)
    most = blocking.max_tiles(call, q_lens, blocks.block_q)
    return jax.tree.map(lambda field: field[order[:most]], tiles)


def _attend_tiles(q: Array, tiles: QueryTile, call: Call, blocks: Blocking, measure: bool) -> _Rows:
    """Attends [lanes, tokens, q_heads, head_dim] queries to their keys."""
    lanes, tokens, _, head_dim = q.shape
    cache, params, block_kv = call.cache, call.params, blocks.block_kv
    # The axes are lane, KV head, row (a token and a head of the group), and then key or element.
    q = q.reshape(lanes, tokens, cache.kv_heads, -1, head_dim).swapaxes(1, 2)
    q = q.reshape(lanes, cache.kv_heads, -1, head_dim).astype(jnp.float32)
    kv_head = jnp.arange(cache.kv_heads, dtype=jnp.int32)[None, :, None]
    row = jnp.arange(tokens * call.group, dtype=jnp.int32)[None, None]
    head = kv_head * call.group + rem(row, call.group)
    tile = jax.tree.map(lambda field: field[:, None, None], tiles)
    query = row_masks.query_rows(
        call, jax.tree.map(lambda x: x[..., None], tile), div(row, call.group)[..., None]
    )
    slopes = None if params.slopes is None else params.slope(tile.seq, head)
    score_mod = ScoreMod(params.gain(call.scale, kv_head[..., None]), call.softcap, slopes)
    precision = lax.Precision.HIGHEST if call.q.dtype == jnp.float32 else lax.Precision.HIGH

    def attend_keys(turn: Array, state: _State) -> _State:
        place = turn * block_kv + jnp.arange(block_kv, dtype=jnp.int32)[None]
        keys = reading.keys(call, tiles, query, place)
        k, v, key, visible = keys.k, keys.v, keys.position, keys.visible
        products = jnp.einsum("lhrd,lhkd->lhrk", q, k, precision=precision)
        scores = score_mod.apply(products, lambda: (query.position - key).astype(jnp.float32))
        if slopes is not None:  # XLA might round them one way for the maximum and another for the weights.
            scores = lax.optimization_barrier(scores)
        softmax, weights, alpha = state.softmax.update(
            jnp.where(visible, scores * score_mod.factor, -jnp.inf)
        )
        if tokens > 1 and call.hides_within_a_sequence:
            values = _weighted_apart(weights, v, visible, precision, branch=blocks.branches)
        else:
            values = _weighted(weights, v, precision)
        acc = state.acc * by_row(alpha, state.acc) + values
        sizes = state.sizes and state.sizes.update(
            weights, alpha, visible, norm(k)[:, :, None], norm(v)[:, :, None]
        )
        if keys.bad_page is not None:
            softmax = softmax.spoiled(keys.bad_page)
        return _State(softmax, acc, sizes)

    zeros = jnp.zeros_like(q[..., 0])
    start = _State(
        Softmax.empty(zeros), _zero_values(zeros, call), Magnitudes.empty(zeros) if measure else None
    )
    reach, longest = call.reach(tokens), reading.places(call, tiles)
    softmax, acc, sizes = _loop(attend_keys, start, longest, reach, block_kv, blocks.static_turns)
    # A lane without keys has read some other sequence's.
    acc = jnp.where(query.first < query.end, params.real_values(acc, kv_head[..., None]), 0)
    out, lse = softmax.finish(acc, (tile.invalid != 0) | cache.lacks_layer())
    if params.sinks is not None:
        out, lse = with_sinks(out, lse, params.sinks[head])
    if sizes:
        factors = params.gain(call.scale, kv_head), params.real_values(jnp.float32(1), kv_head)
        sizes = sizes.finish(softmax.row_max, lse, *factors)

    def by_token(x: Array) -> Array:
        x = x.reshape(lanes, cache.kv_heads, tokens, call.group, *x.shape[3:]).swapaxes(1, 2)
        return lax.collapse(x, 2, 4)

    return jax.tree.map(by_token, _Rows(out, lse, sizes))


def _weighted(weights: Array, v: Array, precision: lax.Precision | None) -> Array:
    return jnp.einsum("lhrk,lhkd->lhrd", weights, v, precision=precision, preferred_element_type=jnp.float32)


def _weighted_apart(
    weights: Array, v: Array, visible: Array, precision: lax.Precision, *, branch: bool
) -> Array:
    """A weight of 0 still multiplies its value, so non-finite values are added to the rows that see them."""

    def apart() -> Array:
        seen = jnp.broadcast_to(visible, weights.shape).astype(jnp.bfloat16)
        total = _weighted(weights, jnp.where(jnp.isfinite(v), v, 0), precision)
        for end in jnp.inf, -jnp.inf:  # NaN counts as both.
            count = _weighted(seen, ((v == end) | jnp.isnan(v)).astype(jnp.bfloat16), None)
            total = jnp.where(count > 0, total + end, total)
        return total

    if not branch:
        return apart()
    total = _weighted(weights, v, precision)
    return lax.cond(jnp.isfinite(total.sum()), lambda: total, apart)


def _zero_values(zeros: Array, call: Call) -> Array:
    return jnp.broadcast_to(zeros[..., None], (*zeros.shape, call.cache.v_head_dim))


def _loop[T](body: Callable[[Array, T], T], state: T, count: Array, most: int, step: int, static: int) -> T:
    """Covers `count` items, which are at most `most`, `step` at a time. A turn past them changes nothing."""
    if (turns := -(-most // step)) <= static:
        return lax.scan(lambda state, turn: (body(turn, state), None), state, lax.iota(jnp.int32, turns))[0]
    return lax.fori_loop(jnp.int32(0), cdiv(count, step), body, state)
