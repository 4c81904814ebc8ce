"""How a pool stores a token: in the queries' dtype, or in FP8. `kernels/blocks/kv_format.py` reads each."""

from typing import Any

import jax.numpy as jnp
from jax import Array

FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)


def is_quantised(dtype: Any) -> bool:
    """Whether stored values must be converted before any arithmetic."""
    return dtype in FP8


def stored(values: Array, dtype: Any) -> Array:
    """A finite value saturates in FP8. An infinite one stays so, or becomes NaN in e4m3fn, which has none."""
    if is_quantised(dtype):
        values, largest = values.astype(jnp.float32), float(jnp.finfo(dtype).max)
        values = jnp.where(jnp.isfinite(values), jnp.clip(values, -largest, largest), values)
    return values.astype(dtype)
