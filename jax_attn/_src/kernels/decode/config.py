"""The static choices for one decode call: how its four warps share a work tile, and its shared memory."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.pool import FP8
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.common.convert import Fp8ToHalf
from jax_attn._src.kernels.common.epilogue import RowBuffer
from jax_attn._src.kernels.common.paged_kv import TileLayout

WARPS = 4
MMA_KEYS, MMA_QUERIES = 16, 8
PARKED_PRODUCT_BYTES = 8 * 32 * WARPS  # two registers a thread
_STAGE_BYTES = 32 * 1024  # of K and V, for the whole block: what the table's `stages` count
_MAX_TWO_QUERY_TILES = 192  # channels. Past them, a warp has registers for one.
_MAX_Q_IN_REGISTERS = 448  # channels. The rest waits in shared memory.

# With `cu_q_lens`, shapes bound only the mean number of queries a sequence. A prompt that hides behind such a
# mean has its keys read again for every few queries. Steps that hold prompts seldom have so few rows.
# A step with no more rows than sequences is decode at any size.
_MAX_MEAN_QUERIES = 8
_MAX_TOTAL_QUERIES = 512


def fits(call: Call) -> bool:
    """Whether the shapes are those of decode, plain or speculative."""
    total_q, batch = call.q.shape[0], call.meta.batch
    tokens = pl.cdiv(total_q, batch)
    if call.grouped:
        return tokens <= _MAX_MEAN_QUERIES
    few = (
        tokens <= _MAX_MEAN_QUERIES
        and total_q <= max(_MAX_TOTAL_QUERIES, batch)
        and tokens * call.group <= _max_rows(call)
    )
    return call.meta.cu_q_lens is None or few


@dataclasses.dataclass(frozen=True)
class Config:
    """The warps form `kv_warps` pipelines, which divide the keys. The `q_warps` of each divide the rows."""

    tuned: tuning.Decode
    tokens: int  # of a work tile
    heads: int
    slices: int  # of a GQA group
    q_warps: int
    k: TileLayout  # of a pipeline's stage
    v: TileLayout
    latent: bool  # V is read from K's tile.
    head_dim: int
    channels: int  # of V
    stages: int
    fp8: Fp8ToHalf | None
    operand_dtype: np.dtype

    @classmethod
    def of(cls, call: Call, arch: Generation) -> "Config":
        """With as many pipelines as the rows and the card's shared memory leave room for."""
        cache, tuned = call.cache, arch.tuning(call.cache.head_dim).decode
        slices = pl.cdiv(call.group, _max_rows(call))
        heads, tokens = pl.cdiv(call.group, slices), pl.cdiv(call.q.shape[0], call.meta.batch)
        if call.meta.cu_q_lens is not None:  # The columns of one product are there in any case.
            rows = _max_rows(call) if call.grouped else MMA_QUERIES
            tokens = min(max(tokens, rows // heads), _max_rows(call) // heads, call.q.shape[0])
        k_bytes, latent = cache.head_dim * cache.dtype.itemsize, cache.latent is not None
        v_bytes = 0 if latent else cache.v_head_dim * cache.dtype.itemsize
        fp8 = Fp8ToHalf(cache.dtype, arch.converts_fp8) if cache.dtype in FP8 else None
        dtype = np.dtype(jnp.float16) if fp8 else call.q.dtype
        for q_warps in 1, 2, 4:
            row_bytes = TileLayout(1, k_bytes).size + TileLayout(1, v_bytes).size
            kv_warps = WARPS // q_warps
            keys = 2 * MMA_KEYS if 2 * MMA_KEYS * kv_warps * row_bytes <= _STAGE_BYTES else MMA_KEYS
            stages = max(tuned.stages * _STAGE_BYTES // (keys * kv_warps * row_bytes), 2)
            layouts = TileLayout(keys, k_bytes), TileLayout(keys, v_bytes)
            config = cls(
                tuned,
                tokens,
                heads,
                slices,
                q_warps,
                *layouts,
                latent,
                cache.head_dim,
                cache.v_head_dim,
                stages,
                fp8,
                dtype,
            )
            if config.stages > 2 and config.shared_bytes > arch.target.shared_bytes:
                config = dataclasses.replace(config, stages=config.stages - 1)
            has_registers = config.query_tiles * MMA_QUERIES * WARPS <= _max_rows(call)
            if has_registers and config.shared_bytes <= arch.target.shared_bytes:
                break
        return config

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
    def min_tiles_per_split(self) -> int:
        """More rows make a larger partial, which one block must read again."""
        return self.tuned.min_tiles_per_split * pl.cdiv(self.tokens * self.heads, MMA_QUERIES)

    @property
    def stage_bytes(self) -> int:
        return self.k.size + self.v.size

    @property
    def row_buffer(self) -> RowBuffer:
        """It takes the pipelines' memory once they are drained."""
        return RowBuffer(self.kv_warps, self.q_warps * self.query_tiles * MMA_QUERIES, self.channels)

    @property
    def parked_products(self) -> int:
        """Of the products that make up QK, how many have their part of q in shared memory."""
        return pl.cdiv(max(self.head_dim - _MAX_Q_IN_REGISTERS, 0), MMA_KEYS)

    @property
    def parking_offset(self) -> int:
        return max(self.kv_warps * self.stages * self.stage_bytes, self.row_buffer.size)

    @property
    def shared_bytes(self) -> int:
        return self.parking_offset + self.parked_products * PARKED_PRODUCT_BYTES

    def resident_blocks(self, arch: Generation) -> int:
        fitting = arch.target.blocks_that_fit(self.shared_bytes)
        return arch.target.num_sms * min(self.tuned.blocks_per_sm, fitting)


def _max_rows(call: Call) -> int:
    widest = max(call.cache.head_dim, call.cache.v_head_dim)
    return WARPS * MMA_QUERIES * (2 if widest <= _MAX_TWO_QUERY_TILES else 1)
