"""Decode on the host: one launch."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.common.combine import Partials
from jax_attn._src.kernels.common.wgmma import smem
from jax_attn._src.kernels.decode.config import Config
from jax_attn._src.kernels.decode.kernel import kernel
from jax_attn._src.kernels.decode.tile_scheduler import TileScheduler


def attend(call: Call, arch: Generation) -> tuple[Array, Array | None, Cache]:
    """The output, the LSE if it is wanted, and the cache, to which `call.new` is appended first."""
    q, pools, config = call.q, call.cache.arrays, Config.of(call, arch)
    scheduler = TileScheduler.plan(call, config, config.resident_blocks(arch))
    partials = None
    if scheduler.max_splits > 1:
        partials = Partials.declare(
            2 * scheduler.blocks, scheduler.max_splits, config.tokens * config.heads, config.channels
        )
    written = kernel_refs(pools) if call.new else ()
    out, lse, _ = arch.launch(
        functools.partial(kernel, scheduler=scheduler, written=written),
        name="paged_decode",
        blocks=scheduler.blocks,
        warpgroups=1,
        out_type=(
            jax.ShapeDtypeStruct((*q.shape[:2], config.channels), call.out_dtype),
            jax.ShapeDtypeStruct(q.shape[:2], jnp.float32) if call.with_lse else None,
            partials,
        ),
        scratch=(smem.buffer((config.shared_bytes,), jnp.int8),),
    )(call.with_pools(() if written else pools))
    return out, lse, call.with_pools(jax.tree.map(jax.freeze, written) or pools).cache


def shared_bytes(call: Call, arch: Generation) -> int:
    return Config.of(call, arch).shared_bytes
