"""From a query's product with a key to its masked score, in base 2."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_attn._src.call import Call
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.core.scores import ScoreMod, with_sinks
from jax_attn._src.core.softmax import Softmax
from jax_attn._src.kernels.blocks import softmax
from jax_attn._src.kernels.blocks.mask import distance, masked, masked_by_bits, query_row
from jax_attn._src.kernels.blocks.pack_gqa import PackedRows
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops import warpgroup as wg
from jax_attn._src.kernels.ops.ptx import Real
from jax_attn._src.kernels.ops.refs import Fragment, Index, PerRow, Predicate, SmemRef
from jax_attn._src.scheduler.tiles import QueryTile

_LEAST_GAIN = 1e-30  # It multiplies -inf, so it must not be 0.


@dataclasses.dataclass(frozen=True)
class RowScores:
    """For one query row. An option that is off emits no instruction."""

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
            ScoreMod(params.gain(call.scale, rows.kv_head) * unit, call.softcap, slope, softmax.tanh),
        )

    def in_the_prefix(self) -> "RowScores":
        """For keys before the new tokens, which need no look at the tree."""
        return dataclasses.replace(self, query=dataclasses.replace(self.query, prefix=None))

    def score(self, qk: Real, key: Index) -> Real:
        score, scale = self.unmasked(qk, key)
        return jnp.where(self.sees(key), score * scale, jnp.float32(-jnp.inf))

    def unmasked(self, qk: Real, key: Index) -> tuple[Real, float | Real]:
        """The score, but for a factor that is the same for every key."""
        query = self.query
        score, scale = self.score_mod.apply(
            qk, lambda: (query.position - query.key_position(key)).astype(jnp.float32)
        )
        return score, scale * softmax.LOG2_E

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
    mask: Mask
    score_mod: ScoreMod
    masked: Callable[[Fragment, Index, PerRow, Index, Mask], Fragment]

    def scores(self, qk: Fragment, first_key: Index, *, on_edge: bool) -> tuple[Fragment, float | Array]:
        """A tile's masked scores and their scale, as `Softmax.update` takes them."""
        scores, scale = self.score_mod.apply(qk, lambda: distance(qk, first_key, self.positions))
        if on_edge:
            scores = self.masked(scores, first_key, self.positions, self.end_key, self.mask)
        return scores, scale


@dataclasses.dataclass(frozen=True)
class TileOptions:
    """For one tile of queries on one KV head. An option that is off emits no instruction."""

    card: Target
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

    def rows(self, q: SmemRef, positions: PerRow) -> QueryRows:
        """Of queries that have the gain's sign."""
        gain = self.call.params.gain(self.call.scale, self.kv_head)
        if not isinstance(gain, float) or gain < _LEAST_GAIN:
            gain = jnp.maximum(jnp.abs(jnp.float32(gain)), _LEAST_GAIN)
        slopes = None
        if self.call.params.slopes is not None:
            slopes = self.heads.gather(lambda head: self.call.params.slope(self.queries.seq, head))
        score_mod = ScoreMod(gain, self.call.softcap, slopes, self._tanh)
        hide = masked if self.card.interpret else masked_by_bits
        return QueryRows(q, positions, self.queries.end_key, self.call.mask, score_mod, hide)

    @property
    def invalid(self) -> Predicate:
        return (self.queries.invalid != 0) | self.call.cache.lacks_layer()

    def finish(self, state: Softmax, acc: Fragment) -> tuple[Fragment, PerRow]:
        """The normalised output and the LSE."""
        out, lse = state.finish(self.call.params.real_values(acc, self.kv_head), self.invalid)
        if self.call.params.sinks is None:
            return out, lse
        return with_sinks(out, lse, self.heads.gather(lambda head: self.call.params.sinks[head]))

    def _tanh(self, x: Fragment, factor: float | Array) -> Fragment:
        """As `softmax.tanh`."""
        power = 1 + jnp.exp2(x * (factor * (2 * softmax.LOG2_E)))
        return 1 - 2 * (1 / power if self.card.interpret else wg.reciprocal(power))
