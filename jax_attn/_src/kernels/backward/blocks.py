"""What a block does round the mainloop: for a tile of queries, and for a tile of keys."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.scores import of_head
from jax_attn._src.kernels.backward.config import Config
from jax_attn._src.kernels.backward.mainloop import Mainloop, Totals
from jax_attn._src.kernels.backward.plan import NOWHERE, KeyTiles, QueryTiles, Visits
from jax_attn._src.kernels.blocks.paged_kv import PageLookup, WarpGather
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import products, ptx
from jax_attn._src.kernels.ops.products import Matrix, Mma, Wgmma
from jax_attn._src.kernels.ops.ptx import Real, SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate
from jax_attn._src.kernels.ops.tiles import CHUNK, Tile
from jax_attn._src.scheduler.tiles import KVTiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    call: Call
    d_out: Any
    records: Any  # int32 [total_q, q_heads, fields]
    huge: Any  # int32 [1]: whether a score's rounding error may show in its weight, and so needs care


@dataclasses.dataclass(frozen=True)
class Thread:
    inputs: Inputs
    config: Config
    smem: SmemAddress
    index: Index
    kv_head: Index

    def of_queries(self, tiles: QueryTiles, number: Index, dq: GmemRef) -> None:
        tile = _entry(tiles, number)

        def sums(mainloop: Mainloop, totals: Totals) -> Totals:
            rows = [jnp.minimum(tile.first_row + row, tile.end_row - 1) for row in self._rows]
            return mainloop.run(_KeyStream(self, tile, list(map(self._record, rows))), totals)

        def store(thread: Thread, totals: Totals, number: Index) -> None:
            tile = _entry(tiles, number)
            for half, row in enumerate(tile.first_row + row for row in thread._rows):

                @pl.when(row < tile.end_row)
                def _(half: int = half, row: Index = row) -> None:
                    # Invalid metadata leaves a query no key, and its gradient must not be 0.
                    gain = jnp.where(
                        jnp.isnan(thread._record(row)["offset"]), jnp.nan, jnp.float32(self._gain)
                    )
                    thread._store_row(dq, thread._vector(row), totals["q"], half, gain)

        @pl.when(tile.first_row < tile.end_row)
        def _() -> None:
            self._copy_rows(
                self.config.resident_tiles(self.smem), tile.first_row, lambda row: row >= tile.end_row
            )
            self._sum_and_store(sums, store, number)

    def of_keys(
        self, tiles: KeyTiles, visits: Visits, number: Index, split: Index, gradients: dict[str, GmemRef]
    ) -> None:
        """`gradients` are [splits, pages, page_size, kv_heads, channels]."""
        tile, cache = _entry(tiles, number), self.inputs.call.cache
        splits = gradients[self.config.sums[0]].shape[0]

        def sums(mainloop: Mainloop, totals: Totals) -> Totals:
            def visit(index: Index, totals: Totals) -> Totals:
                own = _entry(visits, index)
                share = cdiv(own.steps.stop, splits)
                steps = own.steps.split(split * share, (split + 1) * share)
                return mainloop.run(_QueryStream(self, own, steps), totals)

            if self.inputs.call.meta.is_packed:
                return visit(number, totals)
            return lax.fori_loop(tile.first_visit, tile.end_visit, visit, totals)

        def store(thread: Thread, totals: Totals, number: Index) -> None:
            gather = thread._gather(_entry(tiles, number), self.config.resident)
            gains = {"k": self._gain, "v": 1.0 if self._v_scale is None else self._v_scale}
            for half, key in enumerate(gather.first_key + row for row in thread._rows):
                found = gather.find(key, key < gather.end_key)

                @pl.when(found.seen & (found.page >= 0))
                def _(half: int = half, found: PageLookup = found) -> None:
                    slot = (split * cache.num_pages + found.page) * cache.page_size + found.slot
                    for name, sums in totals.items():
                        vector = slot * cache.kv_heads + self.kv_head
                        thread._store_row(gradients[name], vector, sums, half, gains[name])

        @pl.when(tile.first_key < tile.end_key)
        def _() -> None:
            gather = self._gather(tile, self.config.resident)
            self._copy_keys(gather, gather.look_up(tile.first_key), self.config.resident_tiles(self.smem))
            self._sum_and_store(sums, store, number)

    def _sum_and_store(
        self,
        sums: Callable[[Mainloop, Totals], Totals],
        store: Callable[["Thread", Totals, Index], None],
        number: Index,
    ) -> None:
        call, config = self.inputs.call, self.config
        multiplier: Mma | Wgmma = Mma(call.q.dtype, self.index)
        if config.card.has_wgmma:
            multiplier = Wgmma(call.q.dtype, lax.axis_index("warpgroup"))

        def attempt(count: Index) -> Index:
            loop = Mainloop(
                call, config, multiplier, self.smem, self.index, self._gain, self._v_scale, count > 0
            )
            totals = sums(
                loop, {name: [jnp.float32(0)] * (config.columns(name) // 2) for name in config.sums}
            )
            # Otherwise the stores' addresses would be worked out ahead of the mainloop, and spilled.
            store(dataclasses.replace(self, index=ptx.unforeseen(self.index)), totals, ptx.unforeseen(number))
            again = _may_not_be_finite(totals) | (ptx.load(Pointer(self.inputs.huge), 1, jnp.int32)[0] != 0)
            return jnp.where(ptx.any_thread(again), count + 1, jnp.int32(2))

        lax.while_loop(lambda count: count < 2, attempt, jnp.int32(0))

    @property
    def _gain(self) -> float | Real:
        return self.inputs.call.params.gain(self.inputs.call.scale, self.kv_head)

    @property
    def _v_scale(self) -> Real | None:
        scales = self.inputs.call.params.v_scale
        return None if scales is None else of_head(scales, self.kv_head)

    @property
    def _rows(self) -> list[Index]:
        """Its two of the resident tiles."""
        first = div(self.index, ptx.LANES) * products.ROWS + div(rem(self.index, ptx.LANES), 4)
        return [first, first + 8]

    def _vector(self, row: Index) -> Index:
        """Among the [total_q, q_heads] of q."""
        group, q_heads = self.inputs.call.group, self.inputs.call.q.shape[1]
        return row + div(row, group) * (q_heads - group) + self.kv_head * group

    def _record_pointer(self, row: Index) -> Pointer:
        return Pointer(self.inputs.records).plus(self._vector(row), 4 * len(self.config.fields))

    def _record(self, row: Index) -> dict[str, Array]:
        source, fields = self._record_pointer(row), self.config.fields
        return {name: ptx.load(source, 1, fields[name], 4 * i)[0] for i, name in enumerate(fields)}

    def _copy_rows(
        self, tiles: tuple[Tile, Tile], first: Index, is_absent: Callable[[Index], Predicate]
    ) -> None:
        """Of Q and dO."""
        chunk, at_once = rem(self.index, 8), self.config.threads // 8
        for top in range(0, tiles[0][0].rows, at_once):
            row = first + top + div(self.index, 8)
            absent = is_absent(row)
            vector = self._vector(jnp.where(absent, 0, row))
            for (layout, address), ref in zip(tiles, (self.inputs.call.q, self.inputs.d_out), strict=True):
                target = address + layout.offset(div(self.index, 8), chunk) + top * layout.lines * layout.line
                source = Pointer(ref).plus(chunk, CHUNK).plus(vector, layout.row_bytes)
                layout.copy_row(target, source, self.index, absent)

    def _gather(self, tile: QueryTiles | KeyTiles, keys: int) -> WarpGather:
        call, rows = self.inputs.call, keys // self.config.warps
        place = tile.table_start, self.kv_head, tile.first_key, tile.end_key
        warp, lane = div(self.index, ptx.LANES), rem(self.index, ptx.LANES)
        return WarpGather(call.meta, call.cache, *place, warp * rows, rows, lane)

    def _copy_keys(self, gather: WarpGather, lookup: PageLookup, tiles: tuple[Tile, Tile]) -> None:
        gather.copy(lookup, *((pool, *tile) for pool, tile in zip(gather.cache.pools(), tiles, strict=True)))

    def _store_row(self, ref: GmemRef, vector: Index, sums: Matrix, half: int, gain: float | Real) -> None:
        size = ref.dtype.itemsize
        target = Pointer(ref).plus(rem(self.index, 4), 2 * size).plus(vector, ref.shape[-1] * size)
        for column in range(0, ref.shape[-1], 8):
            low, high = (sums[column // 2 + 2 * half + i] * gain for i in (0, 1))
            ptx.store(target, [low, high] if size == 4 else [ptx.pack(low, high, ref.dtype)], column * size)


@dataclasses.dataclass(frozen=True)
class _KeyStream:
    thread: Thread
    tile: QueryTiles
    records: list[dict[str, Array]]  # of the thread's two rows

    @property
    def steps(self) -> KVTiles:
        return self.tile.steps

    def look_up(self, step: Index) -> PageLookup:
        return self._gather.look_up(self._first_key(step))

    def start(self, step: Index, lookup: PageLookup) -> None:
        tiles = self.thread.config.streamed_tiles(self.thread.smem, rem(step, 2))
        self.thread._copy_keys(self._gather, lookup, tiles)

    def queries(self, step: Index, field: str) -> list[Array]:
        return _by_row([record[field] for record in self.records], self.thread.config.step)

    def keys(self, step: Index) -> list[Index]:
        first = self.tile.key_zero + self._first_key(step) + 2 * rem(self.thread.index, 4)
        return _by_column([first + (key + i) for key in range(0, self.thread.config.step, 8) for i in (0, 1)])

    @property
    def _gather(self) -> WarpGather:
        return self.thread._gather(self.tile, self.thread.config.step)

    def _first_key(self, step: Index) -> Index:
        return self.tile.first_key + step * self.thread.config.step


@dataclasses.dataclass(frozen=True)
class _QueryStream:
    """From the last row down, so that blocks which start together find each other's rows in L2."""

    thread: Thread
    visit: Visits
    steps: KVTiles

    def look_up(self, step: Index) -> None:
        return None

    def start(self, step: Index, lookup: None) -> None:
        thread, config, stage = self.thread, self.thread.config, rem(step, 2)
        first = self.visit.end_row - (step + 1) * config.step
        thread._copy_rows(
            config.streamed_tiles(thread.smem, stage), first, lambda row: row < self.visit.first_row
        )

        # An absent row's record is zeros, so it sees no key. A thread's four of every 16 lie side by side.
        column, words = rem(thread.index, config.step), len(config.fields) * config.step
        place = column & -15 | (column & 6) << 1 | (column & 8) >> 2
        absent = first + column < self.visit.first_row
        source = thread._record_pointer(jnp.where(absent, 0, first + column))
        source = source.plus(div(thread.index, config.step), 4)
        target = config.records(thread.smem, stage) + 4 * (thread.index - column + place)
        for word in range(0, words, config.threads):
            offsets = 4 * word, 4 * (word // config.step)
            copy = functools.partial(ptx.copy_async, target, source, absent, size=4, offsets=offsets)
            pl.when(word + config.threads <= words or thread.index < words - word)(copy)

    def queries(self, step: Index, field: str) -> list[Array]:
        config = self.thread.config
        own = config.records(self.thread.smem, rem(step, 2)) + rem(self.thread.index, 4) * 16
        first, dtype = list(config.fields).index(field) * config.step, config.fields[field]
        return _by_column(
            [x for at in range(0, config.step, 16) for x in ptx.load(own, 4, dtype, 4 * (first + at))]
        )

    def keys(self, step: Index) -> list[Index]:
        visit = self.visit
        keys = (visit.key_zero + row for row in self.thread._rows)
        own = [jnp.where((key >= visit.first_key) & (key < visit.end_key), key, NOWHERE) for key in keys]
        return _by_row(own, self.thread.config.step)


def _entry[T](table: T, index: Index) -> T:
    return jax.tree.map(lambda field: field[index], table)


def _by_row(values: list[Array], columns: int) -> list[Array]:
    return [values[0], values[0], values[1], values[1]] * (columns // 8)


def _by_column(values: list[Array]) -> list[Array]:
    return [x for at in range(0, len(values), 2) for x in values[at : at + 2] * 2]


def _may_not_be_finite(totals: Totals) -> Predicate:
    values, probes = [x for sums in totals.values() for x in sums], [jnp.float32(0)] * 4
    for at, (x, y) in enumerate(zip(values[::2], values[1::2], strict=True)):
        probes[at % 4] = ptx.fma(x, y, probes[at % 4])
    return ~(jnp.abs(sum(probes[1:], probes[0])) < jnp.inf)
