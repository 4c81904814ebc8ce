"""Ping-pong: one consumer issues its products while the other is in its softmax."""

import dataclasses

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.kernels.jax_private.inline_ptx import asm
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
            asm(f"bar.sync $0, {_THREADS};", _FIRST_BARRIER + self.warpgroup)

    def give(self) -> None:
        if self.twins is not None:
            plgpu.barrier_arrive(self.twins.at[1 - self.warpgroup])
        elif self.enabled:
            asm(f"bar.arrive $0, {_THREADS};", _FIRST_BARRIER + 1 - self.warpgroup)

    def close(self) -> None:
        pl.when(self.warpgroup == 0)(self.take)
