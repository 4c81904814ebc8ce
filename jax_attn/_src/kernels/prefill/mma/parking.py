"""Keeps the work tile in shared memory while the mainloop has all the registers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.kernels.prefill.mma.config import PARKING_BYTES
from jax_attn._src.kernels.refs import Index
from jax_attn._src.kernels.warp import ptx
from jax_attn._src.kernels.warp.ptx import SmemAddress
from jax_attn._src.kernels.warp.work import WorkTile


@dataclasses.dataclass(frozen=True)
class Parked:
    address: SmemAddress
    like: Any

    @classmethod
    def of(cls, work: WorkTile, address: SmemAddress, thread: Index) -> "Parked":
        """Also a barrier of the block."""
        fields = jax.tree.leaves(work)
        assert 4 * len(fields) <= PARKING_BYTES

        @pl.when(thread == 0)
        def _() -> None:
            for i, field in enumerate(fields):
                ptx.store(address, [field.astype(jnp.int32)], 4 * i)

        ptx.sync_block()
        return cls(address, work)

    def load(self) -> WorkTile:
        """The assembler drops the fields that are not used."""
        fields, tree = jax.tree.flatten(self.like)
        words = (ptx.load(self.address, 1, jnp.int32, 4 * i)[0] for i in range(len(fields)))
        return tree.unflatten(word.astype(field.dtype) for word, field in zip(words, fields, strict=True))
