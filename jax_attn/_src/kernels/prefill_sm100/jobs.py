"""A block's warpgroups, each with one job.

The first one or two take the softmax, a row for each thread, and store the output. The next gathers keys and
values into rings in shared memory. One warp of the last multiplies.

Two blocks may be a pair, whose work tiles differ only in their heads. The first then starts the products of
both, and the two go through the same passes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.blocks.mask import gaps
from jax_attn._src.kernels.blocks.paged_kv import WarpGather
from jax_attn._src.kernels.ops import cluster, mbarrier, ptx, tensor_memory
from jax_attn._src.kernels.ops.parked import Parked
from jax_attn._src.kernels.ops.ptx import THREADS
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tensor_memory import TmemAddress
from jax_attn._src.kernels.prefill_sm100 import kv_pipeline
from jax_attn._src.kernels.prefill_sm100.thread import JOBS_BARRIER, WARPS, BaseMainloop, Fetch, Thread, Work

_REGISTERS = {"softmax": 200, "gather": 72, "products": 40}  # with two warpgroups for the softmax


class _Done(NamedTuple):
    work_tiles: Index
    kv_tiles: Index


class _Pass(NamedTuple):
    due: Predicate
    token: Index  # -1 for all
    kv_tiles: Index  # that are done


def run_one(mainloop: BaseMainloop, work: Work) -> None:
    jobs = _Jobs(mainloop)
    jobs.start_q(work)
    jobs.prepare()
    jobs.attend(work, _Done(jnp.int32(0), jnp.int32(0)), last=True)


def run_each(
    mainloop: BaseMainloop, for_each: Callable[[Callable[[Work, _Done], _Done], _Done], _Done]
) -> None:
    def attend(work: Work, done: _Done) -> _Done:
        thread = dataclasses.replace(mainloop.thread, index=ptx.unforeseen(mainloop.thread.index))
        own = _Jobs(dataclasses.replace(mainloop, thread=thread))
        own.start_q(work)
        return _Done(done.work_tiles + 1, own.attend(work, done, last=False))

    jobs = _Jobs(mainloop)
    jobs.prepare()
    for_each(attend, _Done(jnp.int32(0), jnp.int32(0)))
    jobs.meet()  # There may have been none.
    jobs.free()


@dataclasses.dataclass(frozen=True)
class _Jobs:
    mainloop: BaseMainloop

    @property
    def thread(self) -> Thread:
        return self.mainloop.thread

    def start_q(self, work: Work) -> None:
        thread, threads = self.thread, self._groups * THREADS
        pl.when(thread.warp < threads // ptx.LANES)(
            lambda: work.rows.start_copies(thread.call.q, thread.config.q, thread.smem, thread.index, threads)
        )

    def prepare(self) -> None:
        """A pair's allocation needs both blocks to have started. Mosaic GPU's prologue waits for that."""
        thread = self.thread
        of_rings = (each for ring in thread.rings for each in ring.barriers)
        every = [thread.q_is_ready, *of_rings, *self.mainloop.barriers]

        def initialise() -> None:
            for barriers in every:
                barriers.initialise()
            mbarrier.fence_initialisation()

        @pl.when(self._multiplies)
        def _() -> None:
            tensor_memory.allocate(thread.tmem_slot, self._blocks)
            pl.when(thread.lane == 0)(initialise)

    def attend(self, work: Work, done: _Done, *, last: bool) -> Index:
        """Returns the KV tiles that are then done. The jobs need not join again after the `last`."""
        thread, groups = self.thread, self._groups
        if thread.config.combines and (combine := thread.combine(work)):
            combine.prepare()
        work = work.checked(thread.call, thread.config.block_kv, thread.index, (groups + 2) * WARPS)
        parked = Parked.store(work, thread.control, thread.index)
        self.meet()

        def job(name: str, body: Callable[[Parked[Work], _Done], Index]) -> Callable[[], Index]:
            def start() -> Index:
                if groups > 1:
                    count = _REGISTERS[name]
                    plgpu.set_max_registers(count, action="increase" if name == "softmax" else "decrease")
                kv_tiles = body(parked, done)
                if last and name == "products":
                    self.free()
                return kv_tiles

            return start

        others = job("gather", self._gather), job("products", self._products)
        return lax.cond(
            thread.warp < groups * WARPS,
            job("softmax", self._softmax),
            lambda: lax.cond(thread.warp < (groups + 1) * WARPS, *others),
        )

    def meet(self) -> None:
        """Of the block, or of the pair."""
        tensor_memory.release()
        if self._blocks == 1:
            ptx.sync_block(self._all_jobs)
        else:
            cluster.sync()
        tensor_memory.acquire()

    def free(self) -> None:
        pl.when(self._multiplies)(lambda: tensor_memory.free(self._tmem(), self._blocks))

    def _softmax(self, parked: Parked[Work], done: _Done) -> Index:
        tmem = tensor_memory.of_warp(self._tmem(), self.thread.warp)
        ptx.wait_for_copies(in_flight=0)
        self.mainloop.prepare_q(tmem)
        ptx.fence_for_wgmma()
        self.thread.q_is_ready.arrive(done.work_tiles)
        kv_tiles = self._each_pass(parked, done, functools.partial(self.mainloop.attend, tmem))
        if self.thread.config.combines and (combine := self.thread.combine(work := parked.load())):
            self.thread.output(work).combine_if_last(combine, (div(self.thread.warp, WARPS), self._groups))
        return kv_tiles

    def _gather(self, parked: Parked[Work], done: _Done) -> Index:
        thread, call, config = self.thread, self.thread.call, self.thread.config
        rows = config.block_kv // WARPS

        def one_pass(fetch: Fetch, first: Index) -> None:
            work = fetch()
            keys = work.queries.table_start, work.rows.kv_head, *work.key_range(call, config.block_kv)
            first_row = rem(thread.warp, WARPS) * rows
            in_a_gap = gaps(call.meta, call.mask, work.readers(call))
            gather = WarpGather(call.meta, call.cache, *keys, first_row, rows, thread.lane, in_a_gap)
            kv_pipeline.fill(thread.rings, gather, config.reader, self.mainloop.each_piece, work.tiles, first)

        return self._each_pass(parked, done, one_pass)

    def _products(self, parked: Parked[Work], done: _Done) -> Index:
        thread = self.thread

        def multiply(work: Work, first: Index) -> None:
            thread.q_is_ready.wait(done.work_tiles)
            tensor_memory.acquire()
            self.mainloop.multiply(self._tmem(), work, first)

        def relay(work: Work, first: Index) -> None:
            (ring,) = thread.rings
            pl.when(thread.lane == 0)(lambda: pl.loop(first, first + work.tiles.count)(ring.relay))

        def one_pass(work: Fetch, first: Index) -> None:
            @pl.when(self._multiplies)
            def _() -> None:
                if self._blocks == 1:
                    multiply(work(), first)
                else:
                    lax.cond(thread.rank == 0, lambda: multiply(work(), first), lambda: relay(work(), first))
                    ptx.sync_warp()

        return self._each_pass(parked, done, one_pass)

    def _each_pass(
        self, parked: Parked[Work], done: _Done, body: Callable[[Fetch, Index], Predicate | None]
    ) -> Index:
        """One for all the tokens, and if that is spoiled one for each. The whole block meets after each."""
        call = self.thread.call
        if not call.hides_within_a_sequence:
            body(parked.load, done.kv_tiles)
            self.meet()
            return done.kv_tiles + parked.load().tiles.count

        def run(this: _Pass) -> _Pass:
            def fetch() -> Work:
                return parked.load().only(this.token)

            spoiled = body(fetch, this.kv_tiles)
            spoiled = self._meet_and_tell(jnp.bool_(False) if spoiled is None else spoiled)
            following = fetch().token_after(call, spoiled, self._all_jobs)
            return _Pass(following >= 0, following, this.kv_tiles + fetch().tiles.count)

        first = _Pass(jnp.bool_(True), jnp.int32(-1), done.kv_tiles)
        return lax.while_loop(lambda this: this.due, run, first).kv_tiles

    def _meet_and_tell(self, holds: Predicate) -> Predicate:
        """In a pair, the result also holds if `holds` does for a thread of the other block."""
        if self._blocks == 1:
            self.meet()
            return holds
        thread, own = self.thread, ptx.any_thread(holds, self._all_jobs).astype(jnp.int32)
        pl.when(thread.index == 0)(lambda: cluster.store(cluster.in_block(thread.rank ^ 1, thread.vote), own))
        self.meet()
        return holds | (ptx.load(thread.vote, 1, jnp.int32)[0] != 0)

    def _tmem(self) -> TmemAddress:
        return ptx.load(self.thread.tmem_slot, 1, jnp.int32)[0]

    @property
    def _groups(self) -> int:
        return self.thread.config.softmax_groups

    @property
    def _blocks(self) -> int:
        return self.thread.config.blocks

    @property
    def _multiplies(self) -> Predicate:
        return self.thread.warp == (self._groups + 1) * WARPS

    @property
    def _all_jobs(self) -> ptx.Meeting:
        return JOBS_BARRIER, (self._groups + 2) * THREADS
