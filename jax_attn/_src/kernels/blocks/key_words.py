"""Words that travel through shared memory beside a tile of keys: their scales, and their positions."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Pool
from jax_attn._src.kernels.blocks.paged_kv import PageLookup, WarpGather, vector_pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import Index


@dataclasses.dataclass(frozen=True)
class KeyWords:
    """[columns, 8, keys / 8]. Lane 4g + t has the scores of keys g, g + 8 and so on: one load a column."""

    address: SmemAddress
    keys: int
    gather: WarpGather  # of the keys themselves

    @staticmethod
    def size(keys: int, columns: int) -> int:
        return 4 * keys * columns

    def after(self, columns: int) -> "KeyWords":
        return dataclasses.replace(self, address=self.address + self.size(self.keys, columns))

    def copy_scales(self, lookup: PageLookup, pool: Pool, groups: int) -> None:
        """Starts the copies of a column for each group. A key that is not read gets zeros."""
        gather, scales = self.gather, pool.scales
        vector, at_once = gather.vector(lookup, pool), ptx.LANES // gather.rows
        column = div(gather.lane, gather.rows)
        source = vector_pointer(scales, jnp.maximum(vector, 0), column, 4)
        target = self._own + column * self.size(self.keys, 1)
        for first in range(0, groups, at_once):
            offsets = self.size(self.keys, first), 4 * first
            copy = functools.partial(ptx.copy_async, target, source, vector < 0, size=4, offsets=offsets)
            pl.when(first + at_once <= groups or column < groups - first)(copy)

    def put(self, word: Array) -> None:
        """Of this lane's key, into the first column."""
        rows = self.gather.rows
        pl.when(rows == ptx.LANES or self.gather.lane < rows)(lambda: ptx.store(self._own, [word]))

    def column(self, number: int, dtype: DTypeLike = jnp.float32) -> list[Array]:
        """Of the keys whose scores this lane has."""
        return ptx.load(self._scored, self.keys // 8, dtype, self.size(self.keys, number))

    def pair(self, number: int, first_key: int) -> list[Array]:
        """Of the two of those among the 16 from `first_key` on."""
        return ptx.load(self._scored, 2, jnp.float32, self.size(self.keys, number) + first_key // 2)

    @property
    def _scored(self) -> SmemAddress:
        return self.address + div(self.gather.lane, 4) * (self.keys // 2)

    @property
    def _own(self) -> SmemAddress:
        row: Index = self.gather.own(jnp.int32(0))
        return self.address + rem(row, 8) * (self.keys // 2) + div(row, 8) * 4
