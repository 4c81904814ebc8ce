"""A latent pool on Blackwell's `tcgen05`: a block takes 64 rows, and reads each key once for both products.

With 64 rows, a product gives each half of the lanes half of its columns. So an output of 512 channels leaves
half of tensor memory, for the scores and most of Q. Two threads share a row, and the weights go through
shared memory. That has room for two KV tiles: one loads while the other is in use.
"""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import div, rem
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels import decode_sm80, prefill_sm100
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx, tensor_memory
from jax_attn._src.kernels.ops.mbarrier import Barriers
from jax_attn._src.kernels.ops.ptx import THREADS, Packed, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tensor_memory import InShared, TmemAddress
from jax_attn._src.kernels.ops.tiles import CHUNK, LINE, TileLayout
from jax_attn._src.kernels.prefill_sm100 import block
from jax_attn._src.kernels.prefill_sm100.block import Fetch, Thread, Work
from jax_attn._src.kernels.prefill_sm100.softmax import WORD, Statistics, largest, masked_scores

ROWS, KEYS, CHANNELS = 64, 2 * WORD, 512
_WIDEST = 256  # channels of one product
_OUTPUT_COLUMNS = CHANNELS // 2
_SCORES, _Q = _OUTPUT_COLUMNS, _OUTPUT_COLUMNS + WORD  # where they start in tensor memory
_Q_CHANNELS = 2 * (tensor_memory.COLUMNS - _Q)  # that fit there
_WEIGHTS = TileLayout(ROWS, 2 * KEYS)
_MAX_DECODE_ROWS = 32
_EXCHANGE_BYTES = 4 * THREADS


def refusal(call: Call, card: Target) -> str | None:
    if call.cache.latent != CHANNELS or call.share_prefixes:
        return f"a latent pool with {CHANNELS} channels of V, without share_prefixes, for tcgen05"
    rows = pl.cdiv(len(call.q), call.meta.batch) * call.group
    if rows <= _MAX_DECODE_ROWS and decode_sm80.refusal(call, card) is None:
        return "more rows than decode reads the keys once for"
    return prefill_sm100.refusal_of_any_size(call, card)


def fuses_append(call: Call, card: Target) -> bool:
    return False


def tuning_space(card: Target, head_dim: int) -> list[Mapping[str, int]]:
    return [each for each in prefill_sm100.tuning_space(card, head_dim) if "polynomial" not in each]


@dataclasses.dataclass(frozen=True)
class Config(block.Config):
    @classmethod
    def of(cls, call: Call, card: Target) -> "Config":
        """There are too few exponentials for a polynomial to help."""
        width = 2 * call.cache.head_dim
        tuned = dataclasses.replace(card.tuning(call.cache.head_dim).tcgen05, polynomial=False)
        rings, own_bytes = ((TileLayout(KEYS, width), 2),), _WEIGHTS.size + 2 * _EXCHANGE_BYTES
        return cls(
            card, tuned, Reader.of(call, card), call.group, TileLayout(ROWS, width), 1, rings, own_bytes
        )


def run(call: Call, config: Config) -> tuple[Array, Array | None, Cache]:
    return block.run(call, config, _Mainloop, "paged_mla")


