"""The append fused into decode: the block that will read a sequence's newest token first writes it."""

import dataclasses
from typing import NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import smem
from jax_attn._src.kernels.refs import Barrier, GmemRef, Index, SmemRef
from jax_attn._src.scheduler.tiles import QueryTile


class AppendScratch(NamedTuple):
    rows: tuple[SmemRef, SmemRef]  # [1, head_dim] of K and of V
    full: Barrier

    @classmethod
    def declare(cls, cache: Cache) -> "AppendScratch":
        row = smem.plain_buffer((1, cache.head_dim), cache.dtype, row_by_row=False)
        return cls((row, row), smem.barrier(arrivals=2))


@dataclasses.dataclass(frozen=True)
class FusedAppend:
    arch: Architecture
    pools: tuple[Pool, Pool]
    new_refs: tuple[GmemRef, GmemRef]  # [batch, kv_heads, head_dim]
    scratch: AppendScratch

    def write(self, meta: Metadata, query: QueryTile, head: Index) -> None:
        """Returns once the token is in the pools, where later copies of this block find it."""
        for new_ref, row in zip(self.new_refs, self.scratch.rows, strict=True):
            self.arch.copy_in(new_ref.at[query.seq, pl.ds(head, 1)], row, self.scratch.full)
        cache = self.pools[0].cache
        page = meta.page(query.table_start, div(query.position, cache.page_size))
        slots = pl.ds(rem(query.position, cache.page_size), 1)
        plgpu.barrier_wait(self.scratch.full)

        @pl.when(cache.holds(page) & ~cache.lacks_layer())
        def _() -> None:
            for pool, row in zip(self.pools, self.scratch.rows, strict=True):
                self.arch.copy_out(row, pool.rows(page, slots, head))
            self.arch.wait_for_copies_out()
