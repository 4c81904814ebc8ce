"""The hash of the code that the kernels generate, which a comment, a name or a file's place does not change.

It needs no GPU, no CUDA plugin and no torch. Each version of JAX generates other code, and so another hash.
"""

import dataclasses
import functools
import hashlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

import jax_attn
from bench._src.process import python
from bench._src.process.finding import Finding, Result
from jax_attn._tools import tuning

FP8 = "float8_e4m3fn"
SYMBOL = re.compile(r'@(?:"[^"]*"|[\w.$-]+)')
PRINTED = re.compile(r"^code hash: (\w+)$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Call:
    """An `append_and_attend`, or with `backward` the gradients of a `varlen_attention`."""

    total_q: int | None = None  # None is one query a sequence, and no `cu_q_lens`.
    batch: int = 4
    head_dim: int = 128
    page_size: int = 64
    table_width: int = 2048
    dtype: str = "bfloat16"
    fp8: bool = False
    options: bool = False  # Those that change a score or a mask, and the LSE.
    fp8_queries: bool = False
    int8: bool = False
    latent: bool = False
    topk: int = 0
    backward: bool = False
    card: str | None = None  # If not the record's.

    def traced(self, implementation: jax_attn.Pallas) -> jax.stages.Traced:
        array, batch, rows = jax.ShapeDtypeStruct, self.batch, self.total_q or self.batch
        q_heads, kv_heads = (128, 1) if self.latent else (32, 8)
        q = array((rows, q_heads, self.head_dim), FP8 if self.fp8_queries else self.dtype)
        new = array((rows, kv_heads, self.head_dim), self.dtype)
        if self.backward:
            attend = functools.partial(jax_attn.varlen_attention, implementation=implementation)
            gradients = jax.grad(lambda *arrays: attend(*arrays).sum(), (0, 1, 2))
            return jax.jit(gradients).trace(q, new, new, array((batch + 1,), "int32"))
        slots = 4096, self.page_size, kv_heads
        pool: Any = array((*slots, self.head_dim), "int8" if self.int8 else FP8 if self.fp8 else self.dtype)
        scales: Any = array((*slots, 1), "float32")
        pool = jax_attn.Quantized(pool, scales) if self.int8 else pool
        metadata = [(batch, self.table_width), (batch,), *[(batch + 1,)] * bool(self.total_q)]
        arrays = dict.fromkeys(("k_scale", "v_scale") * self.fp8, array((kv_heads,), "float32"))
        arrays |= dict.fromkeys(("alibi_slopes", "sinks") * self.options, array((q_heads,), "float32"))
        static: dict[str, Any] = (
            {"softcap": 50.0, "window_size": (1023, 0), "return_lse": True} if self.options else {}
        )
        arrays |= {"topk_indices": array((rows, self.topk), "int32")} if self.topk else {}
        static |= {"v_head_dim": 512} if self.latent else {}
        tokens = (pool, None, new, None) if self.latent else (pool, pool, new, new)
        step = functools.partial(jax_attn.append_and_attend, implementation=implementation, **static)
        return jax.jit(step).trace(q, *tokens, *(array(s, "int32") for s in metadata), **arrays)


CALLS = {
    "decode": Call(table_width=16),
    "decode-wide": Call(),
    "decode-fp8": Call(fp8=True, page_size=16, head_dim=256),
    "decode-options": Call(options=True, page_size=1, head_dim=64, dtype="float16"),
    "decode-speculative": Call(total_q=16),
    "decode-with-prompts": Call(total_q=128, batch=32),
    "decode-8.x": Call(card="A100"),
    "prefill": Call(total_q=1000),
    "prefill-fp8": Call(total_q=1000, fp8=True, page_size=16),
    "prefill-options": Call(total_q=1000, options=True, page_size=1, head_dim=64, dtype="float16"),
    "prefill-8.x": Call(total_q=1000, card="A100"),
    "decode-topk-int8": Call(topk=512, int8=True),
    "prefill-fp8-queries": Call(total_q=1000, fp8=True, fp8_queries=True),
    "mla": Call(latent=True, head_dim=576),
    "backward": Call(total_q=1000, backward=True),
}


@dataclasses.dataclass(frozen=True)
class CodeHash:
    card: str
    calls: tuple[str, ...]
    sha256: str


def find(card: str, calls: Sequence[str] = tuple(CALLS), interpreter: str = sys.executable) -> Finding:
    """In a process that sees no GPU and no tuning table, so that any machine gets the same hash."""
    command = python.command(__name__, card, *calls, interpreter=interpreter)
    output = python.output(command, {"JAX_PLATFORMS": "cpu", tuning.FOLDER_VARIABLE: os.devnull})
    if not (printed := PRINTED.search(output)):
        return Finding(Result.CRASHED, f"the kernels could not be lowered\n{output[-2000:]}")
    return Finding(Result.PASSED, printed[1], CodeHash(card, tuple(calls), printed[1]))


def changed(earlier: CodeHash, interpreter: str = sys.executable) -> bool:
    return find(earlier.card, earlier.calls, interpreter).value != earlier


def of_calls(card: str, calls: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for call in map(CALLS.__getitem__, calls):
        try:
            code = generated(call.traced(jax_attn.Pallas(gpu=call.card or card)))
        except NotImplementedError:  # As FP8 is on an A100.
            code = "refused"
        digest.update(code.encode())
    return digest.hexdigest()


def generated(traced: jax.stages.Traced) -> str:
    """The program for a GPU and each kernel in it, without source locations or the names of functions."""
    program = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    kernels: list[str] = []

    def take_kernel(op: ir.Operation) -> ir.WalkResult:
        if "call_target_name" in op.attributes and "mosaic_gpu" in str(op.attributes["call_target_name"]):
            # It is bytecode with the locations inside, beside a hash of that.
            bytecode = ir.StringAttr(ir.DictAttr(op.attributes["mhlo.backend_config"])["module"]).value_bytes
            kernels.append(str(ir.Module.parse(bytecode).operation.get_asm(enable_debug_info=False)))
            del op.attributes["mhlo.backend_config"]
        return ir.WalkResult.ADVANCE

    with program.context as context:
        context.allow_unregistered_dialects = True
        program.operation.walk(take_kernel)
        text = program.operation.get_asm(enable_debug_info=False)
    numbers: dict[str, int] = {}
    return "\n".join(
        [SYMBOL.sub(lambda name: f"@{numbers.setdefault(name[0], len(numbers))}", text), *kernels]
    )


if __name__ == "__main__":
    print("code hash:", of_calls(sys.argv[1], sys.argv[2:]))
