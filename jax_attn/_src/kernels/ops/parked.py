"""Keeps a work tile out of the registers."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import Index

PARKING_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Parked[T]:
    """Integers that all threads agree on, in shared memory while the mainloop's matrices fill the registers.

    ptxas would work out every address ahead of the loop, and spill them. It cannot move a load past a
    barrier, and one must lie between `store` and `load`.
    """

    value: T
    area: SmemAddress
    offset: int

    @classmethod
    def store(cls, value: T, area: SmemAddress, thread: Index, offset: int = 0) -> Parked[T]:
        parked = cls(value, area, offset)
        assert parked.end <= PARKING_BYTES

        @pl.when(thread == 0)
        def _() -> None:
            for i, field in enumerate(jax.tree.leaves(value)):
                ptx.store(area, [field.astype(jnp.int32)], offset + 4 * i)

        return parked

    @property
    def end(self) -> int:
        return self.offset + 4 * len(jax.tree.leaves(self.value))

    def load(self) -> T:
        """The assembler joins the loads, and drops those that are not used."""
        fields, tree = jax.tree.flatten(self.value)
        words = (ptx.load(self.area, 1, jnp.int32, self.offset + 4 * i)[0] for i in range(len(fields)))
        return jax.tree.unflatten(tree, (x.astype(like.dtype) for x, like in zip(words, fields, strict=True)))
