"""Assembles PTX with one of the assemblers, as Mosaic GPU would, and reads what comes of it."""

import dataclasses
import functools
import pathlib
import re
import struct
import subprocess
import tempfile

from tests.gate import cache, environments, in_flight, operands, ptx_code, sass

FLAGS = ("--warn-on-spills", "--generate-line-info")  # Mosaic GPU's, beside the architecture


@dataclasses.dataclass(frozen=True)
class Assembly:
    assembler: str
    ptx: str = dataclasses.field(repr=False)
    log: str = dataclasses.field(repr=False)
    cubin: bytes = dataclasses.field(repr=False)

    @property
    def architecture(self):
        return re.search(r"for '(sm_\w+)'", self.log)[1]

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.log)[1])

    @property
    def spilled_bytes(self):
        sizes = re.findall(r" (\d+) bytes (?:stack frame|spill stores)", self.log)
        assert sizes
        return sum(map(int, sizes))

    @property
    def warnings(self):
        """ptxas's C75xx: a serialised wgmma, or an ignored setmaxnreg."""
        return re.findall(r"\(C75\d\d\).*", self.log)

    @functools.cached_property
    def sass(self):
        """Assemblers that are close often give the same code, and nvdisasm is as slow as they are."""
        key = cache.key(self.architecture, *_sections(self.cubin, b".text", b".debug_line"))
        return cache.remembered("sass", key, lambda: disassemble(self.cubin, "-g", "--no-dataflow"))

    @functools.cached_property
    def code(self):
        return sass.parse(self.sass)

    @property
    def matmul_loops(self):
        return sass.matmul_loops(self.code)

    @property
    def softmax_loops(self):
        """Of a `tcgen05` kernel, whose products are in other warps."""
        return sass.loops_with(self.code, "FFMA2") if "tcgen05" in self.ptx else []

    @functools.cached_property
    def operand_faults(self):
        if "mma" not in self.ptx.replace("tcgen05.mma", ""):  # That has no operand in registers.
            return []
        return operands.faults(_parsed(self.ptx), self.code) + in_flight.faults(self.code)


_parsed = functools.lru_cache(maxsize=1)(ptx_code.parse)


def assemble(ptx, assembler):
    text = re.sub(r"(?m)^\.version (.*)", lambda line: _version_line(line[1], assembler), ptx, count=1)
    text = ptx_code.numbered(text)
    made = cache.remembered("cubin", cache.key(text, assembler, FLAGS), lambda: _assemble(text, assembler))
    return Assembly(assembler, ptx, *made)


def _version_line(version, assembler):
    """Mosaic GPU asks for the newest ISA that both LLVM and the assembler know."""
    return f".version {min(version, _newest_isa(assembler), key=float)}"


@functools.cache
def _newest_isa(assembler):
    ptxas = environments.ptxas(assembler)
    assert f"V{assembler}\n" in _run(ptxas, "--version").stdout, f"{ptxas} is not {assembler}"
    refusal = subprocess.run([ptxas, "--input-as-string", ".version 99.99"], capture_output=True, text=True)
    return re.search(r"current version is '(.*)'", refusal.stderr)[1]


def _assemble(ptx, assembler):
    architecture = re.search(r"(?m)^\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "kernel.ptx").write_text(ptx)
        command = "kernel.ptx", "-o", "kernel.cubin", f"-arch={architecture}", "-v", *FLAGS
        log = _run(environments.ptxas(assembler), *command, cwd=folder).stderr
        return log, pathlib.Path(folder, "kernel.cubin").read_bytes()


def _sections(elf, *prefixes):
    start, size, count, of_names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, start + index * size) for index in range(count)]
    names = headers[of_names][1]
    found = [elf[at : at + length] for name, at, length in headers if elf.startswith(prefixes, names + name)]
    assert len(found) == len(prefixes)
    return found


def disassemble(cubin, *flags):
    with tempfile.NamedTemporaryFile() as file:
        pathlib.Path(file.name).write_bytes(cubin)
        return _run(environments.nvdisasm(), "-c", *flags, file.name).stdout


def _run(*command, cwd=None):
    child = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, f"{command[0]}: {child.stderr}"
    return child
