"""Prefill's epilogue: a ragged, GQA-packed tile of outputs on its way out through shared memory."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.pack_gqa import PackGQA
from jax_attn._src.kernels.common.wgmma.partials import Partials
from jax_attn._src.kernels.common.wgmma.smem import Panels
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import WorkTile
from jax_attn._src.kernels.refs import Barrier, Fragment, GmemRef, Index, PerRow, Predicate, SmemRef
from jax_attn._src.scheduler.stream_k import UNSPLIT


class EpilogueScratch(NamedTuple):
    out: SmemRef  # [panels, rows, columns]; a wider output goes through in several passes
    full: Barrier
    empty: Barrier

    @classmethod
    def declare(cls, arch: Architecture, columns: int, dtype: DTypeLike, pack: PackGQA) -> "EpilogueScratch":
        return cls(
            smem.panel_buffer(pack.rows, columns, dtype, at_most=arch.output_panels),
            smem.barrier(arrivals=pack.rows // fragments.ROWS),
            smem.barrier(),
        )


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Every consumer stores its rows here. The last, which runs behind the others, sends them."""

    arch: Architecture
    out_ref: GmemRef  # [total_q, q_heads, head_dim]
    lse_ref: GmemRef | None  # [total_q, q_heads]; in the interpreter [query tiles, kv_heads, rows]
    partials: Partials | None
    pack: PackGQA
    scratch: EpilogueScratch

    def prepare(self, warpgroup: Index, work: WorkTile) -> None:
        """Once before each `store`. Called early, it lets the consumer in front store its rows and go on."""
        pl.when(True if self.partials is None else work.partial == UNSPLIT)(lambda: self._free(warpgroup))

    def store(self, warpgroup: Index, out: Fragment, lse: PerRow, work: WorkTile) -> None:
        rows = pl.ds(warpgroup * fragments.ROWS, fragments.ROWS)

        def to_output() -> None:
            if self.lse_ref is not None:
                self._store_lse(self.lse_ref, warpgroup, lse, work)
            self._pass_through(warpgroup, out, work)

        def to_partial(partials: Partials) -> None:
            """Its rows are not ragged, and four threads fill a sector, so it needs no shared memory."""
            partials.lses[work.partial, rows] = lse
            fragments.store_global(self.arch, partials.outs.at[work.partial, rows], out)

        if (partials := self.partials) is None:
            to_output()
        else:
            lax.cond(work.partial == UNSPLIT, to_output, lambda: to_partial(partials))

    def flush(self) -> None:
        self.arch.wait_for_copies_out()

    def _store_lse(self, lse_ref: GmemRef, warpgroup: Index, lse: PerRow, work: WorkTile) -> None:
        top, group = warpgroup * fragments.ROWS, self.pack.group
        if self.arch.target.interpret:  # It cannot scatter.
            lse_ref[work.index, work.head, pl.ds(top, fragments.ROWS)] = lse
            return
        row, place = fragments.row_numbers() + top, self.pack.place(work.queries)
        head, token = lax.div(row, place.stride), lax.rem(row, place.stride) - place.lead
        index = (token + work.queries.first_row) * lse_ref.shape[1] + (head + work.head * group)
        live = (head < group) & (token >= 0) & (token < work.queries.tokens)
        fragments.scatter(lse_ref, jnp.where(live, index, jnp.int32(-1)), lse)

    def _sends(self, warpgroup: Index) -> Predicate:
        return warpgroup == self.pack.rows // fragments.ROWS - 1

    def _free(self, warpgroup: Index) -> None:
        @pl.when(self._sends(warpgroup))
        def _() -> None:
            self.arch.wait_for_copies_out(read_only=True)
            plgpu.barrier_arrive(self.scratch.empty)

    def _pass_through(self, warpgroup: Index, out: Fragment, work: WorkTile) -> None:
        if padding := -out.shape[1] % self.scratch.out.shape[-1]:
            out = jnp.concatenate([out, fragments.zeros(padding)], axis=1)
        for number, panels in enumerate(smem.passes(self.scratch.out, out.shape[1])):
            if number:
                self._free(warpgroup)
            self._pass(panels, warpgroup, out, work)

    def _pass(self, panels: Panels, warpgroup: Index, out: Fragment, work: WorkTile) -> None:
        plgpu.barrier_wait(self.scratch.empty)
        for panel, columns in panels:
            fragments.store(self.arch, fragments.rows_of(panel, warpgroup), out[:, columns])
        plgpu.barrier_arrive(self.scratch.full)

        @pl.when(self._sends(warpgroup))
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
