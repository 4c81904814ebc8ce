"""The decode kernel: a block of four warps reads one KV head of one sequence at a time, for its whole group.

Memory bounds it, so it is built to keep bytes in flight: each warp runs a `cp.async` pipeline of its own, and
the warps meet only at the end of a work tile. One launch schedules, appends, attends and combines.

It also serves top-k at any number of queries, because no two tokens then share their keys.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache, Pool
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels import prefill_sm80, prefill_sm90, tuning
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.append import Append, NewTokens, SharedAppend
from jax_attn._src.kernels.blocks.epilogue import Epilogue, Output, RowBuffer
from jax_attn._src.kernels.blocks.key_words import KeyWords
from jax_attn._src.kernels.blocks.kv_format import Groups, Reader, RotaryReader, rotary_part
from jax_attn._src.kernels.blocks.mask import gaps
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.blocks.paged_kv import PageLookup, WarpGather, sees_bad_page
from jax_attn._src.kernels.blocks.scores import RowScores, negates
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.blocks.split_kv import Combine, Partials, SplitInfo
from jax_attn._src.kernels.blocks.topk import Selection
from jax_attn._src.kernels.blocks.value_unit import ValueUnit
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private.primitives import Pointer
from jax_attn._src.kernels.ops import counter, ptx
from jax_attn._src.kernels.ops.ptx import Packed, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate, SmemRef
from jax_attn._src.kernels.ops.tiles import TileLayout, TileReader
from jax_attn._src.kernels.schedule.stream_k import StreamK
from jax_attn._src.kernels.schedule.work import Tiling, WorkTile
from jax_attn._src.scheduler.tiles import KVTiles, QueryTile

WARPS = 4
MMA_KEYS, MMA_QUERIES = 16, 8
PARKED_PRODUCT_BYTES = 8 * 32 * WARPS  # two registers a thread
_STAGE_BYTES = 32 * 1024  # of K and V, for the whole block: what the table's `stages` count
_MAX_TWO_QUERY_TILES = 192  # channels. Past them, a warp has registers for one.
_MAX_Q_IN_REGISTERS = 448  # channels. The rest waits in shared memory.
_MAX_Q_BESIDE_SCALES = 320
_KEY_LANES = (4, 8, 16)  # the bits of a lane's number that are g's
_HALF_EXPONENT = 14  # of a row's largest channel, once it is in float16

# With `cu_q_lens`, shapes bound only the mean number of queries a sequence. The kernel takes the shapes that
# can be decode's, plain or speculative, and gives any sequence that turns out longer to `prefill_sm80`.
_USUAL_QUERIES, _MAX_QUERIES = 4, 8  # in the mean
_MAX_ROWS_OF_LONG_DRAFTS = 512  # Larger steps with more than the usual queries mostly hold prompts.
_MAX_ROWS_WITHOUT_PROMPTS = 64  # So short a prompt is not worth compiling a second body for.

type Work = WorkTile[SplitInfo]


def refusal(call: Call, card: Target) -> str | None:
    if need := kv_tile.refusal(call):
        return need
    if any(each.packed for each in call.cache.formats) and not call.cache.latent:
        return "v_head_dim for DeepSeek's packed pool"
    if call.meta.topk is not None:
        return None
    if call.batch_invariant:  # The kernels round differently, so one must serve all.
        return "prefill's rounding for batch_invariant"
    total_q, batch = call.q.shape[0], call.meta.batch
    tokens = pl.cdiv(total_q, batch)
    # Hopper's own prefill suits long drafts nearly as well, and prompts better.
    rival = prefill_sm90.refusal(call, card) is None and not call.share_prefixes
    few = tokens <= _USUAL_QUERIES or total_q <= (
        _MAX_ROWS_WITHOUT_PROMPTS if rival else _MAX_ROWS_OF_LONG_DRAFTS
    )
    fits = call.grouped or (few and tokens * call.group <= _max_rows(call))
    if call.meta.cu_q_lens is None or (tokens <= _MAX_QUERIES and fits):
        return None
    return "few queries a sequence"


def fuses_append(call: Call, card: Target) -> bool:
    config, new = Config.of(call, card), NewTokens.of(call.new or (), call.params)
    blocks = StreamK.plan(call, config.tiling, config.resident_blocks).blocks
    few = len(call.q) <= _MAX_QUERIES * call.meta.batch  # The blocks would tire of waiting for a prompt's.
    return config.tuned.fused_append and new.convertible(call.cache) and blocks <= counter.MANY and few


def tuning_space(card: Target, head_dim: int) -> list[Mapping[str, int]]:
    """Stages and blocks share an SM's shared memory, so they move together."""
    tuned = card.tuning(head_dim).decode
    stages, blocks, tiles = tuned.stages, tuned.blocks_per_sm, tuned.min_tiles_per_split
    sizes = [(stages + more, blocks) for more in (0, 1, -1)]
    sizes += [(2 * stages, blocks // 2), (2 * stages - 1, blocks // 2), (stages // 2, 2 * blocks)]
    return [
        *({field: on} for field in ("fused_append", "dependent_launch") for on in (False, True)),
        *({"stages": stages, "blocks_per_sm": blocks} for stages, blocks in sizes if stages > 1 and blocks),
        *({"min_tiles_per_split": count} for count in sorted({tiles, max(tiles // 2, 1), 2 * tiles})),
    ]


def run(call: Call, config: Config) -> tuple[Array, Array | None, Cache]:
    total_q, pools, partials, flags = call.q.shape[0], call.cache.arrays, None, None
    scheduler = StreamK.plan(call, config.tiling, config.resident_blocks)
    if scheduler.max_splits > 1:
        rows = config.tokens * config.heads
        partials = Partials.declare(2 * scheduler.blocks, scheduler.max_splits, rows, config.channels)
    if call.new and total_q > WARPS:
        flags = SharedAppend.declare(total_q, min(scheduler.blocks, config.resident_blocks))
    most_prompts = min(call.meta.batch, total_q // (config.max_queries + 1))
    prompts = prefill_sm80.Body.of(call, config.prompts, most_prompts) if config.prompts else None
    written = kernel_refs(pools) if call.new else ()
    out, lse, *_ = config.card.launch(
        functools.partial(_kernel, config, scheduler, prompts, written),
        name="paged_decode",
        blocks=scheduler.blocks,
        out_type=(*Output.declare(call), partials, prompts and prompts.partials, flags),
        scratch=ptx.raw_buffer(config.shared_bytes),
    )(call.with_pools(() if written else pools))
    return out, lse, call.with_pools(jax.tree.map(jax.freeze, written) or pools).cache


def _kernel(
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
        slices = pl.cdiv(call.group, _max_rows(call))
        heads, tokens = pl.cdiv(call.group, slices), pl.cdiv(call.q.shape[0], call.meta.batch)
        if selects := call.meta.topk is not None:
            tokens = 1
        elif call.meta.cu_q_lens is not None:  # The columns of one product are there in any case.
            rows = _max_rows(call) if call.grouped else MMA_QUERIES
            tokens = min(max(tokens, rows // heads), _max_rows(call) // heads, call.q.shape[0])
        k_bytes, latent = cache.head_dim * cache.dtype.itemsize, cache.latent is not None
        v_bytes = 0 if latent else cache.v_head_dim * cache.dtype.itemsize
        groups = Groups.of(cache)
        if groups and groups[0].rotary:
            k_bytes, v_bytes = groups[0].scaled, 2 * groups[0].rotary
        sizes, reader = (latent, cache.head_dim, cache.v_head_dim), Reader.of(call, card)
        for q_warps in 1, 2, 4:
            row_bytes = TileLayout(1, k_bytes).size + TileLayout(1, v_bytes).size
            kv_warps = WARPS // q_warps
            keys = 2 * MMA_KEYS if 2 * MMA_KEYS * kv_warps * row_bytes <= _STAGE_BYTES else MMA_KEYS
            stages = max(tuned.stages * _STAGE_BYTES // (keys * kv_warps * row_bytes), 2)
            k, v = TileLayout(keys, k_bytes), TileLayout(keys, v_bytes)
            config = cls(card, tuned, tokens, heads, q_warps, k, v, *sizes, stages, reader, groups, selects)
            if config.stages > 2 and config.shared_bytes > card.shared_bytes:
                config = dataclasses.replace(config, stages=config.stages - 1)
            has_registers = config.query_tiles * MMA_QUERIES * WARPS <= _max_rows(call)
            if has_registers and config.shared_bytes <= card.shared_bytes:
                break
        return dataclasses.replace(config, prompts=config._for_prompts(call))

    def _for_prompts(self, call: Call) -> prefill_sm80.Config | None:
        """In the shared memory that decode's blocks have room for, if its tiles are then much larger."""
        longest = call.q.shape[0] if call.meta.tree is None else call.meta.tree.shape[1]
        if (
            call.meta.cu_q_lens is None
            or call.grouped
            or self.selects
            or longest <= _MAX_ROWS_WITHOUT_PROMPTS
        ):
            return None
        room = self.card.room_for_each(max(self.resident_blocks // self.card.num_sms, 1))
        config = prefill_sm80.Config.of(call, self.card, room)
        larger = config.block_q >= 2 * self.tokens * self.heads and len(config.passes) == 1
        return config if larger and config.shared_bytes <= room else None

    @property
    def max_queries(self) -> int:
        """Of a sequence that is no prompt."""
        return max(2 * self.tokens, _MAX_QUERIES)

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
        """It takes the pipelines' memory once they are drained."""
        return RowBuffer(self.kv_warps, self.q_warps * self.query_tiles * MMA_QUERIES, self.channels)

    @property
    def parked_products(self) -> int:
        """Of the products that make up QK, how many have their part of q in shared memory."""
        kept = _MAX_Q_BESIDE_SCALES if self.groups else _MAX_Q_IN_REGISTERS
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
        return max(self.words_offset + self.kv_warps * self.stages * self.words_bytes, self.row_buffer.size)

    @property
    def shared_bytes(self) -> int:
        own = self.parking_offset + self.parked_products * PARKED_PRODUCT_BYTES
        return max(own, self.prompts.shared_bytes if self.prompts else 0)

    @property
    def resident_blocks(self) -> int:
        fitting = self.card.blocks_that_fit(self.shared_bytes)
        return self.card.num_sms * min(self.tuned.blocks_per_sm, fitting)


def _max_rows(call: Call) -> int:
    widest = max(call.cache.head_dim, call.cache.v_head_dim)
    return WARPS * MMA_QUERIES * (2 if widest <= _MAX_TWO_QUERY_TILES else 1)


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


type ByRow[T] = list[T]  # two for each query operand
type _Sums = tuple[ByRow[RowState], ByRow[ValueUnit]]  # without units, unless the pool has scales
type _Carry = tuple[_Sums, Ahead, Predicate]
type _Products = list[list[list[Real]]]  # `mma`'s results, by 16 keys and by query operand
# For the 16 keys from the first argument on and V's ith 16 channels: a right operand for each query operand.
type _Weights = Callable[[int, int], list[list[Packed]]]


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """The keys are the rows of each product and the queries its columns, eight at a time.

    So a small GQA group is padded to 8, and K and V are left operands, which can be converted in registers.
    Lane 4g + t has the query rows 2t and 2t + 1, with the scores of keys g and g + 8 of every 16.
    """

    config: Config
    pipeline: KVPipeline
    lane: Index

    def prologue(self) -> tuple[Predicate, Index | None]:
        """Fills the pipeline. Returns whether this lane met a bad page, and the last `Ahead.blocks`."""

        def load(step: Index, carry: tuple[Predicate, Index | None]) -> tuple[Predicate, Index | None]:
            ahead = self.pipeline.look_up(step, carry[1])
            return carry[0] | self.pipeline.load(step, ahead), ahead.blocks

        start = jnp.bool_(False), self.pipeline.blocks(jnp.int32(0))
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.config.stages), load, start)

    def run(
        self,
        q: list[QueryOperand],
        scores: ByRow[RowScores],
        q_units: ByRow[float | Real],
        bad_page: Predicate,
        blocks: Index | None,
    ) -> tuple[ByRow[RowState], Predicate]:
        pipeline, stages = self.pipeline, self.config.stages

        def add(step: Index, stage: Stage, positions: list[Index] | None, sums: _Sums) -> _Sums:
            qk = self._scaled_qk(stage, q, q_units) if self.config.groups else self._qk(stage.k, q)
            if positions is None:
                masked = self._masked(qk, scores, pipeline.first_key(step))
            else:
                masked = [list(map(row.selected, x, positions)) for row, x in zip(scores, qk, strict=True)]
            if self.config.groups:
                (states, units), p = self._scaled_softmax(sums, masked, scores, stage)
            else:
                (states, p), units = self._softmax(sums[0], masked, scores), []
            return self._pv(stage.v, p, states), units

        def attend(step: Index, carry: _Carry) -> _Carry:
            sums, ahead, bad_page = carry
            stage = pipeline.wait(step)
            if self.config.selects:  # A short sequence leaves most of its selection empty.
                positions = stage.words.column(0, jnp.int32)
                any_key = ptx.any_lane(functools.reduce(jnp.maximum, positions) >= 0)
                sums = lax.cond(any_key, functools.partial(add, step, stage, positions), lambda x: x, sums)
            else:
                sums = add(step, stage, None, sums)
            pipeline.release()
            bad_page |= pipeline.load(step + stages, ahead)
            return sums, pipeline.look_up(step + stages + 1, ahead.blocks), bad_page  # a step ahead

        empty = [RowState.empty(2 * pl.cdiv(self.config.channels, MMA_KEYS)) for _ in scores]
        units = [ValueUnit() for _ in scores if self.config.groups]
        carry = (empty, units), pipeline.look_up(jnp.int32(stages), blocks), bad_page
        (states, units), _, bad_page = lax.fori_loop(jnp.int32(0), pipeline.tiles.count, attend, carry)
        if units:
            states = [
                _rescaled(state, state.acc, unit.size) for state, unit in zip(states, units, strict=True)
            ]
        return [
            state.summed(_KEY_LANES, row.scale, self.config.k.rows // 8)
            for state, row in zip(states, scores, strict=True)
        ], bad_page

    def store(self, state: RowState, row: SmemAddress) -> None:
        """Into the epilogue's buffer."""
        g = div(self.lane, 4)
        first, apart = self.config.reader.output_channels(g)
        address = row + 4 * first
        for i, x in enumerate(state.acc):
            ptx.store(address, [x], 4 * (i // 2 * MMA_KEYS + i % 2 * apart))
        pl.when(g == 0)(lambda: self.config.row_buffer.store_statistics(row, state))

    def rows(self, first_row: Index) -> ByRow[Index]:
        """This lane's, given the warp's first."""
        first = first_row + 2 * rem(self.lane, 4)
        return [first + (8 * tile + i) for tile in range(self.config.query_tiles) for i in (0, 1)]

    def _qk(self, k: TileReader, q: list[QueryOperand]) -> ByRow[list[Real]]:
        operands = [functools.cache(each.operand) for each in q]  # What is parked is loaded once a tile.
        reader, blocks = self.config.reader, []
        for key in range(0, self.config.k.rows, MMA_KEYS):
            sums = [[jnp.float32(0)] * 4 for _ in q]
            for depth, keys in enumerate(reader.operands(k, key, len(q[0]), transposed=False)):
                sums = [
                    ptx.mma(keys, x(depth), c, reader.operand_dtype)
                    for x, c in zip(operands, sums, strict=True)
                ]
            blocks.append(sums)
        return _by_row(blocks)

    def _scaled_qk(
        self, stage: Stage, q: list[QueryOperand], units: ByRow[float | Real]
    ) -> ByRow[list[Real]]:
        """Group by group over all the keys, so that what is parked need not stay in registers."""
        config, groups, firsts = self.config, self.config.groups[0], range(0, self.config.k.rows, MMA_KEYS)
        depth, zeros = groups.count * groups.products, [[[jnp.float32(0)] * 4 for _ in q] for _ in firsts]

        def operands(reader: Reader, tile: TileReader, count: int) -> Iterator[tuple[list[Packed], ...]]:
            return zip(*(reader.operands(tile, key, count, transposed=False) for key in firsts), strict=True)

        def added(
            sums: _Products, k: Iterable[tuple[int, Sequence[list[Packed]]]], reader: Reader
        ) -> _Products:
            for at, blocks in k:
                queries = [each.operand(at) for each in q]
                sums = [
                    [ptx.mma(keys, x, c, reader.operand_dtype) for x, c in zip(queries, own, strict=True)]
                    for keys, own in zip(blocks, sums, strict=True)
                ]
            return sums

        k, sums = enumerate(operands(config.reader, stage.k, depth)), [list(map(list, x)) for x in zeros]
        for group in range(groups.count):
            own = added(zeros, itertools.islice(k, groups.products), config.reader)
            scales = stage.k_scales.column(group)
            for block, tile, i in itertools.product(range(len(firsts)), range(len(q)), range(4)):
                # A tiny scale may make up for a huge query, so they meet before either meets a product.
                factor = scales[2 * block + i // 2] * units[2 * tile + i % 2]
                sums[block][tile][i] = ptx.fma(own[block][tile][i], factor, sums[block][tile][i])
            if config.parked_products:  # Or else ptxas starts the later groups early, and spills.
                ptx.sync_warp()
        if stage.rotary:
            rotary = operands(config.rotary_reader, stage.rotary, config.rotary_products)
            sums = added(sums, enumerate(rotary, depth), config.rotary_reader)
        return _by_row(sums)

    def _masked(self, qk: ByRow[list[Real]], scores: ByRow[RowScores], first_key: Index) -> ByRow[list[Real]]:
        keys = [first_key + div(self.lane, 4) + key for key in range(0, self.config.k.rows, 8)]

        def masked(rows: Iterable[RowScores]) -> ByRow[list[Real]]:
            return [
                list(map(row.masked, map(row.score, x, keys), keys)) for row, x in zip(rows, qk, strict=True)
            ]

        if (prefix := scores[0].query.prefix) is None:
            return masked(scores)
        before_the_tree = first_key + self.config.k.rows <= prefix
        return lax.cond(
            before_the_tree, lambda: masked(row.in_the_prefix() for row in scores), lambda: masked(scores)
        )

    def _softmax(
        self, states: ByRow[RowState], masked: ByRow[list[Real]], scores: ByRow[RowScores]
    ) -> tuple[ByRow[RowState], _Weights]:
        updates = [
            state.update(x, _KEY_LANES, row.scale)
            for state, x, row in zip(states, masked, scores, strict=True)
        ]
        gain = self.config.reader.weight_gain
        weights = [row if gain == 1 else [x * gain for x in row] for _, row in updates]
        p = self._as_operands(weights)
        return [state for state, _ in updates], lambda key, _: [x[key // 8 : key // 8 + 2] for x in p]

    def _scaled_softmax(
        self, sums: _Sums, masked: ByRow[list[Real]], scores: ByRow[RowScores], stage: Stage
    ) -> tuple[_Sums, _Weights]:
        """V's scales go into the weights, which so differ from group to group."""
        groups = self.config.groups[1]
        scales = [stage.v_scales.column(i) for i in range(pl.cdiv(self.config.channels, groups.channels))]
        magnitudes = [functools.reduce(ptx.maximum, map(jnp.abs, key)) for key in zip(*scales, strict=True)]
        states, units, weights = [], [], []
        for state, unit, x, row in zip(*sums, masked, scores, strict=True):
            # Sums of just 1 come back as the factor by which the softmax rescales them.
            updated, own = dataclasses.replace(state, acc=[jnp.float32(1)]).update(x, _KEY_LANES, row.scale)
            unit, alpha = unit.update(updated.acc[0], own, magnitudes, _KEY_LANES)
            states.append(_rescaled(updated, state.acc, alpha))
            units.append(unit)
            weights.append([x * unit.inverse for x in own])

        @functools.cache
        def of_group(key: int, group: int) -> list[list[Packed]]:
            # Several groups' scales are read again, because there are no registers to keep them.
            own = slice(key // 8, key // 8 + 2)
            pair = scales[0][own] if len(scales) == 1 else stage.v_scales.pair(group, key)
            return self._as_operands([list(map(operator.mul, row[own], pair)) for row in weights])

        return (states, units), lambda key, i: of_group(key, i // groups.products)

    def _as_operands(self, weights: ByRow[list[Real]]) -> list[list[Packed]]:
        """For each query operand, a matrix for every 8 keys."""
        return [
            [
                ptx.transpose(ptx.pack(x, y, self.config.reader.operand_dtype))
                for x, y in zip(even, odd, strict=True)
            ]
            for even, odd in zip(weights[::2], weights[1::2], strict=True)
        ]

    def _pv(self, v: TileReader, p: _Weights, states: ByRow[RowState]) -> ByRow[RowState]:
        accs, reader = [list(state.acc) for state in states], self.config.reader
        for key in range(0, self.config.k.rows, MMA_KEYS):
            for i, values in enumerate(reader.operands(v, key, len(accs[0]) // 2, transposed=True)):
                for weights, even, odd in zip(p(key, i), accs[::2], accs[1::2], strict=True):
                    c: Sequence[Real] = even[2 * i], odd[2 * i], even[2 * i + 1], odd[2 * i + 1]
                    c = ptx.mma(values, weights, c, reader.operand_dtype)
                    even[2 * i], odd[2 * i], even[2 * i + 1], odd[2 * i + 1] = c
        return [dataclasses.replace(state, acc=acc) for state, acc in zip(states, accs, strict=True)]


def _by_row(products: _Products) -> ByRow[list[Real]]:
    rows = range(2 * len(products[0]))
    return [[x for block in products for x in block[row // 2][row % 2 :: 2]] for row in rows]


def _rescaled(state: RowState, acc: list[Real], factor: Real) -> RowState:
    return dataclasses.replace(state, acc=[x * factor for x in acc])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ahead:
    """What a lane has asked for of its key of a later step."""

    page: PageLookup
    position: Index | None = None  # under top-k
    blocks: Index | None = None  # and its index of the step after that


@dataclasses.dataclass(frozen=True)
class Stage:
    """A step's keys in shared memory."""

    config: Config
    k: TileReader
    v: TileReader
    rotary: TileReader | None
    words: KeyWords

    @property
    def k_scales(self) -> KeyWords:
        return _scale_words(self.config, self.words)[0]

    @property
    def v_scales(self) -> KeyWords:
        return _scale_words(self.config, self.words)[-1]


def _scale_words(config: Config, words: KeyWords) -> list[KeyWords]:
    """K's, and V's if it has its own."""
    first = words.after(config.selects)
    return [first] if config.latent else [first, first.after(config.groups[0].count)]


@dataclasses.dataclass(frozen=True)
class KVPipeline:
    """Filled by the warps that read it, with its keys of each KV tile. Step s is in stage s mod stages."""

    config: Config
    pools: tuple[Pool, Pool]
    paged_kv: WarpGather
    selection: Selection | None  # With one, a "key" here is a place in it.
    tiles: KVTiles
    number: Index  # among the block's pipelines
    smem: SmemAddress  # of the block

    def first_key(self, step: Index) -> Index:
        return (self.tiles.start + step) * self.config.block_kv + self.number * self.config.k.rows

    def blocks(self, step: Index) -> Index | None:
        return self.selection.blocks(self.first_key(step)) if self.selection else None

    def look_up(self, step: Index, blocks: Index | None) -> Ahead:
        if self.selection is None or blocks is None:
            return Ahead(self.paged_kv.look_up(self.first_key(step)))
        return Ahead(*self.selection.look_up(self.first_key(step), blocks), self.blocks(step + 1))

    def load(self, step: Index, ahead: Ahead) -> Predicate:
        """Starts a step's copies, if there is such a step. Returns whether this lane met a bad page."""
        config, stage, (keys, values) = self.config, self._stage(step), self.pools
        second = rotary_part(keys) if config.rotary_products else values
        tiles = [(keys, config.k, stage), (second, config.v, stage + config.k.size)][
            : 2 if config.v.size else 1
        ]

        @pl.when(step < self.tiles.count)
        def _() -> None:
            self.paged_kv.copy(ahead.page, *tiles)
            if ahead.position is not None:
                self._words(step).put(ahead.position)
            if config.groups:
                for i, words in enumerate(_scale_words(config, self._words(step))):
                    words.copy_scales(ahead.page, self.pools[i], config.groups[i].count)

        ptx.commit_copies()  # Even if empty, so that `wait` can count groups.
        return self.paged_kv.is_bad(ahead.page)

    def wait(self, step: Index) -> Stage:
        ptx.wait_for_copies(in_flight=self.config.stages - 1)
        self._sync()
        config, stage, lane = self.config, self._stage(step), self.paged_kv.lane
        layout, address = (config.k, stage) if config.latent else (config.v, stage + config.k.size)
        v = layout.reader(address, lane, across_first=not config.reader.converts)  # It is transposed.
        rotary = config.v.reader(stage + config.k.size, lane) if config.rotary_products else None
        return Stage(config, config.k.reader(stage, lane), v, rotary, self._words(step))

    def release(self) -> None:
        """After it, no lane reads the stage any more."""
        self._sync()

    def _stage(self, step: Index) -> SmemAddress:
        return self.smem + self._stage_number(step) * self.config.stage_bytes

    def _words(self, step: Index) -> KeyWords:
        """Apart from the tiles, whose swizzle needs their alignment."""
        offset = self.config.words_offset + self._stage_number(step) * self.config.words_bytes
        return KeyWords(self.smem + offset, self.config.k.rows, self.paged_kv)

    def _stage_number(self, step: Index) -> Index:
        return self.number * self.config.stages + rem(step, self.config.stages)

    def _sync(self) -> None:
        ptx.sync_warps(self.config.q_warps, self.number)


@dataclasses.dataclass(frozen=True)
class QueryOperand:
    """Eight query rows. Lane 4g + t holds four channels of row g for each product."""

    products: list[list[Packed]]
    unit: Real | None = None  # what this lane's row was divided by
    parked: tuple[SmemAddress, ...] = ()  # where this thread finds its operands of the later products

    @classmethod
    def load(
        cls, q_ref: GmemRef, rows: PackedRows, first_row: Index, lane: Index, config: Config
    ) -> QueryOperand:
        _, q_heads, head_dim = q_ref.shape
        row = Pointer(q_ref).plus(rows.vector_index(first_row + div(lane, 4), q_heads), 2 * head_dim)
        t, firsts = rem(lane, 4), range(0, head_dim, MMA_KEYS)
        readers = [config.reader] * (len(firsts) - config.rotary_products) + [
            config.rotary_reader
        ] * config.rotary_products
        return cls(
            [
                x.query_channels(row, t, at, whole=at + MMA_KEYS <= head_dim)
                for x, at in zip(readers, firsts, strict=True)
            ]
        )

    def negated(self, wanted: Predicate | bool) -> QueryOperand:
        signs = jnp.where(wanted, jnp.int32(ptx.SIGNS), jnp.int32(0))
        return QueryOperand([[pair ^ signs for pair in product] for product in self.products])

    def bfloat16_to_half(self, config: Config) -> QueryOperand:
        """8-bit keys convert cheaply only to float16, whose range is small. So each row is scaled into it.

        The scale is a power of two, and float16 has more digits, so only channels 2^31 times smaller than the
        row's largest lose any.
        """
        count = len(self) - config.rotary_products
        values = [[ptx.unpack(pair, jnp.bfloat16) for pair in product] for product in self.products[:count]]
        largest = functools.reduce(
            ptx.maximum, (jnp.abs(x) for product in values for pair in product for x in pair)
        )
        for bit in 1, 2:
            largest = ptx.maximum(largest, ptx.shuffle_xor(largest, bit))
        # With float32's bias of 127. The unit must stay normal, and so must a gain that takes it in.
        least = _HALF_EXPONENT + 1 if config.groups else 64
        exponent = jnp.clip(ptx.as_bits(largest) >> 23, least, 254) - _HALF_EXPONENT
        inverse = ptx.as_real((254 - exponent) << 23)
        products = [[ptx.pack(x * inverse, y * inverse, jnp.float16) for x, y in each] for each in values]
        return QueryOperand(products + self.products[count:], ptx.as_real(exponent << 23))

    def park(self, count: int, own: SmemAddress) -> QueryOperand:
        """Frees the registers of the last `count` products. No other thread uses this memory."""
        kept = len(self.products) - count
        places = tuple(own + i * PARKED_PRODUCT_BYTES for i in range(count))
        for place, operand in zip(places, self.products[kept:], strict=True):
            ptx.store(place, operand)
        return dataclasses.replace(self, products=self.products[:kept], parked=places)

    def __len__(self) -> int:
        return len(self.products) + len(self.parked)

    def operand(self, product: int) -> list[Packed]:
        if product < len(self.products):
            return self.products[product]
        return ptx.load(self.parked[product - len(self.products)], 2, jnp.int32)

    def unit_of(self, row: Index) -> float | Real:
        return 1.0 if self.unit is None else ptx.shuffle(self.unit, 4 * row)
