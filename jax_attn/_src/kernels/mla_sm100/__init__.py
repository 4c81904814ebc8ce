"""A latent pool on Blackwell's `tcgen05`. A block takes 64 rows, whose output fills half of tensor memory.

Where a sequence has more, two blocks share their products, and each loads half of every key.
"""

import dataclasses
from collections.abc import Mapping

from jax import Array
from jax.experimental import pallas as pl

from jax_attn._src.call import Call
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels import decode_sm80, prefill_sm100
from jax_attn._src.kernels.blocks.kv_format import Reader
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.mla_sm100.alone import Alone
from jax_attn._src.kernels.mla_sm100.mainloop import CHANNELS, ROWS
from jax_attn._src.kernels.mla_sm100.paired import Paired
from jax_attn._src.kernels.ops.tiles import TileLayout
from jax_attn._src.kernels.prefill_sm100 import kernel
from jax_attn._src.kernels.prefill_sm100.config import BlockConfig


def refusal(call: Call, card: Target) -> str | None:
    if call.cache.latent != CHANNELS or call.share_prefixes:
        return f"a latent pool with {CHANNELS} channels of V, without share_prefixes, for tcgen05"
    return decode_sm80.serves_better(call, card) or prefill_sm100.refusal_of_any_size(call, card)


def fuses_append(call: Call, card: Target) -> bool:
    return False


def tuning_space(card: Target, head_dim: int) -> list[Mapping[str, int]]:
    shared = [each for each in prefill_sm100.tuning_space(card, head_dim) if "polynomial" not in each]
    return [{"pairs": False}, {"pairs": True}, *shared]


@dataclasses.dataclass(frozen=True)
class Config(BlockConfig):
    @classmethod
    def of(cls, call: Call, card: Target) -> "Config":
        """There are too few exponentials for a polynomial to help."""
        head_dim = call.cache.head_dim
        tuned = dataclasses.replace(card.tuning(head_dim).tcgen05, polynomial=False)
        shared = card, tuned, Reader.of(call, card), call.group, TileLayout(ROWS, 2 * head_dim), 1
        tokens = pl.cdiv(len(call.q), call.meta.batch)
        paired = tuned.pairs and call.group > 1 and tokens * call.group > ROWS
        config = cls(*shared, *(Paired if paired else Alone).shared_memory(head_dim), blocks=1 + paired)
        # A sequence's several query tiles had better run side by side, so that L2 serves their keys.
        streams = tokens <= config.tiling.tokens and call.num_splits is None
        # Splits are the rule here, and one block would be slow to read 128 KiB from each.
        return dataclasses.replace(config, streams=streams, combines=False)


def run(call: Call, config: Config) -> tuple[Array, Array | None, Cache]:
    return kernel.run(call, config, Paired if config.blocks == 2 else Alone, "paged_mla")
