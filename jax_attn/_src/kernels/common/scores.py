"""From a query's product with a key to its masked score, in base 2."""

import dataclasses

import jax.numpy as jnp

from jax_attn._src.call import Call
from jax_attn._src.core.rows import QueryRow
from jax_attn._src.core.scores import ScoreMod
from jax_attn._src.kernels.common import row_masks, softmax
from jax_attn._src.kernels.common.epilogue import PackedRows
from jax_attn._src.kernels.common.ptx import Real
from jax_attn._src.kernels.refs import Index, Predicate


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
            row_masks.query_row(call.meta, call.mask, queries, rows.token(row)),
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
