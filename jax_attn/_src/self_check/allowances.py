"""The pass rules of docs/parity.md, with float32's share counted twice, as XLA has it too."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, owner
from jax_attn._src.core.kv_format import FP8
from jax_attn._src.cotangents import Backward, Gradients
from jax_attn._src.xla import attention, pairs
from jax_attn._src.xla.magnitudes import Magnitudes, norm
from jax_attn._src.xla.pairs import Pairs, Sums

_FP8_WEIGHTS_ERROR, _FP8_WEIGHTS_UNDERFLOW, _FP8_SUMS_ERROR = 2.0**-4, 2.0**-18, 2.0**-13


def of_results(call: Call, out: Array, lse: Array, sizes: Magnitudes) -> tuple[Array, Array]:
    """For the output and for the LSE."""
    (eps, tiny), eta, in_fp8 = _precision(call), _float32_error(call, lse, sizes), call.q.dtype in FP8
    eps, tiny_weight = (eps + _FP8_WEIGHTS_ERROR, _FP8_WEIGHTS_UNDERFLOW) if in_fp8 else (eps, tiny)
    repeats = 1 if call.meta.topk is None else _most_repeats(call)
    norm_pv, max_p = sizes.norm_pv * repeats**0.5, sizes.max_p * repeats
    size = jnp.maximum(jnp.hypot(norm(out), norm_pv), sizes.sum_pv / 64)
    on_out = (eps + eta) * size + tiny * out.shape[-1] ** 0.5 + tiny_weight * max_p * sizes.sum_v
    on_lse = eps / 2 + eta
    if in_fp8 or call.cache.is_scaled:
        by_scores = _by_score_errors(call, out, lse)
        on_out, on_lse = on_out + jnp.sqrt(by_scores[..., 0] * repeats), on_lse + by_scores[..., 1]
    if call.cache.is_scaled:  # V is rounded as K is.
        on_out += _eps(call.q.dtype) / 2 * norm_pv
    # A query without keys must give exactly 0 and -inf, and one with invalid metadata NaN.
    return jnp.where(jnp.isfinite(lse), on_out, 0), jnp.where(jnp.isfinite(lse), on_lse, 0)


def of_gradients(call: Call, exact: Backward, sizes: Magnitudes, want: Gradients) -> Gradients:
    """For each vector. `exact` is the call in float32, with XLA's results."""
    (eps, tiny), wide, cap = _precision(call), exact.call, call.softcap
    eta = jnp.where(jnp.isfinite(exact.lse), _float32_error(call, exact.lse, sizes), 0)
    rows = {"lse": exact.lse, "d_out": exact.d_out, "delta": exact.delta, "eta": eta}

    def stored_d_out(own: Pairs) -> Array:
        return call.params.real_values(own.rows["d_out"], own.lanes.kv_head[..., None])

    def spread(own: Pairs) -> Sums:
        terms = own.weights()[0] * own.dot(stored_d_out(own), own.keys.v)
        return own.seen(terms**2).sum(axis=-1, keepdims=True), ()

    # Of delta, from rounding the output and the weights that made it.
    by_weights = jnp.sqrt(pairs.sums(wide, rows, spread, 1)[0][..., 0])
    rows["row_error"] = 2 * (eps + eta) * jnp.hypot(norm(exact.d_out * exact.out), by_weights)

    def variances(own: Pairs) -> Sums:
        """Of each vector, and the size of its terms that underflow."""
        (p, to_products), d_out, k = own.weights(), stored_d_out(own), own.keys.k
        gain, eta = jnp.abs(own.lanes.score_mod.gain), own.rows["eta"]
        slope = jnp.abs(to_products(jnp.ones_like(p)))
        centred = own.dot(d_out, own.keys.v) - own.rows["delta"]
        size = p * jnp.sqrt(centred**2 + own.dot(d_out**2, own.keys.v**2))
        # The softcap's slope is a difference from 1, so its error is not relative.
        ds_error = ((eps + eta) * slope + eta * gain * bool(cap)) * size
        ds, by_row = p * centred * slope, p * slope * own.rows["row_error"]
        floor = tiny * jnp.maximum(gain, 1)

        def both(over: Any, term: Array, error: Array, floor: Any, vectors: Array) -> Array:
            norms, lost = norm(vectors)[..., None], jnp.where(jnp.abs(term) < floor, jnp.abs(term), 0)
            return jnp.concatenate([over((error + floor) ** 2, norms**2), over(lost, norms)], axis=-1)

        dq = jnp.concatenate([both(own.over_keys, ds, ds_error, floor, k), own.over_keys(by_row, k)], axis=-1)
        if not exact.of_pools:
            return dq, ()
        dk = both(own.over_rows, ds, jnp.hypot(ds_error, by_row), floor, own.rows["q"])
        # A kernel gives NaN for all that a query with a non-finite delta sees.
        p_error = jnp.where(jnp.isfinite(own.rows["delta"]), (eps + eta) * p, jnp.nan)
        return dq, (dk, both(own.over_rows, p, p_error, tiny, d_out))

    dq, of_keys = pairs.sums(wide, rows, variances, 2 + call.cache.head_dim, (2, 2) if exact.of_pools else ())

    def allowance(gradient: Array | None, sums: Array) -> Array | None:
        if gradient is None:
            return None
        variance = sums[..., 0] + (sums[..., 2:] ** 2).sum(axis=-1)
        # The last term stands for errors whose squares underflow in float32.
        lost = sums[..., 1] + jnp.where(variance > 0, tiny * gradient.shape[-1] ** 0.5, 0) + 2.0**-56
        own = (eps + jnp.max(eta, where=jnp.isfinite(eta), initial=0)) * norm(gradient)
        return jnp.hypot(own, jnp.sqrt(variance)) + lost

    return Gradients(*map(allowance, want, (dq, *of_keys)))


