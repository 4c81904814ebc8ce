"""Named tensors and options, in and out of safetensors, .npz and .pt files."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from jax_attn._tools import BadInput
from parity._src import calls
from parity._src.dumps import pickles, values
from parity._src.dumps.dump import Dump
from torch_ref.scaled import Quantized

FORMAT_VERSION = 1
MAX_BYTES = 8 * 2**30
SUFFIXES = (".safetensors", ".npz", ".pt", ".pth")  # In a folder. A file is read by what it holds.
GROUPS = ("metadata", "options", "kwargs", "inputs")  # Their entries count as the file's own.
MAX_NESTING = 4
OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file that it stands for",
    b"\x93NUMPY": "one array with no name; save all the arguments with np.savez",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"{": "JSON, which holds no tensors; save them as safetensors, .npz or .pt",
}


def listed(path: Path) -> list[Path]:
    """The file itself, or a folder's dumps with the numbers in their names in order."""
    if not path.is_dir():
        return [path]
    found = [file for file in path.iterdir() if file.suffix.lower() in SUFFIXES and file.name[0] != "."]
    if not found:
        raise BadInput(f"{path} holds no {', '.join(SUFFIXES)} file")
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


def read(path: Path) -> dict[str, object]:
    if not path.is_file():
        raise BadInput("no such file")
    _within_limit(path.stat().st_size)
    try:
        stored = _stored(path)
    except BadInput:
        raise
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror or error}") from error
    except Exception as error:  # Each library has several exceptions for a damaged file.
        detail = str(error).partition(". ")[0][:200] or type(error).__name__
        raise BadInput(
            f"it cannot be read as safetensors, .npz or .pt; is it truncated? ({detail})"
        ) from error
    if not isinstance(stored, dict):
        kind = stored if isinstance(stored, pickles.Unread) else f"a {type(stored).__name__}"
        raise BadInput(f"what it holds is {kind}; save a dict of named tensors")
    named = dict(_flattened(stored))
    _within_limit(sum(value.nbytes for value in named.values() if isinstance(value, Tensor | np.ndarray)))
    version = str(named.pop("format_version", FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise BadInput(f"its format_version is {version[:20]}, and this release reads {FORMAT_VERSION}")
    return named


def write(path: Path, dump: Dump) -> None:
    named = calls.arguments(dump.call) | {"causal": dump.call.causal, "format_version": FORMAT_VERSION}
    for name in ("k_cache", "v_cache"):
        if isinstance(pool := named[name], Quantized):
            named |= {name: pool.values, f"{name}_scales": pool.scales}
    for arrays in (x for x in (dump.cotangents, dump.gradients) if x):
        named |= {name: x for name, x in arrays._asdict().items() if x is not None}
    named |= {name: x for name in ("out", "lse", "step", "layer") if (x := getattr(dump, name)) is not None}
    tensors = {
        name: value.clone(memory_format=torch.contiguous_format)  # safetensors refuses shared memory.
        for name, value in named.items()
        if isinstance(value, Tensor)
    }
    options = {name: json.dumps(value, default=str) for name, value in named.items() if name not in tensors}
    safetensors.torch.save_file(tensors, path, options)


def _stored(path: Path) -> object:
    with path.open("rb") as file:
        start = file.read(64)
        file.seek(0)
        if start[4:9] == b"\0\0\0\0{":
            return _safetensors(path)
        if start.startswith(b"PK"):
            return _archive(zipfile.ZipFile(file))
        for mark, kind in OTHER_FILES.items():
            if start.startswith(mark):
                raise BadInput(f"it is {kind}")
        return pickles.load(file)


def _safetensors(path: Path) -> dict[str, object]:
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return (file.metadata() or {}) | {name: file.get_tensor(name) for name in names}


def _archive(archive: zipfile.ZipFile) -> object:
    _within_limit(sum(member.file_size for member in archive.infolist()))
    members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    for name in members:
        if name.endswith("/data.pkl"):
            return pickles.load_archive(archive, name.removesuffix("data.pkl"))
    if not (arrays := [name for name in members if name.endswith(".npy")]):
        raise BadInput("it is a zip archive of other files; unpack it")
    return {Path(name).name.removesuffix(".npy"): _npy(archive, name) for name in arrays}


def _npy(archive: zipfile.ZipFile, name: str) -> object:
    with archive.open(name) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        *_, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
            file
        )
        if dtype.hasobject:
            return pickles.load(file)
        file.seek(0)
        return np.lib.format.read_array(file)


def _flattened(
    stored: Mapping[object, object], prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, object]]:
    """An array inside a dict or a tuple gets a name like `result.0`."""
    if depth > MAX_NESTING:
        raise BadInput(f"{prefix[:-1]} is nested more than {MAX_NESTING} deep")
    for key, value in stored.items():
        name = f"{prefix}{key}"
        group = values.decoded(value) if name in GROUPS else None
        if isinstance(group, str) and "{" in group:
            raise BadInput(f"{name} is neither a JSON object nor a Python dict: {group[:60]!r}")
        if isinstance(group, dict):
            yield from _flattened(group, prefix, depth + 1)
        elif values.is_input(name) or not _holds_arrays(value, MAX_NESTING + 1):
            yield name, value
        else:
            yield from _flattened(_entries(value), f"{name}.", depth + 1)


def _entries(value: object) -> Mapping[object, object]:
    return (
        value
        if isinstance(value, dict)
        else dict(enumerate(value if isinstance(value, list | tuple) else ()))
    )


def _holds_arrays(value: object, depth: int) -> bool:
    return depth > 0 and any(
        (isinstance(x, Tensor | np.ndarray) and x.ndim > 0) or _holds_arrays(x, depth - 1)
        for x in _entries(value).values()
    )


def _within_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(
            f"it holds {size / 2**30:.1f} GiB, past the limit of {MAX_BYTES >> 30} GiB; save fewer pages"
        )
