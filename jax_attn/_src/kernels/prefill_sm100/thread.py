"""What a thread of the `tcgen05` kernels has at hand, and what each kernel's mainloop makes of it."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.epilogue import Output, store_row
from jax_attn._src.kernels.blocks.kv_tile import KVTile
from jax_attn._src.kernels.blocks.scores import RowScores, negates
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.blocks.split_kv import Combine, Partials, SplitInfo
from jax_attn._src.kernels.ops import cluster, mbarrier, ptx, tensor_memory
from jax_attn._src.kernels.ops.mbarrier import Barriers
from jax_attn._src.kernels.ops.parked import PARKING_BYTES
from jax_attn._src.kernels.ops.ptx import THREADS, SmemAddress
from jax_attn._src.kernels.ops.refs import GmemRef, Index, Predicate
from jax_attn._src.kernels.ops.tensor_memory import Product, TmemAddress
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.kernels.prefill_sm100.config import BlockConfig
from jax_attn._src.kernels.prefill_sm100.kv_pipeline import Ring
from jax_attn._src.kernels.prefill_sm100.softmax import RowSoftmax
from jax_attn._src.kernels.schedule.work import WorkTile

WARPS = 4  # of a warpgroup
JOBS_BARRIER, _COMBINE_BARRIER = 6, 7  # between those of Mosaic GPU and of `ptx.sync_warps`
_STORED_AT_ONCE = 64  # columns

type Work = WorkTile[SplitInfo]
type Fetch = Callable[[], Work]  # from shared memory, so that it holds no register in between


@dataclasses.dataclass(frozen=True)
class Thread:
    call: Call
    config: BlockConfig
    out_ref: GmemRef
    lse_ref: GmemRef | None
    partials: Partials | None
    smem: SmemAddress
    index: Index
    warp: Index

    @property
    def lane(self) -> Index:
        return rem(self.index, ptx.LANES)

    @property
    def rank(self) -> Index:
        """In a pair."""
        return cluster.rank()

    @property
    def own_bytes(self) -> SmemAddress:
        return self.smem + self.config.after(len(self.config.rings))

    @property
    def control(self) -> SmemAddress:
        """Where the work tile is parked."""
        return self.own_bytes + self.config.own_bytes

    @property
    def tmem_slot(self) -> SmemAddress:
        """The word that holds tensor memory's address."""
        return self.control + PARKING_BYTES

    @property
    def vote(self) -> SmemAddress:
        return self.tmem_slot + 4

    @property
    def q_is_ready(self) -> Barriers:
        return self.for_the_products(self._barriers(0, 1, self.config.softmax_groups * THREADS))

    @property
    def rings(self) -> list[Ring]:
        def ring(number: int, layout: TileLayout, slots: int) -> Ring:
            first = self._barriers_before(number)
            filled, read = self._barriers(first, slots, THREADS), self._barriers(first + slots, slots, 1)
            relayed = dataclasses.replace(self._barriers(first + 2 * slots, slots, 1), in_first_block=True)
            address = self.smem + self.config.after(number)
            return Ring(layout, address, filled, read, relayed if self.config.blocks > 1 else None)

        return [ring(number, *each) for number, each in enumerate(self.config.rings)]

    def barriers(self, first: Index | int, count: int, arrivals: int) -> Barriers:
        """The mainloop's, from its `first` on."""
        return self._barriers(first + self._barriers_before(len(self.config.rings)), count, arrivals)

    def for_the_products(self, barriers: Barriers) -> Barriers:
        """That warp alone waits for them, so in a pair both blocks arrive at the first's."""
        blocks = self.config.blocks
        return dataclasses.replace(barriers, arrivals=blocks * barriers.arrivals, in_first_block=blocks > 1)

    def commit(self, barriers: Barriers, turn: Index) -> None:
        """Arrives in each block when the products so far are complete."""
        tensor_memory.commit(barriers.at(turn), self.config.blocks)

    def product(self, rows: int, columns: int, signed_for: Work | None = None) -> Product:
        """The scores get the gain's sign from their product."""
        negated = signed_for is not None and negates(self.call, signed_for.rows.kv_head)
        return Product(rows, columns, self.config.reader.q_dtype, negated, self.config.blocks)

    def row(self, work: Work, row: Index, output: TmemAddress, columns: int) -> tuple[RowScores, RowSoftmax]:
        scores = RowScores.of(self.call, work.rows, row, self._unit)
        return scores, RowSoftmax(
            scores.scale, self.config.tuned, self.config.reader.q_dtype, output, columns
        )

    def wait_for_output(self, softmax: RowSoftmax, work: Work, done: Index) -> None:
        last = done + work.tiles.count - 1
        lax.cond(last >= done, lambda: self.rings[-1].wait_for_products(last), softmax.clear_output)

    def store(
        self, work: Work, first_row: Index, state: RowState, output: TmemAddress, channels: int, left: Index
    ) -> Predicate:
        """The warp's 32 rows, whose columns from `output` on are so many `channels` from `left` on.

        `state` is `Statistics.state` of this lane's row. Returns whether a row met a bad value.
        """
        state = state.spoiled(work.queries.invalid != 0)

        def sixteen(top: Index, at: Index, width: int, spoiled: Predicate) -> Predicate:
            loaded = tensor_memory.load_rows(output + top * tensor_memory.LANE + at, _STORED_AT_ONCE)
            for below, acc in zip((0, 8), loaded, strict=True):
                row = top + div(self.lane, 4) + below
                row_max, row_sum, undo = (
                    ptx.shuffle(x, row) for x in (state.row_max, state.row_sum, *state.acc)
                )
                own = RowState(row_max, row_sum, [x * undo for x in acc[: width // 4]])
                store_row(self.output(work), self.combine(work), first_row + row, left + at, own)
                spoiled |= own.met_a_bad_value
            return spoiled

        whole, rest = divmod(channels, _STORED_AT_ONCE)
        spoiled = jnp.bool_(False)
        for start, count, width in (0, whole, _STORED_AT_ONCE), (whole, int(rest > 0), rest):

            def step(i: Index, spoiled: Predicate, width: int = width) -> Predicate:
                return sixteen(16 * rem(i, 2), div(i, 2) * _STORED_AT_ONCE, width, spoiled)

            if count:
                spoiled = lax.fori_loop(jnp.int32(2 * start), jnp.int32(2 * (start + count)), step, spoiled)
        return spoiled

    def combine(self, work: Work) -> Combine | None:
        softmax_warps = _COMBINE_BARRIER, self.config.softmax_groups * THREADS
        return Combine(self.partials, work.split, self.index, softmax_warps) if self.partials else None

    def output(self, work: Work) -> Output:
        thread = rem(self.index, THREADS)
        return Output(self.call.params, self.out_ref, self.lse_ref, work.rows, thread, self._unit)

    def _barriers_before(self, ring: int) -> int:
        """Q has one. A slot has two, and in a pair three."""
        return 1 + (1 + self.config.blocks) * sum(slots for _, slots in self.config.rings[:ring])

    def _barriers(self, first: Index | int, count: int, arrivals: int) -> Barriers:
        return Barriers(self.tmem_slot + (first + 1) * mbarrier.BYTES, count, arrivals)

    @property
    def _unit(self) -> float:
        return kv_tile.unit(self.call, self.config.reader)


@dataclasses.dataclass(frozen=True)
class BaseMainloop(abc.ABC):
    """What a kernel adds. `done` counts the block's earlier KV tiles, for the barriers' phases."""

    thread: Thread

    @property
    @abc.abstractmethod
    def barriers(self) -> Sequence[Barriers]: ...

    def each_piece(self, tile: KVTile, turn: Index, visit: Callable[[KVTile], None]) -> None:
        """In a gathering thread: what the block holds of this turn's tile."""
        visit(tile)

    @abc.abstractmethod
    def prepare_q(self, tmem: TmemAddress) -> None:
        """In a softmax thread, whose copies of Q have landed."""

    @abc.abstractmethod
    def multiply(self, tmem: TmemAddress, work: Work, done: Index) -> None:
        """In the products' warp."""

    @abc.abstractmethod
    def attend(self, tmem: TmemAddress, work: Fetch, done: Index) -> Predicate:
        """In a softmax thread. It ends with `Thread.store`, and returns what that does."""
