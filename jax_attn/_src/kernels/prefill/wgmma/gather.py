"""Pages that are no multiple of 8: the producer's warps gather them with `cp.async`, straight into place."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common import ptx
from jax_attn._src.kernels.common.paged_kv import CHUNK, PagedKV, TileLayout
from jax_attn._src.kernels.common.wgmma import smem
from jax_attn._src.kernels.prefill.wgmma.pipeline import ProducerConsumerPipeline
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import WorkTile
from jax_attn._src.kernels.refs import Index, Predicate

_WARPS = 4


def gathers(call: Call, arch: Architecture, tuned: tuning.Prefill) -> bool:
    """A warp has a lane for each of its rows, and enough rows for all its lanes to copy."""
    cache, rows = call.cache, tuned.block_kv // _WARPS
    wanted = cache.page_size % 8 != 0 and cache.dtype == call.q.dtype and not arch.target.interpret
    line = smem.operand_line(arch, (tuned.block_kv, cache.head_dim), cache.dtype) * cache.dtype.itemsize
    return wanted and rows <= ptx.LANES and rows * line % (ptx.LANES * CHUNK) == 0 and tuned.stages > 1


@dataclasses.dataclass(frozen=True)
class Gather:
    """A tile is handed over once the next is on its way, so that a copy is always in flight."""

    arch: Architecture
    call: Call
    k: ProducerConsumerPipeline
    v: ProducerConsumerPipeline

    def produce(self, work: WorkTile, first_step: Index) -> None:
        count = work.tiles.count

        # K runs one tile ahead of V, which is the order in which they are used.
        def turn(i: Index, _: None) -> None:
            step, tile = first_step + i, work.tiles.start + i
            self._start(self.k, step, work, tile, i < count)
            self._hand_over(self.v, step - 2, i > 1, in_flight=1)
            self._start(self.v, step - 1, work, tile - 1, i > 0)
            self._hand_over(self.k, step, i < count, in_flight=1)

        lax.fori_loop(jnp.int32(0), count + 1, turn, None)
        self._hand_over(self.v, first_step + count - 1, count > 0, in_flight=0)

    def _start(
        self, pipeline: ProducerConsumerPipeline, step: Index, work: WorkTile, tile: Index, wanted: Predicate
    ) -> None:
        """One group of copies, which is empty unless `wanted`. A row that nobody sees becomes zeros."""
        ready, queries, rows = pipeline.ready, work.queries, pipeline.block_kv // _WARPS
        dtype = self.call.q.dtype
        line = smem.operand_line(self.arch, ready.scratch.tiles.shape, dtype)
        layout = TileLayout(pipeline.block_kv, pipeline.width * dtype.itemsize, line * dtype.itemsize)

        @pl.when(wanted)
        def _() -> None:
            tiles = ptx.shared_address(ready.scratch.tiles, smem.swizzle((8, line), dtype))
            thread = ptx.thread()
            keys = queries.table_start, work.head, queries.first_key, queries.end_key
            first_row, lane = rem(div(thread, ptx.LANES), _WARPS) * rows, rem(thread, ptx.LANES)
            paged_kv = PagedKV(self.call.meta, self.call.cache, *keys, first_row, rows, lane)
            lookup = paged_kv.look_up(tile * pipeline.block_kv)
            pipeline.acquire(step)
            stage = tiles + rem(step, ready.stages) * layout.size
            paged_kv.copy(lookup, (ready.pool, layout, stage))

        ptx.commit_copies()

    def _hand_over(
        self, pipeline: ProducerConsumerPipeline, step: Index, wanted: Predicate, *, in_flight: int
    ) -> None:
        @pl.when(wanted)
        def _() -> None:
            ptx.wait_for_copies(in_flight=in_flight)
            self.arch.fence()  # `wgmma` reads through another proxy, and the arrival is for all four warps.
            plgpu.barrier_arrive(pipeline.ready.barrier(step))
