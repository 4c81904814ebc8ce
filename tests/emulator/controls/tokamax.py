"""tokamax's attention and its backward: `wgmma` and the TMA on an H100, `mma` and cp.async on an A100.

It has no pages, so the case must be one sequence in one page, with a query for each key.
"""

import types
from unittest import mock

import jax
import numpy as np

from jax_attn._src.kernels.jax_private.versions import architecture_guess
from jax_attn._tools import CARDS
from parity._src import bridge, gradient_rule, rule
from tests import emulator
from tests.emulator.controls import packages
from tests.emulator.controls.outcome import Outcome
from torch_ref.backward import Cotangents, Gradients

_BACKWARD = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)  # its own choice


def attend(case, gpu="H100", *, config=None, **settings):
    """`config` has fields of the kernel's `Config`. The other keywords are those of `session.Settings`."""
    inputs = case.inputs()
    out, launches = _run(_attention, "kernel", case, inputs, (), gpu, config or {}, settings)
    return Outcome(case, inputs, out, launches)


def differentiate(case, gpu="H100", **settings):
    """Its backward kernels, from the reference's output and LSE. Gives their verdicts and the launches."""
    inputs = case.inputs()
    call, cotangents = rule.call_of(case, inputs), Cotangents(case.cotangents(inputs).d_out)
    exact = rule.expect_call(call, plain=False)
    more = exact.out.to(inputs.q.dtype), exact.lse.float(), cotangents.d_out
    (dq, dk, dv), launches = _run(_gradients, "vjp_kernel", case, inputs, more, gpu, _BACKWARD, settings)
    return gradient_rule.expect(call, cotangents).judge(Gradients(dq, dk[None], dv[None])), launches


def _run(function, module, case, inputs, more, gpu, config, settings):
    if not case.q_lens == case.kv_lens == (case.page_size,):
        raise ValueError("tokamax needs q_lens == kv_lens == (page_size,)")
    arrays = [np.asarray(bridge.to_jax(x)) for x in (inputs.q, inputs.k_cache[0], inputs.v_cache[0], *more)]
    found, launches = emulator.call(
        _in_worker, function, module, arrays, case, gpu, config, gpu=gpu, **settings
    )
    return jax.tree.map(lambda x: bridge.to_torch(jax.numpy.array(x)), found), launches


def _in_worker(function, module, arrays, case, gpu, config):
    card = CARDS[gpu]
    # For quantised arrays and for profiles, neither of which is used.
    unused = {"qwix": types.SimpleNamespace(QArray=type("QArray", (), {})), "xprof.cli.tools": mock.Mock()}
    theirs = packages.load(
        f"tokamax._src.ops.attention.pallas_mosaic_gpu_{module}_sm{card.capability[0]}0", unused
    )
    device = mock.Mock(get_default_device=lambda: types.SimpleNamespace(core_count=card.num_sms))
    with (
        mock.patch.object(theirs.mgpu_lib, "backend", device),
        mock.patch.object(*architecture_guess(), lambda: card.capability),
    ):
        jitted = jax.jit(function, static_argnums=(0, 1, 2, 3))
        return jax.device_get(jitted(theirs, case, gpu, theirs.Config(**config), *arrays))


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


def _gradients(theirs, case, gpu, config, q, k, v, out, lse, d_out):
    del gpu
    return theirs.flash_attention_vjp_kernel(
        *(q, k, v, (lse.T, jax.numpy.ones_like(lse.T)), out, d_out, None, None, None, None),
        is_causal=case.causal,
        logits_soft_cap=case.softcap,
        logits_scale=case.scale or case.head_dim**-0.5,
        ds_dtype=None,
        config=config,
    )[:3]
