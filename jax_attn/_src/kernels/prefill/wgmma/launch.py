"""Prefill on the host: schedule, launch the kernel, and combine the KV splits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import smem
from jax_attn._src.kernels.common.wgmma.combine import combine
from jax_attn._src.kernels.common.wgmma.partials import CombineParams, Partials
from jax_attn._src.kernels.prefill.wgmma.config import BLOCK_Q, CONSUMERS, Config
from jax_attn._src.kernels.prefill.wgmma.kernel import kernel
from jax_attn._src.kernels.prefill.wgmma.planner import Planner
from jax_attn._src.kernels.prefill.wgmma.tile_scheduler import TileScheduler


def attend(call: Call, arch: Architecture) -> tuple[Array, Array | None]:
    (total_q, q_heads, head_dim), kv_heads, config = call.q.shape, call.cache.kv_heads, Config.of(call, arch)
    pack, planner = config.pack, Planner.of(call, config.pack, config.tuned, arch.target.num_sms)
    scheduler, infos = planner.plan(call, arch)
    q = jnp.pad(call.q, ((0, 0), (0, 0), (0, config.columns - head_dim)))
    lse_shape = (planner.query_tiles, kv_heads, BLOCK_Q) if arch.target.interpret else (total_q, q_heads)
    out, lse, partials = arch.launch(
        functools.partial(kernel, config=config),
        name="paged_prefill",
        blocks=scheduler.blocks,
        warpgroups=CONSUMERS + 1,
        out_type=(
            jax.ShapeDtypeStruct(q.shape, call.out_dtype),
            jax.ShapeDtypeStruct(lse_shape, jnp.float32) if call.with_lse else None,
            None if infos is None else Partials.declare(scheduler.blocks, BLOCK_Q, head_dim),
        ),
        scratch=config.scratch,
    )(dataclasses.replace(call, q=q), scheduler)
    if call.with_lse and arch.target.interpret:
        assert isinstance(scheduler, TileScheduler)
        lse = pack.unpack(lse, scheduler.query_tiles[:])
    if infos is not None:
        usual_splits = -(-scheduler.blocks // (planner.query_tiles * kv_heads))
        params = CombineParams(
            call.group, call.group * pack.tokens, block_stride=1, usual_splits=usual_splits
        )
        out, lse = combine(arch, out, lse, partials, infos, call.params.sinks, params)
    return out[..., :head_dim], lse


def shared_bytes(call: Call, arch: Architecture) -> int:
    return smem.size(Config.of(call, arch).scratch)
