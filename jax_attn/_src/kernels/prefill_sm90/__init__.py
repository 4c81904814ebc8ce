"""Prefill on Hopper's TMA and `wgmma`: up to three launches, to plan, to attend, and to combine KV splits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.epilogue import Output
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.blocks.segments import Segments
from jax_attn._src.kernels.blocks.split_kv import Partials, Split, SplitInfo
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.prefill_sm90.config import BLOCK_Q, CONSUMERS, Config
from jax_attn._src.kernels.prefill_sm90.kernel import Consumer, kernel
from jax_attn._src.kernels.prefill_sm90.kv_pipeline import Route
from jax_attn._src.kernels.schedule.block_team import Records
from jax_attn._src.kernels.schedule.persistent import CombineInfo, Planned, Planner
from jax_attn._src.scheduler.tiles import QueryTile

MAX_HEAD_DIM = 256  # `mla_sm90` has the wider ones.
_BLOCK_KV = range(16, 257, 16)  # A product is 16 keys deep, and at most 256 wide.
_COMBINING_BLOCKS_PER_SM, _COMBINING_WARPGROUPS = 8, 2  # Each turn that a thread takes is a trip to L2.


def refusal(call: Call, card: Target) -> str | None:
    cache, meta = call.cache, call.meta
    plain_pool = cache.latent is None and cache.head_dim == cache.v_head_dim and not cache.is_scaled
    if card.interpret and (not plain_pool or cache.head_dim not in tuning.HEAD_DIMS or meta.has_row_masks):
        return (
            "a GPU for key_range, tree_mask, a Quantized pool, a V unlike K, or a head_dim not in "
            f"{tuning.HEAD_DIMS}: the interpreter has none of these"
        )
    if meta.topk is not None or max(cache.head_dim, cache.v_head_dim) > MAX_HEAD_DIM:
        return f"a head of up to {MAX_HEAD_DIM}, without topk_indices"
    return None if card.interpret else consumers_refusal(call, card)


def consumers_refusal(call: Call, card: Target) -> str | None:
    """That of any kernel which is built on these."""
    if not card.has_wgmma:
        return "compute capability 9.0"
    if call.meta.tree is not None and call.params.slopes is not None:
        return "a key's index as its position for ALiBi, which a tree lacks"
    return kv_tile.refusal(call)


def multiplies_fp8(call: Call, card: Target) -> bool:
    """Whether it takes FP8 queries as they are. A wider V leaves no registers to add its products apart."""
    cache = call.cache
    if card.interpret or call.batch_invariant or call.q.dtype != jnp.float8_e4m3fn:
        return False
    sizes = cache.head_dim % 64 == 0 and cache.v_head_dim in (64, 128)
    return (
        sizes
        and Route.of(call, card) == Route.TMA
        and card.tuning(cache.v_head_dim).prefill.block_kv % 64 == 0
    )


def fuses_append(call: Call, card: Target) -> bool:
    return False


def tuning_space(card: Target, head_dim: int) -> list[Mapping[str, int]]:
    """Tiles and stages share an SM's shared memory, so they move together."""
    tuned = card.tuning(head_dim).prefill
    keys, stages, tiles = tuned.block_kv, tuned.stages, tuned.min_tiles_per_split
    sizes = [(keys, stages + more) for more in (0, 1, -1)]
    sizes += [(keys // 2, 2 * stages), (keys // 2, 2 * stages - 1), (2 * keys, stages // 2)]
    return [
        *({field: on} for field in ("overlap", "ping_pong", "narrow") for on in (False, True)),
        *({"block_kv": keys, "stages": stages} for keys, stages in sizes if stages > 1 and keys in _BLOCK_KV),
        *({"min_tiles_per_split": count} for count in sorted({tiles, max(tiles // 2, 1), 2 * tiles})),
    ]


def run(call: Call, config: Config) -> tuple[Array, Array | None, Cache]:
    return launch(call, config, Consumer, "paged_prefill")


def launch(
    call: Call, config: Config, consumer: type[Consumer], name: str
) -> tuple[Array, Array | None, Cache]:
    (total_q, q_heads, head_dim), card, pack, tuned = call.q.shape, config.card, config.pack, config.tuned
    partials: Partials | Segments | None = None
    if card.interpret:  # The combine is inline PTX.
        call = dataclasses.replace(call, num_splits=1)
    elif call.batch_invariant:
        partials = Segments.declare(call, pack.tokens, tuned.block_kv)
        call, tuned = partials.scheduled(call), dataclasses.replace(tuned, min_tiles_per_split=partials.tiles)
    planner = Planner.of(call, pack, tuned, max(card.num_sms // pack.slices, 1))
    scheduler, infos = planner.plan(call, card)
    if infos is not None and partials is None:
        sizes = pack.tokens * call.group, call.cache.v_head_dim
        partials = Partials.declare_for_later(2 * scheduler.blocks, *sizes)
    if isinstance(partials, Segments) and infos is None:
        partials = dataclasses.replace(partials, counts=None)
    q = jnp.pad(call.q, ((0, 0), (0, 0), (0, config.columns - head_dim)))
    lse_shape = (total_q, call.cache.kv_heads, BLOCK_Q) if card.interpret else (total_q, q_heads)
    channels, out_dtype = config.out_type
    out, lse, partials = card.launch(
        functools.partial(kernel, config, consumer),
        name=name,
        blocks=scheduler.blocks * pack.slices,
        warpgroups=CONSUMERS + 1,
        out_type=(
            jax.ShapeDtypeStruct((total_q, q_heads, channels), out_dtype),
            jax.ShapeDtypeStruct(lse_shape, jnp.float32) if call.with_lse else None,
            partials,
        ),
        scratch=config.scratch,
    )(dataclasses.replace(call, q=q), scheduler)
    if call.with_lse and card.interpret:
        assert isinstance(scheduler, Planned)
        lse = pack.unpack(lse, scheduler.query_tiles[:])
    if isinstance(partials, Segments):
        out, lse = partials.combined(call, card, out, lse, value_unit=1.0)
    elif infos is not None and partials is not None:
        usual_splits = pl.cdiv(scheduler.blocks, planner.query_tiles * call.cache.kv_heads)
        out, lse = _combine(call, card, (out, lse), partials, infos, usual_splits)
    return out[..., : call.cache.v_head_dim], lse, call.cache


def _combine(
    call: Call,
    card: Target,
    results: tuple[Array, Array | None],
    partials: Partials,
    infos: Records[CombineInfo],
    usual_splits: int,
) -> tuple[Array, Array | None]:
    """Fills in the rows of the work tiles that were split, in place, with several blocks for each."""
    (out_ref, lse_ref), group, (_, rows, channels) = kernel_refs(results), call.group, partials.accs.shape
    turns = pl.cdiv(rows * channels, ptx.VECTOR * ptx.THREADS * _COMBINING_WARPGROUPS)
    workers = min(turns, max(_COMBINING_BLOCKS_PER_SM * card.num_sms // len(infos), 1))

    def kernel(
        block: Index, partials: Partials, infos: Records[CombineInfo], params: ScoreParams, scratch: object
    ) -> None:
        info = infos[div(block, workers)]
        tokens = jnp.where(info.splits > 0, info.tokens, jnp.int32(0))
        queries = dataclasses.replace(QueryTile.blank(), first_row=info.first_row, tokens=tokens)
        rows = PackedRows.of(queries, info.kv_head, group, group)
        output = Output(params, out_ref, lse_ref, rows, rem(ptx.thread(), ptx.THREADS), value_unit=1.0)
        split = SplitInfo(jnp.int32(0), info.splits, div(block, workers), 1)
        part = rem(block, workers) * _COMBINING_WARPGROUPS + lax.axis_index("warpgroup")
        output.combine(Split(partials, split), (part, workers * _COMBINING_WARPGROUPS), usual_splits)

    params = ScoreParams(v_scale=call.params.v_scale, sinks=call.params.sinks)
    launch = card.launch(
        kernel, name="paged_combine", blocks=len(infos) * workers, warpgroups=_COMBINING_WARPGROUPS
    )
    launch(partials, infos, params)
    return jax.tree.map(jax.freeze, (out_ref, lse_ref))
