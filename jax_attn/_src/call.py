"""One checked and normalised call, as every implementation gets it."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jax_attn._src import append
from jax_attn._src.checks import scales
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams

# The output, the LSE if it was asked for, and the pools if there was an append.
type Result = tuple[Array, Array | None, tuple[Any, ...]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    q: Any  # [total_q, q_heads, head_dim]. Inside a kernel, every array of a call is a ref.
    cache: Cache
    new: tuple[Any, ...] | None  # to append first, before their scales and their cast
    meta: Metadata
    params: ScoreParams
    scale: float = dataclasses.field(metadata={"static": True})  # times `params.scale`
    mask: Mask
    softcap: float | None = dataclasses.field(metadata={"static": True})
    out_dtype: Any = dataclasses.field(metadata={"static": True})
    with_lse: bool = dataclasses.field(metadata={"static": True})
    num_splits: int | None = dataclasses.field(metadata={"static": True})
    batch_invariant: bool = dataclasses.field(metadata={"static": True})
    share_prefixes: bool = dataclasses.field(default=False, metadata={"static": True})
    # Some of its sequences stand for groups, so they have many more queries than the mean.
    grouped: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.cache.kv_heads

    @property
    def hides_within_a_sequence(self) -> bool:
        """Whether one query may be blind to a key that another of its sequence sees."""
        return self.meta.cu_q_lens is not None and (self.meta.has_row_masks or not self.mask.hides_nothing)

    def reach(self, tokens: int) -> int:
        """The most keys from the first to the last that `tokens` consecutive queries see, or one selects."""
        if self.meta.topk is not None:
            return self.meta.selection
        if self.meta.tree is not None:  # Two nodes may be as far apart as the tree is wide.
            tokens = max(tokens, self.meta.tree.shape[1])
        return self.mask.reach(tokens, self.meta.capacity(self.cache))

    def with_pools(self, arrays: tuple[Any, ...]) -> "Call":
        return dataclasses.replace(self, cache=dataclasses.replace(self.cache, arrays=arrays))

    def with_divisors(self) -> "Call":
        """XLA fuses this into its append. Ahead of a kernel it would be a launch of its own."""
        return self if self.new is None else dataclasses.replace(self, params=scales.as_divisors(self.params))

    def new_as_stored(self) -> tuple[Any, ...]:
        assert self.new is not None
        fixed = ScoreParams(k_scale=self.params.k_scale, v_scale=self.params.v_scale)
        return append.as_stored(self.new, fixed, formats=self.cache.formats)

    def appended(self) -> "Call":
        if self.new is None:
            return self
        return dataclasses.replace(
            self, cache=append.append(self.cache, self.new_as_stored(), self.meta), new=None
        )
