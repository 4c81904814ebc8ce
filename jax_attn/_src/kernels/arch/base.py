"""The seam between the kernels and a generation of GPUs: how they launch, copy and multiply."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.jax_private import interpreter, lowering, versions
from jax_attn._src.kernels.refs import Barrier, Fragment, GmemRef, SmemRef
from jax_attn._src.kernels.target import Target
from jax_attn._src.kernels.tuning import Tuning

if TYPE_CHECKING:
    from jax_attn._src.kernels.prefill.mainloop import Mainloop


@dataclasses.dataclass(frozen=True)
class Architecture(abc.ABC):
    """Inside a kernel, a whole warpgroup calls each method, on views of [rows, columns]."""

    target: Target
    # Inside a kernel, the declaration of each scratch buffer: a ref does not say how it is swizzled.
    _declarations: Mapping[int, Any] = dataclasses.field(default_factory=dict)

    @property
    @abc.abstractmethod
    def table(self) -> str:
        """The name of the card's tuning table."""

    @property
    @abc.abstractmethod
    def converts_fp8(self) -> bool: ...

    @property
    @abc.abstractmethod
    def output_panels(self) -> int:
        """The most that prefill's epilogue has room for."""

    @property
    @abc.abstractmethod
    def prefill_mainloop(self) -> type["Mainloop"]: ...

    @property
    def q_in_shared_memory(self) -> bool:
        """Whether prefill's products read the queries from there, and not from registers."""
        return False

    @property
    def window_halves_tiles(self) -> bool:
        """Whether prefill would spill under a sliding window, with the tiles of its table."""
        return False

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
    def value_columns(self, head_dim: int) -> int:
        """The widest accumulator for which prefill has registers. A wider head takes several passes."""

    def most_keys(self, head_dim: int) -> int | None:
        """The longest tile for which prefill has room, if a tuning table may ask for more."""
        return None

    @abc.abstractmethod
    def set_max_registers(self, *, producer: bool, converting: bool) -> None:
        """At the start of each of prefill's warpgroups."""

    def wait_for_previous_kernel(self) -> None:  # noqa: B027 (Most cards start a kernel only after it.)
        """Before any access to global memory. A kernel that calls this is launched ahead of its turn."""

    @property
    def has_plain_decode(self) -> bool:
        """Outside the interpreter."""
        return False

    def cluster_barrier(self) -> Barrier:
        """Its declaration."""
        raise NotImplementedError(f"the {self.target.name} has no clusters; its table needs cluster: 1")

    def cluster_sync(self, barrier: Barrier) -> None:
        """After it, each block may read what the others' finished copies wrote to global memory."""
        raise NotImplementedError

    def _compiler_params(self, name: str, **settings: Any) -> plgpu.CompilerParams:
        if self.target.interpret:
            return plgpu.CompilerParams(**settings)
        return lowering.ParamsForCard(**settings, capability=self.target.capability, kernel_name=name)

    def tuning(self, head_dim: int) -> Tuning:
        return self.target.candidate or tuning.look_up(self.table, head_dim)

    def transforms(self, view: SmemRef) -> tuple[plgpu.Transform, ...]:
        """Those of the buffer that this is a view of."""
        return tuple(self._declarations[_identity(view)].transforms)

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
            body(self._declaring(scratch, refs[-1]), block, *refs)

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

    def _declaring(self, declarations: object, refs: object) -> Self:
        keys = jax.tree.leaves(jax.tree.map(lambda _, ref: _identity(ref), declarations, refs))
        declared = dict(zip(keys, jax.tree.leaves(declarations), strict=True))
        return dataclasses.replace(self, _declarations=declared)


def _identity(view: SmemRef) -> int:
    return id(getattr(view, "ref", view))
