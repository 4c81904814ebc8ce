"""A ragged, GQA-packed tile of queries on its way to the consumers, with a TMA copy for each head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.pack_gqa import PackGQA
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import WorkTile
from jax_attn._src.kernels.refs import Barrier, Fragment, GmemRef, Index, SmemRef


class QScratch(NamedTuple):
    rows: SmemRef  # [rows, head_dim]
    full: Barrier
    empty: Barrier

    @classmethod
    def declare(cls, columns: int, dtype: DTypeLike, pack: PackGQA) -> "QScratch":
        return cls(
            smem.ragged_buffer((pack.rows, columns), dtype),
            smem.barrier(arrivals=pack.group),
            smem.barrier(arrivals=pack.rows // fragments.ROWS),
        )


@dataclasses.dataclass(frozen=True)
class QLoader:
    """The producer loads a tile while the consumers still work on the one before."""

    arch: Architecture
    q_ref: GmemRef  # [total_q, q_heads, head_dim]
    pack: PackGQA
    scratch: QScratch
    operand: SmemRef  # the same rows as the tensor cores read them

    def produce(self, work: WorkTile) -> None:
        """Needs the buffer to be free: new, or after `acquire`."""
        group, place = self.pack.group, self.pack.place(work.queries)

        def copy(stride: int, head: Index) -> None:
            source = self.q_ref.at[
                pl.ds(work.queries.first_row - place.lead, stride), work.head * group + head
            ]
            self.arch.copy_in(source, self.scratch.rows.at[pl.ds(head * stride, stride)], self.scratch.full)

        for stride in self.pack.strides:  # A copy's size is static.
            heads = jnp.where(place.stride == stride, jnp.int32(group), jnp.int32(0))
            pl.loop(0, heads)(functools.partial(copy, stride))

    def acquire(self) -> None:
        """Waits until every consumer has taken its rows."""
        plgpu.barrier_wait(self.scratch.empty)

    def consume(self, warpgroup: Index, signed: Callable[[Fragment], Fragment]) -> SmemRef:
        """Moves a consumer's rows to where it keeps them until the work tile ends."""
        plgpu.barrier_wait(self.scratch.full)
        rows = fragments.load(self.arch, fragments.rows_of(self.scratch.rows, warpgroup))
        plgpu.barrier_arrive(self.scratch.empty)
        operand = fragments.rows_of(self.operand, warpgroup)
        fragments.store(self.arch, operand, signed(rows[:, : operand.shape[1]]))
        return operand

    def skip(self) -> None:
        """In place of `consume`, for a consumer that has no rows."""
        plgpu.barrier_wait(self.scratch.full)
        plgpu.barrier_arrive(self.scratch.empty)
