"""From a query's product with a key to its masked score."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.core.scores import ScoreMod, with_sinks
from jax_attn._src.core.softmax import LOG2_E, MIN_SCALE, Scale, Softmax
from jax_attn._src.kernels.blocks import softmax
from jax_attn._src.kernels.blocks.mask import Hidden, RowRanges, distance, masked, masked_by_bits, query_row
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.ptx import Real
from jax_attn._src.kernels.ops.refs import Fragment, Index, PerRow, Predicate, SmemRef
from jax_attn._src.scheduler.tiles import QueryTile


def negates(call: Call, kv_head: Index) -> Predicate | bool:
    """The softmax finds the largest score before it scales them, so a negative gain's sign goes into q."""
    return call.params.gain(call.scale, kv_head) < 0


def _scale(
    factor: float | Real, product: Callable[[Array, Array], Array], *, interpret: bool = False
) -> Scale:
    if interpret:  # XLA would fuse a product in one program and not in another.
        power = jnp.ldexp(jnp.float32(1), jnp.frexp(jnp.float32(factor))[1] - 1)
        return Scale(factor, power, _unfused_product, _unfused_product)
    if isinstance(factor, Array) and factor.ndim:
        exponent = lax.bitcast_convert_type(factor, jnp.int32) & 0x7F800000
        return Scale(factor, lax.bitcast_convert_type(exponent, jnp.float32), product)
    if isinstance(factor, Array):
        return Scale(factor, ptx.as_real(ptx.as_bits(factor) & 0x7F800000), product)
    return Scale(factor, 2.0 ** (math.frexp(factor)[1] - 1), product)


def _unfused_product(x: Array, y: Array) -> Array:
    return lax.optimization_barrier(x * y)


def _positive_gain(call: Call, kv_head: Index, unit: float | Real = 1.0) -> float | Real:
    gain = call.params.gain(call.scale, kv_head) * unit
    return jnp.maximum(jnp.abs(gain), MIN_SCALE) if isinstance(gain, Array) else max(abs(gain), MIN_SCALE)


@dataclasses.dataclass(frozen=True)
class RowScores:
    """For one query row, which has the gain's sign. An option that is off emits no instruction."""

    query: QueryRow
    hides_earlier_keys: bool
    score_mod: ScoreMod

    @classmethod
    def of(cls, call: Call, rows: PackedRows, row: Index, unit: float | Real) -> "RowScores":
        """`unit` is what undoes the scaling of the product's operands."""
        params, queries = call.params, rows.queries
        slope = None if params.slopes is None else params.slope(queries.seq, rows.head(row))
        return cls(
            query_row(call.meta, call.mask, queries, rows.token(row)),
            call.mask.hides_earlier_keys or call.meta.has_row_masks,
            ScoreMod(_positive_gain(call, rows.kv_head, unit), call.softcap, slope, softmax.tanh),
        )

    def in_the_prefix(self) -> "RowScores":
        """For keys before the new tokens, which need no look at the tree."""
        return dataclasses.replace(self, query=dataclasses.replace(self.query, prefix=None))

    @property
    def scale(self) -> Scale:
        return _scale(self.score_mod.factor, ptx.rounded_product)

    def score(self, qk: Real, key: Index) -> Real:
        """But for `scale`."""
        query = self.query
        return self.score_mod.apply(
            qk, lambda: (query.position - query.key_position(key)).astype(jnp.float32)
        )

    def masked(self, score: Real, key: Index) -> Real:
        return jnp.where(self.sees(key), score, jnp.float32(-jnp.inf))

    def selected(self, qk: Real, position: Index) -> Real:
        """The masked score of a key that top-k gathered. Its position is negative if it is not seen."""
        score = self.score_mod.apply(qk, lambda: (self.query.position - position).astype(jnp.float32))
        return jnp.where(position >= 0, score, jnp.float32(-jnp.inf))

    def sees(self, key: Index) -> Predicate:
        return (
            self.query.sees(self.query.key_position(key)) if self.hides_earlier_keys else key < self.query.end
        )


# The same for all the rows of a warpgroup at once.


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
    q: SmemRef  # [rows, head_dim]
    positions: PerRow  # or a scalar for all
    end_key: Index
    mask: Mask | RowRanges
    score_mod: ScoreMod
    scale: Scale
    interpret: bool
    # within the rows' ranges, in the tile from there
    hidden: Callable[[Index], Hidden] = lambda first_key: []

    def scores(self, qk: Fragment, first_key: Index, hidden: Hidden | None) -> Fragment:
        """But for `scale`. `hidden` is None unless the tile is on an edge."""
        scores = self.score_mod.apply(qk, lambda: distance(qk, first_key, self.positions))
        if hidden is None:
            return scores
        bounds = first_key, self.positions, self.end_key, self.mask
        return masked(scores, *bounds) if self.interpret else masked_by_bits(scores, *bounds, hidden)


@dataclasses.dataclass(frozen=True)
class TileOptions:
    """For one tile of queries on one KV head. An option that is off emits no instruction."""

    card: Target
    call: Call
    queries: QueryTile
    kv_head: Index
    heads: RowHeads

    def signed(self, q: Fragment) -> Fragment:
        if (negative := negates(self.call, self.kv_head)) is False:
            return q
        return q * jnp.where(negative, jnp.float32(-1), jnp.float32(1)).astype(q.dtype)

    def rows(self, q: SmemRef, positions: PerRow, lift: int, unit: PerRow | float) -> QueryRows:
        """Of queries that have the gain's sign, and count in this unit. `lift` is `Scale`'s."""
        slopes = None
        if self.call.params.slopes is not None:
            slopes = self.heads.gather(
                lambda head: self.call.params.slope(self.queries.seq, self._real(head))
            )
        gain = _positive_gain(self.call, self.kv_head, unit)
        score_mod = ScoreMod(gain, self.call.softcap, slopes, self._tanh)
        scale = _scale(score_mod.factor, wg.rounded_product, interpret=self.card.interpret)
        scale = dataclasses.replace(scale, lift=lift)
        if self.call.q.dtype.itemsize == 1:  # Lifted weights must stay under e4m3's 448.
            scale = dataclasses.replace(scale, huge=2.0**23)
        return QueryRows(
            q, positions, self.queries.end_key, self.call.mask, score_mod, scale, self.card.interpret
        )

    @property
    def invalid(self) -> Predicate:
        return (self.queries.invalid != 0) | self.call.cache.lacks_layer()

    def finish(self, state: Softmax, acc: Fragment) -> tuple[Fragment, PerRow]:
        """The normalised output and the LSE."""
        out, lse = state.finish(self.call.params.real_values(acc, self.kv_head), self.invalid)
        if self.call.params.sinks is None:
            return out, lse
        return with_sinks(out, lse, self.heads.gather(lambda head: self.call.params.sinks[head]))

    def _real(self, head: Index) -> Index:
        """The last slice of a large group may have a row too many."""
        return head if self.heads.count == self.call.group else jnp.minimum(head, self.call.q.shape[1] - 1)

    def _tanh(self, x: Fragment, factor: float | Array) -> Fragment:
        """As `softmax.tanh`."""
        power = 1 + jnp.exp2(x * (factor * (2 * LOG2_E)))
        return 1 - 2 * (1 / power if self.card.interpret else wg.reciprocal(power))
