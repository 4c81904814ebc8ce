"""The static choices for one decode call: its tile scheduler and its shared memory."""

import dataclasses
from typing import NamedTuple

from jax_attn._src.call import Call
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments, smem
from jax_attn._src.kernels.common.wgmma.combine import CombineScratch
from jax_attn._src.kernels.common.wgmma.convert import needs_conversion
from jax_attn._src.kernels.common.wgmma.pack_gqa import GroupSlices
from jax_attn._src.kernels.common.wgmma.partials import CombineParams
from jax_attn._src.kernels.common.wgmma.pipeline import PipelineScratch
from jax_attn._src.kernels.decode.plain.append import AppendScratch
from jax_attn._src.kernels.decode.plain.epilogue import RowsScratch
from jax_attn._src.kernels.decode.plain.tile_scheduler import SplitKV, TileScheduler
from jax_attn._src.kernels.refs import Barrier, SmemRef

_MAX_CONVERTED_WITH_Q_IN_REGISTERS = 192  # head_dim


class ClusterScratch(NamedTuple):
    barrier: Barrier
    combine: CombineScratch


class Scratch(NamedTuple):
    cluster: ClusterScratch | None
    operand: SmemRef | None
    q_operand: SmemRef | None
    k: PipelineScratch
    v: PipelineScratch
    rows: RowsScratch
    append: AppendScratch | None


@dataclasses.dataclass(frozen=True)
class Config:
    slices: GroupSlices
    scheduler: TileScheduler
    combine: CombineParams
    scratch: Scratch

    @classmethod
    def of(cls, call: Call, arch: Architecture) -> "Config":
        tuned, slices = arch.tuning(call.cache.head_dim).plain_decode, GroupSlices(call.group, fragments.ROWS)
        scheduler = TileScheduler.plan(call, call.cache.kv_heads * slices.count, tuned, arch.target.num_sms)
        combine = CombineParams(slices.heads, slices.heads, scheduler.side_by_side, scheduler.splits)
        return cls(slices, scheduler, combine, _scratch(call, arch, scheduler))


def _scratch(call: Call, arch: Architecture, scheduler: TileScheduler) -> Scratch:
    q, cache, head_dim = call.q, call.cache, call.cache.head_dim
    converted = needs_conversion(cache, q.dtype)
    shape = _stages(call, arch, scheduler.tuned), scheduler.tuned.block_kv, head_dim
    cluster = operand = q_operand = None
    if scheduler.split_kv is SplitKV.CLUSTER:
        cluster = ClusterScratch(arch.cluster_barrier(), CombineScratch.declare(head_dim, call.out_dtype))
    if converted:
        operand = smem.operand_buffer(arch, shape[1:], q.dtype)
    # Where the weights are as wide as the queries, ptxas before 13.1 gives both the same registers.
    if head_dim <= scheduler.tuned.block_kv or (converted and head_dim > _MAX_CONVERTED_WITH_Q_IN_REGISTERS):
        line = smem.operand_line(arch, shape, q.dtype)
        q_operand = smem.swizzled_buffer((fragments.ROWS, head_dim), q.dtype, (8, line))
    k, v = (PipelineScratch.declare(arch, cache, shape, converted=converted) for _ in "kv")
    append = AppendScratch.declare(cache) if call.new else None
    return Scratch(cluster, operand, q_operand, k, v, RowsScratch.declare(q), append)


def _stages(call: Call, arch: Architecture, tuned: tuning.PlainDecode) -> int:
    """As many as fill the bytes that the table plans for: more for FP8, and fewer for padded rows."""
    cache, converted = call.cache, needs_conversion(call.cache, call.q.dtype)
    one = PipelineScratch.declare(arch, cache, (1, tuned.block_kv, cache.head_dim), converted=converted)
    planned = tuned.stages * cache.head_dim * call.q.dtype.itemsize
    return max(planned // (one.tiles.shape[-1] * cache.dtype.itemsize), min(tuned.stages, 2))
