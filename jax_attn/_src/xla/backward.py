"""The backward pass in the forward's two loops. It computes the weights again, from the LSE."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.pool import KV, LAYOUTS
from jax_attn._src.core.transforms import vary_like
from jax_attn._src.cotangents import Backward, Gradients
from jax_attn._src.xla import blocking, lanes, ordered_sums, reading
from jax_attn._src.xla.blocking import Blocking, Platform
from jax_attn._src.xla.lanes import Lanes

# K's and V's, as float32 [pages, page_size, kv_heads, channels]. Empty if they are not wanted.
type _Totals = tuple[Array, ...]


class _Rows(NamedTuple):
    q: Array
    d_out: Array
    lse: Array
    delta: Array


def gradients(given: Backward) -> Gradients:
    call, cache = given.call, given.call.cache
    rows = _Rows(call.q, given.d_out, given.lse, given.delta)

    def on(platform: Platform) -> Gradients:
        shape = cache.num_pages, cache.page_size, cache.kv_heads
        widths = (cache.head_dim, cache.v_head_dim) if given.of_pools else ()
        totals = tuple(jnp.zeros((*shape, width), jnp.float32) for width in widths)
        dq, totals = vary_like((jnp.zeros(call.q.shape, jnp.float32), totals), given)
        for blocks in blocking.blockings(call, platform):
            dq, totals = _of_sequences(call, blocks, rows, dq, totals)
        dq = jnp.where(jnp.isnan(given.lse)[..., None], jnp.nan, dq)  # Invalid metadata leaves no key.
        return Gradients(
            dq.astype(call.q.dtype) if given.of_q else None, _as_pools(call, *totals) if totals else None
        )

    return lax.platform_dependent(
        cpu=functools.partial(on, blocking.CPU), default=functools.partial(on, blocking.ACCELERATOR)
    )


def _of_sequences(
    call: Call, blocks: Blocking, rows: _Rows, dq: Array, totals: _Totals
) -> tuple[Array, _Totals]:
    tiles = lanes.tiles(call, blocks)
    tiles = jax.tree.map(lambda x: jnp.pad(x, (0, -len(x) % blocks.lanes)), tiles)  # so that none comes twice

    def of_turn(turn: Array, state: tuple[Array, _Totals]) -> tuple[Array, _Totals]:
        own = Lanes.of(call, blocks, tiles, turn)
        gathered = _Rows(*(x.at[own.row].get(mode="clip") for x in rows))
        lse = jnp.where(own.row[..., None] < len(call.q), gathered.lse, -jnp.inf)
        found, totals = _of_lanes(own, _Rows(*map(own.by_head, gathered._replace(lse=lse))), state[1])
        return state[0].at[own.row].set(own.by_token(found), mode="drop"), totals

    return lanes.over_tiles(of_turn, (dq, totals), tiles, blocks)


def _of_lanes(own: Lanes, rows: _Rows, totals: _Totals) -> tuple[Array, _Totals]:
    """Masked pairs are zeros in each product, and 0 * NaN is NaN. So the other factor is made finite.

    That hides nothing: whoever sees a non-finite query or key has a score that is not finite either.
    """
    call, product = own.call, functools.partial(jnp.einsum, precision=own.precision)
    q, d_out, lse, delta = (x.astype(jnp.float32) for x in rows)
    d_out = call.params.real_values(d_out, own.kv_head[..., None])
    spoiled = jnp.where(jnp.isfinite(d_out).all(axis=-1, keepdims=True), 0, jnp.float32(jnp.nan))
    lse, delta = lse[..., None], delta[..., None]

    def of_keys(place: Array, state: tuple[Array, _Totals]) -> tuple[Array, _Totals]:
        (dq, totals), keys = state, reading.keys(call, own.tiles, own.query, place)
        visible = keys.visible & (lse != -jnp.inf)
        scores, to_products = jax.vjp(
            lambda products: own.scores(products, keys.position), product("lhrd,lhkd->lhrk", q, keys.k)
        )
        weights = jnp.exp(jnp.minimum(scores - lse, 0))
        (d_products,) = to_products(weights * (product("lhrd,lhkd->lhrk", d_out, keys.v) - delta))
        d_products = jnp.where(visible, d_products, 0)
        dq += product("lhrk,lhkd->lhrd", d_products, _finite(keys.k))
        if not totals:
            return dq, totals
        dk = product("lhrk,lhrd->lkhd", d_products, _finite(q))
        dv = product("lhrk,lhrd->lkhd", jnp.where(visible, weights + spoiled, 0), _finite(d_out))
        seen = visible.any(axis=2).swapaxes(1, 2)
        page = jnp.where(seen if keys.page.shape[2] > 1 else seen.any(axis=2, keepdims=True), keys.page, -1)
        tokens = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (page, keys.slot, (dk, dv)))
        return dq, ordered_sums.added(totals, *tokens)

    return own.over_keys(of_keys, (vary_like(jnp.zeros_like(q), rows), totals))


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _as_pools(call: Call, dk: Array, dv: Array) -> tuple[Any, ...]:
    cache, axes = call.cache, LAYOUTS[call.cache.layout]
    if cache.latent:
        parts = [dk.at[..., : cache.latent].add(dv)]
    else:
        parts = [jnp.stack([dk, dv], axis=3)] if KV in axes else [dk, dv]
    order = [LAYOUTS["NH2D" if KV in axes else "NHD"].index(axis) for axis in axes]
    parts = [part.astype(cache.dtype).transpose(order) for part in parts]
    if cache.layer is None:
        return tuple(parts)
    (layer,) = cache.pools()[0].layer
    return tuple(jnp.zeros_like(pool).at[layer].set(x) for pool, x in zip(cache.arrays, parts, strict=True))
