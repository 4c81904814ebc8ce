"""The mainloop of every backward launch. Two tiles stay resident, and two stream past them.

| Sums | Resident | Streamed | A matrix's rows and columns |
|---|---|---|---|
| dq | Q, dO | K, V | queries, keys |
| dk, dv | K, V | Q, dO | keys, queries |
"""

import dataclasses
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.integers import rem
from jax_attn._src.core.scores import ScoreMod
from jax_attn._src.core.softmax import LOG2_E
from jax_attn._src.kernels.backward.config import Config
from jax_attn._src.kernels.blocks.softmax import tanh
from jax_attn._src.kernels.blocks.tile_loop import fold_tiles
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.products import Matrix, Mma, Wgmma
from jax_attn._src.kernels.ops.ptx import Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tiles import CHUNK
from jax_attn._src.scheduler.tiles import KVTiles

type Totals = dict[str, Matrix]  # by the letters of `Config.sums`
type _Carry = tuple[Index, Any, Totals]

_AT_ONCE = 64  # columns of dS that go to the tensor cores while the next are worked out


class Stream(Protocol):
    """What streams past, and what a thread knows of each pair of a query and a key in a `Matrix`."""

    @property
    def steps(self) -> KVTiles: ...

    def look_up(self, step: Index) -> Any:
        """What `start` needs from global memory, a step ahead."""

    def start(self, step: Index, lookup: Any) -> None:
        """The copies into the step's stage. Past the last step, they read nothing that matters."""

    def queries(self, step: Index, field: str) -> list[Array]: ...

    def keys(self, step: Index) -> list[Index]: ...


