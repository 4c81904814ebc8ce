"""A consumer's rows of Q and of the output, moved by its own threads, 16 bytes at a time.

TMA starts only at a multiple of 128 bytes in shared memory, and of 8 rows in an operand. So a ragged tile's
rows must be whole lines, and Q needs a second buffer. This serves the head sizes that rule out either.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common import convert, ptx
from jax_attn._src.kernels.common.paged_kv import CHUNK, TileLayout
from jax_attn._src.kernels.common.ptx import SmemAddress
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.pack_gqa import PackGQA
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import WorkTile
from jax_attn._src.kernels.refs import Fragment, GmemRef, Index, Predicate, SmemRef

_THREADS = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowTile:
    ref: SmemRef  # [rows, head_dim], swizzled in tiles of 8 rows
    line: int = dataclasses.field(metadata={"static": True})  # the columns of such a tile

    @classmethod
    def declare(cls, shape: tuple[int, int], dtype: DTypeLike, line: int) -> "RowTile":
        return cls(smem.swizzled_buffer(shape, dtype, (8, line)), line)

    @property
    def layout(self) -> TileLayout:
        (rows, columns), size = self.ref.shape, self.ref.dtype.itemsize
        return TileLayout(rows, columns * size, self.line * size)

    def address(self) -> SmemAddress:
        return ptx.shared_address(self.ref, smem.swizzle((8, self.line), self.ref.dtype))


@dataclasses.dataclass(frozen=True)
class _Rows:
    arch: Architecture
    array: GmemRef  # [total_q, q_heads, head_dim]
    pack: PackGQA
    tile: RowTile
    warpgroup: Index

    def chunks(self, work: WorkTile) -> Iterator[tuple[SmemAddress, Pointer, Predicate]]:
        """This thread's chunk of the first line of each of its rows, and whether the row holds a query."""
        layout, tile, thread = self.tile.layout, self.tile.address(), rem(ptx.thread(), _THREADS)
        chunk, first_row = rem(thread, layout.chunks), self.warpgroup * fragments.ROWS
        for top in range(0, fragments.ROWS, _THREADS // layout.chunks):
            row = first_row + top + div(thread, layout.chunks)
            vector = self.pack.vector_index(work.queries, work.head, row, self.array.shape[1])
            pointer = Pointer(self.array).plus(chunk, CHUNK).plus(jnp.maximum(vector, 0), layout.row_bytes)
            yield tile + layout.offset(row, chunk), pointer, vector >= 0


class QGather(_Rows):
    """With `cp.async`, straight into the operand. The next work tile's copies run beside the epilogue."""

    def start(self, work: WorkTile) -> None:
        """Once this consumer's products with the last queries are complete. `wait` must follow."""
        self.arch.fence()
        for target, source, has_query in self.chunks(work):
            self.tile.layout.copy_row(target, source, ptx.thread(), ~has_query)
        ptx.commit_copies()

    def wait(self, work: WorkTile, negate: Predicate | bool) -> SmemRef:
        ptx.wait_for_copies(in_flight=0)

        @pl.when(negate)
        def _() -> None:
            for first, *_ in self.chunks(work):
                for line in range(self.tile.layout.lines):
                    convert.negate_chunk(first + line * self.tile.layout.line_stride)

        self.arch.fence()
        return fragments.rows_of(self.tile.ref, self.warpgroup)


class OutputScatter(_Rows):
    """Through shared memory, so that each store fills whole sectors."""

    def store(self, out: Fragment, work: WorkTile) -> None:
        fragments.exchange(fragments.rows_of(self.tile.ref, self.warpgroup), out)
        for source, target, has_query in self.chunks(work):
            pl.when(has_query)(functools.partial(self._send, source, target))

    def _send(self, source: SmemAddress, target: Pointer) -> None:
        layout = self.tile.layout
        chunks = [ptx.load(source, 4, jnp.int32, line * layout.line_stride) for line in range(layout.lines)]
        for line, words in enumerate(chunks):
            ptx.store(target, words, line * layout.line)