def _most_repeats(call: Call) -> Array:
    """Of a block in each query's selection. XLA measures them as so many keys, but their errors are alike."""
    meta, row = call.meta, jnp.arange(len(call.q), dtype=jnp.int32)
    kv_lens = meta.entries.kv_len[jnp.minimum(owner(meta.row_bounds(len(row))[0], row), meta.batch - 1)]
    blocks, place = jnp.sort(meta.topk), jnp.arange(meta.topk.shape[2], dtype=jnp.int32)
    run_start = lax.cummax(jnp.where(blocks != jnp.roll(blocks, 1, axis=2), place, 0), axis=2)
    selects = (blocks >= 0) & (blocks < cdiv(kv_lens, meta.topk_block)[:, None, None])
    most = jnp.max(place - run_start + 1, axis=2, where=selects, initial=1)
    return most.repeat(call.q.shape[1] // most.shape[1], axis=1).astype(jnp.float32)


def _by_score_errors(call: Call, out: Array, lse: Array) -> Array:
    """What the formats let a kernel add to each score does to the output, squared, and to the LSE."""

    def terms(own: Pairs) -> Sums:
        q, o, k, p = own.rows["q"], own.rows["out"], own.keys.k, own.weights()[0]
        if call.q.dtype in FP8:
            head_dim, sizes = q.shape[-1], norm(q)[..., None] * norm(k)[:, :, None]
            error = _FP8_SUMS_ERROR * (head_dim**0.5 * sizes + head_dim / 2 * jnp.abs(own.dot(q, k)))
        else:
            error = 2 * _eps(call.q.dtype) * jnp.sqrt(own.dot(q**2, k**2))
        error *= abs(own.lanes.score_mod.gain)
        v = call.params.real_values(own.keys.v, own.lanes.kv_head[..., None])
        squares = (o**2).sum(axis=-1, keepdims=True) + (v**2).sum(axis=-1)[:, :, None]
        to_v = squares * (1 + 2.0**-18) - 2 * own.dot(o, v)  # with room for the cancellation
        moved = jnp.minimum(jnp.nan_to_num(p * jnp.expm1(error)), 2)
        return jnp.stack([own.seen(x).sum(axis=-1) for x in (moved**2 * to_v, p * error)], axis=-1), ()

    found, _ = pairs.sums(attention.widened(call), {"lse": lse, "out": out}, terms, 2)
    return jnp.where(jnp.isnan(found), jnp.inf, found)  # Squares may leave float32's range.


def _precision(call: Call) -> tuple[float, float]:
    """The rule's `eps` and `tiny`."""
    dtypes = jnp.bfloat16 if call.q.dtype in FP8 else call.q.dtype, call.out_dtype
    return max(map(_eps, dtypes)), 2.0**-24 if jnp.float16 in dtypes else 2.0**-126


def _eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def _float32_error(call: Call, lse: Array, sizes: Magnitudes) -> Array:
    """The rule's `eta`."""
    return 2 * (2.0**-24 * sizes.count + 2.0**-20 * (1 + jnp.abs(lse) + norm(call.q) * sizes.max_k))
