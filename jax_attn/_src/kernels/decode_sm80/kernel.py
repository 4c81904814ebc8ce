"""What one thread of the decode kernel does: the append, and then each of its block's work tiles."""

from __future__ import annotations

import dataclasses
import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels import prefill_sm80
from jax_attn._src.kernels.blocks.append import Append, NewTokens, SharedAppend
from jax_attn._src.kernels.blocks.epilogue import Epilogue, Output
from jax_attn._src.kernels.blocks.mask import gaps
from jax_attn._src.kernels.blocks.paged_kv import WarpGather, sees_bad_page
from jax_attn._src.kernels.blocks.scores import RowScores, negates
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.blocks.split_kv import Combine, Partials, SplitInfo
from jax_attn._src.kernels.blocks.topk import Selection
from jax_attn._src.kernels.decode_sm80.config import (
    MMA_QUERIES,
    WARPS,
    Config,
)
from jax_attn._src.kernels.decode_sm80.kv_pipeline import KVPipeline
from jax_attn._src.kernels.decode_sm80.mainloop import ByRow, Mainloop
from jax_attn._src.kernels.decode_sm80.query_operand import QueryOperand
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Real, SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate, SmemRef
from jax_attn._src.kernels.schedule.stream_k import StreamK
from jax_attn._src.kernels.schedule.work import WorkTile
from jax_attn._src.scheduler.tiles import QueryTile

type Work = WorkTile[SplitInfo]


def kernel(
    config: Config,
    scheduler: StreamK,
    prompts: prefill_sm80.Body | None,
    written: tuple[GmemRef, ...],
    block: Index,
    call: Call,
    out_ref: GmemRef,
    lse_ref: GmemRef | None,
    partials: Partials | None,
    prompts_partials: Partials | None,
    flags: GmemRef | None,
    scratch: SmemRef,
) -> None:
    if config.tuned.dependent_launch:
        config.card.wait_for_previous_kernel()
    call, total_q, index = call.with_pools(written or call.cache.arrays), call.q.shape[0], ptx.thread()
    lane, smem = rem(index, ptx.LANES), ptx.shared_address(scratch)
    if prompts is None:
        sequences = Sequences.checked(call.meta, total_q, lane)
    else:
        sequences, any_short, any_long = Sequences.by_length(call.meta, total_q, lane, config.max_queries)
    new = NewTokens.of(call.new or (), call.params)
    append = Append(call.cache, new, sequences, index, config.card) if call.new else None
    shared = SharedAppend(append, flags, scheduler.blocks) if append and flags is not None else None
    if shared:
        shared.start(block)
    thread = _Thread(call, config, out_ref, lse_ref, partials, smem, index, shared or append)

    def decode(sequences: Sequences) -> Predicate:
        return scheduler.for_each(call, sequences, block, lane, thread.attend, jnp.bool_(True))

    if prompts is None:
        idle, has_prompt = decode(sequences), jnp.bool_(False)
    else:  # The padding goes with the prompts, if there are any.
        short = sequences.only(
            lambda padding, queries: jnp.where(padding, ~any_long, queries <= config.max_queries)
        )
        idle = lax.cond(any_short | ~any_long, lambda: decode(short), lambda: jnp.bool_(True))
        has_prompt = any_long & (block < prompts.scheduler.blocks)
    if shared:
        pl.when(idle & has_prompt if prompts else False)(shared.wait)
        pl.when(idle)(shared.leave)
    if prompts:
        valid = Sequences(call.meta, total_q, jnp.bool_(False))
        long = valid.only(lambda padding, queries: padding | (queries > config.max_queries))

        def prompt_tile(number: Index) -> Index:
            ptx.sync_block()
            outputs = out_ref, lse_ref, prompts_partials
            count = prompts.run(call, long, number, outputs, smem, ptx.unforeseen(index))
            return jnp.where(number + scheduler.blocks < count, number + scheduler.blocks, jnp.int32(-1))

        lax.while_loop(lambda number: number >= 0, prompt_tile, jnp.where(has_prompt, block, jnp.int32(-1)))


