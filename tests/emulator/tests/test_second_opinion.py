"""Mosaic GPU's interpreter has its own reading of `tcgen05`, but no inline PTX, and so cannot run our kernel.

It runs one tile of attention in Pallas's own operations instead. The emulator must agree with it, on that
program and on ours.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jax_attn
from jax_attn._src.kernels.jax_private.scoped import replaced
from jax_attn._src.kernels.jax_private.versions import architecture_guess
from tests import emulator
from tests.gate.environments import needs_linux

TILE = 128, 128
A_ROW_A_THREAD = plgpu.Layout.TCGEN05_TMEM_NATIVE


def one_tile(inputs, interpret=None):
    def kernel(q_ref, k_ref, v_ref, out_ref, q, k, v, scores, weights, out, landed, done):
        for source, target in (q_ref, q), (k_ref, k), (v_ref, v):
            plgpu.copy_gmem_to_smem(source, target, landed)
        plgpu.barrier_wait(landed)
        plgpu.tcgen05_mma(scores, q, k.transpose((1, 0)), done, accumulate=False)
        plgpu.barrier_wait(done)
        powers = jnp.exp(plgpu.async_load_tmem(scores, layout=A_ROW_A_THREAD) * TILE[1] ** -0.5)
        powers /= jax.lax.broadcast_in_dim(powers.sum(axis=1), TILE, (0,))
        plgpu.async_store_tmem(weights, powers.astype(jnp.bfloat16))
        plgpu.commit_tmem()
        plgpu.tcgen05_mma(out, weights, v, done, accumulate=False)
        plgpu.barrier_wait(done)
        out_ref[...] = plgpu.async_load_tmem(out, layout=plgpu.Layout.TCGEN05)
        plgpu.wait_load_tmem()

    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    sums = plgpu.TMEM(TILE, jnp.float32)
    scratch = [
        *[plgpu.SMEM(TILE, jnp.bfloat16, transforms=swizzled)] * 3,
        *(sums, plgpu.TMEM(TILE, jnp.bfloat16, packed=True), sums),
        *(plgpu.Barrier(num_arrivals=3), plgpu.Barrier(orders_tensor_core=True)),
    ]
    out_type, params = jax.ShapeDtypeStruct(TILE, jnp.float32), plgpu.CompilerParams(approx_math=True)
    with replaced(*architecture_guess(), lambda _: (10, 0)):
        attend = plgpu.kernel(
            kernel, out_type=out_type, scratch_types=scratch, compiler_params=params, interpret=interpret
        )
        return np.asarray(jax.jit(attend)(*inputs))


def ours(inputs):
    options = {"causal": False, "out_dtype": jnp.float32, "implementation": jax_attn.Pallas(gpu="B200")}
    attend = jax.jit(lambda *arrays: jax_attn.varlen_attention(*arrays, **options))
    return np.asarray(attend(*(x[:, None] for x in inputs), np.int32([0, TILE[0]])))[:, 0]


@needs_linux
@pytest.mark.full
def test_the_interpreter_agrees_on_a_tile_of_attention():
    inputs = list(np.random.default_rng(0).standard_normal((3, *TILE)).astype(jnp.bfloat16))
    interpreted = one_tile(inputs, plgpu.InterpretGPUParams(detect_races=True))
    assert interpreted.std() > 0.1
    # A weight may round the other way in the same program. Ours rounds them before it divides.
    for program, tolerance in (one_tile, 5e-4), (ours, 5e-3):
        # Pallas's `commit_tmem` has no fence round its barrier.
        emulated, (launch,) = emulator.call(program, inputs, gpu="B200", strict=program is ours)
        assert any(opcode.startswith("tcgen05.mma") for opcode in launch.by_opcode)
        np.testing.assert_allclose(emulated, interpreted, rtol=0, atol=tolerance)
