"""vLLM's Triton paged attention, with the launcher that google-tunix has for it.

A case without `q_lens` and of few sequences takes two launches, which split the keys and then combine them.
"""

import types
from unittest import mock

import jax.numpy as jnp
import torch

from jax_attn._tools import CARDS
from parity._src import bridge
from tests.emulator.controls import packages
from tests.emulator.controls.outcome import Outcome
from tests.emulator.controls.triton_kernels import Launcher


def attend(case, gpu="H100", **settings):
    theirs = packages.load(
        "tunix.models.paged_attention_vllm_gpu", {"jax_triton": types.ModuleType("jax_triton")}
    )
    inputs, launcher, batch = case.inputs(), Launcher(gpu, settings), len(case.kv_lens)
    unused = inputs.q[:, : case.kv_heads]
    new = (inputs.k_new, inputs.v_new) if case.append else (unused, unused)
    pool = torch.stack([inputs.k_cache, inputs.v_cache], dim=3)
    cu_q_lens = inputs.cu_q_lens if case.q_lens else torch.arange(batch + 1, dtype=torch.int32)
    tensors = inputs.q, *new, pool, inputs.kv_lens, inputs.page_table, cu_q_lens
    capability = float("{}.{}".format(*CARDS[gpu].capability))
    with mock.patch.multiple(theirs, jt=launcher, _compute_capability=lambda: capability):
        out, _ = theirs.paged_attention(
            *map(bridge.to_jax, tensors),
            jnp.array([0, 0, batch]),
            use_causal_mask=case.causal,
            update_kv_cache=case.append,
            sm_scale=case.scale or case.head_dim**-0.5,
            sliding_window=case.window_size[0] + 1,
            soft_cap=case.softcap,
            decode_only=not case.q_lens,
        )
    return Outcome(case, inputs, bridge.to_torch(out), launcher.launches)
