"""The static choices of a kernel with Hopper's producer and consumers: tiles, routes and shared memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_attn._src.call import Call
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor
from jax_attn._src.kernels.cards import CARDS, Target
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.refs import Barrier, SmemRef
from jax_attn._src.kernels.prefill_sm90.kv_pipeline import KVScratch, Route, declare_tiles
from jax_attn._src.kernels.prefill_sm90.query_rows import Panels
from jax_attn._src.kernels.schedule.persistent import OneWave, Turns

CONSUMERS = 2  # warpgroups
BLOCK_Q = CONSUMERS * wg.ROWS
_MAX_STAGED = 192  # head_dim. A second buffer for a wider Q leaves room for tiles of only 32 keys.
_OUTPUT_PANELS = 2  # that shared memory has room for
_MAX_GATHERED = 128  # keys in a tile: a warp has a lane for each of its rows


class Scratch(NamedTuple):
    ping_pong: Barrier | None
    output: Panels | None  # for `TmaStore`. Otherwise each thread stores from its registers.
    q_loader: Panels | None  # None for `QGather`
    # In registers it would spill from ptxas 13.3 on, and before 13.1 may be overwritten by the weights.
    q: wg.Swizzled
    k: KVScratch
    v: KVScratch | None  # None if V is read from K's tile
    words: SmemRef  # for `OneWave`, and after that for the consumers
    spoiled: tuple[SmemRef, Barrier | None] | None  # for `Turns`


@dataclasses.dataclass(frozen=True)
class Config:
    card: Target
    tuned: tuning.Prefill
    pack: HeadMajor
    readers: tuple[Reader, Reader]  # of K and of V
    columns: int  # of q as the kernel gets it
    out_type: tuple[int, np.dtype]  # the output's columns and dtype, as the kernel gives it
    scratch: Scratch

    @classmethod
    def of(cls, call: Call, card: Target) -> Config:
        """The first that fits: buffers for TMA are given up before stages, and stages before the tile."""
        if card.interpret and not card.has_wgmma:  # This kernel stands in for every card's.
            card = dataclasses.replace(
                CARDS["H100"], num_sms=card.num_sms, interpret=True, candidate=card.candidate
            )
        for config in cls._candidates(call, card):
            if config.shared_bytes <= card.shared_bytes:
                break
        return config

    @classmethod
    def _candidates(cls, call: Call, card: Target) -> Iterator[Config]:
        cache = call.cache
        tuned = card.tuning(cache.v_head_dim).prefill  # The registers depend on V's width.
        if card.interpret:
            most = 32 if cache.head_dim > _MAX_STAGED else tuned.block_kv
            most //= 1 if Route.of(call, card) == Route.TMA else 2  # Landing buffers take as much again.
            yield cls._with(
                call, card, dataclasses.replace(tuned, block_kv=max(min(most, tuned.block_kv) // 16, 1) * 16)
            )
            return
        tuned = dataclasses.replace(tuned, stages=max(tuned.stages, 2))  # K runs a tile ahead of V.
        if call.batch_invariant or Route.of(call, card) != Route.TMA:  # The route must not change the bits.
            keys = min(1 << tuned.block_kv.bit_length() - 1, _MAX_GATHERED)
            tuned = dataclasses.replace(tuned, block_kv=max(keys, 64))
        yield cls._with(call, card, tuned)
        yield cls._with(call, card, tuned, stages_q=False)
        for block_kv in tuned.block_kv, 64:
            for stages in range(tuned.stages, 1, -1):
                smaller = dataclasses.replace(tuned, block_kv=block_kv, stages=stages)
                yield cls._with(call, card, smaller, stages_q=False, stages_output=False)

    @classmethod
    def _with(
        cls,
        call: Call,
        card: Target,
        tuned: tuning.Prefill,
        stages_q: bool = True,
        stages_output: bool = True,
    ) -> Config:
        cache, dtype, route = call.cache, call.q.dtype, Route.of(call, card)
        pack = HeadMajor(BLOCK_Q, wg.ROWS if tuned.narrow else BLOCK_Q, call.group, call.q.shape[0])
        # The interpreter has only TMA, so there XLA pads the rows to whole lines.
        columns, channels = (_padded(x) if card.interpret else x for x in (cache.head_dim, cache.v_head_dim))
        stages_q &= (
            columns == _padded(columns) and (columns <= _MAX_STAGED or card.interpret) and dtype.itemsize > 1
        )
        reader = of_values = Reader.of(call, card)
        if reader.converts and not (cache.is_scaled or card.interpret or dtype.itemsize == 1):
            # FP8 becomes it the cheapest.
            of_values = dataclasses.replace(reader, q_dtype=np.dtype(jnp.float16))
            # Queries that pass through registers can follow. The softmax takes each row's unit for free.
            if stages_q and call.softcap is None and call.params.slopes is None and not call.batch_invariant:
                reader = of_values
            else:  # The producer is short of registers.
                stages_q = False
        keys, values = (
            declare_tiles(tuned.stages, tuned.block_kv, width, each.q_dtype)
            for width, each in ((cache.head_dim, reader), (cache.v_head_dim, of_values))
        )
        k = KVScratch.declare(cache, keys, route, CONSUMERS)
        v = KVScratch.declare(cache, values, Route.TRANSPOSED if dtype.itemsize == 1 else route, CONSUMERS)
        stages_output &= channels == _padded(channels) and (card.interpret or not call.batch_invariant)
        usual = call.out_dtype == (dtype if dtype.itemsize > 1 else jnp.bfloat16)
        out_dtype = np.dtype(call.out_dtype if usual or not stages_output else np.float32)
        scratch = Scratch(
            wg.barrier(count=2) if tuned.ping_pong and card.interpret else None,
            Panels.declare_for_output(channels, out_dtype, pack, _OUTPUT_PANELS) if stages_output else None,
            Panels.declare_for_q(columns, dtype, pack) if stages_q else None,
            keys.with_rows(BLOCK_Q),
            k,
            v,
            wg.buffer((OneWave.WORDS,), jnp.int32),
            Turns.declare(CONSUMERS, card) if call.hides_within_a_sequence else None,
        )
        return cls(card, tuned, pack, (reader, of_values), columns, (channels, out_dtype), scratch)

    @property
    def shared_bytes(self) -> int:
        return wg.size(self.scratch)


def _padded(columns: int) -> int:
    """A ragged copy may start at any row, so rows of queries and outputs must be whole aligned lines."""
    line = wg.COPY_ALIGNMENT // 2
    return -(-columns // line) * line
