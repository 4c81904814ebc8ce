"""Decode's epilogue, and the loader of its queries, which goes through the same buffer."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.partials import Partials
from jax_attn._src.kernels.refs import Barrier, Fragment, GmemRef, Index, PerRow, SmemRef
from jax_attn._src.scheduler.stream_k import UNSPLIT


class RowsScratch(NamedTuple):
    rows: SmemRef  # panels of the queries, and then of their output
    float32: SmemRef  # one panel: with more, two blocks would not fit an SM
    lse: SmemRef
    full: Barrier

    @classmethod
    def declare(cls, q: Array) -> "RowsScratch":
        rows = smem.panel_buffer(fragments.ROWS, q.shape[-1], q.dtype)
        return cls(
            rows,
            smem.panel_buffer(fragments.ROWS, q.shape[-1], jnp.float32, at_most=1),
            smem.buffer((fragments.ROWS,), jnp.float32),
            smem.barrier(arrivals=rows.shape[0]),
        )


@dataclasses.dataclass(frozen=True)
class QLoader:
    arch: Architecture
    q_ref: GmemRef  # [batch, q_heads, head_dim]
    heads: int
    scratch: RowsScratch

    def start(self, seq: Index, first_head: Index) -> None:
        self.arch.wait_for_copies_out(read_only=True)
        for panel, columns in self._panels():
            source = self.q_ref.at[seq, pl.ds(first_head, self.heads), columns]
            self.arch.copy_in(source, panel.at[: self.heads], self.scratch.full)

    def wait(self) -> Fragment:
        plgpu.barrier_wait(self.scratch.full)
        return jnp.concatenate([fragments.load(self.arch, panel) for panel, _ in self._panels()], axis=1)

    def _panels(self) -> smem.Panels:
        (panels,) = smem.passes(self.scratch.rows, self.q_ref.shape[-1])
        return panels


@dataclasses.dataclass(frozen=True)
class Epilogue:
    arch: Architecture
    out_ref: GmemRef  # [batch, q_heads, head_dim]
    lse_ref: GmemRef | None  # [batch, q_heads]
    partials: Partials | None
    heads: int
    scratch: RowsScratch

    def store(self, out: Fragment, lse: PerRow, seq: Index, first_head: Index, partial: Index) -> None:
        def to_output() -> None:
            self.scratch.lse[...] = lse
            self._send(out, self.out_ref.at[seq, pl.ds(first_head, self.heads)])
            if (lse_ref := self.lse_ref) is not None:

                @pl.loop(0, self.heads)
                def _(head: Index) -> None:
                    lse_ref[seq, first_head + head] = self.scratch.lse[head]

        def to_partial(partials: Partials) -> None:
            partials.lses[partial] = lse
            self._send(out, partials.outs.at[partial])

        if (partials := self.partials) is None:
            to_output()
        else:
            lax.cond(partial == UNSPLIT, to_output, lambda: to_partial(partials))

    def flush(self) -> None:
        self.arch.wait_for_copies_out()

    def _send(self, out: Fragment, target: GmemRef) -> None:
        buffer = self.scratch.rows if target.dtype == self.scratch.rows.dtype else self.scratch.float32
        for panels in smem.passes(buffer, out.shape[1]):
            self.arch.wait_for_copies_out(read_only=True)
            for panel, columns in panels:
                fragments.store(self.arch, panel, out[:, columns])
                self.arch.copy_out(panel.at[: target.shape[0]], target.at[:, columns])
