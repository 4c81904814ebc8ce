"""Blackwell's `tcgen05`. Tensor memory has 512 columns of 32 bits in 128 lanes, where products add up.

Warp w reaches the 32 lanes from 32 * (w % 4) on. An address has the lane in its high half.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._src.core.integers import rem
from jax_attn._src.kernels.jax_private.primitives import asm
from jax_attn._src.kernels.ops import ptx
from jax_attn._src.kernels.ops.ptx import Real, SmemAddress
from jax_attn._src.kernels.ops.refs import Index, Predicate
from jax_attn._src.kernels.ops.tiles import LINE, TileLayout

LANES, COLUMNS = 128, 512
LANE = 1 << 16
DEPTH = 16  # of one product
_WIDEST = 32  # columns of one load
_ELECT = ".reg .pred leader; elect.sync _|leader, -1;"

type TmemAddress = Array  # int32 []


def allocate(result: SmemAddress, blocks: int) -> None:
    """All of it. A whole warp calls this, and later `free`. In a pair of `blocks`, a warp of each does."""
    asm(f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [$0], {COLUMNS};", result)
    asm(f"tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;")


def free(address: TmemAddress, blocks: int) -> None:
    asm(f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 $0, {COLUMNS};", address)


def of_warp(address: TmemAddress, warp: Index) -> TmemAddress:
    return address + rem(warp, 4) * (ptx.LANES * LANE)


def load(address: TmemAddress, count: int) -> list[Real]:
    """So many columns of this thread's lane."""
    width = min(count, _WIDEST)
    name = f"tcgen05.ld.sync.aligned.32x32b.x{width}.b32"
    return _loaded(
        [f"{name} {ptx.names(at, width)}, [${count}+{at}];" for at in range(0, count, width)], address, count
    )


def load_rows(address: TmemAddress, columns: int) -> list[list[Real]]:
    """Of 16 lanes, as `ptx.mma` has its result: rows g and g + 8, and columns 2t and 2t + 1 of every 8."""
    count = columns // 2
    text = f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {ptx.names(0, count)}, [${count}];"
    words = _loaded([text], address, count)
    return [[x for at in range(2 * row, count, 4) for x in words[at : at + 2]] for row in (0, 1)]


def _loaded(code: list[str], address: TmemAddress, count: int) -> list[Real]:
    return asm("\n".join([*code, "tcgen05.wait::ld.sync.aligned;"]), address, results=[jnp.float32] * count)


def store(address: TmemAddress, words: Sequence[Array], offset: int = 0) -> None:
    """Starts to fill columns of this thread's lane."""
    name = f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32"
    asm(f"{name} [$0+{offset}], {ptx.names(1, len(words))};", address, *words)


def release() -> None:
    """After this thread's loads and stores, and before the barrier that tells another of them."""
    asm("tcgen05.wait::st.sync.aligned; tcgen05.fence::before_thread_sync;")


def acquire() -> None:
    """After such a barrier, or one of `commit`."""
    asm("tcgen05.fence::after_thread_sync;")


def commit(barrier: SmemAddress, blocks: int) -> None:
    """Arrives there, in each of the `blocks`, when the warp's products so far are complete."""
    name = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    text = f"@leader {name}.b64 [$0];"
    if blocks > 1:
        text = f".reg .b16 both; mov.b16 both, 3; @leader {name}.multicast::cluster.b64 [$0], both;"
    asm(f"{{ {_ELECT} {text} }}", barrier)


@dataclasses.dataclass(frozen=True)
class InShared:
    """An operand. Its depth runs along the tile's rows, or if it is `transposed` down its columns."""

    layout: TileLayout
    address: SmemAddress
    transposed: bool = False

    def descriptor(self, name: str, operand: int, depth: int) -> str:
        """Two strides, the version and the swizzle."""
        layout = self.layout
        across = 2 * depth // LINE * layout.line_stride + 2 * depth % LINE
        offset = depth * layout.lines * LINE if self.transposed else across
        low = offset // 16 + (layout.line_stride // 16 << 16)
        high = layout.lines * layout.line_stride // 16 | 1 << 14 | 1 << 30
        return f"add.u32 low, ${operand}, {low}; mov.b64 {name}, {{low, {high}}};"


@dataclasses.dataclass(frozen=True)
class Product:
    """Of 128 rows, one a lane. Or of 64: then lanes 0 to 63 get the left half, and the others the right.

    A left operand in tensor memory has two numbers a column. Of 64 rows, each half of the lanes has its own.
    In a pair, each block has so many rows, and half of the right operand's columns. The first starts it.
    """

    rows: int
    columns: int
    dtype: np.dtype
    negated: Predicate | bool = False
    blocks: int = 1

    @property
    def own_columns(self) -> int:
        """Of the right operand, in one block's shared memory."""
        return self.columns // self.blocks

    def start(
        self,
        sums: TmemAddress,
        left: InShared | TmemAddress,
        right: InShared,
        depths: range,
        adds: Predicate | bool,
    ) -> None:
        """Over all `depths`. Unless it `adds`, it overwrites. One warp's products run in order."""
        name = f"tcgen05.mma{'.ws' * (self.blocks * self.rows < LANES)}.cta_group::{self.blocks}.kind::f16"
        code = [f"{{ {_ELECT} .reg .b32 low; .reg .b64 a, b;"]
        for depth in depths[::DEPTH]:
            a = f"[$1+{depth // 2}]"
            if isinstance(left, InShared):
                a = "a"
                code.append(left.descriptor(a, 1, depth))
            code.append(right.descriptor("b", 2, depth))
            code.append(f"@leader {name} [$0], {a}, b, $3, {'$4' if depth == depths.start else 1};")
        first = left.address >> 4 if isinstance(left, InShared) else left
        operands = sums, first, right.address >> 4, self._descriptor(right.transposed), jnp.bool_(adds)
        asm("\n".join([*code, "}"]), *operands)

    def _descriptor(self, transposed: bool) -> Index:
        kinds = 1 << 4 | (self.dtype == jnp.bfloat16) * (1 << 7 | 1 << 10)
        bits = kinds | transposed << 16 | self.columns // 8 << 17 | self.blocks * self.rows // 16 << 24
        return jnp.where(self.negated, jnp.int32(bits | 1 << 13), jnp.int32(bits))
