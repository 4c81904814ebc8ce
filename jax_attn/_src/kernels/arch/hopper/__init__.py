"""Compute capability 9.0: TMA, `wgmma` and clusters."""

import math
from typing import cast

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.refs import Barrier, Fragment, GmemRef, SmemRef

# Prefill's three warpgroups start with 168 registers a thread, and trade within that.
_REGISTERS = 3 * 168
_PRODUCER_REGISTERS = 40
_CONVERTING_PRODUCER_REGISTERS = 56


class Hopper(Architecture):
    has_plain_decode = versions.PADS_AND_CONVERTS
    output_panels = 2

    @property
    def table(self) -> str:
        return "H200" if "H200" in self.target.name else "H100"

    def copy_in(self, source: GmemRef, target: SmemRef, barrier: Barrier) -> None:
        plgpu.copy_gmem_to_smem(source, target, barrier)

    def copy_out(self, source: SmemRef, target: GmemRef, *, commit: bool = True) -> None:
        plgpu.copy_smem_to_gmem(source, target, commit_group=commit)

    def commit_copies_out(self) -> None:
        plgpu.commit_smem_to_gmem_group()

    def wait_for_copies_out(self, *, read_only: bool = False) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=read_only)

    def fence(self) -> None:
        plgpu.commit_smem()

    def multiply(
        self, x: Fragment | SmemRef, smem: SmemRef, acc: Fragment, *, transposed: bool = False
    ) -> Fragment:
        smem = smem.transpose((1, 0)) if transposed else smem
        return pl.run_state(lambda acc_ref: plgpu.wgmma(acc_ref, x, smem))(plgpu.ACC.init(acc))

    def operand_columns(self, block_kv: int, columns: int) -> int:
        """Mosaic GPU issues `wgmma`s in groups as deep as the swizzle is wide, and V's depth is its keys."""
        return math.gcd(block_kv, columns)

    def set_max_registers(self, *, producer: bool, converting: bool) -> None:
        kept = _CONVERTING_PRODUCER_REGISTERS if converting else _PRODUCER_REGISTERS
        if producer:
            plgpu.set_max_registers(kept, action="decrease")
        else:
            plgpu.set_max_registers((_REGISTERS - kept) // 2, action="increase")

    def cluster_barrier(self) -> Barrier:
        return cast(Barrier, plgpu.ClusterBarrier(collective_axes=("cluster",)))

    def cluster_sync(self, barrier: Barrier) -> None:
        plgpu.commit_smem()  # Also a barrier of the warpgroup, of which only a few threads arrive.
        self._cluster_fence()
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        self._cluster_fence()

    def _cluster_fence(self) -> None:
        """The barrier by itself orders memory only within a block."""
        if not self.target.interpret:
            plgpu.inline_mgpu()(_emit_cluster_fence)()


def _emit_cluster_fence(_: object) -> None:
    llvm.inline_asm(None, [], "fence.acq_rel.cluster;", "~{memory}", has_side_effects=True)
