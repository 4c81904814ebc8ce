"""Prefill's mainloop in its plain form. `arch/hopper/mainloop.py` overlaps the same steps."""

import dataclasses
import functools

from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.kernels.arch.base import Architecture
from jax_attn._src.kernels.common import fragments
from jax_attn._src.kernels.common.scores import QueryRows
from jax_attn._src.kernels.prefill.ping_pong import PingPongBarrier
from jax_attn._src.kernels.prefill.pipeline import ProducerConsumerPipeline
from jax_attn._src.kernels.refs import Fragment, Index, SmemRef
from jax_attn._src.scheduler.tiles import KVTiles


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """A consumer's pass over at least one KV tile. It counts in the pipelines' steps."""

    arch: Architecture
    tiles: KVTiles
    first_step: Index  # for the first of `tiles`
    k: ProducerConsumerPipeline
    v: ProducerConsumerPipeline
    ping_pong: PingPongBarrier
    overlap: bool

    @property
    def last_step(self) -> Index:
        return self.first_step + self.tiles.count - 1

    def first_key(self, step: Index) -> Index:
        return (self.tiles.start + (step - self.first_step)) * self.k.block_kv

    def run(self, rows: QueryRows) -> tuple[Softmax, Fragment]:
        """The softmax's statistics, and the weighted values."""
        empty = fragments.empty_softmax(), fragments.zeros(self.v.width)
        return lax.fori_loop(
            self.first_step, self.last_step + 1, functools.partial(self._attend, rows), empty
        )

    def skip(self) -> None:
        """Keeps the pipelines and the ping-pong going, for a consumer that has no rows."""

        @pl.loop(self.first_step, self.last_step + 1)
        def _(step: Index) -> None:
            self.ping_pong.take()
            self.ping_pong.give()
            self.k.skip(step)
            pl.when(step > self.first_step)(lambda: self.v.skip(step - 1))

        self.v.skip(self.last_step)

    def _attend(
        self, rows: QueryRows, step: Index, carry: tuple[Softmax, Fragment]
    ) -> tuple[Softmax, Fragment]:
        softmax, acc = carry
        self.ping_pong.take()
        qk = self._multiply(rows.q, self.k, step, fragments.zeros(self.k.block_kv))  # [rows, block_kv]
        self.ping_pong.give()
        # Masking every tile adds a tenth to the instructions, and a second loop would spill.
        softmax, p, alpha = softmax.update(*rows.scores(qk, self.first_key(step), on_edge=True))
        return softmax, self._multiply(p.astype(rows.q.dtype), self.v, step, acc * by_row(alpha, acc))

    def _multiply(
        self, x: Fragment | SmemRef, pipeline: ProducerConsumerPipeline, step: Index, acc: Fragment
    ) -> Fragment:
        pipeline.wait(step)
        product = self.arch.multiply(x, pipeline.tile(step), acc, transposed=pipeline is self.k)
        pipeline.release(step)
        return product
