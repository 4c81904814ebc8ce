"""What the Makefile installs under `.venv-gate`: each JAX with its CUDA plugin, and each assembler."""

import pathlib
import re
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
FOLDER = ROOT / ".venv-gate"

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin exists only for Linux")


def _listed(variable):
    return tuple(re.search(rf"(?m)^{variable} := (.*)", (ROOT / "Makefile").read_text())[1].split())


# Oldest first.
JAX_VERSIONS = _listed("GATE_JAX")
ASSEMBLERS = _listed("GATE_PTXAS")


def _installed(pattern):
    found = list(FOLDER.glob(pattern))
    assert found, f"{FOLDER / pattern} is missing; `make gate` installs it"
    return found[0]


def python(jax):
    return _installed(f"{jax}/bin/python")


def ptxas(version):
    return _installed(f"assemblers/{version}/nvidia/*/bin/ptxas")


def nvdisasm():
    return _installed("disassembler/nvidia/*/bin/nvdisasm")
