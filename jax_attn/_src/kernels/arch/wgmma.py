"""What the warpgroup kernels need of a generation that takes them: how it copies and multiplies."""

import abc
import dataclasses

from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.refs import Barrier, Fragment, GmemRef, SmemRef


@dataclasses.dataclass(frozen=True)
class Architecture(Generation):
    """Inside a kernel, a whole warpgroup calls each method, on views of [rows, columns]."""

    prefill = "prefill"

    @property
    @abc.abstractmethod
    def output_panels(self) -> int:
        """The most that prefill's epilogue has room for."""

    @abc.abstractmethod
    def copy_in(self, source: GmemRef, target: SmemRef, barrier: Barrier) -> None:
        """Starts a copy once all warps are here. Its end is one arrival at the barrier."""

    @abc.abstractmethod
    def copy_out(self, source: SmemRef, target: GmemRef, *, commit: bool = True) -> None:
        """Starts a copy. Only one that is committed can be waited for."""

    @abc.abstractmethod
    def commit_copies_out(self) -> None: ...

    @abc.abstractmethod
    def wait_for_copies_out(self, *, read_only: bool = False) -> None:
        """Until this block can read their targets, or only until their sources may be overwritten."""

    @abc.abstractmethod
    def fence(self) -> None:
        """Orders the warpgroup's loads and stores in shared memory before its later copies and products."""

    @abc.abstractmethod
    def multiply(
        self, x: Fragment | SmemRef, smem: SmemRef, acc: Fragment, *, transposed: bool = False
    ) -> Fragment:
        """`acc + x @ smem`, complete when it returns."""

    @abc.abstractmethod
    def operand_columns(self, block_kv: int, columns: int) -> int:
        """What the swizzled line of a tile of K or V must divide."""

    @abc.abstractmethod
    def set_max_registers(self, *, producer: bool, converting: bool) -> None:
        """At the start of each of prefill's warpgroups."""

    def cluster_barrier(self) -> Barrier:
        """Its declaration."""
        raise NotImplementedError(f"the {self.target.name} has no clusters; its table needs cluster: 1")

    def cluster_sync(self, barrier: Barrier) -> None:
        """After it, each block may read what the others' finished copies wrote to global memory."""
        raise NotImplementedError
