"""FlashAttention-4's order: while one buffer of scores is in the softmax, the tensor cores work on the other.

The two buffers belong to two tiles of 128 queries, or to alternate KV tiles if V is too wide for two outputs.
The weights take the place of their scores. Tensor memory holds the buffers, and then the outputs.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.ops import tensor_memory
from jax_attn._src.kernels.ops.mbarrier import Barriers
from jax_attn._src.kernels.ops.ptx import LANES, THREADS, Packed
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tensor_memory import InShared, TmemAddress
from jax_attn._src.kernels.ops.tiles import LINE
from jax_attn._src.kernels.prefill_sm100.kv_pipeline import Ring
from jax_attn._src.kernels.prefill_sm100.softmax import WORD, Statistics, largest, masked_scores
from jax_attn._src.kernels.prefill_sm100.thread import WARPS, BaseMainloop, Fetch, Work

ROWS = tensor_memory.LANES
BUFFERS, BUFFER_COLUMNS = 2, 128


class Mainloop(BaseMainloop):
    @property
    def barriers(self) -> list[Barriers]:
        return [each for tile in range(self._query_tiles) for each in self._barriers(tile)]

    def prepare_q(self, tmem: TmemAddress) -> None:
        """It stays in shared memory."""

    def multiply(self, tmem: TmemAddress, work: Work, done: Index) -> None:
        thread, config, count, ahead = self.thread, self.thread.config, work.tiles.count, self._buffers
        k_ring, v_ring = thread.rings
        qk, pv = thread.product(ROWS, config.block_kv, work), thread.product(ROWS, self._columns)

        def scores(tile: int, turn: Index) -> None:
            q = InShared(config.q, thread.smem + tile * config.q.size // self._query_tiles)
            k = k_ring.operand(turn, transposed=False, landed=tile > 0)
            qk.start(self._buffer(tmem, tile, turn), q, k, range(thread.call.cache.head_dim), False)
            thread.commit(self._barriers(tile)[0], turn)

        def values(tile: int, turn: Index) -> None:
            v = v_ring.operand(turn, transposed=True, landed=tile > 0)
            for keys, weighed in zip(self._parts, self._barriers(tile)[1:], strict=True):
                weighed.wait(turn)
                tensor_memory.acquire()
                adds = keys.start > 0 or turn > done
                pv.start(self._output(tmem, tile), self._buffer(tmem, tile, turn), v, keys, adds)

        def start(product: Callable[[int, Index], None], ring: Ring, tile: int, step: Index) -> None:
            @pl.when((step >= 0) & (step < count))
            def _() -> None:
                pl.when(tile == 0 or work.rows.count > ROWS)(lambda: product(tile, done + step))
                if tile == self._query_tiles - 1:
                    ring.free(done + step)

        @pl.loop(jnp.int32(-ahead), count)
        def _(step: Index) -> None:
            for tile in range(self._query_tiles):
                start(values, v_ring, tile, step)
                start(scores, k_ring, tile, step + ahead)

    def attend(self, tmem: TmemAddress, work: Fetch, done: Index) -> Predicate:
        tile = div(self.thread.warp, WARPS)
        attend = functools.partial(self._attend, tmem, work, done, tile)
        if self._query_tiles == 1:
            return attend()
        return lax.cond(work().rows.count > tile * ROWS, attend, lambda: jnp.bool_(False))

    def _attend(self, tmem: TmemAddress, work: Fetch, done: Index, tile: Index) -> Predicate:
        thread, block_kv, tiles = self.thread, self.thread.config.block_kv, work().tiles
        row, softmax = thread.row(work(), thread.index, self._output(tmem, tile), self._columns)
        scored, *weighed = self._barriers(tile)

        def step(kv_tile: Index, statistics: Statistics) -> Statistics:
            turn = done + kv_tile - tiles.start
            buffer = self._buffer(tmem, tile, turn)

            def wait_for_output() -> None:
                if self._buffers > 1:  # With one, these scores came after it.
                    thread.rings[1].wait_for_products(turn - 1)

            def store(key: int, weights: list[Packed]) -> None:
                tensor_memory.store(buffer, weights, key // 2)
                for keys, barriers in zip(self._parts, weighed, strict=True):
                    if key + WORD == keys.stop:
                        tensor_memory.release()
                        barriers.arrive(turn)

            scored.wait(turn)
            tensor_memory.acquire()
            products = tensor_memory.load(buffer, block_kv)
            scores = masked_scores(row, products, kv_tile * block_kv, tiles.is_on_an_edge(kv_tile))
            statistics = softmax.raised(statistics, largest(scores), turn > done, wait_for_output)
            return softmax.weigh(statistics, scores, store)

        state = lax.fori_loop(tiles.start, tiles.stop, step, Statistics.empty(row.scale)).state(row.scale)
        thread.wait_for_output(softmax, work(), done)
        channels = thread.call.cache.v_head_dim
        return thread.store(work(), thread.warp * LANES, state, softmax.output, channels, jnp.int32(0))

    @property
    def _query_tiles(self) -> int:
        return self.thread.config.softmax_groups

    @property
    def _buffers(self) -> int:
        """Of each query tile."""
        return BUFFERS // self._query_tiles

    @property
    def _columns(self) -> int:
        """Of an output: whole lines of V."""
        return self.thread.config.rings[1][0].lines * LINE // 2

    @property
    def _parts(self) -> tuple[range, range]:
        """Of a tile's keys. The product with the first starts while the softmax finishes the second."""
        keys = self.thread.config.block_kv
        return range(keys - WORD), range(keys - WORD, keys)

    def _barriers(self, tile: Index | int) -> list[Barriers]:
        """For the scores, and for each part of the weights."""
        return [
            self.thread.barriers(kind * BUFFERS + tile, self._buffers, arrivals)
            for kind, arrivals in enumerate((1, THREADS, THREADS))
        ]

    def _buffer(self, tmem: TmemAddress, tile: Index | int, turn: Index) -> TmemAddress:
        return tmem + (tile + rem(turn, self._buffers)) * BUFFER_COLUMNS

    def _output(self, tmem: TmemAddress, tile: Index | int) -> TmemAddress:
        return tmem + BUFFERS * BUFFER_COLUMNS + tile * self._columns