@dataclasses.dataclass(frozen=True)
class _Thread:
    call: Call
    config: Config
    out_ref: GmemRef
    lse_ref: GmemRef | None
    partials: Partials | None
    smem: SmemAddress
    index: Index
    append: SharedAppend | Append | None

    def attend(self, work: Work, first: Predicate) -> Predicate:
        """`first` is whether the block has had no work tile yet, and so is the result."""
        if isinstance(self.append, SharedAppend):
            pl.when(first)(self.append.wait)
        combine = Combine(self.partials, work.split, self.index) if self.partials else None

        def again(state: tuple[Index, Predicate, Predicate]) -> tuple[Index, Predicate, Predicate]:
            token = self._anew()._pass(work.only(state[0]), combine, state[1])
            return token, jnp.bool_(False), token >= 0

        reads_hidden_keys = self.config.tokens > 1 or self.call.meta.tree is not None
        if self.call.hides_within_a_sequence and reads_hidden_keys and not self.config.selects:
            lax.while_loop(lambda state: state[2], again, (jnp.int32(-1), first, jnp.bool_(True)))
        else:
            self._anew()._pass(work, combine, first)
        if combine:
            output = self._anew()._output(work)
            combine.run(output.each_vector, output.store)
        return jnp.bool_(False)

    def _pass(self, work: Work, combine: Combine | None, first: Predicate) -> Index:
        """Over the keys. Returns `work.next_token`."""
        q = self._load_q(work)
        if isinstance(self.append, Append):  # So few rows that each block writes them for its own head.
            self.append.rows(jnp.int32(0), WARPS, (work.rows.kv_head, 1))
            ptx.sync_block()
        mainloop = Mainloop(self.config, self._pipeline(work), self.lane)
        bad_page, blocks = mainloop.prologue()
        if combine:
            combine.prepare()  # while the first tiles are on their way
        if isinstance(self.append, SharedAppend):
            pl.when(first)(self.append.leave)
        q, scores, units = self._scores(work, q, mainloop)
        states, bad_page = mainloop.run(q, scores, units, bad_page, blocks)  # QK, mask, softmax and PV
        invalid = self._is_invalid(work, bad_page)
        states = [state.spoiled(invalid) for state in states]
        token = jnp.int32(-1) if work.rows.only is None else work.next_token(self.call, states)
        for state, row in zip(states, mainloop.rows(self.first_row), strict=True):
            mainloop.store(state, self.config.row_buffer.row(self.smem, self.kv_warp, row))
        Epilogue(self._output(work), self.config.row_buffer, self.smem).run(combine)
        return token

    def _anew(self) -> _Thread:
        index = ptx.unforeseen(self.index)
        append = (
            dataclasses.replace(self.append, thread=index) if isinstance(self.append, Append) else self.append
        )
        return dataclasses.replace(self, index=index, append=append)

    @property
    def lane(self) -> Index:
        return rem(self.index, ptx.LANES)

    @property
    def q_warp(self) -> Index:
        return rem(div(self.index, ptx.LANES), self.config.q_warps)

    @property
    def kv_warp(self) -> Index:
        return div(self.index, ptx.LANES * self.config.q_warps)

    @property
    def first_row(self) -> Index:
        """Of the work tile, in this warp."""
        return self.q_warp * (self.config.query_tiles * MMA_QUERIES)

    def _load_q(self, work: Work) -> list[QueryOperand]:
        firsts = (self.first_row + tile * MMA_QUERIES for tile in range(self.config.query_tiles))
        return [QueryOperand.load(self.call.q, work.rows, first, self.lane, self.config) for first in firsts]

    def _pipeline(self, work: Work) -> KVPipeline:
        call, config, queries = self.call, self.config, work.readers(self.call)
        (first_key, end_key), rows = queries.key_range(call.mask), config.k.rows // config.q_warps
        if config.selects:
            first_key, end_key = jnp.int32(0), jnp.int32(call.meta.selection)
        paged_kv = WarpGather(
            call.meta,
            call.cache,
            queries.table_start,
            work.rows.kv_head,
            first_key,
            jnp.minimum(end_key, work.tiles.stop * config.block_kv),
            self.q_warp * rows,
            rows,
            self.lane,
            gaps(call.meta, call.mask, queries),
        )
        selection = Selection.of(call, queries, paged_kv) if config.selects else None
        return KVPipeline(
            config, call.cache.pools(), paged_kv, selection, work.tiles, self.kv_warp, self.smem
        )

    def _scores(
        self, work: Work, q: list[QueryOperand], mainloop: Mainloop
    ) -> tuple[list[QueryOperand], ByRow[RowScores], ByRow[float | Real]]:
        """With what undoes the scaling of each row's operands, unless that is left to the row's gain."""
        if (negative := negates(self.call, work.rows.kv_head)) is not False:
            q = [each.negated(negative) for each in q]
        if self.config.reader.operand_dtype != self.call.q.dtype:
            q = [each.bfloat16_to_half(self.config) for each in q]
        if self.config.parked_products:  # So wide a head leaves a warp one query operand.
            q = [
                q[0].park(
                    self.config.parked_products, self.smem + self.config.parking_offset + 8 * self.index
                )
            ]
        scores, units = [], []
        for i, row in enumerate(mainloop.rows(self.first_row)):
            units.append(q[i // 2].unit_of(rem(row, MMA_QUERIES)) * self.config.reader.unit)
            scores.append(RowScores.of(self.call, work.rows, row, 1.0 if self.config.groups else units[i]))
        return q, scores, units

    def _is_invalid(self, work: Work, bad_page: Predicate) -> Predicate:
        """Also a barrier of the block, after which no warp reads its pipeline."""
        call, queries = self.call, work.queries
        if call.meta.cu_q_lens is not None and not self.config.selects:
            checks = ~work.whole_sequence & (work.split.index == 0)
            bad_page |= lax.cond(checks, lambda: self._others_see_bad_page(queries), lambda: jnp.bool_(False))
        return ptx.any_thread(bad_page | (queries.invalid != 0) | call.cache.lacks_layer())

    def _others_see_bad_page(self, queries: QueryTile) -> Predicate:
        """A bad page spoils all of a sequence. This looks at the keys that this query tile does not read."""
        sees = functools.partial(sees_bad_page, self.call.meta, self.call.cache, self.call.mask)
        if self.call.meta.key_range is not None:
            return sees(queries, self.lane)
        first, end = queries.key_range(self.call.mask)
        earlier = dataclasses.replace(queries, end_key=jnp.minimum(first, queries.end_key))
        later = dataclasses.replace(queries, first_key=jnp.maximum(end, queries.first_key))
        return sees(earlier, self.lane) | sees(later, self.lane)

    def _output(self, work: Work) -> Output:
        unit = self.config.reader.unit / (1 if self.config.groups else self.config.reader.weight_gain)
        return Output(self.call.params, self.out_ref, self.lse_ref, work.rows, self.index, unit)
