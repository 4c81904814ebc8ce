"""The two loops of the XLA path: over tiles of queries, some lanes at a time, and over their keys."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.core.scores import ScoreMod
from jax_attn._src.scheduler.tiles import QueryTile, query_tiles
from jax_attn._src.xla import blocking, reading, row_masks
from jax_attn._src.xla.blocking import Blocking


def tiles(call: Call, blocks: Blocking) -> QueryTile:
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


def over_tiles[T](body: Callable[[Array, T], T], state: T, tiles: QueryTile, blocks: Blocking) -> T:
    """`body` takes a turn's number, for `Lanes.of`."""
    count = (tiles.tokens > 0).sum(dtype=jnp.int32)
    return _loop(body, state, count, len(tiles.tokens), blocks.lanes, blocks.static_turns)


@dataclasses.dataclass(frozen=True)
class Lanes:
    """One turn's tiles. The axes are lane, KV head, row (a token and a head of the group), and then key."""

    call: Call
    blocks: Blocking
    tiles: QueryTile
    row: Array  # [lanes, tokens], in q; `total_q` where there is no query
    kv_head: Array
    head: Array
    query: QueryRow
    score_mod: ScoreMod

    @classmethod
    def of(cls, call: Call, blocks: Blocking, tiles: QueryTile, turn: Array) -> "Lanes":
        """The last turn overlaps the one before it, unless the lanes divide the tiles."""
        tiles = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, turn * blocks.lanes, blocks.lanes), tiles)
        token, params = jnp.arange(blocks.block_q, dtype=jnp.int32)[None], call.params
        in_q = jnp.where(token < tiles.tokens[:, None], tiles.first_row[:, None] + token, len(call.q))
        kv_head = jnp.arange(call.cache.kv_heads, dtype=jnp.int32)[None, :, None]
        row = jnp.arange(blocks.block_q * call.group, dtype=jnp.int32)[None, None]
        head = kv_head * call.group + rem(row, call.group)
        tile = jax.tree.map(lambda field: field[:, None, None, None], tiles)
        query = row_masks.query_rows(call, tile, div(row, call.group)[..., None])
        slopes = None if params.slopes is None else params.slope(tiles.seq[:, None, None], head)
        score_mod = ScoreMod(params.gain(call.scale, kv_head[..., None]), call.softcap, slopes)
        return cls(call, blocks, tiles, in_q, kv_head, head, query, score_mod)

    @property
    def precision(self) -> lax.Precision:
        return lax.Precision.HIGHEST if self.call.q.dtype == jnp.float32 else lax.Precision.HIGH

    def by_head(self, x: Array) -> Array:
        """From [lanes, tokens, q_heads, ...]."""
        x = x.reshape(*x.shape[:2], self.call.cache.kv_heads, self.call.group, *x.shape[3:])
        return lax.collapse(x.swapaxes(1, 2), 2, 4)

    def by_token(self, x: Array) -> Array:
        x = x.reshape(*x.shape[:2], self.blocks.block_q, self.call.group, *x.shape[3:])
        return lax.collapse(x.swapaxes(1, 2), 2, 4)

    def scores(self, products: Array, key_position: Array) -> Array:
        position = self.query.position
        scores = self.score_mod.apply(products, lambda: (position - key_position).astype(jnp.float32))
        if self.score_mod.slopes is not None:
            # XLA might round them one way for the maximum and another for the weights.
            scores = lax.optimization_barrier(scores)
        return scores * self.score_mod.factor

    def over_keys[T](self, body: Callable[[Array, T], T], state: T) -> T:
        """`body` takes a turn's places, for `reading.keys`."""
        call, block_kv = self.call, self.blocks.block_kv

        def of_turn(turn: Array, state: T) -> T:
            return body(turn * block_kv + jnp.arange(block_kv, dtype=jnp.int32)[None], state)

        count, most = reading.places(call, self.tiles), call.reach(self.blocks.block_q)
        return _loop(of_turn, state, count, most, block_kv, self.blocks.static_turns)


def _loop[T](body: Callable[[Array, T], T], state: T, count: Array, most: int, step: int, static: int) -> T:
    """Covers `count` items, which are at most `most`, `step` at a time. A turn past them changes nothing."""
    if (turns := -(-most // step)) <= static:
        return lax.scan(lambda state, turn: (body(turn, state), None), state, lax.iota(jnp.int32, turns))[0]
    return lax.fori_loop(jnp.int32(0), cdiv(count, step), body, state)
