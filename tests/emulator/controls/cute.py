"""Learns what a program in the CuTe DSL launches, by running its own host code against cuda_runtime.cc."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import pathlib
import struct
import subprocess
import tempfile
import warnings
from unittest import mock

import torch

from tests.emulator import host, launch, native, syntax

RUNTIME = pathlib.Path(__file__).with_name("cuda_runtime.cc")
SOURCES = pathlib.Path(__file__), RUNTIME, pathlib.Path(host.__file__)
_ON_LAUNCH = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
_DLPACK_CUDA, _DLPACK_TYPES = 2, {torch.int32: 0, torch.float32: 2, torch.float16: 2, torch.bfloat16: 4}
_CLUSTER_ATTRIBUTE = 4
_recorders = []


@dataclasses.dataclass(frozen=True)
class Plan:
    results: list[tuple[int, int]]  # the arrays that follow the operands: their elements, and bytes in each
    returned: list[int]  # their numbers among all the arrays
    launches: list[tuple[str, host.Request]]  # with the PTX


@contextlib.contextmanager
def recording(types):
    """`types` has the shape and the dtype of each operand. Import the DSL only inside this."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    os.environ.update(CUTE_DSL_KEEP="ptx", CUTE_DSL_DUMP_DIR=_folder().name)
    from cutlass import cute

    compile_ = functools.partial(_Compiled, cute.compile)
    with (
        FakeTensorMode(),
        mock.patch.object(cute, "compile", compile_),
        warnings.catch_warnings(action="ignore"),
    ):
        _recorders.append(_Recorder(types))
        try:
            yield _recorders[-1]
        finally:
            _recorders.pop()


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


class _Recorder:
    def __init__(self, types):
        self.operands = {
            name: torch.empty(shape, dtype=dtype, device="cuda") for name, (shape, dtype) in types.items()
        }
        self.arrays = {each.untyped_storage(): each.itemsize for each in self.operands.values()}
        self.launches, self._kept = [], []

    def plan(self, returned):
        sizes = [(storage.nbytes() // itemsize, itemsize) for storage, itemsize in self.arrays.items()]
        return Plan(sizes[len(self.operands) :], list(map(self._number, returned)), self.launches)

    def _number(self, tensor):
        self.arrays.setdefault(tensor.untyped_storage(), tensor.itemsize)
        return list(self.arrays).index(tensor.untyped_storage())

    def placed(self, tensor):
        """As a DLPack tensor that has its address in the emulator."""
        import tvm_ffi

        number = self._number(tensor)
        address = launch.addresses(range(number + 1))[-1] + tensor.storage_offset() * tensor.itemsize
        shape, strides = ((ctypes.c_int64 * tensor.ndim)(*each) for each in (tensor.shape, tensor.stride()))
        kind = _DLPACK_TYPES[tensor.dtype], 8 * tensor.itemsize, 1
        fields = address, _DLPACK_CUDA, 0, tensor.ndim, *kind, *map(ctypes.addressof, (shape, strides))
        managed = ctypes.create_string_buffer(struct.pack("<QiiiBBHQQ24x", *fields))
        self._kept += shape, strides, managed
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return tvm_ffi.from_dlpack(signature(("PyCapsule_New", ctypes.pythonapi))(managed, b"dltensor", None))


class _Compiled:
    def __init__(self, compile_, *args, **kwargs):
        import tvm_ffi

        self.function = compile_(*args, **kwargs)
        self.ptx = self.function.__ptx__.rstrip("\0")
        stem = tempfile.mkdtemp(dir=_folder().name) + "/host"
        self.function.export_to_c(f"{stem}.o", "host")
        ffi = tvm_ffi.libinfo.find_libtvm_ffi()
        link = native.COMPILER[0], "-shared", "-fPIC", "-Wl,-Bsymbolic", RUNTIME, f"{stem}.o", ffi
        subprocess.run([*link, "-o", f"{stem}.so"], check=True)
        self.library, self.module = ctypes.CDLL(f"{stem}.so"), tvm_ffi.load_module(f"{stem}.so")

    def __call__(self, *args):
        from torch.utils._pytree import tree_map_only

        recorder, sizes, seen = _recorders[-1], syntax.parse(self.ptx).parameters.values(), []

        def on_launch(config, parameters):
            values = [ctypes.string_at(parameters[number], size) for number, size in enumerate(sizes)]
            seen.append((_launch_shape(config), values))

        self.library.set_on_launch(callback := _ON_LAUNCH(on_launch))
        self.module.host(*tree_map_only(torch.Tensor, recorder.placed, args))
        del callback
        [(shape, values)] = seen
        values = [_tensor_map(value) if len(value) == 128 else value for value in values]
        recorder.launches.append((self.ptx, host.Request(*shape, values)))


def _launch_shape(config):
    """The grid, the cluster, the block and the shared bytes of a `cudaLaunchConfig_t`."""
    *sizes, shared_bytes, attributes, count = struct.unpack("<6IQ8xQI", ctypes.string_at(config, 52))
    values = {
        key: tuple(value)
        for key, *value in struct.iter_unpack("<I4x3I52x", ctypes.string_at(attributes, 72 * count))
    }
    return tuple(sizes[:3]), values.get(_CLUSTER_ATTRIBUTE, (1, 1, 1)), tuple(sizes[3:]), shared_bytes


def _tensor_map(encoded):
    """The DSL writes the card's own encoding, without the driver. This reads the fields that it sets."""
    base, flags, *numbers = struct.unpack_from("<QI4II5I3x5B", encoded)
    strides, high_bits, last_indices, last_in_box = numbers[:4], numbers[4], numbers[5:10], numbers[10:]
    rank, item, swizzle = (flags >> 4 & 7) + 1, {6: 2, 10: 2}[flags >> 7 & 15], 16 << (flags >> 13 & 3)
    strides = [(low | (high_bits >> 4 * axis & 15) << 32) * 16 // item for axis, low in enumerate(strides)]
    sizes, box = ([last + 1 for last in each[:rank]] for each in (last_indices, last_in_box))
    return host.tensor_map(base, item, sizes, [1, *strides][:rank], swizzle, box)
