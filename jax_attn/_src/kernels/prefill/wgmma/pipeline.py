"""A pipeline of K or V tiles that prefill's producer fills and its consumers read."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import smem
from jax_attn._src.kernels.common.wgmma.convert import SeenRows, needs_conversion
from jax_attn._src.kernels.common.wgmma.paged_kv import PagedKV
from jax_attn._src.kernels.common.wgmma.pipeline import KVPipeline, PipelineScratch
from jax_attn._src.kernels.jax_private.barriers import wait_for_phase
from jax_attn._src.kernels.refs import Barrier, Index, SmemRef
from jax_attn._src.scheduler.tiles import KVTiles

_RAW_STAGES = 2


class ProducerConsumerScratch(NamedTuple):
    ready: PipelineScratch
    raw: PipelineScratch | None
    empty: Barrier

    @classmethod
    def declare(
        cls,
        arch: Architecture,
        cache: Cache,
        shape: tuple[int, int, int],
        dtype: DTypeLike,
        consumers: int,
        *,
        gathered: bool,
    ) -> "ProducerConsumerScratch":
        empty = smem.barrier(arrivals=consumers, count=shape[0])
        if not needs_conversion(cache, dtype):
            return cls(PipelineScratch.declare(arch, cache, shape, converted=False), None, empty)
        ready = PipelineScratch(smem.operand_buffer(arch, shape, dtype), smem.barrier(count=shape[0]))
        if gathered:
            return cls(ready, None, empty)
        return cls(
            ready, PipelineScratch.declare(arch, cache, (_RAW_STAGES, *shape[1:]), converted=True), empty
        )


@dataclasses.dataclass(frozen=True)
class ProducerConsumerPipeline:
    ready: KVPipeline  # what the products read
    raw: KVPipeline | None  # where tiles arrive, if the producer must convert them
    empty: Barrier  # one a stage, with one arrival for each consumer

    @classmethod
    def over(
        cls, arch: Architecture, pool: Pool, scratch: ProducerConsumerScratch
    ) -> "ProducerConsumerPipeline":
        raw = None if scratch.raw is None else KVPipeline(arch, pool, scratch.raw)
        return cls(KVPipeline(arch, pool, scratch.ready), raw, scratch.empty)

    @property
    def block_kv(self) -> int:
        return self.ready.block_kv

    @property
    def width(self) -> int:
        return self.ready.pool.width

    # The consumers' side.

    def wait(self, step: Index) -> None:
        ready = self.ready
        if ready.arch.target.interpret:
            ready.wait(step)
        else:
            wait_for_phase(ready.scratch.full, rem(step, ready.stages), div(step, ready.stages))

    def tile(self, step: Index) -> SmemRef:
        return self.ready.tile(step)

    def release(self, step: Index) -> None:
        """Once nothing reads this step's tile any more."""
        plgpu.barrier_arrive(self._empty(step))

    def skip(self, step: Index) -> None:
        """Frees the stage for a consumer that has no use for this step's tile."""
        self.wait(step)
        self.release(step)

    # The producer's side.

    def produce(self, step: Index, paged_kv: PagedKV, tile: Index, tiles: KVTiles, *, clear: bool) -> None:
        """With `clear`, the consumers find zeros in the rows that the sequence cannot see."""
        ready = self.ready
        seen = SeenRows.of(ready.arch, paged_kv.queries, tile, self.block_kv)
        if self.raw:
            self._convert(self.raw, step, paged_kv, tile, tiles)
            return
        segments = paged_kv.of(tile)
        self.acquire(step)
        if not clear:
            ready.load(step, segments)
            return
        # A tile to be cleared lands on the spare barrier, which the consumers do not watch.
        barrier = ready.scratch.full.at[
            jnp.where(seen.not_all, jnp.int32(ready.stages), rem(step, ready.stages))
        ]
        ready.load(step, segments, barrier)

        @pl.when(seen.not_all)
        def _() -> None:
            plgpu.barrier_wait(barrier)
            seen.clear_others(ready.tile(step))
            for _ in range(self.block_kv // paged_kv.rows):
                plgpu.barrier_arrive(ready.barrier(step))

    def drain(self, steps: Index) -> None:
        """Waits for the last releases: every arrival must be waited for before the kernel ends."""
        pl.loop(jnp.maximum(steps - self.ready.stages, 0), steps)(
            lambda step: plgpu.barrier_wait(self._empty(step))
        )

    def _convert(self, raw: KVPipeline, step: Index, paged_kv: PagedKV, tile: Index, tiles: KVTiles) -> None:
        # The next tile lands while this one is converted. A split's first has had no such start.
        @pl.loop((tile > tiles.start).astype(jnp.int32), jnp.minimum(tiles.stop - tile, _RAW_STAGES))
        def _(ahead: Index) -> None:
            raw.load(step + ahead, paged_kv.of(tile + ahead))

        raw.wait(step)
        self.acquire(step)
        SeenRows.of(raw.arch, paged_kv.queries, tile, self.block_kv).convert(raw.tile(step), self.tile(step))
        plgpu.barrier_arrive(self.ready.barrier(step))

    def acquire(self, step: Index) -> None:
        pl.when(step >= self.ready.stages)(lambda: plgpu.barrier_wait(self._empty(step)))

    def _empty(self, step: Index) -> Barrier:
        return self.empty.at[rem(step, self.ready.stages)]
