"""What a block does with its 64 rows, alone or in a pair.

With 64 rows, a product gives each half of the lanes half of its columns. So two threads share a row, each
with half of a tile's keys and half of the output, and the weights go through shared memory. Tensor memory
holds the output, and then Q and the scores.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.ops import ptx, tensor_memory
from jax_attn._src.kernels.ops.mbarrier import Barriers
from jax_attn._src.kernels.ops.ptx import THREADS, VECTOR, Packed, Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tensor_memory import InShared, TmemAddress
from jax_attn._src.kernels.ops.tiles import CHUNK, LINE, TileLayout
from jax_attn._src.kernels.prefill_sm100.softmax import WORD, Statistics, largest, masked_scores
from jax_attn._src.kernels.prefill_sm100.thread import WARPS, BaseMainloop, Fetch

ROWS, KEYS, CHANNELS = 64, 2 * WORD, 512
LINE_CHANNELS = LINE // 2
Q = CHANNELS // 2  # the column that follows the output
PRODUCT_COLUMNS = 128  # of the output, which is half of the widest product
_WEIGHTS = TileLayout(ROWS, 2 * KEYS)
# In the scratch, after the weights: a word of each thread, twice.
_MAXIMA, _SUMS, SCRATCH_BYTES = (_WEIGHTS.size + 4 * THREADS * i for i in range(3))


class Mainloop(BaseMainloop):
    @property
    @abc.abstractmethod
    def scratch(self) -> SmemAddress: ...

    @abc.abstractmethod
    def products(self, tmem: TmemAddress, turn: Index) -> list[Real]:
        """Of this thread's row with its half of the keys, once the turn is `scored`."""

    @abc.abstractmethod
    def wait_for_values(self, turn: Index, done: Index) -> None:
        """For the products with the weights before this turn's."""

    @abc.abstractmethod
    def first_channel(self, product: Index) -> Index:
        """Of those that this thread gets from one of the two products with V."""

    @property
    def barriers(self) -> Sequence[Barriers]:
        return self.scored, self.weighed

    @property
    def scored(self) -> Barriers:
        return self.thread.barriers(0, 1, 1)

    @property
    def weighed(self) -> Barriers:
        return self.thread.for_the_products(self.thread.barriers(1, 1, THREADS))

    @property
    def half(self) -> Index:
        return div(self.thread.warp, ROWS // ptx.LANES)

    def move_q(self, tmem: TmemAddress, count: int, line: Callable[[Index], Index]) -> None:
        """So many lines of this thread's row, from shared memory. `line` says which is the ith."""
        q = self.thread.config.q

        @pl.loop(0, count)
        def _(i: Index) -> None:
            self.meet()  # The first is for the copies. The rest keep ptxas from loading all lines at once.
            start = self.thread.smem + line(i) * q.line_stride
            chunks = (start + q.offset(self._row, jnp.int32(chunk)) for chunk in range(q.chunks))
            words = [word for chunk in chunks for word in ptx.load(chunk, CHUNK // 4, jnp.int32)]
            tensor_memory.store(tmem + Q + i * len(words), words)

        tensor_memory.release()

    def add_values(self, tmem: TmemAddress, turn: Index, done: Index) -> None:
        """In the products' warp. This frees the turn's keys."""
        (ring,), pv = self.thread.rings, self.thread.product(ROWS, 2 * PRODUCT_COLUMNS)
        self.weighed.wait(turn)
        tensor_memory.acquire()
        for number in range(2):
            start = ring.slot(turn) + number * pv.own_columns // LINE_CHANNELS * ring.layout.line_stride
            weights, v = InShared(_WEIGHTS, self.scratch), InShared(ring.layout, start, transposed=True)
            pv.start(tmem + number * PRODUCT_COLUMNS, weights, v, range(KEYS), turn > done)
        ring.free(turn)

    def attend(self, tmem: TmemAddress, work: Fetch, done: Index) -> Predicate:
        thread, tiles, half = self.thread, work().tiles, self.half
        row, softmax = thread.row(work(), self._row, tmem, Q)

        def step(kv_tile: Index, statistics: Statistics) -> Statistics:
            turn = done + kv_tile - tiles.start

            def wait() -> None:
                self.wait_for_values(turn, done)

            def store(_: int, weights: list[Packed]) -> None:
                wait()
                for i in range(len(weights) // 4):
                    chunk = half * (len(weights) // 4) + i
                    ptx.store(self.scratch + _WEIGHTS.offset(self._row, chunk), weights[4 * i : 4 * i + 4])

            self.scored.wait(turn)
            tensor_memory.acquire()
            first_key, products = kv_tile * KEYS + half * WORD, self.products(tmem, turn)
            scores = masked_scores(row, products, first_key, tiles.is_on_an_edge(kv_tile))
            own = largest(scores)
            top = ptx.maximum(own, *self.offer([own], _MAXIMA)())
            statistics = softmax.weigh(softmax.raised(statistics, top, turn > done, wait), scores, store)
            ptx.fence_for_wgmma()
            tensor_memory.release()
            self.weighed.arrive(turn)
            return statistics

        state = lax.fori_loop(tiles.start, tiles.stop, step, Statistics.empty(row.scale)).state(row.scale)
        (other_sum,) = self.offer([state.row_sum], _SUMS)()
        state = dataclasses.replace(state, row_sum=state.row_sum + other_sum)
        thread.wait_for_output(softmax, work(), done)

        def of_a_product(number: Index, spoiled: Predicate) -> Predicate:
            first_row, output = self._row - thread.lane, tmem + number * PRODUCT_COLUMNS
            left = self.first_channel(number)
            return spoiled | thread.store(work(), first_row, state, output, PRODUCT_COLUMNS, left)

        return lax.fori_loop(jnp.int32(0), jnp.int32(2), of_a_product, jnp.bool_(False))

    def meet(self) -> None:
        """Of the softmax's threads."""
        ptx.sync_warps(WARPS, jnp.int32(0))

    def offer(self, values: list[Real], area: int) -> Callable[[], list[Real]]:
        """To the thread that shares this row. The result waits for that one's `values`, and gives them.

        Another barrier must pass before `area` is used again.
        """
        width = min(len(values), VECTOR)
        own, other = (self.scratch + 4 * width * i for i in (self.thread.index, self.thread.index ^ ROWS))
        offsets = {at: area + 4 * THREADS * at for at in range(0, len(values), width)}
        for at, offset in offsets.items():
            ptx.store(own, values[at : at + width], offset)

        def take() -> list[Real]:
            self.meet()
            return [x for offset in offsets.values() for x in ptx.load(other, width, jnp.float32, offset)]

        return take

    @property
    def _row(self) -> Index:
        return rem(self.thread.index, ROWS)
