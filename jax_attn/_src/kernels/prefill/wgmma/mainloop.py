"""Prefill's mainloop, arranged so that the tensor cores work while the softmax runs.

Within a warpgroup, a tile's softmax overlaps the previous tile's product with V. Between the two
warpgroups, one issues its products while the other is in its softmax.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.core.mask import Mask
from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.common.wgmma.scores import QueryRows
from jax_attn._src.kernels.prefill.wgmma.bit_mask import masked
from jax_attn._src.kernels.prefill.wgmma.ping_pong import PingPongBarrier
from jax_attn._src.kernels.prefill.wgmma.pipeline import ProducerConsumerPipeline
from jax_attn._src.kernels.refs import AccRef, Fragment, Index, PerRow, SmemRef
from jax_attn._src.scheduler.tiles import KVTiles

# The softmax so far, the weighted values before the latest tile, and that tile's weights.
type Carry = tuple[Softmax, Fragment, Fragment]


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
        return pl.run_scoped(functools.partial(self._run, rows), self._accumulator())

    def skip(self) -> None:
        """Keeps the pipelines and the ping-pong going, for a consumer that has no rows."""

        @pl.loop(self.first_step, self.last_step + 1)
        def _(step: Index) -> None:
            self.ping_pong.take()
            self.ping_pong.give()
            self.k.skip(step)
            pl.when(step > self.first_step)(lambda: self.v.skip(step - 1))

        self.v.skip(self.last_step)

    def _accumulator(self) -> plgpu.ACC:
        return plgpu.ACC((fragments.ROWS, self.v.width))

    def _run(self, rows: QueryRows, acc_ref: AccRef) -> tuple[Softmax, Fragment]:
        carry, next_tile = self._first_tile(rows, acc_ref), functools.partial(self._next_tile, rows, acc_ref)
        return self._last_pv(self._fold(next_tile, self.first_step + 1, rows.mask, carry))

    def _fold(self, body: Callable[..., Carry], step: Index, mask: Mask, carry: Carry) -> Carry:
        """Calls `body(step, carry, on_edge=...)` from this step to the last."""
        on_edge, inside = (functools.partial(body, on_edge=edge) for edge in (True, False))
        # The last tile counts as an edge, so that the unmasked loop need not ask whether another follows.
        inner_start, inner_stop = (
            jnp.minimum(self.first_step + (tile - self.tiles.start), self.last_step)
            for tile in (self.tiles.inner_start, self.tiles.inner_stop)
        )

        def both_loops(first: Index, edge: Index, stop: Index, carry: Carry) -> Carry:
            carry = lax.fori_loop(first, edge, inside, carry)
            return lax.fori_loop(jnp.maximum(first, edge), stop, on_edge, carry)

        def windowed(turn: Index, carry: Carry) -> Carry:
            """The window's first edge, and then the rest. A second copy of the masked loop would spill."""
            first_edge = step, step, inner_start
            rest = jnp.maximum(step, inner_start), inner_stop, self.last_step + 1
            first, edge, stop = (
                jnp.where(turn == 0, *either) for either in zip(first_edge, rest, strict=True)
            )
            return both_loops(first, edge, stop, carry)

        if not mask.hides_earlier_keys:
            return both_loops(step, inner_stop, self.last_step + 1, carry)
        return lax.fori_loop((inner_start <= step).astype(jnp.int32), jnp.int32(2), windowed, carry)

    def _first_tile(self, rows: QueryRows, acc_ref: AccRef) -> Carry:
        step = self.first_step
        self.k.wait(step)
        # Eight sums a row are two a thread, so the loop needs no shuffles for them.
        softmax = Softmax(fragments.empty_softmax().row_max, fragments.zeros(8))
        acc = plgpu.layout_cast(acc_ref[...], fragments.MATRIX)
        softmax, weights, _ = self._softmax(rows, softmax, self._qk(rows, step), step, on_edge=True)
        return softmax, acc, weights.astype(rows.q.dtype)

    def _next_tile(
        self, rows: QueryRows, acc_ref: AccRef, step: Index, carry: Carry, *, on_edge: bool
    ) -> Carry:
        softmax, acc, last_weights = carry

        def multiply(acc_ref: AccRef) -> Carry:
            complete = self._start_from(acc_ref, acc)
            qk = self._qk(rows, step, behind=lambda: self._issue_pv(acc_ref, last_weights, step - 1))
            update = functools.partial(self._softmax, rows, softmax, qk, step, on_edge=on_edge)
            if self.overlap:
                (new_softmax, weights, alpha), product = update(), _release_after(self.v, step - 1, acc_ref)
            else:
                product, (new_softmax, weights, alpha) = _release_after(self.v, step - 1, acc_ref), update()
            return new_softmax, complete(product) * by_row(alpha, acc), weights.astype(rows.q.dtype)

        return (
            pl.run_scoped(multiply, self._accumulator()) if self.arch.target.interpret else multiply(acc_ref)
        )

    def _last_pv(self, carry: Carry) -> tuple[Softmax, Fragment]:
        softmax, acc, weights = carry

        def add(acc_ref: AccRef) -> None:
            self._issue_pv(acc_ref, weights, self.last_step)
            _release_after(self.v, self.last_step, acc_ref)

        return softmax.summed(), pl.run_state(add)(plgpu.ACC.init(acc))

    def _start_from(self, acc_ref: AccRef, acc: Fragment) -> Callable[[Fragment], Fragment]:
        """Starts a zeroed accumulator from `acc`, and returns what completes the value read from it.

        The interpreter cannot assign to an accumulator, so there `acc` is added at the end.
        """
        if self.arch.target.interpret:
            return lambda product: product + acc
        acc_ref[...] = acc
        return lambda product: product

    def _softmax(
        self, rows: QueryRows, softmax: Softmax, qk: Fragment, step: Index, *, on_edge: bool
    ) -> tuple[Softmax, Fragment, PerRow]:
        softmax, weights, alpha = softmax.update(*self._scores(rows, qk, step, on_edge=on_edge))
        # Waiting for the next keys here keeps ptxas from hoisting the wait for V's product above the softmax.
        pl.when(step < self.last_step if on_edge else True)(lambda: self.k.wait(step + 1))
        return softmax, weights, alpha

    def _scores(
        self, rows: QueryRows, qk: Fragment, step: Index, *, on_edge: bool
    ) -> tuple[Fragment, float | Array]:
        first_key = self.first_key(step)
        if self.arch.target.interpret or not on_edge:
            return rows.scores(qk, first_key, on_edge=on_edge)
        scores, scale = rows.scores(qk, first_key, on_edge=False)
        return masked(scores, first_key, rows.positions, rows.end_key, rows.mask), scale

    def _qk(self, rows: QueryRows, step: Index, behind: Callable[[], None] | None = None) -> Fragment:
        """[rows, block_kv] products with K. `behind` issues one more `wgmma`, which is left running."""

        def multiply(qk_ref: AccRef) -> Fragment:
            plgpu.wgmma(
                qk_ref, fragments.unhoisted(cast(SmemRef, rows.q), step), self.k.tile(step).transpose((1, 0))
            )
            if behind:
                behind()
            self.ping_pong.give()
            return _release_after(self.k, step, qk_ref, in_flight=1 if behind else 0)

        # With a wait or a fence between zeroing the scores and their wgmma, ptxas keeps 64 needless moves.
        self.ping_pong.take()
        return pl.run_scoped(multiply, plgpu.ACC((fragments.ROWS, self.k.block_kv)))

    def _issue_pv(self, acc_ref: AccRef, weights: Fragment, step: Index) -> None:
        self.v.wait(step)
        plgpu.wgmma(acc_ref, weights, self.v.tile(step))  # [rows, head_dim]


def _release_after(
    pipeline: ProducerConsumerPipeline, step: Index, acc_ref: AccRef, *, in_flight: int = 0
) -> Fragment:
    """Waits for the `wgmma` that reads this step's tile, frees the stage, and returns the product.

    One operation, so that no stage is freed early. `in_flight` later `wgmma`s may go on.
    """
    product = plgpu.wgmma_accumulator_load(acc_ref, wait_n=in_flight)
    pipeline.release(step)
    return product
