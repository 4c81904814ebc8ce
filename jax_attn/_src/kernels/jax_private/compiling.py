"""Refuses to build the kernels for a second compute capability in one process.

JAX's CUDA plugin sets up its assembler once, for the first device that it compiles a kernel for. For a later
card ptxas then fails, and for an earlier one it would make the first card's machine code in silence.
"""

from typing import Any

FIRST: dict[str, str] = {}  # the compute capability and the name of that device, once there is one


def claim(backend: Any) -> None:
    """As a kernel is lowered. An export has no GPU backend, and is compiled elsewhere."""
    if backend is None or (device := backend.devices()[0]).platform != "gpu":
        return
    if not FIRST:
        FIRST[device.compute_capability] = device.device_kind
    ((capability, name),) = FIRST.items()
    if device.compute_capability != capability:
        raise NotImplementedError(
            f"this process has built the Pallas kernels for the {name} (compute capability {capability}), "
            f"and JAX's CUDA plugin keeps the first card's assembler; compile for the {device.device_kind} "
            f"({device.compute_capability}) in another process"
        )
