"""The backward pass. It computes the weights again, from the LSE."""

import jax.numpy as jnp

from jax_attn._src.cotangents import Backward, Gradients
from jax_attn._src.xla import pairs
from jax_attn._src.xla.pairs import Pairs, Sums


def gradients(given: Backward) -> Gradients:
    call, cache = given.call, given.call.cache

    def terms(own: Pairs) -> Sums:
        d_out = call.params.real_values(own.rows["d_out"], own.lanes.kv_head[..., None])
        weights, to_products = own.weights()
        d_products = to_products(weights * (own.dot(d_out, own.keys.v) - own.rows["delta"]))
        dq = own.over_keys(d_products, own.keys.k)
        if not given.of_pools:
            return dq, ()
        weights = jnp.where(jnp.isfinite(d_out).all(axis=-1, keepdims=True), weights, jnp.nan)
        return dq, (own.over_rows(d_products, own.rows["q"]), own.over_rows(weights, d_out))

    rows = {"lse": given.lse, "d_out": given.d_out, "delta": given.delta}
    widths = (cache.head_dim, cache.v_head_dim) if given.of_pools else ()
    dq, of_keys = pairs.sums(call, rows, terms, cache.head_dim, widths)
    dq = jnp.where(jnp.isnan(given.lse)[..., None], jnp.nan, dq)  # Invalid metadata leaves a query no key.
    return Gradients(
        dq.astype(call.q.dtype) if given.of_q else None, *(x.astype(given.part_dtype) for x in of_keys)
    )
