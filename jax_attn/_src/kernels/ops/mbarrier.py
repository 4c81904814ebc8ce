"""Barriers in shared memory, for code that is written for one thread. Phases count from 0."""

import dataclasses

import jax.numpy as jnp

from jax_attn._src.core.integers import div, rem
from jax_attn._src.kernels.jax_private.primitives import asm
from jax_attn._src.kernels.ops import cluster
from jax_attn._src.kernels.ops.ptx import SmemAddress
from jax_attn._src.kernels.ops.refs import Index

BYTES = 8


@dataclasses.dataclass(frozen=True)
class Barriers:
    """A few that take turns: turn n is a phase of number n % count."""

    address: SmemAddress
    count: int
    arrivals: int  # that end a turn
    in_first_block: bool = False  # Every block of the cluster arrives there.

    def initialise(self) -> None:
        for index in range(self.count):
            asm(f"mbarrier.init.shared.b64 [$0+{index * BYTES}], {self.arrivals};", self.address)

    def at(self, turn: Index) -> SmemAddress:
        return self.address + rem(turn, self.count) * BYTES

    def arrive(self, turn: Index) -> None:
        """Another block may then start products on this one's fenced memory, but not read it."""
        if self.in_first_block:
            asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", cluster.in_block(jnp.int32(0), self.at(turn)))
        else:
            asm("mbarrier.arrive.shared.b64 _, [$0];", self.at(turn))

    def arrive_after_copies(self, turn: Index) -> None:
        """When this thread's `cp.async`s so far have landed."""
        asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", self.at(turn))

    def wait(self, turn: Index, *, earlier: bool = False) -> None:
        """For the end of this turn, or of the `earlier` one on the same barrier, if there was one.

        Only a phase's parity is told, so the barrier must be in that phase or the next.
        """
        test = "mbarrier.try_wait.parity.shared.b64 ended, [$0], $1;"
        parity = (div(turn, self.count) + int(earlier)) & 1
        asm(f"{{ .reg .pred ended; AGAIN: {test} @!ended bra AGAIN; }}", self.at(turn), parity)


def fence_initialisation() -> None:
    asm("fence.mbarrier_init.release.cluster;")
