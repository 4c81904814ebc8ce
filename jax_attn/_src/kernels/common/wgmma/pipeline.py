"""A pipeline of K or V tiles in shared memory, filled from pages."""

import dataclasses
from typing import NamedTuple

from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.core.integers import rem
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import smem
from jax_attn._src.kernels.common.wgmma.paged_kv import Segment, Segments, segment_rows
from jax_attn._src.kernels.refs import Barrier, Index, Predicate, SmemRef


class PipelineScratch(NamedTuple):
    tiles: SmemRef  # [stages, block_kv, columns]
    full: Barrier  # one a stage and a spare one, with one arrival for each copy

    @classmethod
    def declare(
        cls, arch: Architecture, cache: Cache, shape: tuple[int, int, int], *, converted: bool
    ) -> "PipelineScratch":
        stages, block_kv, _ = shape
        rows = segment_rows(cache, block_kv)
        if converted:
            tiles = smem.plain_buffer(shape, cache.dtype, row_by_row=rows == 1)
        else:
            tiles = smem.operand_buffer(arch, shape, cache.dtype)
        return cls(tiles, smem.barrier(arrivals=block_kv // rows, count=stages + 1))


@dataclasses.dataclass(frozen=True)
class KVPipeline:
    """A step counts the tiles that a block has loaded. The tile of step s lies in stage s mod stages."""

    arch: Architecture
    pool: Pool
    scratch: PipelineScratch

    @property
    def stages(self) -> int:
        return self.scratch.tiles.shape[0]

    @property
    def block_kv(self) -> int:
        return self.scratch.tiles.shape[1]

    def tile(self, step: Index) -> SmemRef:
        return self.scratch.tiles.at[rem(step, self.stages)]

    def barrier(self, step: Index) -> Barrier:
        return self.scratch.full.at[rem(step, self.stages)]

    def load(self, step: Index, segments: Segments, barrier: Barrier | None = None) -> Predicate:
        """Starts the copies, and returns whether a page was outside the pool."""

        def copy(segment: Segment) -> None:
            target = self.scratch.tiles.at[rem(step, self.stages), segment.rows, : self.pool.width]
            arrival = self.barrier(step) if barrier is None else barrier
            self.arch.copy_in(segment.ref(self.pool), target, arrival)

        return segments.each(copy)

    def wait(self, step: Index) -> None:
        plgpu.barrier_wait(self.barrier(step))
