"""The split-KV combine: from the partials of a work tile to its output, a few rows at a time."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.core.integers import cdiv, div, rem
from jax_attn._src.core.scores import with_sinks
from jax_attn._src.core.softmax import SplitSoftmax
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.partials import COMBINED_ROWS as _ROWS
from jax_attn._src.kernels.common.wgmma.partials import CombineInfo, CombineParams, Partials
from jax_attn._src.kernels.common.wgmma.records import Records
from jax_attn._src.kernels.common.wgmma.scores import RowHeads
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.refs import Fragment, GmemRef, Index, PerRow, SmemRef
from jax_attn._src.scheduler.stream_k import partial_index

_MAX_AT_ONCE = 8  # partials whose loads are in flight together
_BLOCKS_PER_SM = 4


class CombineScratch(NamedTuple):
    out: SmemRef  # [rows, head_dim]
    lse: SmemRef  # [rows]

    @classmethod
    def declare(cls, head_dim: int, dtype: DTypeLike) -> "CombineScratch":
        out = smem.plain_buffer((_ROWS, head_dim), dtype, row_by_row=False)
        return cls(out, smem.buffer((_ROWS,), jnp.float32))


@dataclasses.dataclass(frozen=True)
class Combine:
    arch: Architecture
    partials: Partials
    params: CombineParams
    out_ref: GmemRef  # [total_q, q_heads, head_dim]
    lse_ref: GmemRef | None  # [total_q, q_heads]
    sinks_ref: GmemRef | None  # [q_heads]
    scratch: CombineScratch

    @property
    def head_dim(self) -> int:
        return self.partials.outs.shape[-1]

    def run(self, block: Index, info: CombineInfo, *, worker: Index, workers: int) -> None:
        """Does one worker's share of the rows of the work tile whose first split `block` had."""
        rows = jnp.where(info.splits > 0, self.params.heads * info.place.stride, jnp.int32(0))

        @pl.loop(jnp.int32(0), cdiv(jnp.maximum(cdiv(rows, _ROWS) - worker, 0), workers))
        def _(turn: Index) -> None:
            top = (turn * workers + worker) * _ROWS
            out, lse = self._combined(block, info.splits, top)
            if (sinks_ref := self.sinks_ref) is not None:
                out, lse = with_sinks(out, lse, self._heads(info, top).gather(lambda head: sinks_ref[head]))
            self.scratch.lse[...] = lse
            fragments.store(self.arch, self.scratch.out.at[:, : self.head_dim], out)
            pl.loop(jnp.int32(0), jnp.minimum(rows - top, _ROWS))(functools.partial(self._send, info, top))
            self.arch.commit_copies_out()
            self.arch.wait_for_copies_out()

    def _heads(self, info: CombineInfo, top: Index) -> RowHeads:
        layout = fragments.few_rows((_ROWS, self.head_dim)).reduce(1)
        row = plgpu.broadcasted_iota(jnp.int32, (_ROWS,), 0, layout=layout) + top
        return RowHeads(info.first_head, self.params.heads, lambda: lax.div(row, info.place.stride))

    def _combined(self, block: Index, splits: Index, top: Index) -> tuple[Fragment, PerRow]:
        shape, at_once = (_ROWS, self.head_dim), min(max(self.params.usual_splits, 2), _MAX_AT_ONCE)
        layout = fragments.few_rows(shape)

        def load(split: Index) -> tuple[Fragment, PerRow]:
            its_block = block + jnp.minimum(split, splits - 1) * self.params.block_stride
            rows = partial_index(its_block, split == 0), pl.ds(top, _ROWS)
            out = versions.load(self.partials.outs.at[rows], layout=layout, optimized=False)
            lse = versions.load(self.partials.lses.at[rows], layout=layout.reduce(1), optimized=False)
            return out, lse + jnp.where(split < splits, jnp.float32(0), jnp.float32(-jnp.inf))

        def add(turn: Index, softmax: SplitSoftmax) -> SplitSoftmax:
            return softmax.add([load(turn * at_once + split) for split in range(at_once)])

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)
        empty = SplitSoftmax.empty(plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), layout.reduce(1)), zeros)
        return lax.fori_loop(jnp.int32(0), cdiv(splits, at_once), add, empty).finish()

    def _send(self, info: CombineInfo, top: Index, row: Index) -> None:
        head = info.first_head + lax.div(top + row, info.place.stride)
        token = lax.rem(top + row, info.place.stride) - info.place.lead

        @pl.when((token >= 0) & (token < info.tokens))
        def _() -> None:
            target = self.out_ref.at[info.first_row + token, pl.ds(head, 1), : self.head_dim]
            self.arch.copy_out(self.scratch.out.at[pl.ds(row, 1), : self.head_dim], target, commit=False)
            if self.lse_ref is not None:
                self.lse_ref[info.first_row + token, head] = self.scratch.lse[row]


def combine(
    arch: Architecture,
    out: Array,
    lse: Array | None,
    partials: Partials,
    infos: Records[CombineInfo],
    sinks: Array | None,
    params: CombineParams,
) -> tuple[Array, Array | None]:
    """Fills in the rows of the work tiles that were split, in place, in a launch of its own."""
    out_ref, lse_ref = kernel_refs((out, lse))
    workers = min(pl.cdiv(params.rows, _ROWS), max(_BLOCKS_PER_SM * arch.target.num_sms // len(infos), 1))

    def kernel(
        arch: Architecture,
        block: Index,
        partials: Partials,
        infos: Records[CombineInfo],
        sinks_ref: GmemRef | None,
        scratch: CombineScratch,
    ) -> None:
        first = div(block, workers)
        combine = Combine(arch, partials, params, out_ref, lse_ref, sinks_ref, scratch)
        combine.run(first, infos[first], worker=rem(block, workers), workers=workers)

    arch.launch(
        kernel,
        name="paged_combine",
        blocks=len(infos) * workers,
        warpgroups=1,
        out_type=(),
        scratch=CombineScratch.declare(partials.outs.shape[-1], out.dtype),
    )(partials, infos, sinks)
    return jax.tree.map(jax.freeze, (out_ref, lse_ref))
