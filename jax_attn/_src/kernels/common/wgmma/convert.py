"""Passes over a tile of K or V in shared memory: to convert it, and to clear the rows that nobody sees."""

import dataclasses

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.refs import Index, Predicate, SmemRef
from jax_attn._src.scheduler.tiles import QueryTile

_CHUNK_ROWS = 32  # go through the registers at a time, one swizzled line wide: the producer has few


def needs_conversion(cache: Cache, dtype: DTypeLike) -> bool:
    """Whether tiles must pass through registers on their way to a product, to be cast or rearranged."""
    return cache.dtype != dtype or cache.page_size % 8 != 0


@dataclasses.dataclass(frozen=True)
class SeenRows:
    """The rows of a tile that the sequence sees. The others become 0: masked weights times NaN are NaN."""

    arch: Architecture
    first: Index
    end: Index
    block_kv: int

    @classmethod
    def of(cls, arch: Architecture, queries: QueryTile, tile: Index, block_kv: int) -> "SeenRows":
        return cls(arch, queries.first_key - tile * block_kv, queries.end_key - tile * block_kv, block_kv)

    @property
    def not_all(self) -> Predicate:
        return (self.first > 0) | (self.end < self.block_kv)

    def clear_others(self, tile_smem: SmemRef) -> None:
        @pl.loop(0, self.block_kv // self._rows)
        def _(chunk: Index) -> None:
            top = chunk * self._rows
            touched = (top < self.first) | (top + self._rows > self.end)
            pl.when(touched)(lambda: self._move(tile_smem, tile_smem, top))

    def convert(self, source: SmemRef, target: SmemRef) -> None:
        pl.loop(0, self.block_kv // self._rows)(lambda chunk: self._move(source, target, chunk * self._rows))

    @property
    def _rows(self) -> int:
        return min(_CHUNK_ROWS, self.block_kv)

    def _move(self, source: SmemRef, target: SmemRef, top: Index) -> None:
        width = smem.operand_line(self.arch, target.shape, target.dtype)
        shape = self._rows, width
        layout = fragments.few_rows(shape)
        if self._rows == _CHUNK_ROWS:
            layout = plgpu.Layout.SMEM_GMEM_COPY(shape, target.dtype, swizzle=2 * width)
        row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout) + top
        for left in range(0, target.shape[1], width):
            chunk = pl.ds(top, self._rows), pl.ds(left, width)
            held = versions.load(source.at[chunk], layout=layout, optimized=source is target)
            if held.dtype != target.dtype:  # FP8 converts only by way of float32.
                held = held.astype(jnp.float32).astype(target.dtype)
            seen = (row >= self.first) & (row < self.end)
            fragments.store(self.arch, target.at[chunk], jnp.where(seen, held, jnp.zeros_like(held)))
