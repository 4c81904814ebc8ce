"""Prefill on Hopper's TMA and `wgmma`: up to three launches, to plan, to attend, and to combine KV splits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams
from jax_attn._src.core.transforms import kernel_refs
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks.epilogue import Output
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor, PackedRows
from jax_attn._src.kernels.blocks.softmax import RowState
from jax_attn._src.kernels.blocks.split_kv import Partials, SplitInfo
from jax_attn._src.kernels.cards import CARDS, Target
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.refs import Index
from jax_attn._src.kernels.prefill_sm90.copies import KVScratch, Panels, Route
from jax_attn._src.kernels.prefill_sm90.kernel import CONSUMERS, Scratch, kernel
from jax_attn._src.kernels.schedule.block_team import Records
from jax_attn._src.kernels.schedule.persistent import CombineInfo, Planned, Planner, Turns
from jax_attn._src.scheduler.tiles import QueryTile

BLOCK_Q = CONSUMERS * wg.ROWS
_BLOCK_KV = range(16, 257, 16)  # A product is 16 keys deep, and at most 256 wide.
_MAX_STAGED = 192  # head_dim. A second buffer for a wider Q leaves room for tiles of only 32 keys.
_OUTPUT_PANELS = 2  # that shared memory has room for
_COMBINING_BLOCKS_PER_SM, _COMBINING_WARPGROUPS = 8, 2  # Each turn that a thread takes is a trip to L2.


def refusal(call: Call, card: Target) -> str | None:
    cache = call.cache
    if not (card.has_wgmma or card.interpret):
        return "compute capability 9.0"
    plain_pool = cache.latent is None and not cache.is_scaled and cache.head_dim == cache.v_head_dim
    if not plain_pool or cache.head_dim not in tuning.HEAD_DIMS or call.meta.has_row_masks:
        return (
            f"a GPU for key_range, tree_mask, a V unlike K, or a head_dim not in {tuning.HEAD_DIMS}: "
            "the interpreter has none of these"
        )
    if not versions.PADS_AND_CONVERTS and (cache.head_dim % 64 or Config.of(call, card).route != Route.TMA):
        return "JAX 0.11 or later for this pool"
    return None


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
    (total_q, q_heads, head_dim), card, pack = call.q.shape, config.card, config.pack
    if call.batch_invariant or card.interpret:  # The combine is inline PTX.
        call = dataclasses.replace(call, num_splits=1)
    planner = Planner.of(call, pack, config.tuned, card.num_sms)
    (scheduler, infos), partials = planner.plan(call, card), None
    if infos is not None:
        usual_splits = pl.cdiv(scheduler.blocks, planner.query_tiles * call.cache.kv_heads)
        rows = pack.tokens * pack.group
        partials = Partials.declare_for_later(2 * scheduler.blocks, usual_splits, rows, head_dim)
    q = jnp.pad(call.q, ((0, 0), (0, 0), (0, config.columns - head_dim)))
    lse_shape = (total_q, call.cache.kv_heads, BLOCK_Q) if card.interpret else (total_q, q_heads)
    out, lse, partials = card.launch(
        functools.partial(kernel, card=card, tuned=config.tuned, pack=pack, route=config.route),
        name="paged_prefill",
        blocks=scheduler.blocks,
        warpgroups=CONSUMERS + 1,
        out_type=(
            jax.ShapeDtypeStruct(q.shape, config.out_dtype),
            jax.ShapeDtypeStruct(lse_shape, jnp.float32) if call.with_lse else None,
            partials,
        ),
        scratch=config.scratch,
    )(dataclasses.replace(call, q=q), scheduler)
    if call.with_lse and card.interpret:
        assert isinstance(scheduler, Planned)
        lse = pack.unpack(lse, scheduler.query_tiles[:])
    if infos is not None:
        out, lse = _combine(call, card, out, lse, partials, infos)
    return out[..., :head_dim], lse, call.cache


@dataclasses.dataclass(frozen=True)
class Config:
    card: Target
    tuned: tuning.Prefill
    pack: HeadMajor
    route: Route
    columns: int  # of q and the output as the kernel gets them
    out_dtype: np.dtype  # q's or float32
    scratch: Scratch

    @classmethod
    def of(cls, call: Call, card: Target) -> Config:
        cache, dtype = call.cache, call.q.dtype
        if card.interpret and not card.has_wgmma:  # This kernel stands in for every card's.
            card = dataclasses.replace(
                CARDS["H100"], num_sms=card.num_sms, interpret=True, candidate=card.candidate
            )
        tuned = card.tuning(cache.head_dim).prefill
        if card.interpret and cache.head_dim > _MAX_STAGED:
            tuned = dataclasses.replace(tuned, block_kv=min(tuned.block_kv, 32))
        route = Route.of(cache, Reader.of(call, card), tuned, card)
        if route == Route.REGISTERS:  # Its landing buffers take half the shared memory.
            tuned = dataclasses.replace(tuned, block_kv=max(tuned.block_kv // 32 * 16, _BLOCK_KV[0]))
        pack = HeadMajor(BLOCK_Q, wg.ROWS if tuned.narrow else BLOCK_Q, call.group, call.q.shape[0])
        k, v = (KVScratch.declare(cache, tuned, dtype, route, CONSUMERS) for _ in "kv")
        # The interpreter has only TMA, so there XLA pads the rows to whole lines.
        columns = _padded(cache.head_dim) if card.interpret else cache.head_dim
        whole_lines, tile = columns == _padded(columns), (BLOCK_Q, cache.head_dim)
        staged = whole_lines and (columns <= _MAX_STAGED or card.interpret)
        out_dtype = dtype if call.out_dtype == dtype else np.dtype(np.float32)
        scratch = Scratch(
            wg.barrier(count=2) if tuned.ping_pong and card.interpret else None,
            Panels.declare_for_output(columns, out_dtype, pack, _OUTPUT_PANELS)
            if whole_lines
            else wg.Swizzled.declare(tile, out_dtype, wg.line_elements(columns, out_dtype)),
            Panels.declare_for_q(columns, dtype, pack) if staged else None,
            wg.Swizzled.declare(tile, dtype, k.tiles.line),
            k,
            v,
            wg.buffer((16,), jnp.int32),
            Turns.declare(CONSUMERS, card) if call.hides_within_a_sequence else None,
        )
        return cls(card, tuned, pack, route, columns, out_dtype, scratch)

    @property
    def shared_bytes(self) -> int:
        return wg.size(self.scratch)


def _padded(columns: int) -> int:
    """A ragged copy may start at any row, so rows of queries and outputs must be whole aligned lines."""
    line = wg.COPY_ALIGNMENT // 2
    return -(-columns // line) * line


def _combine(
    call: Call, card: Target, out: Array, lse: Array | None, partials: Partials, infos: Records[CombineInfo]
) -> tuple[Array, Array | None]:
    """Fills in the rows of the work tiles that were split, in place, with several blocks for each."""
    (out_ref, lse_ref), group, (_, rows, channels) = kernel_refs((out, lse)), call.group, partials.accs.shape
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

        def combine(row: Index, channel: Index) -> None:
            def load(member: Index) -> RowState:
                return partials.load(jnp.int32(0), split.partial(member), row, channel)

            output.store(row, channel, partials.combined(load, info.splits))

        part = rem(block, workers) * _COMBINING_WARPGROUPS + lax.axis_index("warpgroup")
        output.each_vector(combine, (part, workers * _COMBINING_WARPGROUPS))

    params = ScoreParams(v_scale=call.params.v_scale, sinks=call.params.sinks)
    launch = card.launch(
        kernel, name="paged_combine", blocks=len(infos) * workers, warpgroups=_COMBINING_WARPGROUPS
    )
    launch(partials, infos, params)
    return jax.tree.map(jax.freeze, (out_ref, lse_ref))
