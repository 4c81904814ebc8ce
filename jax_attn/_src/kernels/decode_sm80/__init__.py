"""The decode kernel: a block of four warps reads one KV head of one sequence at a time, for its whole group.

Memory bounds it, so it is built to keep bytes in flight: each warp runs a `cp.async` pipeline of its own, and
the warps meet only at the end of a work tile. One launch schedules, appends, attends and combines.

It also serves top-k at any number of queries, because no two tokens then share their keys.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import jax
from jax import Array
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels import prefill_sm80, prefill_sm90
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.append import NewTokens, SharedAppend
from jax_attn._src.kernels.blocks.epilogue import Output
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.decode_sm80.config import (
    MAX_QUERIES,
    MAX_ROWS_WITHOUT_PROMPTS,
    WARPS,
    Config,
    max_rows,
)
from jax_attn._src.kernels.decode_sm80.kernel import kernel
from jax_attn._src.kernels.ops import counter, ptx
from jax_attn._src.kernels.schedule.stream_k import StreamK

# With `cu_q_lens`, shapes bound only the mean number of queries a sequence. The kernel takes the shapes that
# can be decode's, plain or speculative, and gives any sequence that turns out longer to `prefill_sm80`.
_USUAL_QUERIES = 4  # in the mean
_MAX_ROWS_OF_LONG_DRAFTS = 512  # Larger steps with more than the usual queries mostly hold prompts.
WIDE_ROWS = 32  # It reads wide keys once for so many rows, and memory limits it.


def refusal(call: Call, card: Target) -> str | None:
    if need := kv_tile.refusal(call):
        return need
    if any(each.packed for each in call.cache.formats) and not call.cache.latent:
        return "v_head_dim for DeepSeek's packed pool"
    if call.meta.topk is not None:
        return None
    if call.batch_invariant:  # The kernels round differently, so one must serve all.
        return "prefill's rounding for batch_invariant"
    total_q, batch = call.q.shape[0], call.meta.batch
    tokens = pl.cdiv(total_q, batch)
    # Hopper's own prefill suits long drafts nearly as well, and prompts better.
    rival = prefill_sm90.refusal(call, card) is None and not call.share_prefixes
    few = tokens <= _USUAL_QUERIES or total_q <= (
        MAX_ROWS_WITHOUT_PROMPTS if rival else _MAX_ROWS_OF_LONG_DRAFTS
    )
    fits = call.grouped or (few and tokens * call.group <= max_rows(call))
    if call.meta.cu_q_lens is None or (tokens <= MAX_QUERIES and fits):
        return None
    return "few queries a sequence"


def serves_better(call: Call, card: Target) -> str | None:
    """As the refusal of a kernel for wide heads, which comes first."""
    few = pl.cdiv(len(call.q), call.meta.batch) * call.group <= WIDE_ROWS
    return "more rows than decode reads the keys once for" if few and refusal(call, card) is None else None


def fuses_append(call: Call, card: Target) -> bool:
    config, new = Config.of(call, card), NewTokens.of(call.new or (), call.params)
    blocks = StreamK.plan(call, config.tiling, config.resident_blocks).blocks
    few = len(call.q) <= MAX_QUERIES * call.meta.batch  # The blocks would tire of waiting for a prompt's.
    return config.tuned.fused_append and new.convertible(call.cache) and blocks <= counter.MANY and few


def tuning_space(card: Target, head_dim: int) -> list[Mapping[str, int]]:
    """Stages and blocks share an SM's shared memory, so they move together."""
    tuned = card.tuning(head_dim).decode
    stages, blocks, tiles = tuned.stages, tuned.blocks_per_sm, tuned.min_tiles_per_split
    sizes = [(stages + more, blocks) for more in (0, 1, -1)]
    sizes += [(2 * stages, blocks // 2), (2 * stages - 1, blocks // 2), (stages // 2, 2 * blocks)]
    return [
        *({field: on} for field in ("fused_append", "dependent_launch") for on in (False, True)),
        *({"stages": stages, "blocks_per_sm": blocks} for stages, blocks in sizes if stages > 1 and blocks),
        *({"min_tiles_per_split": count} for count in sorted({tiles, max(tiles // 2, 1), 2 * tiles})),
    ]


def run(call: Call, config: Config) -> tuple[Array, Array | None, Cache]:
    total_q, pools, flags = call.q.shape[0], call.cache.arrays, None
    scheduler = StreamK.plan(call, config.tiling, config.resident_blocks)
    if call.new and total_q > WARPS:
        flags = SharedAppend.declare(total_q, min(scheduler.blocks, config.resident_blocks))
    most_prompts = min(call.meta.batch, total_q // (config.max_queries + 1))
    prompts = prefill_sm80.Body.of(call, config.prompts, most_prompts) if config.prompts else None
    written = kernel_refs(pools) if call.new else ()
    out, lse, *_ = config.card.launch(
        functools.partial(kernel, config, scheduler, prompts, written),
        name="paged_decode",
        blocks=scheduler.blocks,
        out_type=(
            *Output.declare(call),
            scheduler.declare_partials(call),
            prompts and prompts.partials,
            flags,
        ),
        scratch=ptx.raw_buffer(config.shared_bytes),
    )(call.with_pools(() if written else pools))
    return out, lse, call.with_pools(jax.tree.map(jax.freeze, written) or pools).cache
