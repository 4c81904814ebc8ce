"""A `cp.async` pipeline of keys and values, with their scales and positions."""

from __future__ import annotations

import dataclasses

import jax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import rem
from jax_attn._src.core.pool import Pool
from jax_attn._src.kernels.blocks.key_words import KeyWords
from jax_attn._src.kernels.blocks.kv_format import rotary_part
from jax_attn._src.kernels.blocks.paged_kv import PageLookup, WarpGather
from jax_attn._src.kernels.blocks.topk import Selection
from jax_attn._src.kernels.decode_sm80.config import (
    Config,
)
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tiles import TileReader
from jax_attn._src.scheduler.tiles import KVTiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ahead:
    """What a lane has asked for of its key of a later step."""

    page: PageLookup
    position: Index | None = None  # under top-k
    blocks: Index | None = None  # and its index of the step after that


@dataclasses.dataclass(frozen=True)
class Stage:
    """A step's keys in shared memory."""

    config: Config
    k: TileReader
    v: TileReader
    rotary: TileReader | None
    words: KeyWords

    @property
    def k_scales(self) -> KeyWords:
        return _scale_words(self.config, self.words)[0]

    @property
    def v_scales(self) -> KeyWords:
        return _scale_words(self.config, self.words)[-1]


def _scale_words(config: Config, words: KeyWords) -> list[KeyWords]:
    """K's, and V's if it has its own."""
    first = words.after(config.selects)
    return [first] if config.latent else [first, first.after(config.groups[0].count)]


@dataclasses.dataclass(frozen=True)
class KVPipeline:
    """Filled by the warps that read it, with its keys of each KV tile. Step s is in stage s mod stages."""

    config: Config
    pools: tuple[Pool, Pool]
    paged_kv: WarpGather
    selection: Selection | None  # With one, a "key" here is a place in it.
    tiles: KVTiles
    number: Index  # among the block's pipelines
    smem: SmemAddress  # of the block

    def anew(self) -> KVPipeline:
        """The same, but it works out its addresses here, so that they take no registers until then."""
        gather = dataclasses.replace(self.paged_kv, lane=ptx.unforeseen(self.paged_kv.lane))
        selection = self.selection and dataclasses.replace(self.selection, gather=gather)
        return dataclasses.replace(self, paged_kv=gather, selection=selection)

    def first_key(self, step: Index) -> Index:
        return (self.tiles.start + step) * self.config.block_kv + self.number * self.config.k.rows

    def blocks(self, step: Index) -> Index | None:
        return self.selection.blocks(self.first_key(step)) if self.selection else None

    def look_up(self, step: Index, blocks: Index | None) -> Ahead:
        if self.selection is None or blocks is None:
            return Ahead(self.paged_kv.look_up(self.first_key(step)))
        return Ahead(*self.selection.look_up(self.first_key(step), blocks), self.blocks(step + 1))

    def load(self, step: Index, ahead: Ahead) -> Predicate:
        """Starts a step's copies, if there is such a step. Returns whether this lane met a bad page."""
        config, stage, (keys, values) = self.config, self._stage(step), self.pools
        second = rotary_part(keys) if config.rotary_products else values
        tiles = [(keys, config.k, stage), (second, config.v, stage + config.k.size)][
            : 2 if config.v.size else 1
        ]

        @pl.when(step < self.tiles.count)
        def _() -> None:
            self.paged_kv.copy(ahead.page, *tiles)
            if ahead.position is not None:
                self._words(step).put(ahead.position)
            if config.groups:
                for i, words in enumerate(_scale_words(config, self._words(step))):
                    words.copy_scales(ahead.page, self.pools[i], config.groups[i].count)

        ptx.commit_copies()  # Even if empty, so that `wait` can count groups.
        return self.paged_kv.is_bad(ahead.page)

    def wait(self, step: Index) -> Stage:
        ptx.wait_for_copies(in_flight=self.config.stages - 1)
        self._sync()
        config, stage, lane = self.config, self._stage(step), self.paged_kv.lane
        layout, address = (config.k, stage) if config.latent else (config.v, stage + config.k.size)
        v = layout.reader(address, lane, across_first=not config.reader.converts)  # It is transposed.
        rotary = config.v.reader(stage + config.k.size, lane) if config.rotary_products else None
        return Stage(config, config.k.reader(stage, lane), v, rotary, self._words(step))

    def release(self) -> None:
        """After it, no lane reads the stage any more."""
        self._sync()

    def _stage(self, step: Index) -> SmemAddress:
        return self.smem + self._stage_number(step) * self.config.stage_bytes

    def _words(self, step: Index) -> KeyWords:
        """Apart from the tiles, whose swizzle needs their alignment."""
        offset = self.config.words_offset + self._stage_number(step) * self.config.words_bytes
        return KeyWords(self.smem + offset, self.config.k.rows, self.paged_kv)

    def _stage_number(self, step: Index) -> Index:
        return self.number * self.config.stages + rem(step, self.config.stages)

    def _sync(self) -> None:
        ptx.sync_warps(self.config.q_warps, self.number)
