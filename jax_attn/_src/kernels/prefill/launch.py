"""Prefill on the host: schedule, launch the kernel, and combine the KV splits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.kernels.arch.base import Architecture
from jax_attn._src.kernels.common import smem
from jax_attn._src.kernels.common.combine import combine
from jax_attn._src.kernels.common.partials import CombineParams, Partials
from jax_attn._src.kernels.prefill.config import BLOCK_Q, CONSUMERS, Config, padded
from jax_attn._src.kernels.prefill.kernel import kernel
from jax_attn._src.kernels.prefill.tile_scheduler import TileScheduler


def attend(call: Call, arch: Architecture) -> tuple[Array, Array | None]:
    head_dim, config = call.cache.head_dim, Config.of(call, arch)
    scheduler = TileScheduler.plan(call, config.pack, config.tuned, arch.target.num_sms)
    q = jnp.pad(call.q, ((0, 0), (0, 0), (0, padded(head_dim) - head_dim)))
    one_pass = functools.partial(_one_pass, dataclasses.replace(call, q=q), arch, config, scheduler)
    outs, lses = zip(*map(one_pass, range(0, head_dim, config.v_columns)), strict=True)
    return jnp.concatenate(outs, axis=-1), lses[0]


def shared_bytes(call: Call, arch: Architecture) -> int:
    return smem.size(Config.of(call, arch).scratch)


def _one_pass(
    call: Call, arch: Architecture, config: Config, scheduler: TileScheduler, left: int
) -> tuple[Array, Array | None]:
    """For the columns of V from `left` on."""
    pack, width, kv_heads = config.pack, config.v_columns, call.cache.kv_heads
    lse_type = jax.ShapeDtypeStruct((len(scheduler.query_tiles), kv_heads, BLOCK_Q), jnp.float32)
    out, lse, partials = arch.launch(
        functools.partial(kernel, config=config, columns=slice(left, left + width)),
        name="paged_prefill",
        blocks=scheduler.blocks,
        warpgroups=CONSUMERS + 1,
        out_type=(
            jax.ShapeDtypeStruct((*call.q.shape[:2], padded(width)), call.out_dtype),
            lse_type if call.with_lse else None,
            Partials.declare(scheduler.blocks, BLOCK_Q, width) if scheduler.split_kv else None,
        ),
        scratch=config.scratch,
    )(call, scheduler)
    if call.with_lse:
        lse = pack.unpack(lse, scheduler.query_tiles[:])
    if scheduler.split_kv:
        usual_splits = -(-scheduler.blocks // (len(scheduler.query_tiles) * kv_heads))
        params = CombineParams(
            call.group, call.group * pack.tokens, block_stride=1, usual_splits=usual_splits
        )
        out, lse = combine(arch, out, lse, partials, scheduler.combine_infos(pack), call.params.sinks, params)
    return out[..., :width], lse
