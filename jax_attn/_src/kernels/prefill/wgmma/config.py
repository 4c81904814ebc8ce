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
from jax_attn._src.kernels.prefill.wgmma.epilogue import EpilogueScratch
from jax_attn._src.kernels.prefill.wgmma.gather import gathers
from jax_attn._src.kernels.prefill.wgmma.pipeline import ProducerConsumerScratch
from jax_attn._src.kernels.prefill.wgmma.q_loader import QScratch
from jax_attn._src.kernels.refs import Barrier, SmemRef

CONSUMERS = 2  # warpgroups
BLOCK_Q = CONSUMERS * fragments.ROWS
_MIN_BLOCK_KV = 16  # the depth of one product


class Scratch(NamedTuple):
    ping_pong: Barrier | None
    epilogue: EpilogueScratch
    q: QScratch
    k: ProducerConsumerScratch
    v: ProducerConsumerScratch
    own_tile: SmemRef  # for `OneWave`


@dataclasses.dataclass(frozen=True)
class Config:
    tuned: tuning.Prefill
    pack: PackGQA
    gathered: bool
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
        scratch = Scratch(
            smem.barrier(count=2) if tuned.ping_pong and arch.target.interpret else None,
            EpilogueScratch.declare(arch, padded(cache.head_dim), call.out_dtype, pack),
            QScratch.declare(arch, (tuned.block_kv, cache.head_dim), padded(cache.head_dim), dtype, pack),
            k,
            v,
            smem.buffer((16,), jnp.int32),
        )
        return cls(tuned, pack, gathered, scratch)


def padded(columns: int) -> int:
    """A ragged copy may start at any row, so rows of queries and outputs must be whole aligned lines."""
    line = smem.COPY_ALIGNMENT // 2
    return -(-columns // line) * line


def _tuning(call: Call, arch: Architecture) -> tuning.Prefill:
    """The table's entry, with tiles of half the keys where an option needs the shared memory or registers."""
    tuned = arch.tuning(call.cache.head_dim).prefill
    if most := arch.most_keys(call.cache.head_dim):
        tuned = dataclasses.replace(tuned, block_kv=min(tuned.block_kv, most))
    halved = dataclasses.replace(tuned, block_kv=max(tuned.block_kv // 2, _MIN_BLOCK_KV))
    chosen = halved if (call.params.slopes is not None or call.softcap) and tuned.block_kv > 32 else tuned
    return (
        halved if needs_conversion(call.cache, call.q.dtype) and not gathers(call, arch, chosen) else chosen
    )
