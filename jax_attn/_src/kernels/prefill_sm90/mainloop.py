"""A consumer's pass over the keys: QK, mask, softmax and PV, tile by tile."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.kernels.blocks.mask import Hidden
from jax_attn._src.kernels.blocks.scores import QueryRows
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private.primitives import asm
from jax_attn._src.kernels.ops import registers
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.refs import (
    AccRef,
    Barrier,
    Fragment,
    Index,
    PerRow,
)
from jax_attn._src.kernels.prefill_sm90.kv_pipeline import KVPipeline
from jax_attn._src.scheduler.tiles import KVTiles

# Two named barriers for each consumer. Mosaic GPU has 0 for the block, and one for each warpgroup.
FIRST_BARRIER = 4
_THREADS = 2 * 128

# The softmax so far, the weighted values before the latest tile, and that tile's weights. With FP8 products,
# also the factor that those values still lack.
type Carry = tuple[Softmax, Fragment, Fragment, PerRow | None]


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """A consumer's pass over at least one KV tile, in the pipelines' steps.

    The tensor cores work while the softmax runs. Within a warpgroup, a tile's softmax overlaps the previous
    tile's product with V. Between the two, one issues its products while the other is in its softmax.
    """

    card: Target
    tiles: KVTiles
    first_step: Index  # for the first of `tiles`
    k: KVPipeline
    v: KVPipeline
    ping_pong: PingPongBarrier
    overlap: bool
    # Hands a tile's weights and `alpha` to a warpgroup that has V's other columns.
    publish: Callable[[Fragment, PerRow], None] | None = None

    @property
    def last_step(self) -> Index:
        return self.first_step + self.tiles.count - 1

    def first_key(self, step: Index) -> Index:
        return (self.tiles.start + (step - self.first_step)) * self.k.block_kv

    def run(self, rows: QueryRows) -> tuple[Softmax, Fragment]:
        """Both are still to be `summed`."""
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
        return plgpu.ACC((wg.ROWS, self.v.width))

    def _run(self, rows: QueryRows, acc_ref: AccRef) -> tuple[Softmax, Fragment]:
        carry, next_tile = self._first_tile(rows, acc_ref), functools.partial(self._next_tile, rows, acc_ref)
        carry = self._fold(next_tile, self.first_step + 1, rows.mask.hides_earlier_keys, carry)
        return carry[0], self._pv(self.last_step, carry)

    def _fold(self, body: Callable[..., Carry], step: Index, two_edges: bool, carry: Carry) -> Carry:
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

        if not two_edges:
            return both_loops(step, inner_stop, self.last_step + 1, carry)
        return lax.fori_loop((inner_start <= step).astype(jnp.int32), jnp.int32(2), windowed, carry)

    @property
    def _adds_apart(self) -> bool:
        """Whether each product with V starts from 0, and is added to the others in float32.

        FP8 tensor cores keep only about 14 bits of a sum. The interpreter cannot assign to an accumulator.
        """
        return self.v.is_transposed or self.card.interpret

    @property
    def _one_at_a_time(self) -> bool:
        """Whether the product with V ends before the next QK starts.

        A wide head leaves no room for a tile that loads while two are in use. FP8 lacks the registers.
        """
        return self.publish is not None or self.v.is_transposed

    def _first_tile(self, rows: QueryRows, acc_ref: AccRef) -> Carry:
        step, hidden = self.first_step, rows.hidden(self.first_key(self.first_step))
        self.k.wait(step)
        # Eight sums a row are two a thread, so the loop needs no shuffles for them.
        softmax = Softmax(wg.zero_column() + rows.scale.floor, wg.zeros(8))
        acc = plgpu.layout_cast(acc_ref[...], wg.MATRIX)
        softmax, weights, alpha = self._softmax(rows, softmax, self._qk(rows, step), step, hidden)
        return softmax, acc, self._operand(weights, alpha), alpha if self._adds_apart else None

    def _next_tile(
        self, rows: QueryRows, acc_ref: AccRef, step: Index, carry: Carry, *, on_edge: bool
    ) -> Carry:
        (softmax, acc, last_weights, lacking), key = carry, self.first_key(step)
        update = functools.partial(
            self._softmax, rows, softmax, step=step, hidden=rows.hidden(key) if on_edge else None
        )

        def overlapped(acc_ref: AccRef) -> tuple[Fragment, tuple[Softmax, Fragment, PerRow]]:
            if lacking is None:
                acc_ref[...] = acc
            qk = self._qk(rows, step, behind=lambda: self._issue_pv(acc_ref, last_weights, step - 1))
            if self.overlap:
                updated, product = update(qk), release_after(self.v, step - 1, acc_ref)
            else:
                product, updated = release_after(self.v, step - 1, acc_ref), update(qk)
            return product if lacking is None else acc * by_row(lacking, acc) + product, updated

        if self._one_at_a_time:
            total = self._pv(step - 1, carry)
            self.k.wait(step)
            softmax, weights, alpha = update(self._qk(rows, step))
            weights = self._operand(weights, alpha)  # Another warpgroup may be waiting for them.
        else:
            total, (softmax, weights, alpha) = (
                overlapped(acc_ref) if lacking is None else pl.run_scoped(overlapped, self._accumulator())
            )
        total, lacking = (total * by_row(alpha, total), None) if lacking is None else (total, alpha)
        return softmax, total, weights if self._one_at_a_time else self._operand(weights, alpha), lacking

    def _pv(self, step: Index, carry: Carry) -> Fragment:
        """The weighted values up to this step's tile."""
        _, acc, weights, lacking = carry

        def add(acc_ref: AccRef) -> Fragment:
            plgpu.wgmma(acc_ref, weights, self.v.tile(step))
            return release_after(self.v, step, acc_ref)

        self.v.wait(step)
        if lacking is None:
            return pl.run_state(lambda acc_ref: (add(acc_ref), None)[1])(plgpu.ACC.init(acc))
        return acc * by_row(lacking, acc) + pl.run_scoped(add, self._accumulator())

    def _operand(self, weights: Fragment, alpha: PerRow) -> Fragment:
        if self.v.is_transposed:
            return registers.as_fp8_operand(weights)
        weights = weights.astype(self.v.reader.q_dtype)
        if self.publish:
            self.publish(weights, alpha)
        return weights

    def _softmax(
        self, rows: QueryRows, softmax: Softmax, qk: Fragment, step: Index, hidden: Hidden | None
    ) -> tuple[Softmax, Fragment, PerRow]:
        softmax, weights, alpha = softmax.update(rows.scores(qk, self.first_key(step), hidden), rows.scale)
        # Waiting for the next keys here keeps ptxas from hoisting the wait for V's product above the softmax.
        if not self._one_at_a_time:
            pl.when(True if hidden is None else step < self.last_step)(lambda: self.k.wait_after(step))
        return softmax, weights, alpha

    def _qk(self, rows: QueryRows, step: Index, behind: Callable[[], None] | None = None) -> Fragment:
        """[rows, block_kv] products with K. `behind` issues one more `wgmma`, which is left running."""

        def multiply(qk_ref: AccRef) -> Fragment:
            plgpu.wgmma(qk_ref, wg.unhoisted(rows.q, step), self.k.tile(step).transpose((1, 0)))
            if behind:
                behind()
            self.ping_pong.give()
            if self.v.scratch is self.k.scratch:  # The stage is in use until the product with V.
                return plgpu.wgmma_accumulator_load(qk_ref, wait_n=0)
            return release_after(self.k, step, qk_ref, in_flight=1 if behind else 0)

        # With a wait or a fence between zeroing the scores and their wgmma, ptxas keeps 64 needless moves.
        self.ping_pong.take()
        return pl.run_scoped(multiply, plgpu.ACC((wg.ROWS, self.k.block_kv)))

    def _issue_pv(self, acc_ref: AccRef, weights: Fragment, step: Index) -> None:
        self.v.wait(step)
        plgpu.wgmma(acc_ref, weights, self.v.tile(step))  # [rows, head_dim]


