"""The decode kernel: a block reads one KV head of one sequence at a time, for all the heads of its group.

A single warpgroup issues the loads and computes. The group is padded to the 64 rows of a product; rows do not
mix, so the padding may hold anything. With two blocks an SM, one loads while the other changes work tiles.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import rem
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.common.wgmma.combine import Combine
from jax_attn._src.kernels.common.wgmma.pack_gqa import Placement
from jax_attn._src.kernels.common.wgmma.paged_kv import PagedKV
from jax_attn._src.kernels.common.wgmma.partials import CombineInfo, Partials
from jax_attn._src.kernels.common.wgmma.pipeline import KVPipeline
from jax_attn._src.kernels.common.wgmma.records import Records
from jax_attn._src.kernels.common.wgmma.scores import RowHeads, TileOptions
from jax_attn._src.kernels.decode.plain.append import FusedAppend
from jax_attn._src.kernels.decode.plain.config import Config, Scratch
from jax_attn._src.kernels.decode.plain.epilogue import Epilogue, QLoader
from jax_attn._src.kernels.decode.plain.mainloop import Mainloop
from jax_attn._src.kernels.refs import GmemRef, Index
from jax_attn._src.scheduler.stream_k import WorkRange
from jax_attn._src.scheduler.tiles import QueryTile


def kernel(
    arch: Architecture,
    block: Index,
    call: Call,
    out_ref: GmemRef,
    lse_ref: GmemRef | None,
    partials: Partials | None,
    infos: Records[CombineInfo] | None,
    scratch: Scratch,
    *,
    config: Config,
    written: tuple[GmemRef, ...],
) -> None:
    call, scheduler, slices = call.with_pools(written or call.cache.arrays), config.scheduler, config.slices
    pools, block_kv = call.cache.pools(), scheduler.tuned.block_kv
    k, v = KVPipeline(arch, pools[0], scratch.k), KVPipeline(arch, pools[1], scratch.v)
    q = QLoader(arch, call.q, slices.heads, scratch.rows)
    epilogue = Epilogue(arch, out_ref, lse_ref, partials, slices.heads, scratch.rows)
    work_range = scheduler.work_range(block, call)

    def attend(index: Index, first_step: Index) -> Index:
        split = work_range.split(index, block)
        seq, head_tile = scheduler.seq_and_head_tile(block, split.work_tile)
        head = slices.kv_head(head_tile)
        heads = RowHeads(slices.first_head(head_tile), slices.heads, fragments.row_numbers)
        q.start(seq, heads.first)
        query = QueryTile.of_decode(seq, call.meta.entries[seq], call.meta, call.cache, call.mask)
        all_tiles = query.kv_tiles(call.mask, block_kv)
        tiles = all_tiles.split(split.first, split.stop)
        if call.new and scratch.append:
            append = FusedAppend(arch, pools, call.new, scratch.append)
            reads_new_token = (tiles.count > 0) & (tiles.stop == all_tiles.stop)
            pl.when(reads_new_token)(lambda: append.write(call.meta, query, head))

        paged_kv = PagedKV(call.meta, call.cache, query, head, block_kv)
        mainloop = Mainloop(arch, paged_kv, tiles, first_step, k, v, scratch.operand, scratch.q_operand)
        invalid = mainloop.prologue()
        options = TileOptions(arch, call, query, head, heads)
        softmax, acc, invalid = mainloop.run(options.rows(options.signed(q.wait()), query.position), invalid)
        epilogue.store(*options.finish(softmax, acc, invalid, split.partial), seq, heads.first, split.partial)
        return first_step + tiles.count

    lax.fori_loop(jnp.int32(0), work_range.count, attend, jnp.int32(0))
    epilogue.flush()
    if infos is not None:  # The combine is the next launch.
        infos[block] = _combine_info(config, block, work_range, work_range.opened_splits)
    elif partials is not None and scratch.cluster:
        arch.cluster_sync(scratch.cluster.barrier)
        worker, workers = rem(block, scheduler.splits), scheduler.splits
        first, info = block - worker, _combine_info(config, block, work_range, jnp.int32(workers))
        combine = Combine(
            arch, partials, config.combine, out_ref, lse_ref, call.params.sinks, scratch.cluster.combine
        )
        combine.run(first, info, worker=worker, workers=workers)


def _combine_info(config: Config, block: Index, work_range: WorkRange, splits: Index) -> CombineInfo:
    seq, head_tile = config.scheduler.seq_and_head_tile(block, work_range.end.work_tile)
    one = jnp.int32(1)
    return CombineInfo(splits, seq, one, config.slices.first_head(head_tile), Placement(one, jnp.int32(0)))