@dataclasses.dataclass(frozen=True)
class _Mainloop:
    thread: Thread

    @property
    def barriers(self) -> list[Barriers]:
        """For the scores, and for the weights."""
        return [self.thread.barriers(0, 1, 1), self.thread.barriers(1, 1, THREADS)]

    def prepare_q(self, tmem: TmemAddress) -> None:
        q = self.thread.config.q
        self._meet()

        @pl.loop(0, 2 * _Q_CHANNELS // LINE)
        def _(line: Index) -> None:
            start = self.thread.smem + line * q.line_stride
            chunks = (start + q.offset(self._row, jnp.int32(chunk)) for chunk in range(q.chunks))
            words = [word for chunk in chunks for word in ptx.load(chunk, CHUNK // 4, jnp.int32)]
            tensor_memory.store(tmem + _Q + line * len(words), words)

        tensor_memory.release()

    def multiply(self, tmem: TmemAddress, work: Work, done: Index) -> None:
        thread, (scored, weighed), (ring,) = self.thread, self.barriers, self.thread.rings
        qk, pv = thread.product(ROWS, KEYS, work), thread.product(ROWS, _WIDEST)

        @pl.loop(done, done + work.tiles.count)
        def _(turn: Index) -> None:
            k, rest = ring.operand(turn, transposed=False), range(_Q_CHANNELS, thread.call.cache.head_dim)
            qk.start(tmem + _SCORES, tmem + _Q, k, range(_Q_CHANNELS), False)
            qk.start(tmem + _SCORES, InShared(thread.config.q, thread.smem), k, rest, True)
            tensor_memory.commit(scored.at(turn))
            weighed.wait(turn)
            tensor_memory.acquire()
            for channel in range(0, CHANNELS, _WIDEST):
                v = InShared(
                    k.layout, k.address + 2 * channel // LINE * k.layout.line_stride, transposed=True
                )
                pv.start(
                    tmem + channel // 2, InShared(_WEIGHTS, thread.own_bytes), v, range(KEYS), turn > done
                )
            ring.free(turn)

    def attend(self, tmem: TmemAddress, work: Fetch, done: Index) -> Predicate:
        thread, (scored, weighed), tiles = self.thread, self.barriers, work().tiles
        row, softmax = thread.row(work(), self._row, tmem, _OUTPUT_COLUMNS)
        half = div(thread.warp, ROWS // ptx.LANES)

        def store(_: int, weights: list[Packed]) -> None:
            for i in range(len(weights) // 4):
                chunk = half * (len(weights) // 4) + i
                ptx.store(thread.own_bytes + _WEIGHTS.offset(self._row, chunk), weights[4 * i : 4 * i + 4])

        def step(kv_tile: Index, statistics: Statistics) -> Statistics:
            turn = done + kv_tile - tiles.start
            scored.wait(turn)  # These scores came after the last weights' products.
            tensor_memory.acquire()
            products = tensor_memory.load(tmem + _SCORES, WORD)
            scores = masked_scores(row, products, kv_tile * KEYS + half * WORD, tiles.is_on_an_edge(kv_tile))
            top = ptx.maximum(own := largest(scores), self._of_the_other_half(own, 0))
            statistics = softmax.weigh(
                softmax.raised(statistics, top, turn > done, lambda: None), scores, store
            )
            ptx.fence_for_wgmma()
            tensor_memory.release()
            weighed.arrive(turn)
            return statistics

        state = lax.fori_loop(tiles.start, tiles.stop, step, Statistics.empty(row.scale)).state(row.scale)
        state = dataclasses.replace(state, row_sum=state.row_sum + self._of_the_other_half(state.row_sum, 1))
        thread.wait_for_output(softmax, work(), done)

        def of_a_product(number: Index, spoiled: Predicate) -> Predicate:
            width, first_row = _WIDEST // 2, self._row - thread.lane
            left = number * _WIDEST + half * width
            return spoiled | thread.store(work(), first_row, state, tmem + number * width, width, left)

        return lax.fori_loop(jnp.int32(0), jnp.int32(CHANNELS // _WIDEST), of_a_product, jnp.bool_(False))

    @property
    def _row(self) -> Index:
        return rem(self.thread.index, ROWS)

    def _meet(self) -> None:
        ptx.sync_warps(block.WARPS, jnp.int32(0))

    def _of_the_other_half(self, x: Real, area: int) -> Real:
        """The `x` of the thread that shares this row. A barrier must pass before `area` is used again."""
        start: SmemAddress = self.thread.own_bytes + _WEIGHTS.size + area * _EXCHANGE_BYTES
        ptx.store(start + 4 * self.thread.index, [x])
        self._meet()
        return ptx.load(start + 4 * (self.thread.index ^ ROWS), 1, jnp.float32)[0]
