"""FlashAttention-4's paged forward. Pages of 128 tokens load by TMA, and others by cp.async."""

import atexit
import functools
import importlib.metadata
import os
import pathlib
import site

import torch

from jax_attn._tools import CARDS
from tests.emulator.controls import cute, direct
from tests.emulator.controls.outcome import Outcome
from tests.gate import cache, environments, worker

_PACKAGES = ("flash-attn-4", "nvidia-cutlass-dsl")


def attend(case, gpu="H100", *, return_lse=False, blocks=1, **settings):
    """`blocks` chooses between its kernels for a latent pool: so many share the products."""
    inputs = case.inputs()
    q = inputs.q if case.q_lens else inputs.q[:, None]
    tensors = {
        **{"q": q, "k": inputs.k_cache, "v": inputs.v_cache, "page_table": inputs.page_table},
        **{"seqused_k": inputs.kv_lens, "cu_seqlens_q": inputs.cu_q_lens},
        "learnable_sink": inputs.arrays.get("sinks"),
    }
    if case.latent:  # It takes the channels that are only K's apart from V's.
        width, pool = case.v_head_dim, inputs.k_cache
        tensors |= {"q": q[..., width:], "qv": q[..., :width], "k": pool[..., width:], "v": pool[..., :width]}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    options = {
        **{"max_seqlen_q": max(case.query_counts), "max_seqlen_k": max(case.kv_lens)},
        **{"softmax_scale": case.scale, "causal": case.causal, "softcap": case.softcap or 0.0},
        "window_size": tuple(None if side < 0 else side for side in case.window_size),
        "return_lse": return_lse,
    }
    types = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    plan = _plan((CARDS[gpu].capability[0], CARDS[gpu].num_sms), types, options, blocks)
    buffers = [
        direct.operand(name, each.contiguous().view(torch.uint8).numpy()) for name, each in tensors.items()
    ]
    buffers += [direct.result(f"result {number}", *size) for number, size in enumerate(plan.results)]
    settings = {"strict": False} | settings
    launches = [direct.run("flash_attn_4", *each, buffers, gpu, **settings) for each in plan.launches]
    out, *lse = (torch.from_numpy(buffers[number].data) for number in plan.returned)
    out = out.view(q.dtype).reshape(len(q), case.q_heads, -1)
    if not return_lse:
        return Outcome(case, inputs, out, launches)
    lse = lse[0].view(torch.float32)
    lse = lse.reshape(case.q_heads, -1).T if case.q_lens else lse.reshape(-1, case.q_heads)
    return Outcome(case, inputs, out, launches, lse)


def _plan(card, *call):
    sources = pathlib.Path(__file__), *cute.SOURCES
    key = cache.key(*sources, *map(importlib.metadata.version, _PACKAGES), card, call)
    return cache.remembered("controls", key, lambda: _compiler(*card).call(_record, *call))


@functools.cache
def _compiler(major, sms):
    """A process for each card, because the packages read these variables once."""
    own = worker.Worker(
        environments.JAX_VERSIONS[-1],
        FLASH_ATTENTION_ARCH=f"sm_{major}0",
        CUTE_DSL_ARCH=f"sm_{major}0a",
        FLASH_ATTENTION_NUM_SMS=str(sms),
    )
    atexit.register(own.close)
    return own


def _record(types, options, blocks):
    os.environ["FLASH_ATTENTION_MLA_1CTA"] = str(int(blocks == 1))
    site.addsitedir(importlib.metadata.distribution("nvidia-cutlass-dsl").locate_file(""))  # It has a .pth.
    with cute.recording(types) as recorder:
        from flash_attn.cute import interface

        interface.is_fake_mode = lambda: False  # It would compile and not launch.
        out, lse = interface.flash_attn_varlen_func(**recorder.operands, **options)
        return recorder.plan([out, lse] if options["return_lse"] else [out])