@dataclasses.dataclass(frozen=True)
class Mainloop:
    call: Call
    config: Config
    products: Mma | Wgmma
    smem: SmemAddress
    thread: Index
    gain: float | Real
    v_scale: Real | None
    # A masked pair is a 0 in the products, and 0 * NaN is NaN. So a tile whose sums are not finite is done
    # again with care, which leaves the bits of all other rows as they would have been.
    with_care: Predicate

    def run(self, stream: Stream, totals: Totals) -> Totals:
        def step(carry: _Carry, *, on_edge: bool) -> _Carry:
            return self._step(stream, *carry, on_edge=on_edge)

        steps = stream.steps
        steps = dataclasses.replace(steps, inner_stop=jnp.where(self.with_care, 0, steps.inner_stop))
        stream.start(steps.start, stream.look_up(steps.start))
        ptx.commit_copies()
        _, _, totals = fold_tiles(lambda: steps, step, (steps.start, stream.look_up(steps.start + 1), totals))
        ptx.wait_for_copies(in_flight=0)
        ptx.sync_block()
        return totals

    def _step(self, stream: Stream, step: Index, lookup: Any, totals: Totals, *, on_edge: bool) -> _Carry:
        config, products, totals = self.config, self.products, dict(totals)
        # ptxas then knows that a warp's lanes agree on it, and keeps the descriptors in uniform registers.
        stage = ptx.shuffle(rem(step, 2), jnp.int32(0)) if products.runs_on else rem(step, 2)
        resident, streamed = config.resident_tiles(self.smem), config.streamed_tiles(self.smem, stage)
        with_ds = config.sums != "v"

        def start_next() -> Any:
            stream.start(step + 1, lookup)
            ptx.commit_copies()
            return stream.look_up(step + 2)

        ptx.wait_for_copies(in_flight=0)
        self._publish()
        if on_edge:
            pl.when(self.with_care)(lambda: self._make_finite(streamed[0][1]))
        ahead = None if products.runs_on else start_next()
        qk = products.times_transposed(resident[0], streamed[0])
        # An `mma` gains nothing from an early start, and its result would take up registers meanwhile.
        dp = products.times_transposed(resident[1], streamed[1]) if with_ds and products.runs_on else []
        ahead = start_next() if products.runs_on else ahead

        weights, factors = self._weights(stream, step, products.finished(qk, later=int(with_ds)), on_edge)
        if "v" in totals:
            totals["v"] = products.plus_product(totals["v"], weights, streamed[1])
        if with_ds:
            dp = dp or products.times_transposed(resident[1], streamed[1])
            name, deltas = config.sums[0], stream.queries(step, "delta")
            dp = products.finished(dp, later=int("v" in totals))
            for column in range(0, config.step, _AT_ONCE):
                part = slice(column // 2, (column + _AT_ONCE) // 2)
                ds = [
                    self._ds(*each, on_edge)
                    for each in zip(factors[part], dp[part], deltas[part], strict=True)
                ]
                totals[name] = products.plus_product(totals[name], ds, streamed[0], column)
        done = iter(products.finished([x for sums in totals.values() for x in sums], later=0))
        return step + 1, ahead, {name: [next(done) for _ in sums] for name, sums in totals.items()}

    def _weights(self, stream: Stream, step: Index, qk: Matrix, on_edge: bool) -> tuple[Matrix, Matrix]:
        """And each times the softcap's slope."""
        cap, alibi = self.call.softcap, "slope" in self.config.fields
        scores = capped = qk if cap is None else [tanh(x, self.gain / cap) for x in qk]
        factor, keys = cap or self.gain, stream.keys(step) if on_edge or alibi else []
        if alibi:
            pairs = zip(
                scores, stream.queries(step, "slope"), stream.queries(step, "position"), keys, strict=True
            )
            scores, factor = [_biased(factor, *each) for each in pairs], 1.0
        slope = jnp.float32(factor * LOG2_E)
        powers = [
            ptx.fma(x, slope, offset)
            for x, offset in zip(scores, stream.queries(step, "offset"), strict=True)
        ]
        if on_edge:  # A huge score's rounding error could overflow.
            powers = [jnp.minimum(x, jnp.float32(1)) for x in powers]
        weights = factors = list(map(ptx.exp2, powers))
        if cap is not None:
            factors = [p * ptx.fma(-t, t, jnp.float32(1)) for p, t in zip(weights, capped, strict=True)]
        if not on_edge:
            return weights, factors
        seen = [key < end for key, end in zip(keys, stream.queries(step, "end"), strict=True)]
        if self.call.mask.hides_earlier_keys or self.call.meta.has_row_masks:
            seen = [
                x & (key >= first)
                for x, key, first in zip(seen, keys, stream.queries(step, "first"), strict=True)
            ]

        def masked(values: Matrix) -> Matrix:
            return [jnp.where(sees, x, jnp.float32(0)) for sees, x in zip(seen, values, strict=True)]

        weights = masked(weights)
        return weights, weights if cap is None else masked(factors)

    def _ds(self, factor: Real, dp: Real, delta: Real, on_edge: bool) -> Real:
        """But for the gain."""
        ds = factor * (dp - delta if self.v_scale is None else ptx.fma(dp, self.v_scale, -delta))
        return jnp.where(factor == 0, jnp.float32(0), ds) if on_edge else ds

    def _publish(self) -> None:
        """This thread's writes to shared memory. It is also what frees the other stage."""
        if self.products.runs_on:
            ptx.fence_for_wgmma()
        ptx.sync_block()

    def _make_finite(self, stage: SmemAddress) -> None:
        """By lowering the exponent. That hides no NaN: whoever sees one has NaN as its `offset`."""
        config, bits = self.config, jnp.finfo(self.call.q.dtype).nmant
        unit, exponent = 0x10001 << bits, 0x10001 * (0x8000 - (1 << bits))

        @pl.loop(0, config.bytes_of(config.step) // (config.threads * CHUNK))
        def _(turn: Index) -> None:
            chunk = stage + (turn * config.threads + self.thread) * CHUNK
            pairs = ptx.load(chunk, 4, jnp.int32)
            ptx.store(chunk, [x - ((((x & exponent) + unit) >> (15 - bits)) & unit) for x in pairs])

        self._publish()


def _biased(gain: float | Real, score: Real, slope: Real, position: Index, key: Index) -> Real:
    return ScoreMod(gain, None, slope).apply(score, lambda: (position - key).astype(jnp.float32))
