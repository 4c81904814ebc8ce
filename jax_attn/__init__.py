"""Paged GQA attention for JAX: prefill, decode and any mix of them in one call."""

from jax_attn._src.api import (
    append_and_attend,
    append_kv,
    check_metadata,
    merge_states,
    paged_attention,
    varlen_attention,
)
from jax_attn._src.core.kv_format import Quantized
from jax_attn._src.dispatch import Pallas

# isort: split
from jax_attn import cache, compat, sharding  # noqa: F401 (They are built on the names above.)

__all__ = [
    "Pallas",
    "Quantized",
    "append_and_attend",
    "append_kv",
    "check_metadata",
    "merge_states",
    "paged_attention",
    "varlen_attention",
]
