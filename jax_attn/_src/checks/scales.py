"""`k_scale` and `v_scale`. The append divides by them, so a bad one would ruin the pool."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._src.checks import arguments
from jax_attn._src.checks.arguments import AnyArray
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams

# Devices read a smaller float32 as 0.
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def checked(k_scale: Any, v_scale: Any, cache: Cache) -> ScoreParams:
    """As float32 vectors. Raises ValueError for any value that is known and is not finite and above 0."""
    v_scale = k_scale if cache.latent and v_scale is None else v_scale
    return ScoreParams(k_scale=_scale("k_scale", k_scale, cache), v_scale=_scale("v_scale", v_scale, cache))


def as_divisors(params: ScoreParams) -> ScoreParams:
    """A traced scale cannot be refused, so one that would lose the tokens becomes NaN.

    A negative one loses nothing: attention multiplies by it again.
    """

    def divisor(scale: Any) -> Any:
        if not isinstance(scale, jax.core.Tracer):
            return scale
        return jnp.where(jnp.isfinite(scale) & (jnp.abs(scale) >= _SMALLEST), scale, jnp.nan)

    return dataclasses.replace(params, k_scale=divisor(params.k_scale), v_scale=divisor(params.v_scale))


def _scale(name: str, given: Any, cache: Cache) -> AnyArray | None:
    if given is None:
        return None
    with np.errstate(over="ignore"):
        scale = arguments.reals(name, given, [(), (cache.kv_heads,)]).reshape(-1)
    for values in _known(given):
        for value in values[~((values >= _SMALLEST) & (values <= _LARGEST))]:
            raise ValueError(f"{name} holds {value:g}; a scale must be finite and above 0, as a float32")
    return scale


def _known(given: Any) -> list[np.ndarray]:
    """What is not traced. Of an array that spans several hosts, each sees its own part."""
    leaves = [leaf for leaf in jax.tree.leaves(given) if not isinstance(leaf, jax.core.Tracer)]
    parts = [[s.data for s in x.addressable_shards] if isinstance(x, jax.Array) else [x] for x in leaves]
    return [np.asarray(x, np.float64).ravel() for part in jax.device_get(parts) for x in part]
