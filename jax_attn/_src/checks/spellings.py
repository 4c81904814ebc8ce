"""Scalars as other libraries spell them, rewritten as this one does. Anything else stays as it is."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def respelt(**options: Any) -> dict[str, Any]:
    return {name: _SPELLINGS.get(name, lambda x: x)(value) for name, value in options.items()}


def _scalar(value: Any) -> Any:
    """One number in a list, or in an array of any rank. An array on the device stays there."""
    while isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    if isinstance(value, jax.Array | np.ndarray) and value.ndim and value.size == 1:
        if isinstance(value, jax.core.Tracer):
            return value.reshape(())
        with jax.ensure_compile_time_eval():  # Under `jit`, a known value would become a traced one.
            return value.reshape(())
    return value


def _static(value: Any) -> Any:
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        value = np.asarray(value)
    value = _scalar(value)
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array | np.ndarray | np.generic):
        return value
    return value.tolist()


def _flag(value: Any) -> Any:
    value = _static(value)
    return bool(value) if isinstance(value, numbers.Integral) and value in (0, 1) else value


def _off_at_zero(value: Any) -> Any:
    value = _static(value)
    return None if isinstance(value, numbers.Real) and not isinstance(value, bool) and value == 0 else value


def _window(value: Any) -> Any:
    value = (None, None) if value is None else _static(value)
    if not isinstance(value, list | tuple):
        return value
    return tuple(-1 if side is None else _static(side) for side in value)


_SPELLINGS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("scale", "q_scale", "k_scale", "v_scale", "layer"), _scalar),
    **dict.fromkeys(
        ("causal", "return_lse", "batch_invariant", "share_prefixes", "interpret", "check"), _flag
    ),
    **dict.fromkeys(("v_head_dim", "num_sms", "num_pages", "page_size", "topk_block_size"), _static),
    **dict.fromkeys(("attention_chunk", "softcap", "num_splits"), _off_at_zero),
    "window_size": _window,
}
