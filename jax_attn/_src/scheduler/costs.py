"""What a work tile of Hopper's prefill weighs in the schedule."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jax_attn._src.scheduler.tiles import KVTiles


@dataclasses.dataclass(frozen=True)
class CostModel:
    """By default every KV tile counts 1."""

    tile: int = 1  # a KV tile with both consumers at work
    narrow_tile: int = 1  # with one, as for a decode row
    mask: int = 0  # more, for each consumer, if the KV tile is masked
    ends: int = 0  # the start and the end of a work tile, or of a split

    @classmethod
    def counted(cls, block_kv: int) -> "CostModel":
        """In units of 128 warp instructions, as the emulator counts them at head_dim 128."""
        tile, narrow_tile, mask = (-(-cost * block_kv // 128) for cost in (37, 22, 6))
        return cls(tile, narrow_tile, mask, ends=32)

    def of(self, tiles: KVTiles, narrow: Array) -> Array:
        """At least 1. The first and the last KV tile always take the mask."""
        inner = jnp.minimum(tiles.inner_stop, tiles.stop - 1) - jnp.maximum(
            tiles.inner_start, tiles.start + 1
        )
        masked = tiles.count - jnp.maximum(inner, 0)
        one = tiles.count * self.narrow_tile + masked * self.mask
        both = tiles.count * self.tile + masked * (2 * self.mask)
        return jnp.maximum(jnp.where(narrow, one, both) + self.ends, 1)

    def most(self, tiles: int) -> int:
        return tiles * (self.tile + 2 * self.mask) + self.ends
