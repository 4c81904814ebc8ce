"""The decode kernel's static choices, and its map of shared memory."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.kernels import prefill_sm80, tuning
from jax_attn._src.kernels.blocks.epilogue import RowBuffer
from jax_attn._src.kernels.blocks.key_words import KeyWords
from jax_attn._src.kernels.blocks.kv_format import Groups, Reader, RotaryReader
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.kernels.schedule.work import Tiling

WARPS = 4
MMA_KEYS, MMA_QUERIES = 16, 8
PARKED_PRODUCT_BYTES = 8 * 32 * WARPS  # two registers a thread
_STAGE_BYTES = 32 * 1024  # of K and V, for the whole block: what the table's `stages` count
_MAX_TWO_QUERY_TILES = 192  # channels. Past them, a warp has registers for one.
_MAX_Q_IN_REGISTERS = 448  # channels. The rest waits in shared memory.
# Channels of sums in a warp. Past them, scales leave no registers for q or for a second 16 keys.
_MAX_SUMS_BESIDE_SCALES = 256
MAX_QUERIES = 8  # of a sequence, in the mean
MAX_ROWS_WITHOUT_PROMPTS = 64  # So short a prompt is not worth compiling a second body for.


@dataclasses.dataclass(frozen=True)
class Config:
    """The warps form `kv_warps` pipelines, which divide the keys. The `q_warps` of each divide the rows."""

    card: Target
    tuned: tuning.Decode
    tokens: int  # of a work tile
    heads: int
    q_warps: int
    k: TileLayout  # of a pipeline's stage
    v: TileLayout
    latent: bool  # V is read from K's tile. `v` is then empty, or holds the rotary channels of a packed pool.
    head_dim: int
    channels: int  # of V
    stages: int
    reader: Reader
    groups: tuple[Groups, ...]  # of K and of V, if the pool has scales
    selects: bool  # top-k
    prompts: prefill_sm80.Config | None = None

    @classmethod
    def of(cls, call: Call, card: Target) -> Config:
        """With as many pipelines as the rows and the card's shared memory leave room for."""
        cache, tuned = call.cache, card.tuning(call.cache.head_dim).decode
        slices = pl.cdiv(call.group, max_rows(call))
        heads, tokens = pl.cdiv(call.group, slices), pl.cdiv(call.q.shape[0], call.meta.batch)
        if selects := call.meta.topk is not None:
            tokens = 1
        elif call.meta.cu_q_lens is not None:  # The columns of one product are there in any case.
            rows = max_rows(call) if call.grouped else MMA_QUERIES
            tokens = min(max(tokens, rows // heads), max_rows(call) // heads, call.q.shape[0])
        k_bytes, latent = cache.head_dim * cache.dtype.itemsize, cache.latent is not None
        v_bytes = 0 if latent else cache.v_head_dim * cache.dtype.itemsize
        groups = Groups.of(cache)
        if groups and groups[0].rotary:
            k_bytes, v_bytes = groups[0].scaled, 2 * groups[0].rotary
        sizes, reader = (latent, cache.head_dim, cache.v_head_dim), Reader.of(call, card)
        for q_warps in 1, 2, 4:
            row_bytes = TileLayout(1, k_bytes).size + TileLayout(1, v_bytes).size
            kv_warps, query_tiles = WARPS // q_warps, pl.cdiv(tokens * heads, q_warps * MMA_QUERIES)
            crowded = groups and query_tiles * cache.v_head_dim > _MAX_SUMS_BESIDE_SCALES
            doubles = 2 * MMA_KEYS * kv_warps * row_bytes <= _STAGE_BYTES and not crowded
            keys = 2 * MMA_KEYS if doubles else MMA_KEYS
            stages = max(tuned.stages * _STAGE_BYTES // (keys * kv_warps * row_bytes), 2)
            k, v = TileLayout(keys, k_bytes), TileLayout(keys, v_bytes)
            config = cls(card, tuned, tokens, heads, q_warps, k, v, *sizes, stages, reader, groups, selects)
            # A parked q takes the place of stages, and not that of another block.
            blocks, fewest = (tuned.blocks_per_sm, 2) if config.parks_all else (1, max(stages - 1, 2))
            while config.stages > fewest and config.shared_bytes > card.room_for_each(blocks):
                config = dataclasses.replace(config, stages=config.stages - 1)
            has_registers = query_tiles * MMA_QUERIES * WARPS <= max_rows(call)
            if has_registers and config.shared_bytes <= card.shared_bytes:
                break
        return dataclasses.replace(config, prompts=config._for_prompts(call))

    def _for_prompts(self, call: Call) -> prefill_sm80.Config | None:
        """In the shared memory that decode's blocks have room for, if its tiles are then much larger."""
        longest = call.q.shape[0] if call.meta.tree is None else call.meta.tree.shape[1]
        if call.meta.cu_q_lens is None or call.grouped or self.selects or longest <= MAX_ROWS_WITHOUT_PROMPTS:
            return None
        room = self.card.room_for_each(max(self.resident_blocks // self.card.num_sms, 1))
        config = prefill_sm80.Config.of(call, self.card, room)
        larger = config.block_q >= 2 * self.tokens * self.heads and len(config.passes) == 1
        return config if larger and config.shared_bytes <= room else None

    @property
    def max_queries(self) -> int:
        """Of a sequence that is no prompt."""
        return max(2 * self.tokens, MAX_QUERIES)

    @property
    def kv_warps(self) -> int:
        return WARPS // self.q_warps

    @property
    def block_kv(self) -> int:
        return self.kv_warps * self.k.rows

    @property
    def query_tiles(self) -> int:
        """Of a warp, each the columns of one `mma`."""
        return pl.cdiv(self.tokens * self.heads, self.q_warps * MMA_QUERIES)

    @property
    def tiling(self) -> Tiling:
        """More rows make a larger partial, which one block must read again."""
        least = self.tuned.min_tiles_per_split * pl.cdiv(self.tokens * self.heads, MMA_QUERIES)
        return Tiling(self.tokens, self.heads, self.block_kv, least)

    @property
    def stage_bytes(self) -> int:
        return self.k.size + self.v.size

    @property
    def row_buffer(self) -> RowBuffer:
        """It takes the memory of the pipelines and of q once the keys are done."""
        return RowBuffer(self.kv_warps, self.q_warps * self.query_tiles * MMA_QUERIES, self.channels)

    @property
    def parks_all(self) -> bool:
        return bool(self.groups) and max(self.head_dim, self.channels) > _MAX_SUMS_BESIDE_SCALES

    @property
    def parked_products(self) -> int:
        """Of the products that make up QK, how many have their part of q in shared memory."""
        kept = 0 if self.parks_all else _MAX_Q_IN_REGISTERS
        return pl.cdiv(max(self.head_dim - kept, 0), MMA_KEYS)

    @property
    def rotary_products(self) -> int:
        """Of those, how many at the end take bfloat16 keys from a packed pool."""
        return self.groups[0].rotary // MMA_KEYS if self.groups else 0

    @property
    def rotary_reader(self) -> Reader:
        return RotaryReader(jnp.dtype(jnp.bfloat16), self.reader.q_dtype)

    @property
    def words_offset(self) -> int:
        return self.kv_warps * self.stages * self.stage_bytes

    @property
    def words_bytes(self) -> int:
        """Of a stage's `KeyWords`: K's scales, V's if it has its own, and the positions of selected keys."""
        scales = sum(each.count for each in self.groups[: 1 if self.latent else 2])
        return KeyWords.size(self.k.rows, scales + self.selects)

    @property
    def parking_offset(self) -> int:
        return self.words_offset + self.kv_warps * self.stages * self.words_bytes

    @property
    def shared_bytes(self) -> int:
        own = self.parking_offset + self.parked_products * PARKED_PRODUCT_BYTES
        return max(own, self.row_buffer.size, self.prompts.shared_bytes if self.prompts else 0)

    @property
    def resident_blocks(self) -> int:
        fitting = self.card.blocks_that_fit(self.shared_bytes)
        return self.card.num_sms * min(self.tuned.blocks_per_sm, fitting)


def max_rows(call: Call) -> int:
    widest = max(call.cache.head_dim, call.cache.v_head_dim)
    return WARPS * MMA_QUERIES * (2 if widest <= _MAX_TWO_QUERY_TILES else 1)
