"""Prefill's epilogue: a consumer's rows go to the output and the LSE, or to a partial."""

import dataclasses

from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.common.wgmma.pack_gqa import PackGQA
from jax_attn._src.kernels.common.wgmma.partials import Partials
from jax_attn._src.kernels.prefill.wgmma.packed_rows import OutputScatter
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import WorkTile
from jax_attn._src.kernels.prefill.wgmma.tma_store import TmaStore
from jax_attn._src.kernels.refs import Fragment, GmemRef, Index, PerRow
from jax_attn._src.scheduler.stream_k import UNSPLIT


@dataclasses.dataclass(frozen=True)
class Epilogue:
    arch: Architecture
    output: TmaStore | OutputScatter
    lse_ref: GmemRef | None  # [total_q, q_heads]; in the interpreter [query tiles, kv_heads, rows]
    partials: Partials | None
    pack: PackGQA
    warpgroup: Index

    def prepare(self, work: WorkTile) -> None:
        """Once before each `store`."""
        if isinstance(self.output, TmaStore):
            pl.when(True if self.partials is None else work.partial == UNSPLIT)(self.output.free)

    def store(self, out: Fragment, lse: PerRow, work: WorkTile) -> None:
        rows = pl.ds(self.warpgroup * fragments.ROWS, fragments.ROWS)

        def to_output() -> None:
            if self.lse_ref is not None:
                self._store_lse(self.lse_ref, lse, work)
            self.output.store(out, work)

        def to_partial(partials: Partials) -> None:
            """Its rows are not ragged, and four threads fill a sector, so it needs no shared memory."""
            partials.lses[work.partial, rows] = lse
            fragments.store_global(self.arch, partials.outs.at[work.partial, rows], out)

        if (partials := self.partials) is None:
            to_output()
        else:
            lax.cond(work.partial == UNSPLIT, to_output, lambda: to_partial(partials))

    def flush(self) -> None:
        if isinstance(self.output, TmaStore):
            self.output.flush()

    def _store_lse(self, lse_ref: GmemRef, lse: PerRow, work: WorkTile) -> None:
        top = self.warpgroup * fragments.ROWS
        if self.arch.target.interpret:  # It cannot scatter.
            lse_ref[work.index, work.head, pl.ds(top, fragments.ROWS)] = lse
            return
        row = fragments.row_numbers() + top
        fragments.scatter(
            lse_ref, self.pack.vector_index(work.queries, work.head, row, lse_ref.shape[1]), lse
        )
