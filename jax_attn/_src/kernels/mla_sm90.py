"""Heads wider than 256 on Hopper, MLA's latent pool above all: dense or top-k, in decode and in prefill.

An output of 64 x 512 fills the registers of two warpgroups. So both consumers have the same 64 rows, and half
of V's columns each. The first works out the weights, and hands them to the second through shared memory.
The producer, the plan, the first consumer's mainloop and the combine are those of `prefill_sm90`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.kernels import decode_sm80, prefill_sm90
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.blocks.pack_gqa import HeadMajor
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx, registers
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.ptx import THREADS, SmemAddress
from jax_attn._src.kernels.ops.refs import AccRef, Fragment, Index, PerRow, Predicate
from jax_attn._src.kernels.prefill_sm90 import config as shared
from jax_attn._src.kernels.prefill_sm90.config import CONSUMERS, Scratch
from jax_attn._src.kernels.prefill_sm90.kernel import Consumer
from jax_attn._src.kernels.prefill_sm90.kv_pipeline import KVScratch, Route, declare_tiles
from jax_attn._src.kernels.prefill_sm90.mainloop import Mainloop, PingPongBarrier, release_after
from jax_attn._src.kernels.prefill_sm90.query_rows import Work
from jax_attn._src.kernels.schedule.persistent import OneWave, Turns

_BLOCK_KV = 64  # With fewer keys, reading Q from shared memory would take longer than the product.
_LINE = 64  # columns


def refusal(call: Call, card: Target) -> str | None:
    cache = call.cache
    if max(cache.head_dim, cache.v_head_dim) <= prefill_sm90.MAX_HEAD_DIM:
        return f"a head wider than {prefill_sm90.MAX_HEAD_DIM}"
    if call.meta.topk is not None:
        plain = cache.latent is not None and call.params.slopes is None and not call.batch_invariant
        if not plain or call.group <= decode_sm80.WIDE_ROWS:
            return "many heads on a latent pool for topk_indices, without ALiBi or batch_invariant"
    elif need := decode_sm80.serves_better(call, card):
        return need
    return prefill_sm90.consumers_refusal(call, card)


def fuses_append(call: Call, card: Target) -> bool:
    return False


def tuning_space(card: Target, head_dim: int) -> list[Mapping[str, int]]:
    """Shared memory leaves no choice of tiles."""
    return [move for move in prefill_sm90.tuning_space(card, head_dim) if "min_tiles_per_split" in move]


def run(call: Call, config: Config) -> tuple[Array, Array | None, Cache]:
    return prefill_sm90.launch(call, config, _Consumer, "paged_mla")


class Config(shared.Config):
    @classmethod
    def of(cls, call: Call, card: Target) -> Config:
        cache, dtype, reader = call.cache, call.q.dtype, Reader.of(call, card)
        slices, half = pl.cdiv(call.group, wg.ROWS), _half(cache)
        pack = HeadMajor(wg.ROWS, wg.ROWS, pl.cdiv(call.group, slices), len(call.q), slices)
        columns = max(pl.cdiv(cache.head_dim, _LINE) * _LINE, 2 * half if cache.latent else 0)
        whole = columns == cache.head_dim and (cache.latent or 2 * half == cache.v_head_dim)
        route = Route.of(call, card) if whole else Route.GATHER
        # Two pools get one tile each, and either loads while the other is multiplied. A gather needs two.
        alternates = route == Route.TMA and not call.batch_invariant
        stages, block_kv = (
            (2, _BLOCK_KV) if cache.latent else (1, _BLOCK_KV) if alternates else (2, _BLOCK_KV // 2)
        )
        keys = declare_tiles(stages, block_kv, cache.head_dim, dtype, columns)
        values = declare_tiles(stages, block_kv, cache.v_head_dim, dtype, 2 * half)
        scratch = Scratch(
            None,
            None,
            None,
            keys.with_rows(wg.ROWS),
            KVScratch.declare(cache, keys, route, CONSUMERS if cache.latent else 1),
            None if cache.latent else KVScratch.declare(cache, values, route, CONSUMERS),
            wg.buffer((OneWave.WORDS + _Mailbox.words(block_kv),), jnp.int32),
            Turns.declare(CONSUMERS, card)
            if call.hides_within_a_sequence and call.meta.topk is None
            else None,
        )
        tuned = dataclasses.replace(
            card.tuning(cache.head_dim).prefill, block_kv=block_kv, stages=stages, ping_pong=True
        )
        return cls(
            card, tuned, pack, (reader, reader), cache.head_dim, (cache.v_head_dim, call.out_dtype), scratch
        )


def _half(cache: Cache) -> int:
    """The columns of V that a consumer multiplies."""
    return pl.cdiv(cache.v_head_dim, CONSUMERS * _LINE) * _LINE


class _Consumer(Consumer):
    @property
    def first_row(self) -> Index:
        return 0 * self.number

    def has_queries(self, work: Work) -> Predicate:
        return (self.number == 0) & (work.tiles.count > 0)

    def attend(self, work: Work, mainloop: Mainloop, fresh: Predicate | bool) -> tuple[Softmax, Fragment]:
        half, alone = _half(self.call.cache), dataclasses.replace(self.ping_pong, enabled=False)
        mailbox = _Mailbox(
            ptx.shared_address(self.words) + 4 * OneWave.WORDS, self.k.block_kv, self.ping_pong
        )

        def lead() -> tuple[Softmax, Fragment]:
            rows = self.query_rows(work, fresh)
            own = dataclasses.replace(
                mainloop, v=self.v.columns(0, half), ping_pong=alone, publish=mailbox.send
            )
            softmax, acc = own.run(rows)
            undo, (softmax, acc) = softmax.undo(rows.scale), softmax.summed(rows.scale, acc)
            mailbox.send_last(softmax, undo)
            return softmax, acc

        def follow() -> tuple[Softmax, Fragment]:
            v = self.v.columns(half, 2 * half)

            def add(acc_ref: AccRef, step: Index, acc: Fragment) -> Fragment:
                weights, alpha = mailbox.receive(self.call.q.dtype)
                acc_ref[...] = acc * by_row(alpha, acc)
                v.wait(step)
                plgpu.wgmma(acc_ref, weights, v.tile(step))
                return release_after(v, step, acc_ref)

            def add_all(acc_ref: AccRef) -> Fragment:
                steps, zeros = (
                    (mainloop.first_step, mainloop.last_step + 1),
                    plgpu.layout_cast(acc_ref[...], wg.MATRIX),
                )
                return lax.fori_loop(*steps, functools.partial(add, acc_ref), zeros)

            acc = pl.run_scoped(add_all, plgpu.ACC((wg.ROWS, half)))
            softmax, undo = mailbox.receive_last()
            return softmax, acc * by_row(undo, acc)

        return lax.cond(
            work.tiles.count > 0,
            lambda: lax.cond(self.number == 0, lead, follow),
            lambda: (Softmax.empty(wg.zero_column()), wg.zeros(half)),
        )

    def parts(self) -> list[tuple[Predicate | bool, slice]]:
        half, width = _half(self.call.cache), self.call.cache.v_head_dim
        lefts = range(0, width, half)
        return [(self.number == i, slice(left, min(left + half, width))) for i, left in enumerate(lefts)]


@dataclasses.dataclass(frozen=True)
class _Mailbox:
    """Each thread of the first consumer leaves its registers for the same thread of the second."""

    address: SmemAddress
    block_kv: int
    turn: PingPongBarrier

    @staticmethod
    def words(block_kv: int) -> int:
        """The weights, and a factor for each row."""
        return wg.ROWS * block_kv // 2 + wg.ROWS

    def send(self, weights: Fragment, alpha: PerRow) -> None:
        self._send(registers.words(weights), alpha)

    def receive(self, dtype: jnp.dtype) -> tuple[Fragment, PerRow]:
        words, alpha = self._receive(self.block_kv // 4, jnp.int32)
        return registers.from_words(words, dtype), alpha

    def send_last(self, softmax: Softmax, undo: PerRow) -> None:
        self._send(registers.words(softmax.row_max) + registers.words(softmax.row_sum), undo)

    def receive_last(self) -> tuple[Softmax, PerRow]:
        words, undo = self._receive(4, jnp.float32)
        row_max, row_sum = (
            registers.from_words(x, jnp.float32, per_row=True) for x in (words[:2], words[2:])
        )
        return Softmax(row_max, row_sum), undo

    def _send(self, words: list[Array], factor: PerRow) -> None:
        own, of_rows = self._places()
        self.turn.take()
        for at in range(0, len(words), 4):
            ptx.store(own, words[at : at + 4], 4 * at * THREADS)
        ptx.store(of_rows, registers.words(factor))  # A row's four lanes have the same.
        self.turn.give()

    def _receive(self, count: int, dtype: DTypeLike) -> tuple[list[Array], PerRow]:
        own, of_rows = self._places()
        self.turn.take()
        factor = ptx.load(of_rows, 2, jnp.float32)
        words = [x for at in range(0, count, 4) for x in ptx.load(own, 4, dtype, 4 * at * THREADS)]
        self.turn.give()
        return words, registers.from_words(factor, jnp.float32, per_row=True)

    def _places(self) -> tuple[SmemAddress, SmemAddress]:
        thread = rem(ptx.thread(), THREADS)
        return self.address + 4 * wg.ROWS + 16 * thread, self.address + 8 * div(thread, 4)
