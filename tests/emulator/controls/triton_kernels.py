"""Compiles a Triton kernel to PTX for a card that is not there, and launches it in the emulator."""

import dataclasses
import pathlib
import struct

import jax
import numpy as np
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from jax_attn._tools import CARDS
from tests.emulator import host, launch
from tests.emulator.controls import direct
from tests.gate import cache

_TYPES = {
    **{"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32"},
    **{"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"},
}
_OPTIONS = ("num_warps", "num_stages")


@dataclasses.dataclass
class Launcher:
    gpu: str
    settings: dict
    launches: list = dataclasses.field(default_factory=list)

    def triton_call(self, *operands, kernel, out_type, grid, **constants):
        """As jax-triton's: the results' addresses follow the operands', and a `Ref` is written in place."""
        out_types, tree = jax.tree.flatten(out_type)
        arrays = [*operands, *out_types]
        names = [
            f"{name} ({each.dtype}{list(each.shape)})"
            for name, each in zip(kernel.arg_names, arrays, strict=False)
        ]
        buffers = [
            direct.result(name, each.size, each.dtype.itemsize)
            if isinstance(each, jax.ShapeDtypeStruct)
            else direct.operand(name, each[...], writable=isinstance(each, jax.Ref))
            for name, each in zip(names, arrays, strict=True)
        ]
        dtypes = [np.dtype(each.dtype).name for each in arrays]
        ptx, warps, shared_bytes = _compiled(kernel, dtypes, constants, CARDS[self.gpu].capability)
        parameters = [struct.pack("<Q", address) for address in launch.addresses(buffers)]
        request = host.Request((*grid, 1, 1)[:3], (1, 1, 1), (32 * warps, 1, 1), shared_bytes, parameters)
        self.launches.append(direct.run(kernel.__name__, ptx, request, buffers, self.gpu, **self.settings))
        values = [
            b.data.view(each.dtype).reshape(each.shape) for b, each in zip(buffers, arrays, strict=True)
        ]
        for each, value in zip(operands, values, strict=False):
            if isinstance(each, jax.Ref):
                each[...] = value
        return tree.unflatten(values[len(operands) :])


def _compiled(kernel, *call):
    key = cache.key(pathlib.Path(__file__), triton.__version__, kernel.cache_key, call)
    return cache.remembered("controls", key, lambda: _compile(kernel, *call))


def _compile(kernel, dtypes, keywords, capability):
    """The stages of `triton.compile`, but for the assembler. Like jax-triton, it takes arrays as aligned."""
    constants = {name: value for name, value in keywords.items() if name not in _OPTIONS}
    pointers = {name: f"*{_TYPES[dtype]}" for name, dtype in zip(kernel.arg_names, dtypes, strict=False)}
    signature = {name: pointers.get(name, "constexpr") for name in kernel.arg_names}
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(len(dtypes))}
    source = ASTSource(kernel, signature, constants, aligned)
    backend = make_backend(target := GPUTarget("cuda", 10 * capability[0] + capability[1], 32))
    options = backend.parse_options({name: keywords[name] for name in _OPTIONS if name in keywords})
    context, stages, metadata = ir.context(), {}, {"target": target, **vars(options)}
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True
        functions = backend.get_codegen_implementation(options)
        code = source.make_ir(target, options, functions, backend.get_module_map(), context)
        for stage in ("ttir", "ttgir", "llir", "ptx"):
            code = stages[stage](code, metadata)
    return code, metadata["num_warps"], metadata["shared"]
