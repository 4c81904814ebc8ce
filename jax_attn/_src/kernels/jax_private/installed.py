"""Whether the installed JAX and assembler can build the kernels."""

import functools
import importlib.metadata
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax

from jax_attn._src.kernels.jax_private import versions

NEWEST_JAX = 0, 12  # The private names in this folder are known to work on 0.10.2 to 0.12.2.
_OLDEST_PTX = 87  # PTX ISA 8.7 came with ptxas 12.8.

FIRST: dict[str, str] = {}  # the compute capability and the name of the device that was first built for

_ALWAYS = ("jax._src.core:InternalMutableArrayEffect",)
_TO_COMPILE = (
    "jax._src.state:AbstractRef",
    "jax._src.state:ReadEffect",
    "jax._src.state:WriteEffect",
    "jax._src.pallas.mosaic_gpu.core:_memory_effect",
    "jax._src.pallas.mosaic_gpu.lowering:register_lowering_rule",
    "jax._src.pallas.mosaic_gpu.lowering:_ensure_ir_value",
)
_TO_INTERPRET = (
    "jax._src.callback:io_callback",
    "jax._src.lib:xla_client.make_cpu_client",
    "jax._src.pallas.mosaic.interpret.thread_map:_run_jaxpr",
    "jax._src.pallas.mosaic.interpret.thread_map:_thread_map_callback",
    "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks:cluster_finished",
    "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks:get_races",
    "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks:wgmma",
    "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks:fail_on_exception",
    "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks:_get_shared_memory",
    "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks:_assert_no_barriers_allocated",
)


def check(*, interpret: bool, will_be_tried: bool) -> None:
    """Raises NotImplementedError with the reason if they cannot.

    Names that are all there may still mean something else in a later JAX. That is served only if the kernel
    `will_be_tried` on the card before it gives a result.
    """
    if jax.__version_info__[:2] > NEWEST_JAX and not will_be_tried:
        raise NotImplementedError(
            f"the Pallas kernels are known to work up to JAX {'.'.join(map(str, NEWEST_JAX))}, and can be "
            f"tried on JAX {jax.__version__} only on the card that they are built for"
        )
    try:
        for name in _ALWAYS + (_TO_INTERPRET if interpret else _TO_COMPILE):
            pkgutil.resolve_name(name)
        if not interpret:
            getattr(*versions.lowering_rule()), getattr(*versions.architecture_guess())
    except (ImportError, AttributeError) as error:
        raise NotImplementedError(
            f"the Pallas kernels need a part of JAX that {jax.__version__} does not have ({error})"
        ) from error
    if not interpret and (isa := _ptx_isa()) is not None and isa < _OLDEST_PTX:
        raise NotImplementedError(
            f"the Pallas kernels need ptxas 12.8 or later, and JAX finds an older one, for PTX {isa / 10}; "
            f"it looks first on PATH, which has {shutil.which('ptxas') or 'none'}"
        )


def claim(backend: Any) -> None:
    """As a kernel is lowered, refuses a second compute capability. An export is compiled elsewhere.

    JAX's CUDA plugin sets up its assembler once, for the first device that it compiles a kernel for. For a
    later card ptxas then fails, and for an earlier one it would make the first card's code in silence.
    """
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


def description() -> list[str]:
    """Changes if JAX, its plugin or the assembler does. The plugin does not say which ptxas it takes."""
    packages = (f"{each.name} {each.version}".lower() for each in importlib.metadata.distributions())
    builders = sorted(
        each for each in packages if each.startswith(("jax", "nvidia-cuda-nvcc", "nvidia-nvjit"))
    )
    roots = "cuda_sdk_lib", "/usr/local/cuda", "/opt/cuda", sys.prefix
    assemblers = filter(None, map(shutil.which, ["ptxas", *(str(Path(root, "bin/ptxas")) for root in roots)]))
    banners = [
        subprocess.run([path, "--version"], capture_output=True, text=True).stdout for path in assemblers
    ]
    return [jax.__version__, *builders, str(_ptx_isa()), *banners]


@functools.cache
def _ptx_isa() -> int | None:
    """The newest that ptxas takes, by the plugin's own search for it. None if either is missing."""
    try:
        return int(pkgutil.resolve_name("jax._src.lib.mosaic_gpu:_mosaic_gpu_ext._get_ptxas_isa_version")())
    except (ImportError, AttributeError, RuntimeError):
        return None
