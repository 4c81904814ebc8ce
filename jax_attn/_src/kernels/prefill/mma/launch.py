"""On the host: one launch."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.common.combine import Partials
from jax_attn._src.kernels.common.wgmma import smem
from jax_attn._src.kernels.prefill.mma.config import Config
from jax_attn._src.kernels.prefill.mma.kernel import kernel
from jax_attn._src.kernels.prefill.mma.tile_scheduler import TileScheduler


def attend(call: Call, arch: Generation) -> tuple[Array, Array | None]:
    """The output, and the LSE if it is wanted."""
    config, rows = Config.of(call, arch), call.q.shape[:2]
    scheduler = TileScheduler.plan(call, config, config.resident_blocks(arch))
    channels, partials = config.passes[-1].stop, None
    if scheduler.partials:
        tile_rows = min(config.tokens, rows[0]) * config.heads
        partials = Partials.declare(scheduler.partials, scheduler.max_splits, tile_rows, channels)
    out, lse, _ = arch.launch(
        functools.partial(kernel, scheduler=scheduler),
        name="paged_prefill",
        blocks=scheduler.blocks,
        warpgroups=1,
        out_type=(
            jax.ShapeDtypeStruct((*rows, channels), call.out_dtype),
            jax.ShapeDtypeStruct(rows, jnp.float32) if call.with_lse else None,
            partials,
        ),
        scratch=(smem.buffer((config.shared_bytes,), jnp.int8),),
    )(call)
    return out, lse


def shared_bytes(call: Call, arch: Generation) -> int:
    return Config.of(call, arch).shared_bytes
