"""Which calls the kernels serve, and which of the two serves each."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.pool import FP8, Cache
from jax_attn._src.kernels.arch.select import architecture
from jax_attn._src.kernels.decode import launch as decode
from jax_attn._src.kernels.prefill import launch as prefill
from jax_attn._src.kernels.target import Target

_HEAD_DIMS = (32, 64, 80, 96, 128, 192, 256)
_MAX_GROUP = 128
_MAX_SOFTCAP = 1000  # The kernels' tanh has an absolute error, which the cap multiplies.
# A TMA coordinate is an int32, here in units of at least a head. A bad descriptor aborts the process.
_MAX_HEADS = 2**31


def check_support(call: Call, target: Target) -> None:
    """Raises NotImplementedError with the reason if the kernels cannot serve this call."""
    arch, q, head_dim, softcap = architecture(target), call.q, call.cache.head_dim, call.softcap
    heads = max(q.size, call.cache.arrays[0].size) // head_dim
    limits = {
        f"compute capability 8.9 to convert FP8, and the {target.name} has {target.compute_capability}": (
            call.cache.dtype not in FP8 or arch.converts_fp8
        ),
        f"JAX 0.12.1 or later to be interpreted, and this is {jax.__version__}": (
            not target.interpret or jax.__version_info__ >= (0, 12, 1)
        ),
        f"bfloat16 or float16, and q has dtype {q.dtype}": q.dtype in (jnp.bfloat16, jnp.float16),
        f"a head_dim in {_HEAD_DIMS}, and q has {head_dim}": head_dim in _HEAD_DIMS,
        f"a GQA group of at most {_MAX_GROUP} query heads a KV head, and q has {call.group}": call.group
        <= _MAX_GROUP,
        f"a softcap of at most {_MAX_SOFTCAP}, and it is {softcap}": (softcap or 0) <= _MAX_SOFTCAP,
        f"q and k_cache to hold under {_MAX_HEADS} vectors each, and one holds {heads}": heads < _MAX_HEADS,
    }
    for need, met in limits.items():
        if not met:
            raise NotImplementedError(f"the Pallas kernels need {need}")
    needed = (prefill if _takes_prefill(call) else decode).shared_bytes(call, arch)
    if needed > target.shared_bytes:
        raise NotImplementedError(
            f"the Pallas kernels need {needed:,} bytes of shared memory for this pool at head_dim "
            f"{head_dim}, and the {target.name} has {target.shared_bytes:,}"
        )


def attend(call: Call, target: Target) -> tuple[Array, Array | None, Cache]:
    """The output, in q's dtype or float32; the LSE if it is wanted; and the cache after the append."""
    arch = architecture(target)
    if call.out_dtype != call.q.dtype:
        call = dataclasses.replace(call, out_dtype=jnp.dtype(jnp.float32))
    if _takes_prefill(call):
        call = dataclasses.replace(call.appended(), num_splits=1 if call.batch_invariant else call.num_splits)
        return *prefill.attend(call, arch), call.cache
    # The block that reads a token appends it, and with offsets there may be none.
    fused = arch.tuning(call.cache.head_dim).decode.fused_append and call.meta.entries.q_offset is None
    return decode.attend(call if fused else call.appended(), arch)


def _takes_prefill(call: Call) -> bool:
    """The two kernels round differently, and so does a combine."""
    return call.batch_invariant or call.meta.cu_q_lens is not None
