"""Moves arrays between the frameworks, bit for bit and without leaving their device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_attn
from jax_attn._tools import PackedLatent
from torch_ref import scaled


def default_device() -> str:
    """Torch's name for the device on which JAX computes."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """A copy that JAX owns, so that it can be donated and torch's later writes do not reach it."""
    return jax.device_put(jnp.from_dlpack(tensor.contiguous()), may_alias=False).block_until_ready()


def pool_to_jax(cache: scaled.Pool | None, convert: Callable[[torch.Tensor], Any] = to_jax) -> Any:
    """A pool of any format, or None, as jax_attn takes it."""
    if cache is None:
        return None
    if isinstance(cache, scaled.Quantized):
        return jax_attn.Quantized(*map(convert, cache))
    return PackedLatent(convert(cache)) if scaled.is_packed(cache) else convert(cache)


def to_torch(array: jax.Array) -> torch.Tensor:
    """A view of the array. Do not write to it, and drop it before donating the array."""
    return torch.from_dlpack(array.block_until_ready())
