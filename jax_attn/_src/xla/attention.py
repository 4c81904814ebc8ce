"""Paged attention in plain JAX, for any device, dtype and size, in memory bounded by a tile."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv
from jax_attn._src.core.scores import ScoreMod, with_sinks
from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.scheduler.tiles import QueryTile, max_query_tiles, query_tiles
from jax_attn._src.xla.magnitudes import Magnitudes, norm

type Rows = tuple[Array, Array, Magnitudes | None]

_MAX_TOKENS = 128
_MAX_KEYS = 256
# Elements that one step gathers or scores. A CPU wants them in its cache; a GPU wants few, large launches.
_CPU_STEP = 2**19
_ACCELERATOR_STEP = 2**25


@dataclasses.dataclass(frozen=True)
class _Step:
    """One step attends `lanes` query tiles of `tokens` queries, each to `keys` keys."""

    lanes: int
    tokens: int
    keys: int

    @classmethod
    def fitting(cls, call: Call) -> "_Step":
        if call.batch_invariant:  # XLA's order of summation depends on the shapes.
            return cls(lanes=1, tokens=8, keys=_MAX_KEYS)
        (total_q, q_heads, head_dim), batch = call.q.shape, call.meta.batch
        tokens = min(-(-total_q // batch), _MAX_TOKENS)
        keys = min(call.meta.capacity(call.cache), _MAX_KEYS)
        per_lane = keys * max(call.cache.kv_heads * head_dim, tokens * q_heads) + tokens * q_heads * head_dim
        budget = _CPU_STEP if jax.default_backend() == "cpu" else _ACCELERATOR_STEP
        lanes = min(max(budget // per_lane, 1), max_query_tiles(total_q, batch, tokens))
        return cls(lanes, tokens, keys)


def attend(call: Call) -> tuple[Array, Array]:
    """The float32 output and LSE."""
    return _attend(call, measure=False)[:2]


def attend_and_measure(call: Call) -> tuple[Array, Array, Magnitudes]:
    """With every product at float32's full precision."""
    out, lse, sizes = _attend(dataclasses.replace(call, q=call.q.astype(jnp.float32)), measure=True)
    assert sizes is not None
    return out, lse, sizes


def _attend(call: Call, measure: bool) -> Rows:
    q, mask, step = call.q, call.mask, _Step.fitting(call)
    total_q = q.shape[0]
    tiles, count = query_tiles(call.meta, call.cache, mask, total_q, step.tokens)
    first, end = tiles.key_range(mask)
    longest_first = jnp.argsort(jnp.where(tiles.tokens > 0, -jnp.maximum(end - first, 0), 1), stable=True)
    tiles = jax.tree.map(lambda field: field[longest_first], tiles)  # The lanes of a step end together.
    token = jnp.arange(step.tokens, dtype=jnp.int32)[None]

    def attend_lanes(turn: Array, result: Rows) -> Rows:
        # The last slice may overlap the one before it, and then writes the same rows again.
        lanes = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, turn * step.lanes, step.lanes), tiles)
        rows = jnp.where(token < lanes.tokens[:, None], lanes.first_row[:, None] + token, total_q)
        found = _attend_tiles(q.at[rows].get(mode="clip"), lanes, call, step.keys, measure)
        return jax.tree.map(lambda whole, part: whole.at[rows].set(part, mode="drop"), result, found)

    zeros = jnp.zeros_like(q[..., 0], jnp.float32)
    empty = jnp.zeros_like(q, jnp.float32), zeros, Magnitudes.empty(zeros) if measure else None
    return lax.fori_loop(jnp.int32(0), cdiv(count, step.lanes), attend_lanes, empty)


def _attend_tiles(q: Array, tiles: QueryTile, call: Call, width: int, measure: bool) -> Rows:
    """Attends [lanes, tokens, q_heads, head_dim] queries to their keys, `width` at a time."""
    lanes, tokens, q_heads, head_dim = q.shape
    cache, params, mask = call.cache, call.params, call.mask
    keys, values = cache.pools()
    # The axes are lane, KV head, token, head of the group, and then key or element.
    q = q.reshape(lanes, tokens, cache.kv_heads, -1, head_dim).transpose(0, 2, 1, 3, 4)
    head = jnp.arange(q_heads, dtype=jnp.int32).reshape(1, cache.kv_heads, 1, -1)
    kv_head = head[..., :1, None] // call.group
    row = jax.tree.map(lambda field: field[:, None, None, None, None], tiles)
    position = row.position + jnp.arange(tokens, dtype=jnp.int32)[None, None, :, None, None]
    row_first, row_end = mask.first_key(position), mask.end_key(position, row.end_key)
    first, end = tiles.key_range(mask)
    slopes = None if params.slopes is None else params.slope(row.seq[..., 0], head)
    score_mod = ScoreMod(params.gain(call.scale, kv_head), call.softcap, slopes)

    def attend_keys(turn: Array, carry: Any) -> Any:
        softmax, acc, sizes = carry
        key = first[:, None] + turn * width + jnp.arange(width, dtype=jnp.int32)[None]
        # Past the end, read the last visible key again: an unused slot may hold NaN, and 0 * NaN is NaN.
        column, slot = jnp.divmod(jnp.maximum(jnp.minimum(key, end[:, None] - 1), 0), cache.page_size)
        page = call.meta.page(tiles.table_start[:, None], column)
        key = key[:, None, None, None, :]
        k, v = keys.read(page, slot), values.read(page, slot)
        products = _product("lhtgd,lkhd->lhtgk", q, k, call)
        scores, factor = score_mod.apply(products, lambda: (position - key).astype(jnp.float32))
        visible = (key >= row_first) & (key < row_end)
        scores = jnp.where(visible, scores * factor, -jnp.inf)
        softmax, weights, alpha = softmax.update(scores, 1.0)
        weighted = _product("lhtgk,lkhd->lhtgd", weights, v, call)
        if measure:
            sizes = sizes.update(weights, alpha, visible, *(norm(x).mT[:, :, None, None] for x in (k, v)))
        return softmax, acc * by_row(alpha, acc) + weighted, sizes

    acc = jnp.zeros_like(q, jnp.float32)
    turns = cdiv(jnp.max(end - first, initial=0), width)
    start = Softmax.empty(acc[..., 0]), acc, Magnitudes.empty(acc[..., 0]) if measure else None
    softmax, acc, sizes = lax.fori_loop(jnp.int32(0), turns, attend_keys, start)
    # A lane without keys has read some other sequence's.
    acc = jnp.where(row_first < row_end, params.real_values(acc, kv_head), 0)
    out, lse = softmax.finish(acc, (row.invalid[..., 0] != 0) | cache.lacks_layer())
    if params.sinks is not None:
        out, lse = with_sinks(out, lse, params.sinks[head])
    if measure:
        factors = (
            params.gain(call.scale, kv_head[..., 0]),
            params.real_values(jnp.float32(1), kv_head[..., 0]),
        )
        sizes = sizes.finish(softmax.row_max, lse, *factors)
    return jax.tree.map(
        lambda x: x.swapaxes(1, 2).reshape(lanes, tokens, q_heads, *x.shape[4:]), (out, lse, sizes)
    )


def _product(spec: str, x: Array, cached: Array, call: Call) -> Array:
    precision = lax.Precision.HIGHEST if call.q.dtype == jnp.float32 else lax.Precision.HIGH
    return jnp.einsum(spec, x.astype(jnp.float32), cached.astype(jnp.float32), precision=precision)
