"""Ping-pong: one consumer issues its products while the other is in its softmax."""

import dataclasses
import functools

from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jax_attn._src.kernels.refs import Barrier, Index

# A named barrier for each consumer. Mosaic GPU has 0 for the block, and the next three for the warpgroups.
_FIRST_BARRIER = 4
_THREADS = 2 * 128


@dataclasses.dataclass(frozen=True)
class PingPongBarrier:
    """The right to issue products, passed between two warpgroups that take it equally often.

    A named barrier takes one instruction, where an `mbarrier` also needs its phase worked out.
    """

    enabled: bool
    twins: Barrier | None  # two, for the interpreter, which has no named barriers
    warpgroup: Index

    def open(self) -> None:
        pl.when(self.warpgroup == 1)(self.give)

    def take(self) -> None:
        if self.twins is not None:
            plgpu.barrier_wait(self.twins.at[self.warpgroup])
        elif self.enabled:
            plgpu.inline_mgpu()(functools.partial(_emit, "sync", _FIRST_BARRIER))()

    def give(self) -> None:
        if self.twins is not None:
            plgpu.barrier_arrive(self.twins.at[1 - self.warpgroup])
        elif self.enabled:
            plgpu.inline_mgpu()(functools.partial(_emit, "arrive", _FIRST_BARRIER + 1))()

    def close(self) -> None:
        pl.when(self.warpgroup == 0)(self.take)


def _emit(operation: str, first_consumers: int, _: object) -> None:
    """On this barrier in the first consumer, and on the other of the pair in the second."""
    number = mgpu.c(first_consumers, ir.IntegerType.get_signless(32))
    barrier = arith.xori(number, mgpu.warpgroup_idx(sync=False))
    llvm.inline_asm(None, [barrier], f"bar.{operation} $0, {_THREADS};", "r,~{memory}", has_side_effects=True)
