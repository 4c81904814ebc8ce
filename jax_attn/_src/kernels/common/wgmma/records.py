"""Dataclasses of int32 fields as the rows of one array, which XLA fills in one launch and a kernel reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_attn._src.kernels.refs import Subscript


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Records[T]:
    data: Any  # [count, fields]: an array, or inside a kernel its ref
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, columns: T) -> "Records[T]":
        fields, structure = jax.tree.flatten(columns)
        return cls(jnp.stack(jnp.broadcast_arrays(*fields), axis=1), structure)

    @classmethod
    def declare(cls, count: int, like: T) -> "Records[T]":
        """As a kernel's output."""
        fields, structure = jax.tree.flatten(like)
        return cls(jax.ShapeDtypeStruct((count, len(fields)), jnp.int32), structure)

    def __len__(self) -> int:
        return self.data.shape[0]

    def __getitem__(self, index: Subscript) -> T:
        return self.structure.unflatten([self.data[index, field] for field in range(self.data.shape[1])])

    def __setitem__(self, index: Subscript, record: T) -> None:
        for field, value in enumerate(jax.tree.leaves(record)):
            self.data[index, field] = value
