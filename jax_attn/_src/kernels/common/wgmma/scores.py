"""A warpgroup's query rows, and what the call's options do to their scores and outputs."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.scores import ScoreMod, with_sinks
from jax_attn._src.core.softmax import Softmax
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.common.wgmma.mask import distance, masked
from jax_attn._src.kernels.refs import Fragment, Index, PerRow, Predicate, SmemRef
from jax_attn._src.scheduler.stream_k import UNSPLIT
from jax_attn._src.scheduler.tiles import QueryTile

_LEAST_GAIN = 1e-30  # It multiplies -inf, so it must not be 0.


@dataclasses.dataclass(frozen=True)
class RowHeads:
    """Which query head each row holds."""

    first: Index
    count: int
    # Counted from `first`. Made on demand: an iota that nothing uses has no layout, and Mosaic GPU's search
    # for one does not end.
    of_row: Callable[[], PerRow]

    def gather(self, value: Callable[[Index], Array]) -> PerRow:
        """`value(head)` for each row."""
        of_row = self.of_row()

        def fill(head: Index, values: PerRow) -> PerRow:
            return jnp.where(of_row == head, value(self.first + head), values)

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.count), fill, of_row.astype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class QueryRows:
    q: Fragment | SmemRef  # [rows, head_dim]
    positions: PerRow  # or a scalar for all
    end_key: Index
    mask: Mask
    score_mod: ScoreMod

    def scores(self, qk: Fragment, first_key: Index, *, on_edge: bool) -> tuple[Fragment, float | Array]:
        """A tile's masked scores and their scale, as `Softmax.update` takes them."""
        scores, scale = self.score_mod.apply(qk, lambda: distance(qk, first_key, self.positions))
        if on_edge:
            scores = masked(scores, first_key, self.positions, self.end_key, self.mask)
        return scores, scale


@dataclasses.dataclass(frozen=True)
class TileOptions:
    """For one tile of queries on one KV head. An option that is off emits no instruction."""

    arch: Architecture
    call: Call
    queries: QueryTile
    kv_head: Index
    heads: RowHeads

    @property
    def negates(self) -> Predicate | bool:
        """The softmax needs a positive gain, so a negative one's sign goes into the queries."""
        return self.call.params.gain(self.call.scale, self.kv_head) < 0

    def signed(self, q: Fragment) -> Fragment:
        negates = self.negates
        return (
            q if negates is False else q * jnp.where(negates, jnp.float32(-1), jnp.float32(1)).astype(q.dtype)
        )

    def rows(self, q: Fragment | SmemRef, positions: PerRow) -> QueryRows:
        """Of queries that have the gain's sign."""
        gain = self.call.params.gain(self.call.scale, self.kv_head)
        if not isinstance(gain, float) or gain < _LEAST_GAIN:
            gain = jnp.maximum(jnp.abs(jnp.float32(gain)), _LEAST_GAIN)
        slopes = None
        if self.call.params.slopes is not None:
            slopes = self.heads.gather(lambda head: self.call.params.slope(self.queries.seq, head))
        score_mod = ScoreMod(gain, self.call.softcap, slopes, self._tanh)
        return QueryRows(q, positions, self.queries.end_key, self.call.mask, score_mod)

    def finish(
        self, softmax: Softmax, acc: Fragment, invalid: Predicate, partial: Index
    ) -> tuple[Fragment, PerRow]:
        """The normalised output and the LSE."""
        invalid |= self.call.cache.lacks_layer()
        out, lse = softmax.finish(self.call.params.real_values(acc, self.kv_head), invalid)
        if self.call.params.sinks is None:
            return out, lse
        left_to_the_combine = jnp.where(partial == UNSPLIT, jnp.float32(0), jnp.float32(-jnp.inf))
        return with_sinks(
            out, lse, self.heads.gather(lambda head: self.call.params.sinks[head] + left_to_the_combine)
        )

    def _tanh(self, x: Fragment, factor: float | Array) -> Fragment:
        """The hardware's own has a relative error of 2^-11, which a cap of 50 turns into 2% of a weight."""
        return 1 - 2 * fragments.reciprocal(self.arch, 1 + jnp.exp2(x * (factor * (2 * math.log2(math.e)))))
