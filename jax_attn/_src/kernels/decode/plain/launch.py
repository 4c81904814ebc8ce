"""Decode on the host: launch the kernel, and combine the KV splits that it leaves."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import smem
from jax_attn._src.kernels.common.wgmma.combine import combine
from jax_attn._src.kernels.common.wgmma.partials import CombineInfo, Partials
from jax_attn._src.kernels.common.wgmma.records import Records
from jax_attn._src.kernels.decode.plain.config import Config
from jax_attn._src.kernels.decode.plain.kernel import kernel
from jax_attn._src.kernels.decode.plain.tile_scheduler import SplitKV


def attend(call: Call, arch: Architecture) -> tuple[Array, Array | None, Cache]:
    """The output, the LSE if it is wanted, and the cache, to which `call.new` is appended first."""
    q, pools, config = call.q, call.cache.arrays, Config.of(call, arch)
    blocks, split_kv = config.scheduler.blocks, config.scheduler.split_kv
    written = kernel_refs(pools) if call.new else ()
    out, lse, partials, infos = arch.launch(
        functools.partial(kernel, config=config, written=written),
        name="paged_decode",
        blocks=blocks,
        cluster=config.scheduler.splits if split_kv is SplitKV.CLUSTER else 1,
        warpgroups=1,
        out_type=(
            jax.ShapeDtypeStruct(q.shape, call.out_dtype),
            jax.ShapeDtypeStruct(q.shape[:2], jnp.float32) if call.with_lse else None,
            None if split_kv is SplitKV.NONE else Partials.declare(blocks, config.slices.heads, q.shape[-1]),
            Records.declare(blocks, CombineInfo.blank()) if split_kv is SplitKV.STREAM_K else None,
        ),
        sums_across_warps=split_kv is SplitKV.STREAM_K,
        scratch=config.scratch,
    )(call.with_pools(() if written else pools))
    if split_kv is SplitKV.STREAM_K:
        out, lse = combine(arch, out, lse, partials, infos, call.params.sinks, config.combine)
    return out, lse, call.with_pools(jax.tree.map(jax.freeze, written) or pools).cache


def shared_bytes(call: Call, arch: Architecture) -> int:
    scratch = Config.of(call, arch).scratch
    return smem.size(scratch._replace(cluster=None)) + 1024  # for its sum across warps
