"""The matmuls and the attention that JAX ships. Each gives its result and its launches."""

from unittest import mock

import jax
import numpy as np

from jax_attn._src.kernels.jax_private.versions import architecture_guess
from tests import emulator


def matmul(a, b, cluster, **settings):
    return emulator.call(_matmul, a, b, cluster, **settings)


def blackwell_matmul(a, b, **settings):
    """Each block does its own tile, without cluster launch control."""
    return emulator.call(_blackwell_matmul, a, b, gpu="B200", **settings)


def attention(q, k, v, causal, **settings):
    """It applies no scale."""
    return emulator.call(_attention, q, k, v, causal, **settings)


def _matmul(a, b, cluster):
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as theirs

    config = theirs.TuningConfig(
        64, 64, 64, 2, cluster_dimension=theirs.MatmulDimension.M if cluster else None
    )
    with mock.patch.object(theirs, "get_num_sms", lambda: 4):
        return np.asarray(_jitted_matmul(theirs, a, b, config), np.float64)


def _blackwell_matmul(a, b):
    from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as theirs

    def own_tile(grid_names, **_):
        def once(body):
            body(
                theirs.plgpu.NDLoopInfo(tuple(map(jax.lax.axis_index, grid_names)), jax.numpy.int32(0), None)
            )
            theirs.plgpu.wait_smem_to_gmem(0)  # It would exit with its last store in flight.

        return once

    with (
        mock.patch.object(*architecture_guess(), lambda: (10, 0)),
        mock.patch.object(theirs.plgpu, "dynamic_scheduling_loop", own_tile),
    ):
        config = theirs.TuningConfig(128, 128, 64, 2, collective=False)
        return np.asarray(_jitted_blackwell_matmul(theirs, a, b, config), np.float64)


def _attention(q, k, v, causal):
    from jax.experimental.pallas.ops.gpu import attention_mgpu as theirs

    config = theirs.TuningConfig(64, 64, 2, causal=causal)
    with mock.patch.object(theirs, "cuda_versions", mock.Mock(cuda_runtime_get_version=lambda: 13000)):
        return np.asarray(_jitted_attention(theirs, q, k, v, config), np.float64)


# So that a second seed costs no second lowering.
_jitted_matmul = jax.jit(
    lambda theirs, a, b, config: theirs.matmul(a, b, None, config), static_argnums=(0, 3)
)
_jitted_blackwell_matmul = jax.jit(lambda theirs, *args: theirs.matmul_kernel(*args), static_argnums=(0, 3))
_jitted_attention = jax.jit(lambda theirs, *args: theirs.attention(*args), static_argnums=(0, 4))
