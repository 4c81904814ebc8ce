"""How a pool stores a token: in the queries' dtype, or in FP8. `kernels/blocks/kv_format.py` reads each."""

from typing import Any

import jax.numpy as jnp
from jax import Array

FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)


def is_quantised(dtype: Any) -> bool:
    """Whether stored values must be converted before any arithmetic."""
    return dtype in FP8


def stored(values: Array, dtype: Any) -> Array:
    if is_quantised(dtype):  # Past its range, the cast gives NaN or infinity.
        largest = float(jnp.finfo(dtype).max)
        values = jnp.clip(values.astype(jnp.float32), -largest, largest)
    return values.astype(dtype)
