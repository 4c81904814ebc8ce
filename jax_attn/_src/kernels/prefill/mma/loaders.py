"""From global memory to the tiles that the products read. Each warp loads a quarter of the rows."""

import dataclasses
import functools

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Pool
from jax_attn._src.kernels.common import convert, ptx
from jax_attn._src.kernels.common.epilogue import THREADS, PackedRows
from jax_attn._src.kernels.common.paged_kv import CHUNK, LINE, PagedKV, PageLookup, TileLayout
from jax_attn._src.kernels.common.ptx import SmemAddress
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer
from jax_attn._src.kernels.prefill.mma.config import WARPS, Config
from jax_attn._src.kernels.refs import GmemRef, Index


def start_q(config: Config, q_ref: GmemRef, rows: PackedRows, tile: SmemAddress, thread: Index) -> None:
    at_once, chunk = THREADS * CHUNK // LINE, rem(thread, 8)

    @pl.loop(0, config.block_q // at_once)
    def _(turn: Index) -> None:
        row = turn * at_once + div(thread, 8)
        source = Pointer(q_ref).plus(chunk, CHUNK)
        source = source.plus(rows.vector_index(row, q_ref.shape[1]), config.q.row_bytes)
        config.q.copy_row(tile + config.q.offset(row, chunk), source, thread, jnp.bool_(False))

    ptx.commit_copies()


def negate_q(config: Config, tile: SmemAddress, thread: Index) -> None:
    ptx.wait_for_copies(in_flight=0)
    ptx.sync_block()

    @pl.loop(0, config.q.size // (THREADS * CHUNK))
    def _(turn: Index) -> None:
        convert.negate_chunk(tile + (turn * THREADS + thread) * CHUNK)


@dataclasses.dataclass(frozen=True)
class KVBuffer:
    """K's tile or V's. One of each is enough: either loads while the other is multiplied."""

    config: Config
    pool: Pool
    address: SmemAddress
    staging: SmemAddress  # FP8 lands here. K and V take turns, with a barrier between them.
    paged_kv: PagedKV

    @property
    def layout(self) -> TileLayout:
        return TileLayout(self.config.block_kv, 2 * self.pool.width)

    def start(self, lookup: PageLookup) -> None:
        """The other buffer's `wait` must lie between this and the last read of the tile."""
        layout, target = (self._staged, self.staging) if self.config.fp8 else (self.layout, self.address)
        self.paged_kv.copy(lookup, (self.pool, layout, target))
        ptx.commit_copies()

    def wait(self) -> None:
        """Also a barrier of the block."""
        ptx.wait_for_copies(in_flight=0)
        if self.config.fp8:
            ptx.sync_warp()
            self._convert()
        ptx.sync_block()

    @property
    def _staged(self) -> TileLayout:
        return TileLayout(self.config.block_kv, self.pool.width)

    def _convert(self) -> None:
        """The rows that this warp copied. At the products, each warp would convert them all."""
        rows, lane = self.config.block_kv // WARPS, self.paged_kv.lane
        down, chunks = min(rows, 8), pl.cdiv(self.pool.width, CHUNK)
        across = ptx.LANES // down
        for top in range(0, rows, down):
            for left in range(0, chunks, across):
                row, chunk = self.paged_kv.first_row + top + rem(lane, down), left + div(lane, down)
                whole = left + across <= chunks
                pl.when(whole or chunk < chunks)(functools.partial(self._convert_chunk, row, chunk))

    def _convert_chunk(self, row: Index, chunk: Index) -> None:
        assert self.config.fp8
        words = ptx.load(self.staging + _offset(self._staged, row, chunk), 4, jnp.int32)
        pairs = [pair for word in words for pair in self.config.fp8(word)]
        if self.config.dtype == jnp.bfloat16:
            pairs = list(map(convert.short_half_to_bfloat16, pairs))
        for half in 0, 1:
            target = self.address + _offset(self.layout, row, 2 * chunk + half)
            ptx.store(target, pairs[4 * half : 4 * half + 4])


def _offset(layout: TileLayout, row: Index, chunk: Index) -> Index:
    """Of a chunk in any line."""
    return layout.offset(row, rem(chunk, 8)) + div(chunk, 8) * (8 * LINE)
