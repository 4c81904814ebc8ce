"""Which calls the kernels serve, and which kernel serves each."""

import dataclasses
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels import cascade, tuning
from jax_attn._src.kernels.append import append
from jax_attn._src.kernels.arch.base import Generation
from jax_attn._src.kernels.arch.select import architecture
from jax_attn._src.kernels.arch.wgmma import Architecture
from jax_attn._src.kernels.common.append import NewTokens
from jax_attn._src.kernels.common.wgmma.convert import needs_conversion
from jax_attn._src.kernels.decode import config as decode_config
from jax_attn._src.kernels.decode import launch as decode
from jax_attn._src.kernels.decode.plain import launch as plain_decode
from jax_attn._src.kernels.jax_private import versions
from jax_attn._src.kernels.prefill.mma import launch as mma_prefill
from jax_attn._src.kernels.prefill.wgmma import launch as prefill
from jax_attn._src.kernels.target import Target

_MAX_HEAD_DIM, _MAX_V_HEAD_DIM = 576, 512
_MAX_GROUP = 128
_MAX_SOFTCAP = 1000  # The kernels' tanh has an absolute error, which the cap multiplies.
# A TMA coordinate is an int32, here in units of at least a head. A bad descriptor aborts the process.
_MAX_HEADS = 2**31


def check_support(call: Call, target: Target) -> None:
    """Raises NotImplementedError with the reason if the kernels cannot serve this call."""
    arch, q, head_dim, softcap = architecture(target), call.q, call.cache.head_dim, call.softcap
    v_head_dim, heads = call.cache.v_head_dim, max(q.size, call.cache.arrays[0].size) // head_dim
    kernel = _kernel(call, arch)
    limits = {
        f"JAX 0.12.1 or later to be interpreted, and this is {jax.__version__}": (
            not target.interpret or versions.HAS_INTERPRETER
        ),
        f"bfloat16 or float16, and q has dtype {q.dtype}": q.dtype in (jnp.bfloat16, jnp.float16),
        f"a head_dim that is a multiple of 8 up to {_MAX_HEAD_DIM}, and q has {head_dim}": (
            head_dim % 8 == 0 and head_dim <= _MAX_HEAD_DIM
        ),
        f"V's head_dim to be a multiple of 8 up to {_MAX_V_HEAD_DIM}, and it is {v_head_dim}": (
            v_head_dim % 8 == 0 and v_head_dim <= _MAX_V_HEAD_DIM
        ),
        f"a GPU for key_range, tree_mask, a V unlike K, or a head_dim not in {tuning.HEAD_DIMS}: "
        "the interpreter has none of these": not target.interpret or _suits_wgmma(call),
        f"a GQA group of at most {_MAX_GROUP} query heads a KV head, and q has {call.group}": call.group
        <= _MAX_GROUP,
        f"a softcap of at most {_MAX_SOFTCAP}, and it is {softcap}": (softcap or 0) <= _MAX_SOFTCAP,
        f"q and k_cache to hold under {_MAX_HEADS} vectors each, and one holds {heads}": heads < _MAX_HEADS,
    }
    for need, met in limits.items():
        if not met:
            raise NotImplementedError(f"the Pallas kernels need {need}")
    needed = kernel.shared_bytes(_as_written(call, kernel), arch)
    if needed > arch.target.shared_bytes:
        raise NotImplementedError(
            f"the Pallas kernels need {needed:,} bytes of shared memory for this pool at head_dim "
            f"{head_dim}, and the {target.name} has {arch.target.shared_bytes:,}"
        )


def attend(call: Call, target: Target) -> tuple[Array, Array | None, Cache]:
    """The output, perhaps in float32; the LSE if it is wanted; and the cache after the append."""
    arch = architecture(target)
    kernel, tuned = _kernel(call, arch), arch.tuning(call.cache.head_dim)
    if cascade.applies(call) and kernel is decode:  # Prefill's tiles are full already.
        return cascade.attend(
            dataclasses.replace(call, share_prefixes=False), lambda part: attend(part, target)
        )
    if kernel is decode:
        return decode.attend(call if _fuses_append(call, tuned.decode) else _appended(call, arch), arch)
    if kernel is mma_prefill:
        call = _appended(call, arch)
        return *mma_prefill.attend(call, arch), call.cache
    assert isinstance(arch, Architecture)
    call = _as_written(call, kernel)
    if kernel is plain_decode:
        call = call if _fuses_append(call, tuned.plain_decode) else _appended(call, arch)
        return plain_decode.attend(dataclasses.replace(call, new=call.new and call.new_as_stored()), arch)
    call = dataclasses.replace(
        _appended(call, arch), num_splits=1 if call.batch_invariant else call.num_splits
    )
    return *prefill.attend(call, arch), call.cache


def _kernel(call: Call, arch: Generation) -> ModuleType:
    if call.batch_invariant or not decode_config.fits(call):  # The kernels round differently.
        return prefill if arch.prefill == "prefill" and _suits_wgmma(call) else mma_prefill
    plain = arch.tuning(call.cache.head_dim).decode.plain and arch.has_plain_decode
    if arch.target.interpret or (plain and _suits_wgmma(call) and not call.grouped):
        return plain_decode if call.meta.cu_q_lens is None else prefill
    return decode


def _as_written(call: Call, kernel: ModuleType) -> Call:
    """The warpgroup kernels write q's dtype or float32."""
    if kernel in (prefill, plain_decode) and call.out_dtype != call.q.dtype:
        return dataclasses.replace(call, out_dtype=jnp.dtype(jnp.float32))
    return call


def _suits_wgmma(call: Call) -> bool:
    """Hopper gives any other call to the `mma` kernels."""
    cache = call.cache
    if not versions.PADS_AND_CONVERTS and (cache.head_dim % 64 or needs_conversion(cache, call.q.dtype)):
        return False
    plain_pool = cache.latent is None and cache.head_dim == cache.v_head_dim
    return plain_pool and cache.head_dim in tuning.HEAD_DIMS and not call.meta.has_row_masks


def _fuses_append(call: Call, tuned: tuning.Decode | tuning.PlainDecode) -> bool:
    """The block that reads a token appends it. Offsets or masks may leave none, `cu_q_lens` several."""
    meta = call.meta
    one_reader = meta.entries.q_offset is None and meta.cu_q_lens is None and not meta.has_row_masks
    return (
        tuned.fused_append
        and one_reader
        and NewTokens.of(call.new or (), call.params).convertible(call.cache)
    )


def _appended(call: Call, arch: Generation) -> Call:
    new = NewTokens.of(call.new or (), call.params)
    if call.new is None or arch.target.interpret or not new.convertible(call.cache):
        return call.appended()
    return dataclasses.replace(call, cache=append(call.cache, new, call.meta, arch), new=None)
