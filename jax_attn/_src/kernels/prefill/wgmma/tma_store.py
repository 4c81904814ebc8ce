"""A ragged, GQA-packed tile of outputs on its way out through shared memory, by TMA."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.pack_gqa import PackGQA
from jax_attn._src.kernels.common.wgmma.smem import Panels
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import WorkTile
from jax_attn._src.kernels.refs import Barrier, Fragment, GmemRef, Index, Predicate, SmemRef


class OutputScratch(NamedTuple):
    out: SmemRef  # [panels, rows, columns]; a wider output goes through in several passes
    full: Barrier
    empty: Barrier

    @classmethod
    def declare(cls, arch: Architecture, columns: int, dtype: DTypeLike, pack: PackGQA) -> "OutputScratch":
        return cls(
            smem.panel_buffer(pack.rows, columns, dtype, at_most=arch.output_panels),
            smem.barrier(arrivals=pack.rows // fragments.ROWS),
            smem.barrier(),
        )


@dataclasses.dataclass(frozen=True)
class TmaStore:
    """Every consumer stores its rows here. The last, which runs behind the others, sends them."""

    arch: Architecture
    out_ref: GmemRef  # [total_q, q_heads, head_dim]
    pack: PackGQA
    scratch: OutputScratch
    warpgroup: Index

    def free(self) -> None:
        """Once before each `store`. Called early, it lets the consumer in front store its rows and go on."""

        @pl.when(self._sends)
        def _() -> None:
            self.arch.wait_for_copies_out(read_only=True)
            plgpu.barrier_arrive(self.scratch.empty)

    def store(self, out: Fragment, work: WorkTile) -> None:
        if padding := -out.shape[1] % self.scratch.out.shape[-1]:
            out = jnp.concatenate([out, fragments.zeros(padding)], axis=1)
        for number, panels in enumerate(smem.passes(self.scratch.out, out.shape[1])):
            if number:
                self.free()
            self._pass(panels, out, work)

    def flush(self) -> None:
        self.arch.wait_for_copies_out()

    @property
    def _sends(self) -> Predicate:
        return self.warpgroup == self.pack.rows // fragments.ROWS - 1

    def _pass(self, panels: Panels, out: Fragment, work: WorkTile) -> None:
        plgpu.barrier_wait(self.scratch.empty)
        for panel, columns in panels:
            fragments.store(self.arch, fragments.rows_of(panel, self.warpgroup), out[:, columns])
        plgpu.barrier_arrive(self.scratch.full)

        @pl.when(self._sends)
        def _() -> None:
            plgpu.barrier_wait(self.scratch.full)
            self._send_ragged(work, panels)
            self.arch.commit_copies_out()

    def _send_ragged(self, work: WorkTile, panels: Panels) -> None:
        """Copy sizes are static, so a ragged number of tokens goes out as a sum of powers of two."""
        queries, group, place = work.queries, self.pack.group, self.pack.place(work.queries)

        def send(size: int, head: Index) -> None:
            done = queries.tokens & (size - 1)
            rows = pl.ds(head * place.stride + place.lead + done, size)
            q_rows = pl.ds(queries.first_row + done, size)
            for panel, columns in panels:
                target = self.out_ref.at[q_rows, work.head * group + head, columns]
                self.arch.copy_out(panel.at[rows], target, commit=False)

        for bit in range(self.pack.tokens.bit_length()):
            heads = jnp.where(queries.tokens & (1 << bit) != 0, jnp.int32(group), jnp.int32(0))
            pl.loop(0, heads)(functools.partial(send, 1 << bit))
