"""The launches of a `tcgen05` kernel. A block takes one work tile, or in decode a range of them."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.epilogue import Output
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.blocks.split_kv import Partials
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import GmemRef, Index, SmemRef
from jax_attn._src.kernels.prefill_sm100 import jobs
from jax_attn._src.kernels.prefill_sm100.config import BlockConfig
from jax_attn._src.kernels.prefill_sm100.thread import BaseMainloop, Thread
from jax_attn._src.kernels.schedule.combine import combined
from jax_attn._src.kernels.schedule.longest_first import LongestFirst
from jax_attn._src.kernels.schedule.stream_k import StreamK

_OVERHEAD = 5  # KV tiles take as long as a work tile's Q, its output, and filling the pipeline.


def run(
    call: Call, config: BlockConfig, mainloop: Callable[[Thread], BaseMainloop], name: str
) -> tuple[Array, Array | None, Cache]:
    tiling, sms = config.tiling, config.card.num_sms
    scheduler = (
        StreamK.plan(call, tiling, sms, config.blocks, _OVERHEAD)
        if config.streams
        else LongestFirst.plan(call, tiling, sms, call.meta.batch, config.blocks)
    )

    def kernel(
        block: Index, call: Call, out: GmemRef, lse: GmemRef | None, partials: Partials | None, smem: SmemRef
    ) -> None:
        index = ptx.thread()
        warp = ptx.shuffle(div(index, ptx.LANES), jnp.int32(0))  # ptxas then knows that the lanes agree.
        thread = Thread(call, config, out, lse, partials, ptx.shared_address(smem), index, warp)
        sequences = Sequences.checked(call.meta, call.q.shape[0], thread.lane)
        place = call, sequences, block, thread.lane
        if isinstance(scheduler, StreamK):
            jobs.run_each(mainloop(thread), functools.partial(scheduler.for_each, *place))
        else:
            scheduler.for_own(*place, functools.partial(jobs.run_one, mainloop(thread)))

    partials = scheduler.declare_partials(call)
    if partials and not config.combines:
        partials = Partials.declare_for_later(*partials.accs.shape)
    out, lse, partials = config.card.launch(
        kernel,
        name=name,
        blocks=scheduler.blocks,
        cluster=config.blocks,
        warpgroups=config.softmax_groups + 2,
        out_type=(*Output.declare(call), partials),
        scratch=ptx.raw_buffer(config.shared_bytes),
    )(call)
    if partials and not config.combines:
        unit = kv_tile.unit(call, config.reader)
        out, lse = combined(call, config.card, scheduler, config.blocks, partials, (out, lse), unit)
    return out, lse, call.cache
