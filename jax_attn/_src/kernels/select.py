"""Which kernel serves a call: the first of `KERNELS` that does not refuse it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._src.call import Call
from jax_attn._src.core.kv_format import FP8
from jax_attn._src.core.pool import Cache
from jax_attn._src.kernels import (
    append,
    cascade,
    decode_sm80,
    mla_sm90,
    mla_sm100,
    prefill_sm80,
    prefill_sm90,
    prefill_sm100,
)
from jax_attn._src.kernels.cards import Target
from jax_attn._src.kernels.jax_private import versions

_MAX_HEAD_DIM, _MAX_V_HEAD_DIM = 576, 512
_MAX_GROUP = 128
_MAX_SOFTCAP = 1000  # The kernels' tanh has an absolute error, which the cap multiplies.
# A TMA coordinate is an int32, here in units of at least a head. A bad descriptor aborts the process.
_MAX_HEADS = 2**31

# The output, perhaps in float32; the LSE if it is wanted; and the cache after the append.
type Results = tuple[Array, Array | None, Cache]


class Kernel(Protocol):
    """What a kernel's module offers."""

    __name__: str

    @property
    def Config(self) -> Any:
        """`Config.of(call, card)` makes the static choices. Its `shared_bytes` must fit the card."""

    def refusal(self, call: Call, card: Target) -> str | None:
        """What the kernel needs and this call or card lacks, to follow "the Pallas kernels need"."""

    def fuses_append(self, call: Call, card: Target) -> bool:
        """Whether `run` appends `call.new` itself."""

    def tuning_space(self, card: Target, head_dim: int) -> list[Mapping[str, int]]:
        """Changes to the kernel's tuning that are worth timing, the most telling first."""

    def run(self, call: Call, config: Any) -> Results: ...


KERNELS: tuple[Kernel, ...] = (mla_sm90, mla_sm100, decode_sm80, prefill_sm90, prefill_sm100, prefill_sm80)
_WITH_TOPK: tuple[Kernel, ...] = (mla_sm90, decode_sm80)  # So that the reason given is theirs.


def kernel_for(call: Call, card: Target) -> Kernel:
    """Raises NotImplementedError with the reason if no kernel can serve this call."""
    if call.q.dtype in FP8:
        call = dataclasses.replace(call, q=jax.ShapeDtypeStruct(call.q.shape, jnp.bfloat16))
    need = _beyond_all(call, card)
    if need is None:
        kernels = KERNELS if call.meta.topk is None else _WITH_TOPK
        for kernel in (prefill_sm90,) if card.interpret else kernels:  # The others are inline PTX throughout.
            if (need := kernel.refusal(call, card) or _lacks_room(kernel, call, card)) is None:
                return kernel
    raise NotImplementedError(f"the Pallas kernels need {need}")


def name_of(kernel: Kernel) -> str:
    return kernel.__name__.rpartition(".")[2]


def attend(call: Call, target: Target) -> Results:
    kernel = kernel_for(call, target)
    if call.q.dtype in FP8 and not (kernel is prefill_sm90 and prefill_sm90.multiplies_fp8(call, target)):
        call = dataclasses.replace(call, q=call.q.astype(jnp.bfloat16))  # It holds every FP8 value.
    if kernel is decode_sm80 and cascade.applies(call):  # Prefill's tiles are full already.
        alone = dataclasses.replace(call, share_prefixes=False)
        return cascade.attend(alone, lambda part: attend(part, target))
    if call.new is not None and not kernel.fuses_append(call, target):
        call = append.appended(call, target)
    return kernel.run(call, kernel.Config.of(call, target))


def _beyond_all(call: Call, card: Target) -> str | None:
    q, head_dim, v_head_dim, softcap = call.q, call.cache.head_dim, call.cache.v_head_dim, call.softcap
    heads = max(q.size, call.cache.arrays[0].size) // head_dim
    limits = {
        "a call without topk_indices to be interpreted": not card.interpret or call.meta.topk is None,
        f"compute capability 8.0 to 12.x, and the {card.name} has {card.compute_capability}": card.is_known,
        f"JAX 0.12.1 or later to be interpreted, and this is {jax.__version__}": (
            not card.interpret or versions.HAS_INTERPRETER
        ),
        f"bfloat16 or float16, and q has dtype {q.dtype}": q.dtype in (jnp.bfloat16, jnp.float16),
        f"a head_dim that is a multiple of 8 up to {_MAX_HEAD_DIM}, and q has {head_dim}": (
            head_dim % 8 == 0 and head_dim <= _MAX_HEAD_DIM
        ),
        f"V's head_dim to be a multiple of 8 up to {_MAX_V_HEAD_DIM}, and it is {v_head_dim}": (
            v_head_dim % 8 == 0 and v_head_dim <= _MAX_V_HEAD_DIM
        ),
        f"a GQA group of at most {_MAX_GROUP} query heads a KV head, and q has {call.group}": (
            call.group <= _MAX_GROUP
        ),
        f"a softcap of at most {_MAX_SOFTCAP}, and it is {softcap}": (softcap or 0) <= _MAX_SOFTCAP,
        f"q and k_cache to hold under {_MAX_HEADS} vectors each, and one holds {heads}": heads < _MAX_HEADS,
    }
    return next((need for need, met in limits.items() if not met), None)


def _lacks_room(kernel: Kernel, call: Call, card: Target) -> str | None:
    config = kernel.Config.of(call, card)
    if config.shared_bytes <= config.card.shared_bytes:
        return None
    return (
        f"{config.shared_bytes:,} bytes of shared memory for this pool at head_dim "
        f"{call.cache.head_dim}, and the {card.name} has {config.card.shared_bytes:,}"
    )
