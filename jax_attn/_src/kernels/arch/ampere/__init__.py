"""Compute capability 8.x: `cp.async` and `mma`."""

import dataclasses
from typing import cast

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.core.softmax import Softmax
from jax_attn._src.kernels.arch.ampere import copies, products
from jax_attn._src.kernels.arch.base import Architecture
from jax_attn._src.kernels.common import fragments
from jax_attn._src.kernels.common.scores import QueryRows
from jax_attn._src.kernels.prefill.mainloop import Mainloop
from jax_attn._src.kernels.refs import Barrier, Fragment, GmemRef, SmemRef
from jax_attn._src.kernels.target import CARDS


class _Mainloop(Mainloop):
    def run(self, rows: QueryRows) -> tuple[Softmax, Fragment]:
        # `ldmatrix` leaves the queries in another order than `mma` takes. Without a product with this 1,
        # which the compiler cannot foresee, it would reorder them for every use.
        one = jnp.where(self.first_step < 0, jnp.float32(0), jnp.float32(1))
        return super().run(dataclasses.replace(rows, q=cast(Fragment, rows.q) * one.astype(rows.q.dtype)))


class Ampere(Architecture):
    output_panels = 1
    prefill_mainloop = _Mainloop

    @property
    def table(self) -> str:
        return "A100" if self.target.shared_bytes >= CARDS["A100"].shared_bytes else "L40S"

    @property
    def converts_fp8(self) -> bool:
        return self.target.capability >= (8, 9)

    @property
    def window_halves_tiles(self) -> bool:
        return self.table == "L40S"

    def copy_in(self, source: GmemRef, target: SmemRef, barrier: Barrier) -> None:
        copies.start_in(source, target, self.transforms(target), barrier)

    def copy_out(self, source: SmemRef, target: GmemRef, *, commit: bool = True) -> None:
        copies.store_out(source, self.transforms(source), target)

    def commit_copies_out(self) -> None:
        """Each thread has made its share already."""

    def wait_for_copies_out(self, *, read_only: bool = False) -> None:
        self.fence()

    def fence(self) -> None:
        copies.warpgroup_sync()

    def multiply(
        self, x: Fragment | SmemRef, smem: SmemRef, acc: Fragment, *, transposed: bool = False
    ) -> Fragment:
        return products.multiply(self._loaded(x), smem, self.transforms(smem), acc, transposed=transposed)

    def operand_columns(self, block_kv: int, columns: int) -> int:
        return columns

    def value_columns(self, head_dim: int) -> int:
        return {192: 96, 256: 64}.get(head_dim, head_dim)

    def set_max_registers(self, *, producer: bool, converting: bool) -> None:
        """These cards cannot."""

    def _loaded(self, x: Fragment | SmemRef) -> Fragment:
        return x if isinstance(x, Array) else fragments.load(self, x)


class InterpretedAmpere(Ampere):
    """The twins of what the interpreter lacks. Its own copies deliver nothing until they are waited for."""

    def copy_in(self, source: GmemRef, target: SmemRef, barrier: Barrier) -> None:
        plgpu.copy_gmem_to_smem(source, target, barrier)

    def copy_out(self, source: SmemRef, target: GmemRef, *, commit: bool = True) -> None:
        plgpu.copy_smem_to_gmem(source, target)
        plgpu.wait_smem_to_gmem(0)

    def fence(self) -> None:
        plgpu.commit_smem()

    def multiply(
        self, x: Fragment | SmemRef, smem: SmemRef, acc: Fragment, *, transposed: bool = False
    ) -> Fragment:
        tile = smem[...]
        self.fence()  # Before its copies, the interpreter needs this where the card needs only a barrier.
        return acc + jnp.dot(
            self._loaded(x), tile.T if transposed else tile, preferred_element_type=acc.dtype
        )
