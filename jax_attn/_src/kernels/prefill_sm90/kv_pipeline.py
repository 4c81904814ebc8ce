"""How K and V get from the pool to where the tensor cores read them, in a ring of stages."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.kv_tile import KVTile
from jax_attn._src.kernels.blocks.paged_kv import (
    EachSegment,
    PagedKV,
    PageLookup,
    Segment,
    TmaSegments,
    WarpGather,
)
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private.primitives import wait_for_phase
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.ptx import THREADS, SmemAddress
from jax_attn._src.kernels.ops.refs import Barrier, Index, Predicate, SmemRef
from jax_attn._src.kernels.ops.tiles import transpose_bytes
from jax_attn._src.scheduler.tiles import KVTiles

_WARPS = THREADS // ptx.LANES
_LANDING_STAGES = 2


class Route(enum.Enum):
    """Of K and V to where the tensor cores read them."""

    TMA = enum.auto()
    GATHER = enum.auto()  # with `cp.async`: see `KVTile`
    LANDING = enum.auto()  # in the interpreter, which has no gather: by TMA to a buffer, and on from there
    TRANSPOSED = enum.auto()  # by way of such a buffer too, because an FP8 product takes V key by key

    @staticmethod
    def of(call: Call, card: Target) -> Route:
        cache = call.cache
        as_it_lies = cache.dtype == call.q.dtype and cache.page_size % 8 == 0 and call.meta.topk is None
        if cache.latent:  # The TMA cuts the pool's whole width into V's lines.
            as_it_lies &= cache.head_dim % math.gcd(cache.latent, 128 // cache.dtype.itemsize) == 0
        if as_it_lies and all(width == _padded(width) for width in (cache.head_dim, cache.v_head_dim)):
            return Route.TMA
        return Route.LANDING if card.interpret else Route.GATHER


def _padded(width: int) -> int:
    """To lines of at least 64 bytes, but for the one common size that would grow by much."""
    return width if width == 80 else pl.cdiv(width, 32) * 32


def declare_tiles(
    stages: int, block_kv: int, width: int, dtype: DTypeLike, columns: int | None = None
) -> wg.Swizzled:
    """Mosaic GPU issues `wgmma`s in groups as deep as the swizzle is wide, and V's depth is its keys."""
    columns = columns or _padded(width)
    return wg.Swizzled.declare(
        (stages, block_kv, columns), dtype, wg.line_elements(math.gcd(block_kv, columns), dtype), width
    )


@dataclasses.dataclass(frozen=True)
class Seen:
    """The keys, or a tile's rows, from `first` to before `end`, but for any in a gap."""

    first: Index
    end: Index
    has_gaps: Predicate | None = None
    in_a_gap: Callable[[Index], Predicate] | None = None

    def within(self, tile_key: Index) -> Seen:
        test = self.in_a_gap
        shifted = test and (lambda row: test(tile_key + row))
        return Seen(self.first - tile_key, self.end - tile_key, self.has_gaps, shifted)

    def hides_any(self, rows: int) -> Predicate:
        outside = (self.first > 0) | (self.end < rows)
        return outside if self.has_gaps is None else outside | self.has_gaps

    def hides(self, row: Index) -> Predicate:
        outside = (row < self.first) | (row >= self.end)
        return outside | self.in_a_gap(row) if self.in_a_gap else outside


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVScratch:
    tiles: wg.Swizzled  # [stages, block_kv, columns], or their transposes
    full: Barrier  # one a stage, and a spare one
    empty: Barrier  # one a stage, with one arrival for each consumer
    landing: tuple[Any, Barrier] | None
    route: Route = dataclasses.field(metadata={"static": True})

    @classmethod
    def declare(cls, cache: Cache, tiles: wg.Swizzled, route: Route, consumers: int) -> KVScratch:
        (stages, block_kv, columns), rows = tiles.ref.shape, TmaSegments.rows(cache, tiles.ref.shape[1])
        copies, shape = block_kv // rows, (_LANDING_STAGES, block_kv, columns)
        buffer: SmemRef | wg.Swizzled | None = None
        if route == Route.LANDING:
            buffer = wg.buffer(shape, cache.dtype)
        if route == Route.TRANSPOSED:
            buffer = wg.Swizzled.declare(shape, cache.dtype, tiles.line)
            tiles = wg.Swizzled.declare(
                (stages, columns, block_kv), cache.dtype, wg.line_elements(block_kv, cache.dtype)
            )
        return cls(
            tiles,
            wg.barrier(arrivals=copies if route == Route.TMA else 1, count=stages + 1),
            wg.barrier(arrivals=consumers, count=stages),
            None if buffer is None else (buffer, wg.barrier(arrivals=copies, count=_LANDING_STAGES)),
            route,
        )


