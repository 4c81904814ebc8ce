"""From a query's product with a key to its masked score, in base 2."""

import dataclasses

import jax.numpy as jnp

from jax_attn._src.call import Call
from jax_attn._src.core.scores import ScoreMod
from jax_attn._src.kernels.refs import Index, Predicate
from jax_attn._src.kernels.warp import softmax
from jax_attn._src.kernels.warp.epilogue import PackedRows
from jax_attn._src.kernels.warp.ptx import Real


@dataclasses.dataclass(frozen=True)
class RowScores:
    """For one query row. An option that is off emits no instruction."""

    position: Index
    first_key: Index | None
    end_key: Index
    score_mod: ScoreMod

    @classmethod
    def of(cls, call: Call, rows: PackedRows, row: Index, unit: float | Real) -> "RowScores":
        """`unit` is what undoes the scaling of the product's operands."""
        params, mask, queries = call.params, call.mask, rows.queries
        position = queries.position + rows.token(row)
        slope = None if params.slopes is None else params.slope(queries.seq, rows.head(row))
        return cls(
            position,
            None if mask.left is None else mask.first_key(position),
            mask.end_key(position, queries.end_key),
            ScoreMod(params.gain(call.scale, rows.kv_head) * unit, call.softcap, slope, softmax.tanh),
        )

    def score(self, qk: Real, key: Index) -> Real:
        score, scale = self.unmasked(qk, key)
        return jnp.where(self.sees(key), score * scale, jnp.float32(-jnp.inf))

    def unmasked(self, qk: Real, key: Index) -> tuple[Real, float | Real]:
        """The score, but for a factor that is the same for every key."""
        score, scale = self.score_mod.apply(qk, lambda: (self.position - key).astype(jnp.float32))
        return score, scale * softmax.LOG2_E

    def sees(self, key: Index) -> Predicate:
        seen = key < self.end_key
        if self.first_key is not None:
            seen &= key >= self.first_key
        return seen
