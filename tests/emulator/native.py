"""Builds the C++ in core/ on first use, and calls it."""

import collections
import ctypes
import functools
import os
import pathlib
import subprocess
import tempfile
import weakref

import numpy as np

from tests.emulator.faults import Fault
from tests.gate import cache

CORE = pathlib.Path(__file__).with_name("core")
COMPILER = (
    *(os.environ.get("CXX", "c++"), "-x", "c++", "-std=c++20", "-O2", "-ftree-vectorize", "-march=native"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-Wno-psabi"),
)
# In the order of Settings in core/machine.h, after the grid, the cluster and the block.
SETTINGS = (
    *("shared_bytes", "registers", "resident_blocks", "sms"),
    *("seed", "grid_id", "instruction_limit", "abort_after", "strict"),
)
Known = collections.namedtuple("Known", "number operands")


class Array(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("data", "undefined")),
        *((name, ctypes.c_uint64) for name in ("size", "writable", "takes_undefined", "read", "written")),
    )


class Metering(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "accesses")),
        ("sample", ctypes.c_uint64),
        ("rounds", ctypes.c_void_p),
        ("round_count", ctypes.c_uint64),
    )


def _compile(*arguments, source=""):
    return subprocess.run(
        [*COMPILER, *arguments, "-"], input=source, text=True, stdout=subprocess.PIPE, check=True
    ).stdout


def _build():
    source = "".join(f'#include "{path}"\n' for path in sorted(CORE.glob("*.cc")))
    with tempfile.NamedTemporaryFile() as file:
        _compile(
            "-shared",
            "-fPIC",
            "-fvisibility-inlines-hidden",
            "-fno-semantic-interposition",
            "-o",
            file.name,
            source=source,
        )
        return pathlib.Path(file.name).read_bytes()


@functools.cache
def _library():
    processor = sorted(_compile("-dM", "-E").splitlines())
    key = cache.key(pathlib.Path(__file__), processor, *sorted(CORE.iterdir()))
    with tempfile.NamedTemporaryFile() as file:
        pathlib.Path(file.name).write_bytes(cache.remembered("emulator", key, _build))
        library = ctypes.CDLL(file.name)
    library.known_names.restype = library.run_program.restype = ctypes.c_char_p
    library.load_program.restype = ctypes.c_void_p
    return library


@functools.cache
def names():
    """The core's handlers, which take any number of operands, and its operations."""
    lines = map(str.split, _library().known_names().decode().splitlines())
    return {name: Known(number, int(operands)) for number, (name, operands) in enumerate(lines)}


class Loaded:
    """A program in the core's memory."""

    def __init__(self, words):
        self._pointer = ctypes.c_void_p(_library().load_program(words.ctypes))
        weakref.finalize(self, _library().free_program, self._pointer)

    def run(self, dimensions, settings, arrays, executed, meter=None):
        """Gives `arrays` with their counts, adds to each instruction's in `executed`, and fills `meter`."""
        numbers = np.array([*dimensions, *(settings[name] for name in SETTINGS)], np.int64)
        arrays = (Array * len(arrays))(*arrays)
        metering = meter and Metering(meter.weights.ctypes.data, meter.accesses.ctypes.data, meter.sample)
        if fault := _library().run_program(
            self._pointer,
            numbers.ctypes,
            arrays,
            len(arrays),
            executed.ctypes,
            meter and ctypes.byref(metering),
        ):
            raise Fault(*fault.decode().split("\n", 1))
        if meter:
            rounds = ctypes.string_at(metering.rounds, metering.round_count * meter.rounds.itemsize)
            meter.rounds = np.frombuffer(rounds, meter.rounds.dtype)
        return arrays
