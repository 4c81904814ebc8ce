"""Compiles a Mosaic GPU module to PTX and to the host function that launches it. Runs in a worker."""

import contextlib
import ctypes
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir

from tests.gate import cache, devices
from tests.gate.kernel import Kernel

TARGET = "mosaic_gpu_v2"


def kernels(lowered, gpu):
    """Those of a program that was lowered for CUDA, in order."""
    return [compile_kernel(config_of(call), gpu) for call in custom_calls(lowered)]


def custom_calls(lowered):
    found = []

    def visit(op):
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == TARGET:
            found.append(op)
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return found


def config_of(custom_call):
    return {each.name: each.attr for each in custom_call.attributes["mhlo.backend_config"]}


def compile_kernel(backend_config, gpu):
    """`backend_config` is the custom call's: a dict of MLIR attributes, with the module among them."""
    config = {
        name: value.value_bytes if isinstance(value, ir.StringAttr) else value.value
        for name, value in backend_config.items()
    }
    module = _without_locations(config["module"])
    key = cache.key(pathlib.Path(__file__), jax.__version__, devices.CARDS[gpu].capability, module)
    # The plugin compiles each hash once in a process, whatever the card.
    config |= {"module": module, "kernel_hash": key.encode()}
    return cache.remembered("ptx", key, lambda: _compile(config, gpu))


def _without_locations(module):
    """So a moved line or file changes no key, and the PTX names no path."""
    with mlir.make_ir_context() as context:
        mgpu.dialect.register_dialect(context)
        context.allow_unregistered_dialects = True
        return ir.Module.parse(module).operation.get_asm(enable_debug_info=False).encode()


def _compile(config, gpu):
    """The compiler looks at the module alone, so the call needs none of its operands."""
    byte = jax.ShapeDtypeStruct(
        (1,), "uint8", sharding=jax.sharding.SingleDeviceSharding(devices.described(gpu)[0])
    )
    lowered = jax.jit(lambda x: jax.ffi.ffi_call(TARGET, byte)(x, **config)).lower(byte)
    with tempfile.TemporaryDirectory() as folder:
        kept, printed = pathlib.Path(folder, "ptx"), pathlib.Path(folder, "host")
        # MOSAIC_GPU_DUMP_TO would also write the module after each pass, which doubles the time.
        with (
            mock.patch.dict(os.environ, GATE_KEEP_PTX=str(kept), MOSAIC_GPU_DUMP_HOST_LLVM="1"),
            _stdout_to(printed),
        ):
            lowered.compile()
        ptx, host = kept.read_text(), printed.read_text()
    name = re.search(r"\.entry (\w+)_mosaic_gpu_kernel\(", ptx)[1]
    return Kernel(name, ptx, host, config["kernel_hash"].decode())


@contextlib.contextmanager
def _stdout_to(path):
    saved = os.dup(1)
    with path.open("w") as file:
        os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
