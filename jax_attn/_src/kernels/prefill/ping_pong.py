"""Ping-pong: one consumer issues its products while the other is in its softmax."""

import dataclasses

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.kernels.refs import Barrier, Index


@dataclasses.dataclass(frozen=True)
class PingPongBarrier:
    """The right to issue products, passed between two warpgroups that take it equally often."""

    barriers: Barrier | None  # two, or None if the warpgroups do not take turns
    warpgroup: Index

    def open(self) -> None:
        pl.when(self.warpgroup == 1)(self.give)

    def take(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[self.warpgroup])

    def give(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_arrive(self.barriers.at[1 - self.warpgroup])

    def close(self) -> None:
        pl.when(self.warpgroup == 0)(self.take)
