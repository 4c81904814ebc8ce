"""Prefill on any card: a block of four warps takes one tile of queries on one KV head, for its GQA group.

The warps divide the rows, and all of them load and compute. One launch schedules, attends and combines.
The products are `mma`, or on Hopper `wgmma`.
Decode's launch runs this body too, for a prompt among its rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.core.softmax import Scale
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.epilogue import Output, store_row
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.kv_tile import KVTile
from jax_attn._src.kernels.blocks.mask import gaps
from jax_attn._src.kernels.blocks.paged_kv import PageLookup, WarpGather
from jax_attn._src.kernels.blocks.scores import RowScores, negates
from jax_attn._src.kernels.blocks.segments import Piece, Segments
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.blocks.split_kv import Combine, Partials, SplitInfo
from jax_attn._src.kernels.blocks.tile_loop import fold_tiles
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops import tiles as tile_ops
from jax_attn._src.kernels.ops.parked import PARKING_BYTES, Parked
from jax_attn._src.kernels.ops.ptx import THREADS, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate, SmemRef
from jax_attn._src.kernels.ops.tiles import CHUNK, LINE, TileLayout
from jax_attn._src.kernels.schedule.longest_first import LongestFirst
from jax_attn._src.kernels.schedule.work import Tiling, WorkTile
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile

WARPS = 4
MMA_ROWS = MMA_DEPTH = 16
# Of a thread's 255 registers, the most for its share of the output, and of one tile's scores.
_OUTPUT_REGISTERS, _SCORE_REGISTERS = 128, 64
_ROOMY_OUTPUT_REGISTERS = 96  # With more, the options that need registers take them from the scores.
_MAX_COLUMNS = _OUTPUT_REGISTERS * 32 // MMA_ROWS
_PASS_ALIGNMENT = 64  # columns
_BLOCKS_PER_SM = 2  # that the registers hold
_KEY_LANES = (1, 2)  # the bits of a lane's number that are t's


def refusal(call: Call, card: Target) -> str | None:
    return kv_tile.refusal(call) if call.meta.topk is None else "a call without topk_indices"


def fuses_append(call: Call, card: Target) -> bool:
    return False


def tuning_space(card: Target, head_dim: int) -> list[Mapping[str, int]]:
    """`Config` shrinks a tile that the registers or shared memory cannot hold."""
    tuned = card.tuning(head_dim).mma_prefill
    keys, tiles = tuned.block_kv, tuned.min_tiles_per_split
    sizes = [size for size in (keys, keys // 2, 2 * keys) if MMA_DEPTH <= size <= 128]
    return [
        *({"block_q": rows, "block_kv": size} for size in sizes for rows in (64, 128)),
        *({"min_tiles_per_split": count} for count in sorted({tiles, max(tiles // 2, 1), 2 * tiles})),
    ]


def run(call: Call, config: Config) -> tuple[Array, Array | None, Cache]:
    body = Body.of(call, config, call.meta.batch)

    def kernel(
        block: Index,
        call: Call,
        out: GmemRef,
        lse: GmemRef | None,
        partials: Partials | Segments | None,
        smem: SmemRef,
    ) -> None:
        sequences = Sequences.checked(call.meta, call.q.shape[0], rem(ptx.thread(), ptx.LANES))
        body.run(call, sequences, block, (out, lse, partials), ptx.shared_address(smem), ptx.thread())

    out, lse, partials = config.card.launch(
        kernel,
        name="paged_prefill",
        blocks=body.scheduler.blocks,
        out_type=(*Output.declare(call), body.partials),
        scratch=ptx.raw_buffer(config.shared_bytes),
    )(call)
    if isinstance(partials, Segments):
        out, lse = partials.combined(call, config.card, out, lse, kv_tile.unit(call, config.reader))
    return out, lse, call.cache


@dataclasses.dataclass(frozen=True)
class Body:
    config: Config
    scheduler: LongestFirst
    partials: Partials | Segments | None  # their declaration

    @classmethod
    def of(cls, call: Call, config: Config, sequences: int) -> Body:
        """For at most so many sequences that have queries."""
        tiling = config.tiling
        if call.batch_invariant:
            segments = Segments.declare(call, tiling.tokens, tiling.block_kv)
            tiling = dataclasses.replace(tiling, min_tiles_per_split=segments.tiles)
            scheduler = LongestFirst.plan(segments.scheduled(call), tiling, config.resident_blocks, sequences)
            return cls(config, scheduler, segments)
        scheduler = LongestFirst.plan(call, tiling, config.resident_blocks, sequences)
        return cls(config, scheduler, scheduler.declare_partials(call))

    def run(
        self,
        call: Call,
        sequences: Sequences,
        block: Index,
        outputs: tuple[GmemRef, GmemRef | None, Partials | Segments | None],
        smem: SmemAddress,
        index: Index,
    ) -> Index:
        """Attends the work tile with this number, if there is one. Returns how many there are."""
        thread = _Thread(call, self.config, *outputs, smem, index)
        return self.scheduler.for_own(call, sequences, block, thread.lane, thread.attend)


@dataclasses.dataclass(frozen=True)
class Config:
    """Shared memory holds Q's tile, K's, V's, and the parked work tile."""

    card: Target
    tuned: tuning.MmaPrefill
    block_q: int  # rows. Below 64, some warps only load.
    block_kv: int
    group: int
    head_dim: int
    passes: tuple[slice, ...]  # V's columns, as many at a time as the registers hold
    reader: Reader

    @classmethod
    def of(cls, call: Call, card: Target, room: int | None = None) -> Config:
        """With the table's tiles or the largest that fit. No length has a say, for `batch_invariant`."""
        cache, tuned = call.cache, card.tuning(call.cache.head_dim).mma_prefill
        passes, row_tile, reader = _passes(cache.v_head_dim), WARPS * MMA_ROWS, Reader.of(call, card)
        block_q = min(tuned.block_q, row_tile * (2 if 2 * passes[0].stop <= _MAX_COLUMNS else 1))
        block_kv = min(tuned.block_kv, _SCORE_REGISTERS * 32 * WARPS // block_q)
        if call.meta.tree is not None:  # On an edge, each score needs a register for its entry of the tree.
            block_kv = max(block_kv // 2, MMA_DEPTH)
            if call.params.slopes is not None:  # ALiBi needs that entry on every tile.
                block_q = row_tile
        if _needs_registers(call, reader) and block_q * passes[0].stop > _ROOMY_OUTPUT_REGISTERS * 32 * WARPS:
            block_kv = min(block_kv, _SCORE_REGISTERS // 2 * 32 * WARPS // block_q)
        config = cls(card, tuned, block_q, block_kv, call.group, cache.head_dim, passes, reader)
        while config.shared_bytes > (room or card.shared_bytes) and config.block_q > MMA_ROWS:
            if config.block_kv > MMA_DEPTH and 2 * config.block_kv >= config.block_q:
                config = dataclasses.replace(config, block_kv=config.block_kv // 2)
            else:
                config = dataclasses.replace(config, block_q=config.block_q // 2)
        return config

    @property
    def on_wgmma(self) -> bool:
        return self.card.has_wgmma and self.block_q >= WARPS * MMA_ROWS

    @property
    def warp_rows(self) -> int:
        return max(self.block_q // WARPS, MMA_ROWS)

    @property
    def tiling(self) -> Tiling:
        return Tiling.of(self.block_q, self.group, self.block_kv, self.tuned.min_tiles_per_split)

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
    def parking_offset(self) -> int:
        return self.q.size + self.k.size + self.v.size

    @property
    def shared_bytes(self) -> int:
        return self.parking_offset + PARKING_BYTES

    @property
    def resident_blocks(self) -> int:
        return self.card.num_sms * min(_BLOCKS_PER_SM, self.card.blocks_that_fit(self.shared_bytes))


def _needs_registers(call: Call, reader: Reader) -> bool:
    """Each of these makes ptxas spill the largest tiles."""
    params = call.params
    traced = any(each is not None for each in (params.scale, params.k_scale, params.slopes))
    unusual_pool = reader.converts or call.cache.page_size % 8 != 0
    if call.batch_invariant:  # Its tiles must be the same with any of them.
        return True
    return traced or unusual_pool or call.softcap is not None or call.meta.has_row_masks


def _passes(columns: int) -> tuple[slice, ...]:
    width = pl.cdiv(columns, pl.cdiv(columns, _MAX_COLUMNS) * _PASS_ALIGNMENT) * _PASS_ALIGNMENT
    return tuple(slice(left, min(left + width, columns)) for left in range(0, columns, width))


type Work = WorkTile[Any]  # with a `SplitInfo`, or under `batch_invariant` a `Piece`


class _Keys(NamedTuple):
    """What the loader needs to know of a work tile."""

    table_start: Index
    head: Index
    first_key: Index
    end_key: Index
    zero: Index  # Once it is parked, the compiler does not know that.
    layer: tuple[Index] | None
    queries: QueryTile | None  # if each has a mask of its own


@dataclasses.dataclass(frozen=True)
class _Thread:
    call: Call
    config: Config
    out_ref: GmemRef
    lse_ref: GmemRef | None
    partials: Partials | Segments | None
    smem: SmemAddress
    index: Index

    def attend(self, work: WorkTile[SplitInfo]) -> None:
        if not isinstance(self.partials, Segments):
            self._attend(work)
            return
        # All of a sequence's query tiles get its splits. The first split alone takes one that has no keys.
        is_split = (work.split.count > 1) & ((work.split.index > 0) | (work.tiles.count > 0))
        own = work.in_segments(self.partials, self.call.mask, self.config.block_kv, is_split)
        pl.when(own.split.exists)(lambda: self._attend(own))

    def _attend(self, work: Work) -> None:
        work.rows.start_copies(self.call.q, self.config.q, self.smem, self.index, THREADS)
        lookup = self._start_k(work)
        if combine := self._combine(work):
            combine.prepare()  # This and the next two steps pass while the copies are on their way.
        work = self._from_the_start(work.checked(self.call, self.config.block_kv, self.index, WARPS))
        keys, parked = self._park(work.only(jnp.int32(-1)) if self.call.hides_within_a_sequence else work)
        pl.when(negates(self.call, work.rows.kv_head))(lambda: negate_q(self.config, self.smem, self.index))
        for columns in self.config.passes:
            if columns.start:
                lookup = self._start_again(self._from_the_start(parked.load()), jnp.int32(-1))
            one_pass = functools.partial(self._pass, columns, keys, parked)
            if self.call.hides_within_a_sequence or self.call.batch_invariant:
                lax.while_loop(lambda state: state[0], one_pass, (jnp.bool_(True), lookup))
            else:
                one_pass((jnp.bool_(True), lookup))
        thread, work = self._anew(keys.load()), parked.load()
        if combine := thread._combine(work):
            thread._output(work).combine_if_last(combine)

    def _pass(
        self, columns: slice, keys: Parked[_Keys], parked: Parked[Work], state: tuple[Predicate, PageLookup]
    ) -> tuple[Predicate, PageLookup]:
        """Over the keys, for some of V's columns. Returns whether a token's or a segment's pass follows."""
        states = self._mainloop(columns, keys, parked).run(state[1])  # QK, mask, softmax and PV
        thread, work, nowhere = self._anew(keys.load()), parked.load(), PageLookup.none()
        states = [state.spoiled(work.queries.invalid != 0) for state in states]
        token = work.next_token(self.call, states) if self.call.hides_within_a_sequence else None
        if isinstance(self.partials, Segments):
            return thread._end_segment(self.partials, work, columns, states, token)
        for row, own in zip(thread.rows, states, strict=True):
            store_row(thread._output(work), thread._combine(work), row, columns.start, own)
        if token is None:
            return jnp.bool_(False), nowhere
        return token >= 0, lax.cond(
            token >= 0, lambda: thread._start_again(parked.load(), token), lambda: nowhere
        )

    def _end_segment(
        self,
        segments: Segments,
        work: WorkTile[Piece],
        columns: slice,
        states: ByRow[RowState],
        token: Index | None,
    ) -> tuple[Predicate, PageLookup]:
        """A spoiled segment is not added to the sum until it has been done token by token."""
        token, tiles = jnp.int32(-1) if token is None else token, work.tiles

        @pl.when(work.rows.only is None or (work.rows.only >= 0) | (token < 0))
        def _() -> None:
            for row, own in zip(self.rows, states, strict=True):
                segments.send(self._output(work), row, columns.start, own, tiles, work.split)

        following = work.segment(segments, jnp.where(token >= 0, tiles.start, tiles.stop))
        goes_on = (token >= 0) | (tiles.stop < work.split.stop)
        return goes_on, lax.cond(goes_on, lambda: self._start_again(following, token), PageLookup.none)

    def _from_the_start(self, work: Work) -> Work:
        return work.segment(self.partials, work.split.start) if isinstance(self.partials, Segments) else work

    def _start_again(self, work: Work, token: Index) -> PageLookup:
        ptx.sync_block()
        if self.call.hides_within_a_sequence:
            self._park(work := work.only(token))
        elif self.call.batch_invariant:
            self._park(work)
        return self._start_k(work)

    @property
    def lane(self) -> Index:
        return rem(self.index, ptx.LANES)

    @property
    def warp(self) -> Index:
        return div(self.index, ptx.LANES)

    @property
    def _unit(self) -> float:
        return kv_tile.unit(self.call, self.config.reader)

    @property
    def rows(self) -> ByRow[Index]:
        warp_rows = self.config.warp_rows
        own, apart = (MMA_ROWS, WARPS * MMA_ROWS) if self.config.on_wgmma else (warp_rows, MMA_ROWS)
        first = self.warp * own + div(self.lane, 4)
        return [first + (tile * apart + row) for tile in range(warp_rows // MMA_ROWS) for row in (0, 8)]

    def _keys(self, work: Work) -> _Keys:
        first, end = work.key_range(self.call, self.config.block_kv)
        return _Keys(
            work.queries.table_start,
            work.rows.kv_head,
            first,
            end,
            jnp.int32(0),
            None if self.call.cache.layer is None else (self.call.cache.layer[0],),
            work.readers(self.call) if self.call.meta.has_row_masks else None,
        )

    def _operands(self, keys: _Keys, columns: slice) -> Operands:
        call, config, rows = self.call, self.config, self.config.block_kv // WARPS
        in_a_gap = None if keys.queries is None else gaps(call.meta, call.mask, keys.queries)
        cache = dataclasses.replace(call.cache, layer=keys.layer)
        paged_kv = WarpGather(call.meta, cache, *keys[:4], self.warp * rows, rows, self.lane, in_a_gap)

        def tile(pool: Pool, address: SmemAddress) -> KVBuffer:
            layout = TileLayout(config.block_kv, 2 * pool.width)
            return KVBuffer(paged_kv, pool, config.reader, layout, address, config.on_wgmma)

        k_pool, v_pool = cache.pools()
        k = tile(k_pool, self.smem + config.q.size)
        v = tile(dataclasses.replace(v_pool, columns=columns), k.address + config.k.size)
        q = self.smem + rem(self.warp * config.warp_rows, config.block_q) * (config.q.lines * LINE)
        return Operands(self.smem if config.on_wgmma else q, k, v, self.lane)

    def _start_k(self, work: Work) -> PageLookup:
        k = self._operands(self._keys(work), self.config.passes[0]).k
        lookup = k.gather.look_up(work.tiles.start * self.config.block_kv)
        k.start(lookup)
        return lookup

    def _park(self, work: Work) -> tuple[Parked[_Keys], Parked[Work]]:
        area = self.smem + self.config.parking_offset
        keys = Parked.store(self._keys(work), area, self.index)
        parked = Parked.store(work, area, self.index, keys.end)
        ptx.sync_block()
        return keys, parked

    def _anew(self, keys: _Keys) -> _Thread:
        """What follows from its index is worked out here, and not ahead of the mainloop."""
        return dataclasses.replace(self, index=self.index + keys.zero)

    def _mainloop(self, columns: slice, keys: Parked[_Keys], parked: Parked[Work]) -> Mainloop:
        def scores() -> ByRow[RowScores]:
            thread, rows = self._anew(keys.load()), parked.load().rows
            return [RowScores.of(self.call, rows, row, self._unit) for row in thread.rows]

        def operands() -> Operands:
            own = keys.load()
            return self._anew(own)._operands(own, columns)

        return Mainloop(
            self.config, columns.stop - columns.start, scores(), operands, scores, lambda: parked.load().tiles
        )

    def _output(self, work: Work) -> Output:
        return Output(self.call.params, self.out_ref, self.lse_ref, work.rows, self.index, self._unit)

    def _combine(self, work: Work) -> Combine | None:
        return Combine(self.partials, work.split, self.index) if isinstance(self.partials, Partials) else None


type ByRow[T] = list[T]  # two for every 16 rows of the warp
type Matrix = ByRow[list[Real]]
type _Carry = tuple[Index, PageLookup, ByRow[RowState]]


@dataclasses.dataclass(frozen=True)
class Operands:
    """Where one thread finds them."""

    q: SmemAddress  # of this warp's rows, or for `wgmma` of all
    k: KVBuffer
    v: KVBuffer
    lane: Index


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """FlashAttention-2's. Lane 4g + t has rows g and g + 8 of every 16, and keys 2t and 2t + 1 of every 8."""

    config: Config
    channels: int  # of V
    scores: ByRow[RowScores]
    # These are fetched anew for each use, from `Parked`.
    operands: Callable[[], Operands]
    masks: Callable[[], ByRow[RowScores]]
    tiles: Callable[[], KVTiles]

    def run(self, lookup: PageLookup) -> ByRow[RowState]:
        """Once the copies of Q and of K's first tile have started."""

        def attend(carry: _Carry, *, on_edge: bool) -> _Carry:
            (tile, lookup, states), own = carry, self.operands()
            own.k.wait()
            own.v.start(lookup)
            lookup = own.k.gather.look_up((tile + 1) * self.config.block_kv)
            qk, own = self._qk(own), self.operands()
            own.v.wait()
            own.k.start(lookup)  # Past the last tile, it reads nothing.
            states, weights = self._softmax(states, self._scores(qk, tile, own.lane, on_edge=on_edge))
            return tile + 1, lookup, self._pv(own, weights, states)

        empty = [RowState.empty(self.channels // 4, self.scale.floor) for _ in self.scores]
        _, _, states = fold_tiles(self.tiles, attend, (self.tiles().start, lookup, empty))
        ptx.wait_for_copies(in_flight=0)
        return [state.summed(_KEY_LANES, self.scale, self.config.block_kv // 4) for state in states]

    @property
    def scale(self) -> Scale:
        return self.scores[0].scale

    def _qk(self, own: Operands) -> Matrix:
        config = self.config
        if config.on_wgmma:
            return tile_ops.times_transposed(
                (config.q, own.q), (own.k.layout, own.k.address), config.reader.q_dtype
            )
        rows, k = (
            config.q.reader(own.q, own.lane),
            own.k.layout.reader(own.k.address, own.lane, across_first=True),
        )
        products = [[jnp.float32(0)] * (config.block_kv // 4) for _ in self.scores]
        for depth in range(0, config.head_dim, MMA_DEPTH):
            q = [rows.matrices(row, 2 * depth) for row in range(0, config.warp_rows, MMA_ROWS)]
            for key in range(0, config.block_kv, 16):
                self._multiply(q, k.matrices(key, 2 * depth), products, key)
        return products

    def _scores(self, qk: Matrix, tile: Index, lane: Index, *, on_edge: bool) -> Matrix:
        """A key that is seen gets the same arithmetic on an edge and off it, for `batch_invariant`."""
        first = tile * self.config.block_kv + 2 * rem(lane, 4)
        keys = [first + (key + i) for key in range(0, self.config.block_kv, 8) for i in (0, 1)]
        scores = [list(map(row.score, x, keys)) for row, x in zip(self.scores, qk, strict=True)]
        if on_edge:
            scores = [list(map(row.masked, x, keys)) for row, x in zip(self.masks(), scores, strict=True)]
        return scores

    def _softmax(self, states: ByRow[RowState], scores: Matrix) -> tuple[ByRow[RowState], Matrix]:
        updates = [
            state.update(row, _KEY_LANES, self.scale) for state, row in zip(states, scores, strict=True)
        ]
        return [state for state, _ in updates], [weights for _, weights in updates]

    def _pv(self, own: Operands, weights: Matrix, states: ByRow[RowState]) -> ByRow[RowState]:
        config, accs = self.config, [list(state.acc) for state in states]

        def left_operands(key: int) -> list[list[ptx.Packed]]:
            """A product's result lies in the lanes as its left operand must."""
            return [
                [
                    ptx.pack(row[at], row[at + 1], config.reader.q_dtype)
                    for at in (key // 4, key // 4 + 2)
                    for row in weights[upper : upper + 2]
                ]
                for upper in range(0, len(weights), 2)
            ]

        keys = range(0, config.block_kv, MMA_DEPTH)
        if config.on_wgmma:
            right = own.v.layout, own.v.address
            accs = tile_ops.add_product(accs, list(map(left_operands, keys)), right, config.reader.q_dtype)
        else:
            v = own.v.layout.reader(own.v.address, own.lane)
            for key in keys:
                p = left_operands(key)
                for channel in range(0, self.channels, 16):
                    self._multiply(p, v.matrices(key, 2 * channel, transposed=True), accs, channel)
        return [dataclasses.replace(state, acc=acc) for state, acc in zip(states, accs, strict=True)]

    def _multiply(
        self, lefts: list[list[ptx.Packed]], right: list[ptx.Packed], sums: Matrix, column: int
    ) -> None:
        """Adds to 16 columns of `sums`, or to the 8 that are left."""
        for half in range(min(2, pl.cdiv(len(sums[0]) - column // 4, 2))):
            at, b = slice(column // 4 + 2 * half, column // 4 + 2 * half + 2), right[2 * half : 2 * half + 2]
            for a, upper, lower in zip(lefts, sums[::2], sums[1::2], strict=True):
                result = ptx.mma(a, b, upper[at] + lower[at], self.config.reader.q_dtype)
                upper[at], lower[at] = result[:2], result[2:]


def negate_q(config: Config, tile: SmemAddress, thread: Index) -> None:
    ptx.wait_for_copies(in_flight=0)
    ptx.sync_block()

    @pl.loop(0, config.q.size // (THREADS * CHUNK))
    def _(turn: Index) -> None:
        ptx.negate_chunk(tile + (turn * THREADS + thread) * CHUNK)


@dataclasses.dataclass(frozen=True)
class KVBuffer(KVTile):
    """K's tile or V's. One of each is enough: either loads while the other is multiplied."""

    on_wgmma: bool

    def start(self, lookup: PageLookup) -> None:
        """The other buffer's `wait` must lie between this and the last read of the tile."""
        super().start(lookup)
        ptx.commit_copies()

    def wait(self) -> None:
        """Also a barrier of the block."""
        ptx.wait_for_copies(in_flight=0)
        self.widen()
        if self.on_wgmma:
            ptx.fence_for_wgmma()
        ptx.sync_block()
