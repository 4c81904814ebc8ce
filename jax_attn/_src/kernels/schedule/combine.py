"""A launch that combines the partials of split work tiles, where the last block to finish would take long.

It follows the same schedule again, so the first launch leaves it no list. Each split combines a share of its
work tile's rows, with several blocks.
"""

import jax
from jax import Array
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels.blocks.epilogue import Output
from jax_attn._src.kernels.blocks.sequences import Sequences
from jax_attn._src.kernels.blocks.split_kv import Partials, Split, SplitInfo
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.schedule.longest_first import LongestFirst
from jax_attn._src.kernels.schedule.stream_k import StreamK
from jax_attn._src.kernels.schedule.work import WorkTile

_WORKERS = 8  # blocks for each of the schedule's


def combined(
    call: Call,
    card: Target,
    scheduler: StreamK | LongestFirst,
    cluster: int,
    partials: Partials,
    results: tuple[Array, Array | None],
    value_unit: float,
) -> tuple[Array, Array | None]:
    """Fills in the rows of the output and of the LSE that were split, in place."""
    out_ref, lse_ref = refs = kernel_refs(results)
    usual_splits = call.num_splits or pl.cdiv(card.num_sms, cluster * call.meta.batch)

    def kernel(block: Index, call: Call, partials: Partials, scratch: object) -> None:
        thread = ptx.thread()
        lane = rem(thread, ptx.LANES)

        def visit(work: WorkTile[SplitInfo], carry: None = None) -> None:
            output, split = Output(call.params, out_ref, lse_ref, work.rows, thread, value_unit), work.split
            part = split.index * _WORKERS + rem(block, _WORKERS), split.count * _WORKERS
            pl.when(split.count > 1)(lambda: output.combine(Split(partials, split), part, usual_splits))

        place = call, Sequences.checked(call.meta, call.q.shape[0], lane), div(block, _WORKERS), lane
        if isinstance(scheduler, StreamK):
            scheduler.for_each(*place, visit, None)
        else:
            scheduler.for_own(*place, visit)

    # Under `LongestFirst` the splits come first, and each has one partial.
    blocks = min(scheduler.blocks, len(partials)) * _WORKERS
    card.launch(kernel, name="paged_combine", blocks=blocks)(call, partials)
    return jax.tree.map(jax.freeze, refs)
