"""What a card has, and how a kernel is launched on it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.jax_private import interpreter, lowering, versions
from jax_attn._src.kernels.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    compute_capability: str
    num_sms: int
    shared_bytes: int  # the most that a block may have
    interpret: bool = False
    optional: bool = False  # nobody asked for the kernels, so XLA may stand in on another platform
    candidate: Tuning | None = None  # in place of the card's table

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        return cls(
            device.device_kind,
            device.compute_capability,
            device.core_count,
            device.shared_memory_per_block_optin,
        )

    @property
    def capability(self) -> tuple[int, int]:
        """(0, 0) if the GPU is not NVIDIA's."""
        major, _, minor = self.compute_capability.partition(".")
        return (int(major), int(minor)) if major.isdigit() else (0, 0)

    @property
    def is_known(self) -> bool:
        return self.capability[0] in (8, 10, 11, 12) or self.has_wgmma

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0)

    @property
    def has_tcgen05(self) -> bool:
        return self.capability[0] in (10, 11)

    @property
    def converts_fp8(self) -> bool:
        """In one instruction."""
        return self.capability >= (8, 9)

    @property
    def table(self) -> str:
        """The card of `CARDS` whose tuning this one takes."""
        if self.has_wgmma:
            return "H200" if "H200" in self.name else "H100"
        large, small = ("A100", "L40S") if self.capability < (9, 0) else ("B200", "RTX5090")
        return large if self.shared_bytes >= CARDS[large].shared_bytes else small

    def tuning(self, head_dim: int) -> Tuning:
        return self.candidate or tuning.look_up(self.table, head_dim)

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """In an SM's shared memory, of which CUDA keeps a KiB for each."""
        return (self.shared_bytes + 1024) // (shared_bytes + 1024)

    def room_for_each(self, blocks: int) -> int:
        return (self.shared_bytes + 1024) // blocks - 1024

    def wait_for_previous_kernel(self) -> None:
        """Before any access to global memory. From 9.0 on, a kernel that calls this is launched early."""
        if self.capability >= (9, 0):
            plgpu.griddepcontrol_wait()

    def launch(
        self,
        body: Callable[..., None],
        *,
        name: str,
        blocks: int,
        cluster: int = 1,
        warpgroups: int = 1,
        out_type: object = (),
        scratch: object = (),
    ) -> Callable[..., Any]:
        """`body(block, *inputs, *outputs, scratch)` as a function of the inputs. Clusters are whole."""
        settings: dict[str, Any] = {
            "approx_math": True,
            "lowering_semantics": versions.LOWERING,
            "reduction_scratch_bytes": 0,
        }

        clusters = {"cluster": (cluster,), "cluster_names": ("rank",)} if cluster > 1 else {}

        def kernel(*refs: Any) -> None:
            block = lax.axis_index("block")
            body(block * cluster + lax.axis_index("rank") if clusters else block, *refs)

        return versions.kernel(
            kernel,
            kernel_name=name,
            grid=(pl.cdiv(blocks, cluster),),
            grid_names=("block",),
            **clusters,
            num_threads=warpgroups,
            thread_name="warpgroup",
            out_type=out_type,
            scratch_types=[scratch],
            compiler_params=plgpu.CompilerParams(**settings)
            if self.interpret
            else lowering.ParamsForCard(**settings, capability=self.capability, kernel_name=name),
            interpret=interpreter.parameters() if self.interpret else None,
        )


CARDS = {
    card.name: card
    for card in (
        Target("H100", "9.0", 132, 227 * 1024),
        Target("H200", "9.0", 132, 227 * 1024),
        Target("A100", "8.0", 108, 163 * 1024),
        Target("A10", "8.6", 72, 99 * 1024),
        Target("L40S", "8.9", 142, 99 * 1024),
        Target("B200", "10.0", 148, 227 * 1024),
        Target("RTX5090", "12.0", 170, 99 * 1024),
    )
}
