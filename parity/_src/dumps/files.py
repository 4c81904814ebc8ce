"""Named tensors and options, in and out of safetensors, .npz and .pt files."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from jax_attn._tools import BadInput
from parity._src import calls
from parity._src.dumps.dump import Dump

FORMAT_VERSION = 1
MAX_BYTES = 8 * 2**30


def listed(path: Path) -> list[Path]:
    """The file itself, or a folder's dumps with the numbers in their names in order."""
    if not path.is_dir():
        return [path]
    found = [file for file in path.iterdir() if file.suffix.lower() in _READERS and file.name[0] != "."]
    if not found:
        raise BadInput(f"{path} holds no {', '.join(_READERS)} file")
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise BadInput("no such file")
    if path.suffix.lower() not in _READERS:
        raise BadInput(f"the name must end in one of {', '.join(_READERS)}")
    _within_limit(path.stat().st_size)
    try:
        values = dict(_flattened(_READERS[path.suffix.lower()](path)))
    except BadInput:
        raise
    except pickle.UnpicklingError as error:
        raise BadInput(
            "it is damaged, or holds objects (NumPy's, for example) that are never unpickled; save only"
            " tensors and Python's numbers, strings and lists"
        ) from error
    except Exception as error:  # Each library has several exceptions for a damaged file.
        detail = str(error).partition(". ")[0][:200] or type(error).__name__
        raise BadInput(f"it cannot be read as {path.suffix}; is it truncated? ({detail})") from error
    _within_limit(sum(value.nbytes for value in values.values() if isinstance(value, Tensor | np.ndarray)))
    version = str(values.pop("format_version", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise BadInput(f"its format_version is {version[:20]}, and this release reads {FORMAT_VERSION}")
    return values


def write(path: Path, dump: Dump) -> None:
    values = calls.keywords(dump.call) | {"causal": dump.call.causal, "format_version": FORMAT_VERSION}
    values |= {name: x for name in ("out", "lse", "step", "layer") if (x := getattr(dump, name)) is not None}
    tensors = {
        name: value.clone(memory_format=torch.contiguous_format)  # safetensors refuses shared memory.
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
    options = {name: json.dumps(value, default=str) for name, value in values.items() if name not in tensors}
    safetensors.torch.save_file(tensors, path, options)


def _safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return (file.metadata() or {}) | {name: file.get_tensor(name) for name in names}


def _npz(path: Path) -> dict[str, Any]:
    _unpacks_within_limit(path)
    with np.load(path, allow_pickle=False) as file:
        return {name: _npz_member(file, name) for name in file}


def _npz_member(file: Any, name: str) -> Any:
    try:
        return file[name]
    except ValueError as error:
        raise BadInput(f"{name} is not a plain array; leave out what is None ({error})") from error


def _pt(path: Path) -> dict[str, Any]:
    _unpacks_within_limit(path)
    values = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(values, dict):
        raise BadInput(f"it holds a {type(values).__name__}; save a dict of named tensors")
    return values


def _flattened(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Options are often saved in a dict of their own, or as one JSON object."""
    for name, value in values.items():
        if name in ("metadata", "options", "kwargs"):
            yield from (value if isinstance(value, dict) else json.loads(str(value))).items()
        else:
            yield str(name), value


def _unpacks_within_limit(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        _within_limit(sum(member.file_size for member in archive.infolist()))


def _within_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(
            f"it holds {size / 2**30:.1f} GiB, past the limit of {MAX_BYTES >> 30} GiB; save fewer pages"
        )


_READERS = {".safetensors": _safetensors, ".npz": _npz, ".pt": _pt, ".pth": _pt}
