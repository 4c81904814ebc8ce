"""A pipeline of K and V tiles, which the warps that read it also fill. It needs no mbarrier."""

import dataclasses

from jax.experimental import pallas as pl

from jax_attn._src.core.integers import rem
from jax_attn._src.core.pool import Pool
from jax_attn._src.kernels.common import ptx
from jax_attn._src.kernels.common.paged_kv import PagedKV, PageLookup, TileReader
from jax_attn._src.kernels.common.ptx import SmemAddress
from jax_attn._src.kernels.decode.config import Config
from jax_attn._src.kernels.refs import Index, Predicate
from jax_attn._src.scheduler.tiles import KVTiles


@dataclasses.dataclass(frozen=True)
class KVPipeline:
    """It has its own keys of each of the block's KV tiles. Step s is the sth tile, in stage s mod stages."""

    config: Config
    pools: tuple[Pool, Pool]
    paged_kv: PagedKV
    tiles: KVTiles
    number: Index  # among the block's pipelines
    smem: SmemAddress  # of the block

    def first_key(self, step: Index) -> Index:
        return (self.tiles.start + step) * self.config.block_kv + self.number * self.config.k.rows

    def look_up(self, step: Index) -> PageLookup:
        return self.paged_kv.look_up(self.first_key(step))

    def load(self, step: Index, lookup: PageLookup) -> Predicate:
        """Starts a step's copies, if there is such a step. Returns whether this lane met a bad page."""
        config, stage, (keys, values) = self.config, self._stage(step), self.pools
        tiles = [(keys, config.k, stage), (values, config.v, stage + config.k.size)][
            : 1 if config.latent else 2
        ]
        pl.when(step < self.tiles.count)(lambda: self.paged_kv.copy(lookup, *tiles))
        ptx.commit_copies()  # Even if empty, so that `wait` can count groups.
        return self.paged_kv.is_bad(lookup)

    def wait(self, step: Index) -> tuple[TileReader, TileReader]:
        """K's tile and V's."""
        ptx.wait_for_copies(in_flight=self.config.stages - 1)
        self._sync()
        config, stage, lane = self.config, self._stage(step), self.paged_kv.lane
        layout, address = (config.k, stage) if config.latent else (config.v, stage + config.k.size)
        v = layout.reader(address, lane, across_first=config.fp8 is None)  # It is transposed.
        return config.k.reader(stage, lane), v

    def release(self) -> None:
        """After it, no lane reads the stage any more."""
        self._sync()

    def _stage(self, step: Index) -> SmemAddress:
        stage = self.number * self.config.stages + rem(step, self.config.stages)
        return self.smem + stage * self.config.stage_bytes

    def _sync(self) -> None:
        ptx.sync_warps(self.config.q_warps, self.number)
