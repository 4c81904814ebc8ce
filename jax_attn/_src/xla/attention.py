"""Flash attention as two XLA loops, over tiles of queries and over their keys, in bounded memory."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.scores import with_sinks
from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.xla import blocking, lanes, reading
from jax_attn._src.xla.blocking import Blocking, Platform
from jax_attn._src.xla.lanes import Lanes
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


def widened(call: Call) -> Call:
    """In float32, with every product at its full precision."""
    return dataclasses.replace(call, q=call.q.astype(jnp.float32), out_dtype=jnp.dtype(jnp.float32))


def attend_and_measure(call: Call) -> tuple[Array, Array, Magnitudes]:
    """The `widened` call."""
    out, lse, sizes = _attend(widened(call), measure=True)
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
    tiles = lanes.tiles(call, blocks)
    if call.batch_invariant:  # With one tile, XLA would hoist the loop's body and fuse it otherwise.
        tiles = jax.tree.map(lambda field: jnp.pad(field, (0, 1)), tiles)

    def attend_lanes(turn: Array, rows: _Rows) -> _Rows:
        own = Lanes.of(call, blocks, tiles, turn)
        found = _attend_lanes(own, rows.sizes is not None)
        return jax.tree.map(lambda whole, part: whole.at[own.row].set(part, mode="drop"), rows, found)

    return lanes.over_tiles(attend_lanes, rows, tiles, blocks)


def _attend_lanes(own: Lanes, measure: bool) -> _Rows:
    call, blocks, query, kv_head, precision = own.call, own.blocks, own.query, own.kv_head, own.precision
    q, params = own.by_head(call.q.at[own.row].get(mode="clip")).astype(jnp.float32), call.params

    def attend_keys(place: Array, state: _State) -> _State:
        keys = reading.keys(call, own.tiles, query, place)
        k, v, visible = keys.k, keys.v, keys.visible
        scores = own.scores(jnp.einsum("lhrd,lhkd->lhrk", q, k, precision=precision), keys.position)
        softmax, weights, alpha = state.softmax.update(jnp.where(visible, scores, -jnp.inf))
        if blocks.block_q > 1 and call.hides_within_a_sequence:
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
    softmax, acc, sizes = own.over_keys(attend_keys, start)
    # A lane without keys has read some other sequence's.
    acc = jnp.where(query.first < query.end, params.real_values(acc, kv_head[..., None]), 0)
    out, lse = softmax.finish(acc, (own.tiles.invalid[:, None, None] != 0) | call.cache.lacks_layer())
    if params.sinks is not None:
        out, lse = with_sinks(out, lse, params.sinks[own.head])
    if sizes:
        factors = params.gain(call.scale, kv_head), params.real_values(jnp.float32(1), kv_head)
        sizes = sizes.finish(softmax.row_max, lse, *factors)
    return jax.tree.map(own.by_token, _Rows(out, lse, sizes))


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
