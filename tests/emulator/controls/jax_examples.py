"""The Hopper matmul and attention that JAX ships. Each gives its result and its launches."""

from unittest import mock

import jax
import numpy as np

from tests import emulator


def matmul(a, b, cluster, **settings):
    return emulator.call(_matmul, a, b, cluster, **settings)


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


def _attention(q, k, v, causal):
    from jax.experimental.pallas.ops.gpu import attention_mgpu as theirs

    config = theirs.TuningConfig(64, 64, 2, causal=causal)
    with mock.patch.object(theirs, "cuda_versions", mock.Mock(cuda_runtime_get_version=lambda: 13000)):
        return np.asarray(_jitted_attention(theirs, q, k, v, config), np.float64)


# So that a second seed costs no second lowering.
_jitted_matmul = jax.jit(
    lambda theirs, a, b, config: theirs.matmul(a, b, None, config), static_argnums=(0, 3)
)
_jitted_attention = jax.jit(lambda theirs, *args: theirs.attention(*args), static_argnums=(0, 4))
