"""Decode's mainloop. Memory bounds it, so a stage is refilled as soon as its product is done."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_attn._src.core.softmax import Softmax, by_row
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.common.wgmma.convert import SeenRows
from jax_attn._src.kernels.common.wgmma.paged_kv import PagedKV, Segments
from jax_attn._src.kernels.common.wgmma.pipeline import KVPipeline
from jax_attn._src.kernels.common.wgmma.scores import QueryRows
from jax_attn._src.kernels.refs import Fragment, Index, Predicate, SmemRef
from jax_attn._src.scheduler.tiles import KVTiles

# The softmax so far, the weighted values, and whether the metadata has proved invalid.
type Carry = tuple[Softmax, Fragment, Predicate]


@dataclasses.dataclass(frozen=True)
class Mainloop:
    arch: Architecture
    paged_kv: PagedKV
    tiles: KVTiles
    first_step: Index  # of the pipelines, for the first of `tiles`
    k: KVPipeline
    v: KVPipeline
    operand: SmemRef | None  # where K and then V go for the products, if they are converted
    q_operand: SmemRef | None  # where the product reads the queries, if not from registers

    def prologue(self) -> Predicate:
        """Fills the pipelines, and returns whether the metadata has proved invalid."""

        def load(done: Index, invalid: Predicate) -> Predicate:
            step, segments = self.first_step + done, self.paged_kv.of(self.tiles.start + done)
            bad_page = self.k.load(step, segments)
            self.v.load(step, segments)
            return invalid | bad_page

        count = jnp.minimum(self.tiles.count, self.k.stages)
        return lax.fori_loop(jnp.int32(0), count, load, self.paged_kv.queries.invalid != 0)

    def run(self, rows: QueryRows, invalid: Predicate) -> Carry:
        if self.q_operand is not None:
            fragments.store(self.arch, self.q_operand, rows.q)  # type: ignore[arg-type]
        empty = fragments.empty_softmax(), fragments.zeros(self.v.pool.width), invalid
        return lax.fori_loop(jnp.int32(0), self.tiles.count, functools.partial(self._attend, rows), empty)

    def _attend(self, rows: QueryRows, done: Index, carry: Carry) -> Carry:
        (softmax, acc, invalid), k, v, multiply = carry, self.k, self.v, self.arch.multiply
        step, tile = self.first_step + done, self.tiles.start + done
        ahead = self.paged_kv.of(tile + k.stages)
        seen = SeenRows.of(self.arch, self.paged_kv.queries, tile, k.block_kv)

        q = rows.q if self.q_operand is None else fragments.unhoisted(self.q_operand, step)
        qk = multiply(q, self._wait(k, step, seen), fragments.zeros(k.block_kv), transposed=True)
        invalid |= self._refill(k, step, tile, ahead)
        softmax, p, alpha = softmax.update(*rows.scores(qk, tile * k.block_kv, on_edge=True))
        acc = multiply(p.astype(rows.q.dtype), self._wait(v, step, seen), acc * by_row(alpha, acc))
        self._refill(v, step, tile, ahead)
        return softmax, acc, invalid

    def _wait(self, pipeline: KVPipeline, step: Index, seen: SeenRows) -> SmemRef:
        pipeline.wait(step)
        if self.operand is not None:
            operand = fragments.unhoisted(self.operand, step)
            seen.convert(pipeline.tile(step), operand)
            return operand
        if pipeline is self.v:
            pl.when(seen.not_all)(lambda: seen.clear_others(pipeline.tile(step)))
        return pipeline.tile(step)

    def _refill(self, pipeline: KVPipeline, step: Index, tile: Index, ahead: Segments) -> Predicate:
        """A copy starts with a barrier of the warpgroup, so no warp still reads the stage."""
        more = tile + pipeline.stages < self.tiles.stop
        return lax.cond(more, lambda: pipeline.load(step + pipeline.stages, ahead), lambda: jnp.bool_(False))
