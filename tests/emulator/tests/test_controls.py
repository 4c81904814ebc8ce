"""JAX's own Hopper kernels are proven on hardware, so the emulator must find them right and fault-free."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import emulator
from tests.gate.environments import needs_linux

pytestmark = needs_linux
SEEDS = range(4)


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def matmul(a, b, cluster):
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as theirs

    config = theirs.TuningConfig(
        64, 64, 64, 2, cluster_dimension=theirs.MatmulDimension.M if cluster else None
    )
    with mock.patch.object(theirs, "get_num_sms", lambda: 4):
        product = jax.jit(lambda a, b: theirs.matmul(a, b, None, config))
        return [np.asarray(product(a, b), np.float64) for _ in SEEDS]  # Each launch takes the next seed.


@pytest.mark.parametrize("cluster", [True, pytest.param(False, marks=pytest.mark.full)])
def test_matmul(cluster):
    a, b = (normal(seed, (256, 256), jnp.bfloat16) for seed in range(2))
    results, launches = emulator.call(matmul, a, b, cluster)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(results, [exact] * len(SEEDS), rtol=2**-8, atol=1e-4)
    assert [launch.cluster for launch in launches] == [(1 + cluster, 1, 1)] * len(SEEDS)
    assert sum(launches[0].bytes_written) == 2 * exact.size


def attention(q, k, v, causal):
    from jax.experimental.pallas.ops.gpu import attention_mgpu as theirs

    config = theirs.TuningConfig(64, 64, 2, causal=causal)
    with mock.patch.object(theirs, "cuda_versions", mock.Mock(cuda_runtime_get_version=lambda: 13000)):
        attend = jax.jit(lambda *arrays: theirs.attention(*arrays, config))
        return [np.asarray(attend(q, k, v), np.float64) for _ in SEEDS]


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.full)])
def test_attention(causal):
    q, k, v = (normal(seed, (1, 256, heads, 128), np.float16) for seed, heads in enumerate((2, 1, 1)))
    q /= 8  # The kernel has no scale.
    results, launches = emulator.call(attention, q, k, v, causal)
    scores = np.einsum("qhd,kd->hqk", q[0].astype(np.float64), k[0, :, 0])
    weights = np.exp(scores) * (np.tri(256) if causal else 1)
    weights /= weights.sum(-1, keepdims=True)
    exact, size = (np.einsum("hqk,kd->qhd", weights, values) for values in (v[0, :, 0], abs(v[0, :, 0])))
    assert (abs(np.array(results) - exact) <= 2**-10 * size).all()  # The weights and the output are rounded.
    assert len(launches) == len(SEEDS)