def release_after(pipeline: KVPipeline, step: Index, acc_ref: AccRef, *, in_flight: int = 0) -> Fragment:
    """Waits for the `wgmma` that reads this step's tile, frees the stage, and returns the product.

    One operation, so that no stage is freed early. `in_flight` later `wgmma`s may go on.
    """
    product = plgpu.wgmma_accumulator_load(acc_ref, wait_n=in_flight)
    pipeline.release(step)
    return product


@dataclasses.dataclass(frozen=True)
class PingPongBarrier:
    """The right to issue products, passed between two warpgroups that take it equally often.

    A named barrier takes one instruction, where an `mbarrier` also needs its phase worked out.
    """

    enabled: bool
    twins: Barrier | None  # two, for the interpreter, which has no named barriers
    warpgroup: Index

    def open(self) -> None:
        pl.when(self.warpgroup == 1)(self.give)

    def take(self) -> None:
        if self.twins is not None:
            plgpu.barrier_wait(self.twins.at[self.warpgroup])
        elif self.enabled:
            asm(f"bar.sync $0, {_THREADS};", FIRST_BARRIER + self.warpgroup)

    def give(self) -> None:
        if self.twins is not None:
            plgpu.barrier_arrive(self.twins.at[1 - self.warpgroup])
        elif self.enabled:
            asm(f"bar.arrive $0, {_THREADS};", FIRST_BARRIER + 1 - self.warpgroup)

    def close(self) -> None:
        pl.when(self.warpgroup == 0)(self.take)
