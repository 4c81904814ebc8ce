"""Refuses to compile the kernels for a second compute capability in one process.

JAX's CUDA plugin sets up its assembler once, for the first device that it compiles a kernel for. For a later
card ptxas then fails, and for an earlier one it would make the first card's machine code in silence. Lowering
is not affected, so the check waits for the compilation. The private names are known on 0.10.2 to 0.12.2.
"""

import functools
from typing import Any

from jaxlib.mlir import ir

_MARK = "jax_attn.has_kernel"
FIRST: dict[str, str] = {}  # the compute capability and the name of that device, once there is one


def watch(module: ir.Module) -> None:
    """A program that holds one of our kernels."""
    module.operation.attributes[_MARK] = ir.BoolAttr.get(True)
    _wrap_the_compiler()


@functools.cache
def _wrap_the_compiler() -> None:
    from jax._src import compiler

    original = compiler.backend_compile_and_load

    def compile_for_one_card(
        backend: Any, module: Any, executable_devices: Any, *args: Any, **options: Any
    ) -> Any:
        if _MARK in module.operation.attributes and executable_devices[0].platform == "gpu":
            _check(executable_devices[0])
        return original(backend, module, executable_devices, *args, **options)

    compiler.backend_compile_and_load = compile_for_one_card


def _check(device: Any) -> None:
    if not FIRST:
        FIRST[device.compute_capability] = device.device_kind
    ((capability, name),) = FIRST.items()
    if device.compute_capability != capability:
        raise NotImplementedError(
            f"this process has compiled the Pallas kernels for the {name} (compute capability {capability}), "
            f"and JAX's CUDA plugin keeps the first card's assembler; compile for the {device.device_kind} "
            f"({device.compute_capability}) in another process"
        )
