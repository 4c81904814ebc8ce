"""Prefill on Blackwell's `tcgen05`, with the scores and the output in tensor memory."""

import dataclasses
from collections.abc import Mapping

from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels.blocks import kv_tile
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.kernels.prefill_sm100 import kernel
from jax_attn._src.kernels.prefill_sm100.config import BlockConfig
from jax_attn._src.kernels.prefill_sm100.mainloop import ROWS, Mainloop

_MAX_HEAD_DIM = 256
_MAX_V_OF_TWO_TILES = 128
_BLOCK_KV = 128, 96, 64
_SLOTS = (4, 4), (3, 3), (3, 2), (2, 2)  # of K and of V


def refusal(call: Call, card: Target) -> str | None:
    if max(call.cache.head_dim, call.cache.v_head_dim) > _MAX_HEAD_DIM:
        return f"a head_dim up to {_MAX_HEAD_DIM} for tcgen05"
    return refusal_of_any_size(call, card)


def refusal_of_any_size(call: Call, card: Target) -> str | None:
    if not card.has_tcgen05:
        return "compute capability 10.x or 11.0"
    if call.batch_invariant or call.meta.topk is not None:
        return "a call without batch_invariant or topk_indices for tcgen05"
    if call.meta.tree is not None and call.params.slopes is not None:  # Each score would need a load.
        return "no tree_mask beside alibi_slopes for tcgen05"
    return kv_tile.refusal(call)


def fuses_append(call: Call, card: Target) -> bool:
    return False


def tuning_space(card: Target, head_dim: int) -> list[Mapping[str, int]]:
    tiles = card.tuning(head_dim).tcgen05.min_tiles_per_split
    return [
        *({field: on} for field in ("polynomial", "lazy_rescale") for on in (False, True)),
        *({"min_tiles_per_split": count} for count in sorted({tiles, max(tiles // 2, 1), 2 * tiles})),
    ]


@dataclasses.dataclass(frozen=True)
class Config(BlockConfig):
    @classmethod
    def of(cls, call: Call, card: Target) -> "Config":
        """With the widest KV tiles of which two fit, and then as many as do."""
        cache = call.cache
        query_tiles = 2 if cache.v_head_dim <= _MAX_V_OF_TWO_TILES else 1
        q = TileLayout(query_tiles * ROWS, 2 * cache.head_dim)
        shared = card, card.tuning(cache.head_dim).tcgen05, Reader.of(call, card), call.group, q, query_tiles
        configs = [
            cls(*shared, ((TileLayout(keys, q.row_bytes), k), (TileLayout(keys, 2 * cache.v_head_dim), v)))
            for keys in _BLOCK_KV
            for k, v in _SLOTS
        ]
        return next((each for each in configs if each.shared_bytes <= card.shared_bytes), configs[-1])


def run(call: Call, config: Config) -> tuple[Array, Array | None, Cache]:
    return kernel.run(call, config, Mainloop, "paged_prefill")
