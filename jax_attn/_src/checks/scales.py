"""The fixed scales. The append divides by them, so a bad one would ruin the pool."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_attn._src.checks import arguments
from jax_attn._src.checks.arguments import AnyArray
from jax_attn._src.core.kv_format import usable_scale
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams
from jax_attn._src.core.softmax import MIN_SCALE

_LARGEST = float(np.finfo(np.float32).max)


def checked(k_scale: Any, v_scale: Any, cache: Cache, q_scale: Any = None) -> ScoreParams:
    """As float32 vectors. Raises ValueError for any value that is known and is not finite and above 0."""
    v_scale = k_scale if cache.latent and v_scale is None else v_scale
    given = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    return ScoreParams(**{name: _scale(name, value, cache) for name, value in given.items()})


def as_divisors(params: ScoreParams) -> ScoreParams:
    """A traced scale cannot be refused, so one that would lose the tokens becomes NaN."""

    def divisor(scale: Any) -> Any:
        return usable_scale(scale) if isinstance(scale, jax.core.Tracer) else scale

    return dataclasses.replace(params, k_scale=divisor(params.k_scale), v_scale=divisor(params.v_scale))


def _scale(name: str, given: Any, cache: Cache) -> AnyArray | None:
    if given is None:
        return None
    with np.errstate(over="ignore"):
        scale = arguments.reals(name, given, [(), (cache.kv_heads,)]).reshape(-1)
    for values in _known(given):
        for value in values[~((values >= MIN_SCALE) & (values <= _LARGEST))]:
            raise ValueError(f"{name} holds {value:g}; a scale must be finite and above 0, as a float32")
    return scale


def _known(given: Any) -> list[np.ndarray]:
    """What is not traced. Of an array that spans several hosts, each sees its own part."""
    leaves = [leaf for leaf in jax.tree.leaves(given) if not isinstance(leaf, jax.core.Tracer)]
    parts = [[s.data for s in x.addressable_shards] if isinstance(x, jax.Array) else [x] for x in leaves]
    return [np.asarray(x, np.float64).ravel() for part in jax.device_get(parts) for x in part]
