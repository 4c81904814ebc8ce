"""The static choices for one prefill call: its tiles, its GQA packing and its shared memory."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from jax_attn._src.call import Call
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.convert import needs_conversion
from jax_attn._src.kernels.common.wgmma.pack_gqa import PackGQA
from jax_attn._src.kernels.prefill.wgmma.gather import gathers
from jax_attn._src.kernels.prefill.wgmma.packed_rows import RowTile
from jax_attn._src.kernels.prefill.wgmma.pipeline import ProducerConsumerScratch
from jax_attn._src.kernels.prefill.wgmma.q_loader import QScratch
from jax_attn._src.kernels.prefill.wgmma.tma_store import OutputScratch
from jax_attn._src.kernels.refs import Barrier, SmemRef

CONSUMERS = 2  # warpgroups
BLOCK_Q = CONSUMERS * fragments.ROWS
_MIN_BLOCK_KV = 16  # the depth of one product
_MAX_STAGED = 192  # head_dim. A second buffer for a wider Q leaves room for tiles of only 32 keys.


class Scratch(NamedTuple):
    ping_pong: Barrier | None
    output: OutputScratch | RowTile  # for `TmaStore` or for `OutputScatter`
    q_loader: QScratch | None  # None for `QGather`
    # In registers it would spill from ptxas 13.3 on, and before 13.1 may be overwritten by the weights.
    q: RowTile
    k: ProducerConsumerScratch
    v: ProducerConsumerScratch
    own_tile: SmemRef  # for `OneWave`


@dataclasses.dataclass(frozen=True)
class Config:
    tuned: tuning.Prefill
    pack: PackGQA
    gathered: bool
    columns: int  # of q and the output as the kernel gets them
    scratch: Scratch

    @classmethod
    def of(cls, call: Call, arch: Architecture) -> "Config":
        cache, dtype, tuned = call.cache, call.q.dtype, _tuning(call, arch)
        pack = PackGQA(BLOCK_Q, fragments.ROWS if tuned.narrow else BLOCK_Q, call.group, call.q.shape[0])
        gathered = gathers(call, arch, tuned)
        shape = tuned.stages, tuned.block_kv, cache.head_dim
        k, v = (
            ProducerConsumerScratch.declare(arch, cache, shape, dtype, CONSUMERS, gathered=gathered)
            for _ in "kv"
        )
        # The interpreter has only TMA, so there XLA pads the rows to whole lines.
        columns = _padded(cache.head_dim) if arch.target.interpret else cache.head_dim
        whole_lines, tile = columns == _padded(columns), (BLOCK_Q, cache.head_dim)
        staged = whole_lines and (columns <= _MAX_STAGED or arch.target.interpret)
        scratch = Scratch(
            smem.barrier(count=2) if tuned.ping_pong and arch.target.interpret else None,
            OutputScratch.declare(arch, columns, call.out_dtype, pack)
            if whole_lines
            else RowTile.declare(tile, call.out_dtype, smem.line_elements(columns, call.out_dtype)),
            QScratch.declare(columns, dtype, pack) if staged else None,
            RowTile.declare(tile, dtype, smem.operand_line(arch, shape, dtype)),  # swizzled as K is
            k,
            v,
            smem.buffer((16,), jnp.int32),
        )
        return cls(tuned, pack, gathered, columns, scratch)


def _padded(columns: int) -> int:
    """A ragged copy may start at any row, so rows of queries and outputs must be whole aligned lines."""
    line = smem.COPY_ALIGNMENT // 2
    return -(-columns // line) * line


def _tuning(call: Call, arch: Architecture) -> tuning.Prefill:
    """The table's entry, with tiles of half the keys where a converted pool needs the shared memory."""
    tuned = arch.tuning(call.cache.head_dim).prefill
    if arch.target.interpret and call.cache.head_dim > _MAX_STAGED:
        tuned = dataclasses.replace(tuned, block_kv=min(tuned.block_kv, 32))
    if needs_conversion(call.cache, call.q.dtype) and not gathers(call, arch, tuned):
        tuned = dataclasses.replace(tuned, block_kv=max(tuned.block_kv // 2, _MIN_BLOCK_KV))
    return tuned