@dataclasses.dataclass(frozen=True)
class KVPipeline:
    """Of K or V. A step counts the tiles that a block has loaded, and step s lies in stage s mod stages."""

    card: Target
    pool: Pool
    reader: Reader
    scratch: KVScratch
    part: slice | None = None  # the columns that this consumer multiplies, if not all

    @property
    def stages(self) -> int:
        return self.scratch.tiles.ref.shape[0]

    @property
    def block_kv(self) -> int:
        return self.scratch.tiles.ref.shape[2 if self.is_transposed else 1]

    @property
    def width(self) -> int:
        """Of what `tile` gives."""
        return (
            self.part.stop - self.part.start
            if self.part
            else self.scratch.tiles.ref.shape[1 if self.is_transposed else 2]
        )

    @property
    def is_transposed(self) -> bool:
        return self.scratch.route == Route.TRANSPOSED

    def columns(self, first: int, end: int) -> KVPipeline:
        return dataclasses.replace(self, part=slice(first, end))

    def tile(self, step: Index) -> SmemRef:
        """[block_kv, columns]"""
        stage = rem(step, self.stages) if self.stages > 1 else step >> 31  # as in `wg.unhoisted`
        tile = self.scratch.tiles.ref.at[stage]
        return tile.at[:, self.part] if self.part else tile.transpose((1, 0)) if self.is_transposed else tile

    # The consumers' side.

    def wait(self, step: Index) -> None:
        if self.card.interpret:
            plgpu.barrier_wait(self._full(step))
        else:
            wait_for_phase(self.scratch.full, rem(step, self.stages), div(step, self.stages))

    def wait_after(self, step: Index) -> None:
        """For the next step. With two stages its phase follows from the one that V's wait has worked out."""
        if self.card.interpret or self.stages != 2:
            self.wait(step + 1)
        else:
            wait_for_phase(self.scratch.full, rem(step + 1, 2), ~((step - 1) >> 1))

    def release(self, step: Index) -> None:
        """Once nothing reads this step's tile any more."""
        plgpu.barrier_arrive(self._empty(step))

    def skip(self, step: Index) -> None:
        """Frees the stage for a consumer that has no use for this step's tile."""
        self.wait(step)
        self.release(step)

    # The producer's side.

    def produce(self, step: Index, keys: TmaSegments, tile: Index, tiles: KVTiles, seen: Seen | None) -> None:
        """With `seen`, the consumers find zeros in all other rows: 0 * NaN is NaN."""
        rows = seen and seen.within(tile * self.block_kv)
        if self.scratch.landing is not None:
            self._by_way_of_landing(step, keys, tile, tiles, rows)
            return
        segments = keys.of(tile)
        self._acquire(step)
        if rows is None:
            self._copy(segments, self.tile(step), self._full(step))
            return
        # A tile to be cleared lands on the spare barrier, which the consumers do not watch.
        partly_seen = rows.hides_any(self.block_kv)
        barrier = self.scratch.full.at[jnp.where(partly_seen, jnp.int32(self.stages), rem(step, self.stages))]
        self._copy(segments, self.tile(step), barrier)

        @pl.when(partly_seen)
        def _() -> None:
            plgpu.barrier_wait(barrier)
            if self.card.interpret:
                self._move_interpreted(self.tile(step), step, rows)
            else:
                self._clear(self.scratch.tiles, rem(step, self.stages), rows)
            wg.fence()
            for _ in range(keys.count):
                plgpu.barrier_arrive(self._full(step))

    def gather(self, keys: PagedKV, seen: Seen) -> WarpGather:
        """Made anew for each use, or its addresses would be kept in registers that the producer lacks."""
        thread, rows = _own_thread(), self.block_kv // _WARPS
        first_row, lane = div(thread, ptx.LANES) * rows, rem(thread, ptx.LANES)
        return WarpGather(**vars(keys), first_row=first_row, rows=rows, lane=lane, in_a_gap=seen.in_a_gap)

    def start_gather(self, step: Index, gather: WarpGather, lookup: PageLookup) -> None:
        """The caller commits the copies."""
        self._acquire(step)
        self._gathered(step, gather).start(lookup)

    def hand_over(
        self, step: Index, gather: WarpGather, *, in_flight: int, spoils: Predicate | None = None
    ) -> None:
        """A gathered tile. `in_flight` later groups of copies may go on. A lane's key may be made NaN."""
        tile = self._gathered(step, gather)
        ptx.wait_for_copies(in_flight=in_flight)
        tile.widen()
        if spoils is not None:
            ptx.sync_warp()
            first = tile.address + tile.layout.offset(gather.first_row + gather.lane, jnp.int32(0))
            pl.when(spoils & (gather.lane < gather.rows))(lambda: ptx.store(first, [jnp.int32(-1)]))
        wg.fence()  # `wgmma` reads through another proxy, and the arrival is for all four warps.
        plgpu.barrier_arrive(self._full(step))

    def drain(self, steps: Index) -> None:
        """Waits for the last releases: every arrival must be waited for before the kernel ends."""
        pl.loop(jnp.maximum(steps - self.stages, 0), steps)(
            lambda step: plgpu.barrier_wait(self._empty(step))
        )

    def _copy(self, segments: EachSegment, tile: SmemRef, barrier: Barrier) -> None:
        def copy(segment: Segment) -> None:
            plgpu.copy_gmem_to_smem(segment.ref(self.pool), tile.at[segment.rows], barrier)

        segments(copy)

    def _gathered(self, step: Index, gather: WarpGather) -> KVTile:
        tiles = self.scratch.tiles
        return KVTile(gather, self.pool, self.reader, tiles.layout, _address(tiles, rem(step, self.stages)))

    def _by_way_of_landing(
        self, step: Index, keys: TmaSegments, tile: Index, tiles: KVTiles, rows: Seen | None
    ) -> None:
        assert self.scratch.landing is not None
        landing, landed = self.scratch.landing
        buffer = landing.ref if self.is_transposed else landing

        # The next tile lands while this one is moved. A split's first has had no such start.
        @pl.loop((tile > tiles.start).astype(jnp.int32), jnp.minimum(tiles.stop - tile, _LANDING_STAGES))
        def _(ahead: Index) -> None:
            stage = rem(step + ahead, _LANDING_STAGES)
            self._copy(keys.of(tile + ahead), buffer.at[stage], landed.at[stage])

        stage = rem(step, _LANDING_STAGES)
        plgpu.barrier_wait(landed.at[stage])
        self._acquire(step)
        if self.is_transposed:
            assert rows is not None

            @pl.when(rows.hides_any(self.block_kv))
            def _() -> None:
                self._clear(landing, stage, rows)
                wg.fence()

            own = self.scratch.tiles
            transpose_bytes(
                (landing.layout, _address(landing, stage)),
                (own.layout, _address(own, rem(step, self.stages))),
                _own_thread(),
            )
        else:
            self._move_interpreted(landing.at[stage], step, rows)
        wg.fence()
        plgpu.barrier_arrive(self._full(step))

    def _clear(self, tiles: wg.Swizzled, stage: Index, rows: Seen) -> None:
        layout, thread, tile = tiles.layout, _own_thread(), _address(tiles, stage)
        down, chunk = THREADS // layout.chunks, rem(thread, layout.chunks)

        @pl.loop(0, pl.cdiv(self.block_kv, down))
        def _(turn: Index) -> None:
            row = turn * down + div(thread, layout.chunks)

            @pl.when((row < self.block_kv) & rows.hides(row))
            def _() -> None:
                for line in range(layout.lines):
                    ptx.store(tile + layout.offset(row, chunk), [jnp.int32(0)] * 4, line * layout.line_stride)

    def _move_interpreted(self, source: SmemRef, step: Index, rows: Seen | None) -> None:
        held = source[...].astype(jnp.float32)
        if rows is not None:
            held = jnp.where(rows.hides(lax.broadcasted_iota(jnp.int32, held.shape, 0)), 0, held)
        self.tile(step)[...] = held.astype(self.reader.q_dtype)

    def _acquire(self, step: Index) -> None:
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self._empty(step)))

    def _full(self, step: Index) -> Barrier:
        return self.scratch.full.at[rem(step, self.stages)]

    def _empty(self, step: Index) -> Barrier:
        return self.scratch.empty.at[rem(step, self.stages)]


def _address(tiles: wg.Swizzled, stage: Index) -> SmemAddress:
    return tiles.address() + stage * tiles.layout.size


def _own_thread() -> Index:
    return rem(ptx.unforeseen(ptx.thread()), THREADS)
