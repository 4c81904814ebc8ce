"""The static choices for one call: its tiles, its passes over V, and its shared memory."""

import dataclasses

import numpy as np
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.pool import FP8
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.common.convert import Fp8ToHalf
from jax_attn._src.kernels.common.paged_kv import TileLayout

WARPS = 4
MMA_ROWS = MMA_DEPTH = 16
PARKING_BYTES = 256
# Of a thread's 255 registers, the most for its share of the output, and of one tile's scores.
_OUTPUT_REGISTERS, _SCORE_REGISTERS = 128, 64
_ROOMY_OUTPUT_REGISTERS = 96  # With more, the options that need registers take them from the scores.
_MAX_COLUMNS = _OUTPUT_REGISTERS * 32 // MMA_ROWS
_PASS_ALIGNMENT = 64  # columns
_BLOCKS_PER_SM = 2  # that the registers hold


@dataclasses.dataclass(frozen=True)
class Config:
    """Shared memory holds Q's tile, K's, V's, the staging buffer of an FP8 pool, and the parked work tile."""

    tuned: tuning.MmaPrefill
    block_q: int  # rows. Below 64, some warps only load.
    block_kv: int
    group: int
    head_dim: int
    passes: tuple[slice, ...]  # V's columns, as many at a time as the registers hold
    fp8: Fp8ToHalf | None
    dtype: np.dtype

    @classmethod
    def of(cls, call: Call, arch: Generation) -> "Config":
        """With the table's tiles or the largest that fit. No length has a say, for `batch_invariant`."""
        cache, tuned = call.cache, arch.tuning(call.cache.head_dim).mma_prefill
        passes, row_tile = _passes(cache.pools()[1].width), WARPS * MMA_ROWS
        block_q = min(tuned.block_q, row_tile * (2 if 2 * passes[0].stop <= _MAX_COLUMNS else 1))
        block_kv = min(tuned.block_kv, _SCORE_REGISTERS * 32 * WARPS // block_q)
        if call.meta.tree is not None:  # On an edge, each score needs a register for its entry of the tree.
            block_kv = max(block_kv // 2, MMA_DEPTH)
        if _needs_registers(call) and block_q * passes[0].stop > _ROOMY_OUTPUT_REGISTERS * 32 * WARPS:
            block_kv = min(block_kv, _SCORE_REGISTERS // 2 * 32 * WARPS // block_q)
        fp8 = Fp8ToHalf(cache.dtype, arch.converts_fp8) if cache.dtype in FP8 else None
        config = cls(tuned, block_q, block_kv, call.group, cache.head_dim, passes, fp8, call.q.dtype)
        while config.shared_bytes > arch.target.shared_bytes and config.block_q > MMA_ROWS:
            if config.block_kv > MMA_DEPTH and 2 * config.block_kv >= config.block_q:
                config = dataclasses.replace(config, block_kv=config.block_kv // 2)
            else:
                config = dataclasses.replace(config, block_q=config.block_q // 2)
        return config

    @property
    def warp_rows(self) -> int:
        return max(self.block_q // WARPS, MMA_ROWS)

    @property
    def heads(self) -> int:
        """Of a work tile: a GQA group, or an equal slice of a large one."""
        return pl.cdiv(self.group, pl.cdiv(self.group, self.block_q))

    @property
    def tokens(self) -> int:
        return self.block_q // self.heads

    @property
    def q(self) -> TileLayout:
        return TileLayout(self.block_q, 2 * self.head_dim)

    @property
    def k(self) -> TileLayout:
        return TileLayout(self.block_kv, 2 * self.head_dim)

    @property
    def v(self) -> TileLayout:
        """In the widest pass."""
        return TileLayout(self.block_kv, 2 * self.passes[0].stop)

    @property
    def unit(self) -> float:
        """What a key or a value in shared memory must be multiplied by."""
        return self.fp8.unit if self.fp8 else 1.0

    @property
    def staging_offset(self) -> int:
        return self.q.size + self.k.size + self.v.size

    @property
    def parking_offset(self) -> int:
        staging = TileLayout(self.block_kv, max(self.head_dim, self.passes[0].stop))
        return self.staging_offset + (staging.size if self.fp8 else 0)

    @property
    def shared_bytes(self) -> int:
        return self.parking_offset + PARKING_BYTES

    def resident_blocks(self, arch: Generation) -> int:
        return arch.target.num_sms * min(_BLOCKS_PER_SM, arch.target.blocks_that_fit(self.shared_bytes))


def _needs_registers(call: Call) -> bool:
    """Each of these makes ptxas spill the largest tiles."""
    params = call.params
    traced = any(each is not None for each in (params.scale, params.k_scale, params.slopes))
    unusual_pool = call.cache.dtype in FP8 or call.cache.page_size % 8 != 0
    return traced or unusual_pool or call.softcap is not None or call.meta.has_row_masks


def _passes(columns: int) -> tuple[slice, ...]:
    width = pl.cdiv(columns, pl.cdiv(columns, _MAX_COLUMNS) * _PASS_ALIGNMENT) * _PASS_ALIGNMENT
    return tuple(slice(left, min(left + width, columns)) for left in range(0, columns, width))
