"""The float32 results of KV splits, and what the combine needs to know of them."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_attn._src.kernels.common.wgmma import fragments
from jax_attn._src.kernels.common.wgmma.pack_gqa import Placement
from jax_attn._src.kernels.refs import GmemRef, Index

COMBINED_ROWS = 8  # at a time: two a warp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partials:
    outs: GmemRef  # [partials, rows, head_dim]
    lses: GmemRef  # [partials, rows of a whole wgmma]

    @classmethod
    def declare(cls, blocks: int, rows: int, head_dim: int) -> "Partials":
        """As a kernel's output."""
        outs = 2 * blocks, pl.cdiv(rows, COMBINED_ROWS) * COMBINED_ROWS, head_dim
        lses = 2 * blocks, pl.cdiv(rows, fragments.ROWS) * fragments.ROWS
        return cls(*(cast(GmemRef, jax.ShapeDtypeStruct(shape, jnp.float32)) for shape in (outs, lses)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CombineInfo:
    """One for each block, about the work tile whose first split it has."""

    splits: Index  # 0 if there is no such work tile
    first_row: Index  # in q
    tokens: Index
    first_head: Index  # in q
    place: Placement

    @classmethod
    def blank(cls) -> "CombineInfo":
        zero = jnp.int32(0)
        return cls(zero, zero, zero, zero, Placement(zero, zero))


@dataclasses.dataclass(frozen=True)
class CombineParams:
    """What all the split work tiles of a call have in common."""

    heads: int  # of a work tile
    rows: int  # of a work tile that can be in use
    block_stride: int  # between the blocks of consecutive splits
    usual_splits: int
