"""The producer warpgroup: it walks the block's work tiles ahead of the consumers, and fills their buffers."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.kernels.blocks.mask import gaps
from jax_attn._src.kernels.blocks.paged_kv import PagedKV, PageLookup, TmaSegments, WarpGather
from jax_attn._src.kernels.blocks.topk import Selection
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.prefill_sm90.kv_pipeline import KVPipeline, Route, Seen
from jax_attn._src.kernels.prefill_sm90.query_rows import QGather, QLoader, Work
from jax_attn._src.kernels.schedule.persistent import Turns
from jax_attn._src.scheduler.tiles import KVTiles


@dataclasses.dataclass(frozen=True)
class Producer:
    call: Call
    turns: Turns
    q: QLoader | QGather
    k: KVPipeline
    v: KVPipeline  # The same, if V is read from K's tile.

    def run(self) -> None:
        steps = self.turns.fold(self._work_tile)
        if isinstance(self.q, QLoader):
            pl.when(steps > 0)(self.q.acquire)
        self.k.drain(steps)
        if self.v is not self.k:
            self.v.drain(steps)

    def _work_tile(self, turn: Index, first_step: Index) -> Index:
        work = self.turns.work_tile(turn)
        tiles, seen = work.tiles, self._seen(work)
        if isinstance(q := self.q, QLoader):
            pl.when((tiles.count > 0) & (first_step > 0))(q.acquire)
            pl.when(tiles.count > 0)(lambda: q.produce(work))
        keys = PagedKV(
            self.call.meta, self.call.cache, work.queries.table_start, work.rows.kv_head, seen.first, seen.end
        )
        if self.k.scratch.route != Route.GATHER:
            self._copy(TmaSegments(**vars(keys), block_kv=self.k.block_kv), seen, tiles, first_step)
        elif self.v is self.k:
            self._gather_latent(work, functools.partial(self.k.gather, keys, seen), first_step)
        else:
            self._gather(functools.partial(self.k.gather, keys, seen), tiles, first_step)
        return first_step + tiles.count

    def _seen(self, work: Work) -> Seen:
        """Gaps matter only once a work tile is done token by token. `first` is a key of the sequence."""
        call, queries, only = self.call, work.queries, work.rows.only
        first, end = (
            (queries.first_key, queries.end_key) if queries.bounds is None else queries.key_range(call.mask)
        )
        if only is None:
            return Seen(first, end)
        readers = work.readers(call)
        own_first, own_end = readers.key_range(call.mask)
        end = jnp.where(only < 0, end, jnp.where(own_first < own_end, own_end, first))
        first = jnp.where((only >= 0) & (own_first < own_end), own_first, first)
        if call.meta.tree is None:
            return Seen(first, end)
        assert readers.bounds is not None
        bounds = dataclasses.replace(
            readers.bounds, gaps=jnp.where(only < 0, jnp.int32(0), readers.bounds.gaps)
        )
        return Seen(
            first, end, only >= 0, gaps(call.meta, call.mask, dataclasses.replace(readers, bounds=bounds))
        )

    def _copy(self, keys: TmaSegments, seen: Seen, tiles: KVTiles, first_step: Index) -> None:
        """K runs a tile ahead of V, which is the order in which they are used, if it has the stages."""
        lag = int(self.k.stages > 1 and self.v is not self.k)

        @pl.loop(0, tiles.count + lag)
        def _(i: Index) -> None:
            step, tile = first_step + i, tiles.start + i
            if self.v is not self.k:
                pl.when(i < tiles.count)(lambda: self.k.produce(step, keys, tile, tiles, None))
            pl.when(i >= lag)(lambda: self.v.produce(step - lag, keys, tile - lag, tiles, seen))

    def _gather(self, gather: Callable[[], WarpGather], tiles: KVTiles, first_step: Index) -> None:
        """A tile is handed over once the next is on its way, so that a copy is always in flight."""

        def start(pipeline: KVPipeline, step: Index, lookup: PageLookup, wanted: Predicate) -> None:
            pl.when(wanted)(lambda: pipeline.start_gather(step, gather(), lookup))
            ptx.commit_copies()  # Even if empty, so that the waits can count groups.

        def turn(i: Index, before: PageLookup) -> PageLookup:
            step, lookup = first_step + i, gather().look_up((tiles.start + i) * self.k.block_kv)
            start(self.k, step, lookup, i < tiles.count)
            pl.when(i > 1)(lambda: self.v.hand_over(step - 2, gather(), in_flight=1))
            start(self.v, step - 1, before, i > 0)
            pl.when(i < tiles.count)(lambda: self.k.hand_over(step, gather(), in_flight=1))
            return lookup

        lax.fori_loop(jnp.int32(0), tiles.count + 1, turn, PageLookup.none())
        pl.when(tiles.count > 0)(
            lambda: self.v.hand_over(first_step + tiles.count - 1, gather(), in_flight=0)
        )

    def _gather_latent(self, work: Work, gather: Callable[[], WarpGather], first_step: Index) -> None:
        """The consumers hold the other stage meanwhile. The next tile is looked up while this one lands."""
        selects = self.call.meta.topk is not None

        def look_up(i: Index) -> PageLookup:
            first = (work.tiles.start + i) * self.k.block_kv
            if not selects:
                return gather().look_up(first)
            selection = Selection.of(self.call, work.queries, gather())
            return selection.look_up(first, selection.blocks(first))[0]

        def turn(i: Index, lookup: PageLookup) -> PageLookup:
            self.k.start_gather(first_step + i, gather(), lookup)
            ptx.commit_copies()
            following = look_up(i + 1)
            self.k.hand_over(
                first_step + i, gather(), in_flight=0, spoils=gather().is_bad(lookup) if selects else None
            )
            return following

        lax.fori_loop(jnp.int32(0), work.tiles.count, turn, look_up(jnp.int32(0)))
