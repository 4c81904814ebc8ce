"""A generation of GPUs: which kernels it takes, which table tunes them, and how they are launched."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.jax_private import interpreter, lowering, versions
from jax_attn._src.kernels.target import Target
from jax_attn._src.kernels.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Generation(abc.ABC):
    """All take the kernels that are built from `common/`. One that is an `Architecture` has more."""

    target: Target
    prefill: ClassVar[Literal["prefill", "mma_prefill"]] = "mma_prefill"  # the table's entry for its default
    has_plain_decode: ClassVar[bool] = False  # outside the interpreter

    @property
    @abc.abstractmethod
    def table(self) -> str:
        """The name of the card's tuning table."""

    @property
    def converts_fp8(self) -> bool:
        """In one instruction."""
        return self.target.capability >= (8, 9)

    def wait_for_previous_kernel(self) -> None:
        """Before any access to global memory. From 9.0 on, a kernel that calls this is launched early."""
        if self.target.capability >= (9, 0):
            plgpu.griddepcontrol_wait()

    def _compiler_params(self, name: str, **settings: Any) -> plgpu.CompilerParams:
        if self.target.interpret:
            return plgpu.CompilerParams(**settings)
        return lowering.ParamsForCard(**settings, capability=self.target.capability, kernel_name=name)

    def tuning(self, head_dim: int) -> Tuning:
        return self.target.candidate or tuning.look_up(self.table, head_dim)

    def launch(
        self,
        body: Callable[..., None],
        *,
        name: str,
        blocks: int,
        warpgroups: int,
        out_type: object,
        scratch: tuple[Any, ...],
        cluster: int = 1,
        sums_across_warps: bool = False,
    ) -> Callable[..., Any]:
        """`body(arch, block, *inputs, *outputs, scratch)` as a function of the inputs."""

        def kernel(*refs: Any) -> None:
            block = lax.axis_index("block")
            if cluster > 1:
                block = block * cluster + lax.axis_index("cluster")
            body(self, block, *refs)

        clusters: dict[str, Any] = {"cluster": (cluster,), "cluster_names": ("cluster",)}
        return versions.kernel(
            kernel,
            kernel_name=name,
            grid=(blocks // cluster,),
            grid_names=("block",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            out_type=out_type,
            scratch_types=[scratch],
            # The only sum across warps is of one int32 each. Its room is rounded up to a KiB.
            compiler_params=self._compiler_params(
                name,
                approx_math=True,
                lowering_semantics=versions.LOWERING,
                reduction_scratch_bytes=128 * sums_across_warps,
            ),
            interpret=interpreter.parameters() if self.target.interpret else None,
            **(clusters if cluster > 1 else {}),
        )
