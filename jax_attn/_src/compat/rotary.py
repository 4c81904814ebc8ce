"""flash-attn's rotary embedding: a table of angles turns pairs among a head's leading elements."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.compat import arguments
from jax_attn._src.compat.arguments import AnyArray, Shapes


@functools.partial(jax.tree_util.register_dataclass, data_fields=["cos", "sin"], meta_fields=["interleaved"])
@dataclasses.dataclass(frozen=True)
class Rotary:
    cos: AnyArray  # [positions, rotary_dim / 2]
    sin: AnyArray
    interleaved: bool  # Pairs are neighbours; otherwise they lie rotary_dim / 2 apart.

    @classmethod
    def checked(cls, shapes: Shapes, cos: Any, sin: Any, interleaved: Any) -> "Rotary":
        shapes.floats("rotary_cos", cos, "positions", "rotary_dim / 2")
        shapes.floats("rotary_sin", sin, "positions", "rotary_dim / 2")
        if cos.shape[0] == 0 or 2 * cos.shape[1] > shapes["head_dim"]:
            raise ValueError(
                f"rotary_cos has shape {cos.shape}; it must have a row for each position, "
                f"and at most {shapes['head_dim'] // 2} columns, half of q's head_dim"
            )
        return cls(cos, sin, arguments.flag("rotary_interleaved", interleaved))

    @functools.partial(jax.jit, static_argnames="count")
    def turn(self, x: Array, starts: Array, count: int) -> Array:
        """Turns [batch, tokens, heads, head_dim] at `count` positions from `starts`; 1 turns all alike."""
        positions = starts[:, None] + jnp.arange(count, dtype=jnp.int32)[None]
        cos, sin = (
            jnp.take(table, positions, axis=0, mode="clip")[:, :, None].astype(jnp.float32)
            for table in (self.cos, self.sin)
        )
        pairs = cos.shape[-1]
        head, rest = x[..., : 2 * pairs].astype(jnp.float32), x[..., 2 * pairs :]
        pair_axis, split = (-1, (pairs, 2)) if self.interleaved else (-2, (2, pairs))
        real, imaginary = jnp.unstack(head.reshape(*x.shape[:-1], *split), axis=pair_axis)
        turned = jnp.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=pair_axis)
        return jnp.concatenate([turned.reshape(head.shape).astype(x.dtype), rest], axis=-1)
