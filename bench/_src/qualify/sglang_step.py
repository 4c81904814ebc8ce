"""A model's steps as sglang-jax 0.1.0rc0 lays them out and pads them, and its call of attention.

The stack is not needed. `make test-stacks` compares these arrays with those that its engine passes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn import compat
from jax_attn._tools import Config, Implementation
from jax_attn.cache import PagedKVCache, Step

TOKEN_BUCKETS = tuple(2**power for power in range(6, 13))
BATCH_BUCKETS = tuple(2**power for power in range(9))


class Metadata(NamedTuple):
    """In the order of the call."""

    kv_lens: Any
    page_indices: Any
    cu_q_lens: Any
    cu_kv_lens: Any
    distribution: Any


@dataclasses.dataclass(frozen=True)
class Server:
    """The stack's settings, by its names. The rest are its defaults, so a page holds one token."""

    max_total_tokens: int
    max_running_requests: int
    context_length: int

    def pool_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """Of one layer, in 16 bits. Page 0 is never given out, and a head is padded to the TPU's lanes."""
        return self.max_total_tokens + 1, 1, kv_heads, 2, -(-head_dim // 128) * 128

    def padded(
        self, q_lens: Sequence[int], pages: Sequence[Sequence[int]], *, decode: bool
    ) -> tuple[int, Metadata]:
        """The number of token rows, and the metadata. `pages` has each sequence's, with its new tokens'."""
        live, most = len(pages), self.max_running_requests
        slots = min(most, _bucket(live, BATCH_BUCKETS)) if decode else most
        kv_lens = _padded([len(own) for own in pages], slots)
        longest = min(self.context_length, self.max_total_tokens) - 1
        metadata = Metadata(
            kv_lens,
            page_indices=_padded(np.concatenate(pages), slots * longest),
            # In decode, an empty slot has a query too.
            cu_q_lens=_offsets(np.ones(slots) if decode else _padded(q_lens, slots)),
            cu_kv_lens=_offsets(kv_lens),
            distribution=np.array([live if decode else 0, live, live], np.int32),
        )
        return slots if decode else _bucket(max(sum(q_lens), most), TOKEN_BUCKETS), metadata

    def step(
        self, tokens: Sequence[Sequence[int]], pages: Sequence[Sequence[int]], *, decode: bool
    ) -> tuple[Step, Metadata]:
        """For the decoder and for `Pools`, given each sequence's new tokens."""
        rows, metadata = self.padded([len(new) for new in tokens], pages, decode=decode)
        positions = [np.arange(len(own))[-len(new) :] for new, own in zip(tokens, pages, strict=True)]
        ids, places = (_padded(np.concatenate(each), rows) for each in (tokens, positions))
        kv_lens, table, cu_q_lens, *_ = metadata
        return Step(table, kv_lens, cu_q_lens, ids, places, last_rows=cu_q_lens[1:] - 1), metadata


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pools(PagedKVCache):
    """`k` holds every layer's fused pool."""

    @classmethod
    def of(cls, server: Server, config: Config) -> "Pools":
        shape = server.pool_shape(config.kv_heads, config.head_dim)
        return cls(jnp.zeros((config.layers, *shape), jnp.bfloat16), None)

    def attend(
        self,
        q: Array,
        k_new: Array | None,
        v_new: Array | None,
        step: Step,
        layer: int | Array,
        **options: Any,
    ) -> tuple[Array, "Pools"]:
        assert k_new is not None and v_new is not None
        out, pool = attend(q, k_new, v_new, self.k[layer], **options)
        return out, Pools(self.k.at[layer].set(pool), None)


def attend(
    q: Array, k: Array, v: Array, pool: Array, metadata: Metadata, implementation: Implementation
) -> tuple[Array, Array]:
    """A Llama layer's call of the function that `compat.patch("sglang-jax")` installs."""
    installed = functools.partial(compat.sglang_jax_ragged_paged_attention, implementation=implementation)
    with jax.default_matmul_precision("highest"):  # The stack sets this on a GPU.
        return installed(q, k, v, pool, *metadata, None, None, causal=1, sm_scale=q.shape[2] ** -0.5)


def _bucket(size: int, buckets: Sequence[int]) -> int:
    return min(bucket for bucket in buckets if bucket >= size)


def _padded(values: Any, size: int) -> np.ndarray:
    return np.pad(np.asarray(values, np.int32), (0, size - len(values)))


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)
