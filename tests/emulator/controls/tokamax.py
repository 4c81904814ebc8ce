"""tokamax's attention in Mosaic GPU: `wgmma` and the TMA on an H100, `mma` and cp.async on an A100.

It has no pages, so the case must be one sequence in one page, with a query for each key.
"""

import functools
import types
from unittest import mock

import jax
import numpy as np

from jax_attn._src.kernels.jax_private.versions import architecture_guess
from jax_attn._tools import CARDS
from parity._src import bridge
from tests import emulator
from tests.emulator.controls import packages
from tests.emulator.controls.outcome import Outcome


def attend(case, gpu="H100", *, config=None, **settings):
    """`config` has fields of the kernel's `Config`. The other keywords are those of `session.Settings`."""
    if not case.q_lens == case.kv_lens == (case.page_size,):
        raise ValueError("tokamax needs q_lens == kv_lens == (page_size,)")
    inputs = case.inputs()
    arrays = [np.asarray(bridge.to_jax(each)) for each in (inputs.q, inputs.k_cache[0], inputs.v_cache[0])]
    out, launches = emulator.call(_attend, arrays, case, gpu, config or {}, gpu=gpu, **settings)
    return Outcome(case, inputs, bridge.to_torch(jax.numpy.array(out)), launches)


def _attend(arrays, case, gpu, config):
    card = CARDS[gpu]
    # For quantised arrays and for profiles, neither of which is used.
    unused = {"qwix": types.SimpleNamespace(QArray=type("QArray", (), {})), "xprof.cli.tools": mock.Mock()}
    theirs = packages.load(
        f"tokamax._src.ops.attention.pallas_mosaic_gpu_kernel_sm{card.capability[0]}0", unused
    )
    device = mock.Mock(get_default_device=lambda: types.SimpleNamespace(core_count=card.num_sms))
    with (
        mock.patch.object(theirs.mgpu_lib, "backend", device),
        mock.patch.object(*architecture_guess(), lambda: card.capability),
    ):
        return np.asarray(_attention(theirs, case, gpu, theirs.Config(**config), *arrays))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attention(theirs, case, gpu, config, q, k, v):
    del gpu  # Each card needs a lowering of its own.
    return theirs.flash_attention_kernel(
        *(q, k, v, None, None, None, None),
        is_causal=case.causal,
        logits_soft_cap=case.softcap,
        logits_scale=case.scale or case.head_dim**-0.5,
        out_dtype=q.dtype,
        normalize_output=True,
        return_residuals=False,
        use_stable_softmax=True,
        rescale_threshold=1.0,
        config=config,
    )[0]
