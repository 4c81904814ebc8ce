"""Writes a new token into the pool: divided by its scale, and cast."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jax_attn._src.core.kv_format import is_quantised
from jax_attn._src.core.pool import Cache
from jax_attn._src.core.scores import ScoreParams, of_head
from jax_attn._src.kernels.blocks import kv_format
from jax_attn._src.kernels.blocks.paged_kv import vector_pointer
from jax_attn._src.kernels.jax_private.inline_ptx import Pointer
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import VECTOR
from jax_attn._src.kernels.ops.refs import GmemRef, Index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NewTokens:
    """K's and then V's: arrays, or inside a kernel their refs."""

    tokens: tuple[Any, ...]  # [total_q, kv_heads, head_dim]
    scales: tuple[Any, ...]

    @classmethod
    def of(cls, tokens: tuple[Any, ...], params: ScoreParams) -> "NewTokens":
        return cls(tokens, (params.k_scale, params.v_scale)[: len(tokens)])

    def convertible(self, cache: Cache) -> bool:
        """Tokens that come quantised can only be copied."""
        return all(not is_quantised(x.dtype) or self._is_stored(i, cache) for i, x in enumerate(self.tokens))

    @property
    def vectors(self) -> int:
        """In the wider head. Each is one thread's share."""
        return max(tokens.shape[-1] for tokens in self.tokens) // VECTOR

    def write(self, cache: Cache, row: Index, head: Index, vector: Index, page: Index, slot: Index) -> None:
        """The page must be in the pool."""
        pools, channel = cache.pools(), vector * VECTOR
        # Both loads come first, so that their latencies overlap.
        loaded = [self._load(i, cache, row, head, channel) for i in range(len(self.tokens))]
        for i, values in enumerate(loaded):
            place = pools[i].vector_index(page, slot, head)
            target = vector_pointer(pools[i], place, channel, cache.dtype.itemsize)
            pl.when(channel < pools[i].width)(functools.partial(self._store, i, cache, target, values, head))

    def _is_stored(self, i: int, cache: Cache) -> bool:
        return self.tokens[i].dtype == cache.dtype and self.scales[i] is None

    def _load(self, i: int, cache: Cache, row: Index, head: Index, channel: Index) -> list[Array]:
        tokens: GmemRef = self.tokens[i]
        (_, heads, width), size = tokens.shape, tokens.dtype.itemsize
        source = Pointer(tokens).plus(row * heads + head, width * size)
        source = source.plus(jnp.minimum(channel, width - VECTOR), size)
        if self._is_stored(i, cache):
            return ptx.load(source, VECTOR * size // 4, jnp.int32)
        return ptx.load_vector(source, tokens.dtype)

    def _store(self, i: int, cache: Cache, target: Pointer, values: list[Array], head: Index) -> None:
        if self._is_stored(i, cache):
            ptx.store(target, values)
            return
        if self.scales[i] is not None:
            divisor = of_head(self.scales[i], head)
            values = [ptx.divide(x, divisor) for x in values]
        kv_format.write_vector(target, values, cache.dtype)
