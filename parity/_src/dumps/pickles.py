"""Reads what `torch.save` and `pickle` write, in any protocol, and runs none of it.

A pickle names functions and classes for its reader to call. Here nothing is imported or called: each name
gives a record of what the pickle did with it, and the records of arrays and numbers are then interpreted.
`torch.load(weights_only=True)` is as safe, but cannot read protocol 4 or anything of NumPy's.
"""

import dataclasses
import functools
import io
import pickle
import shutil
import zipfile
from collections.abc import Callable, Iterable
from typing import IO, Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from jax_attn._tools import BadInput

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle in torch's format from before 1.6.
STORAGES = {
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.HalfStorage": torch.float16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
}
TORCH_DTYPES = {f"torch.{name}": x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
NUMPY_DTYPES = {
    **{
        f"ml_dtypes.{name}": getattr(ml_dtypes, name) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
    },
    **{f"numpy.{name}": getattr(np, name) for name in ("float16", "float32", "float64")},
    **{f"jax.numpy.{name}": getattr(np, name) for name in ("float16", "float32", "float64")},
    "jax.numpy.bfloat16": ml_dtypes.bfloat16,
}

type Pickled = Any  # Its type is whatever the file says. A wrong one raises, and the file is refused.


@dataclasses.dataclass(frozen=True)
class Unread:
    """An object that only its own code could make."""

    name: str
    has_data: bool = False  # Unlike a path or an enum, it could be an array.

    def __repr__(self) -> str:
        return f"not a plain array or number, but made by {self.name[:60]}, which is never unpickled"


def load(file: IO[bytes]) -> object:
    """A plain pickle, or torch's old format: five pickles, and then each storage after its length."""
    first = _Parser(file).load()
    storages: dict[str, memoryview] = {}
    if first != LEGACY_MAGIC:
        return _Builder(storages.__getitem__).build(first)
    parsers = [_Parser(file) for _ in range(4)]
    *_, root, keys = (parser.load() for parser in parsers)
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * parsers[2].dtypes[key].itemsize
        storages[key] = memoryview(bytearray(file.read(size)))
        if len(storages[key]) < size:
            raise EOFError("a tensor ends early")
    if isinstance(root, _Storage):
        return _Storage(root.key, root.dtype, storages[root.key])
    return _Builder(storages.__getitem__).build(root)


def load_archive(archive: zipfile.ZipFile, folder: str) -> object:
    """Torch's zip format."""
    members = archive.namelist()
    if f"{folder}constants.pkl" in members:
        raise BadInput("it is a TorchScript program, which is never run; save a dict of named tensors")
    if f"{folder}byteorder" in members and archive.read(f"{folder}byteorder") != b"little":
        raise BadInput("its tensors are big-endian; save them as safetensors")
    for member in archive.infolist():
        if member.CRC == 0:  # Torch can be told to compute none.
            del member.CRC

    def storage(key: str) -> memoryview:
        with archive.open(f"{folder}data/{key}") as source:
            shutil.copyfileobj(source, copy := io.BytesIO())
        return copy.getbuffer()

    return _Builder(storage).build(_Parser(io.BytesIO(archive.read(f"{folder}data.pkl"))).load())


class _Record:
    """What a pickle did with one name. The name alone is a subclass, and a call of it is an instance."""

    name = "a function that the pickle computes"
    args: tuple[Pickled, ...]
    state: Pickled
    items: dict[Pickled, Pickled]

    def __new__(cls, *args: Pickled, **keywords: Pickled) -> "_Record":
        record = super().__new__(cls)
        record.args, record.state, record.items = args, None, keywords
        return record

    def __call__(self, *args: Pickled) -> "_Record":
        return _Record(*args)

    def __setstate__(self, state: Pickled) -> None:
        self.state = state

    def __setitem__(self, key: Pickled, value: Pickled) -> None:
        self.items[key] = value

    def extend(self, elements: Iterable[Pickled]) -> None:
        self.items |= enumerate(elements, len(self.items))


@dataclasses.dataclass(frozen=True)
class _Storage:
    key: str
    dtype: torch.dtype
    data: memoryview | None = None  # A plain pickle holds each storage in a file of its own.


class _Parser(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, torch.dtype] = {}  # Of the storages, by key.

    def find_class(self, module: str, name: str) -> type[_Record]:
        module = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        return type("Record", (_Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Pickled) -> object:
        if pid[0] != "storage" or pid[1].name not in STORAGES:
            return _Record()
        self.dtypes[pid[2]] = STORAGES[pid[1].name]
        return _Storage(pid[2], self.dtypes[pid[2]])


class _Builder:
    def __init__(self, storage: Callable[[str], memoryview]) -> None:
        self._storage = functools.cache(storage)
        self._built: dict[int, tuple[Pickled, Pickled]] = {}

    def build(self, node: Pickled) -> Pickled:
        """Each node once, however many others refer to it."""
        if not isinstance(node, dict | list | tuple | type | _Record):
            return node
        if id(node) not in self._built:
            self._built[id(node)] = node, Unread("a reference to itself")
            self._built[id(node)] = node, self._new(node)
        return self._built[id(node)][1]

    def _new(self, node: Pickled) -> Pickled:
        if isinstance(node, dict):
            return {key: self.build(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(self.build, node))
        if not isinstance(node, _Record):
            return TORCH_DTYPES.get(node.name) or NUMPY_DTYPES.get(node.name) or Unread(node.name)
        if node.name == "torch._tensor._rebuild_from_type_v2":  # A subclass, or a tensor with attributes.
            return self.build(node.args[0](*node.args[2]))
        if node.name == "jax._src.array._reconstruct_array":
            array = node.args[0](*node.args[1])
            array.state = node.args[2]
            return self.build(array)
        args, state, items = map(self.build, (node.args, node.state, node.items))
        if (made := self._known(node.name, args, state)) is not NotImplemented:
            return made
        # Of any other object only the data is kept, since the output may be among it.
        if data := items or (state if isinstance(state, dict) else None):
            return data
        if any(isinstance(x, Tensor | np.ndarray) for x in args):
            return args
        return Unread(node.name, state is not None or not all(isinstance(x, str | int | float) for x in args))

    def _known(self, name: str, args: Pickled, state: Pickled) -> object:
        match name.removeprefix("torch._utils.").removeprefix("numpy._core."):
            case "_rebuild_tensor" | "_rebuild_tensor_v2" if isinstance(args[0], _Storage):
                return self._tensor(args[0].dtype, *args[:4], *args[6:])
            case "_rebuild_tensor_v3":
                return self._tensor(args[6], *args[:4], *args[7:])
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return args[0]
            case "torch.storage._load_from_bytes":
                return load(io.BytesIO(args[0]))
            case "torch.Size" | "builtins.set" | "builtins.frozenset":
                return tuple(args[0])
            case "torch.device":
                return ":".join(map(str, args))
            case "_codecs.encode":
                return args[0].encode("latin-1")
            case "builtins.bytes" | "builtins.bytearray":
                return b"".join(args[:1])
            case "numpy.dtype":
                return np.dtype(args[0]).newbyteorder(state[1])
            case "multiarray.scalar":
                return np.frombuffer(args[1], args[0])[0].item()
            case "numeric._frombuffer":
                return np.frombuffer(args[0], args[1]).reshape(args[2], order=args[3])
            case "multiarray._reconstruct":
                _, shape, dtype, fortran, data = state
                if dtype.kind == "O":  # As `np.savez` stores None or a dict.
                    return data if shape else data[0]
                return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
        return NotImplemented

    def _tensor(
        self,
        dtype: torch.dtype,
        storage: _Storage,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        flags: dict[str, bool] | None = None,
    ) -> Tensor:
        data = self._storage(storage.key) if storage.data is None else storage.data
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        view = flat.as_strided(shape, strides, offset)
        return -view if flags and flags.get("neg") else view
