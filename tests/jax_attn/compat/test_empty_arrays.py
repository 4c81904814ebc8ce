"""Empty arrays give empty results, and scalars may come in arrays of one element."""

import numpy as np
import pytest

from jax_attn import compat
from tests.jax_attn.calls import assert_same_bits, on_both


def ones(*shape):
    return np.ones(shape, np.float16)


@on_both
@pytest.mark.parametrize(
    ("batch", "q_len", "cache", "more"),
    [
        (0, 3, (0, 16), {}),
        (0, 1, (0, 16), {"k": ones(0, 3, 2, 64), "v": ones(0, 3, 2, 64), "cache_seqlens": []}),
        (0, 3, (0, 16), {"block_table": np.zeros((0, 0), int), "cache_seqlens": 0}),
        (0, 3, (0, 16), {"cache_leftpad": [], "cache_batch_idx": []}),
        (2, 0, (2, 16), {"k": ones(2, 0, 2, 64), "v": ones(2, 0, 2, 64), "cache_seqlens": 4}),
        (2, 1, (2, 0), {}),
    ],
)
def test_with_kvcache(batch, q_len, cache, more, implementation):
    q, pool = ones(batch, q_len, 4, 64), ones(*cache, 2, 64)
    out, lse, *caches = compat.flash_attn_with_kvcache(
        q, pool, pool, **more, return_softmax_lse=True, implementation=implementation
    )
    assert_same_bits(out, 0 * q)
    assert lse.shape == (batch, 4, q_len) and len(caches) == 2 * ("k" in more)
    for written in caches:
        assert_same_bits(written, pool)


def test_packed_and_flashinfer():
    q, k, pool = ones(0, 4, 64), ones(0, 2, 64), ones(0, 16, 2, 64)
    assert compat.flash_attn_varlen_func(q, k, k, [0], [0], 0, 0).shape == q.shape
    assert compat.flash_attn_func(q[None], k[None], k[None]).shape == (1, *q.shape)
    assert compat.flash_attn_func(q[:, None], k[:, None], k[:, None]).shape == (0, 1, 4, 64)
    assert compat.flashinfer_paged_decode(q, pool, pool, [0], [], [])[0].shape == q.shape
    assert compat.flashinfer_paged_prefill(q, pool, pool, [0], [0], [], [])[0].shape == q.shape


def test_scalars_in_arrays():
    q, k = np.random.default_rng(0).normal(size=(2, 1, 4, 2, 8)).astype(np.float16)
    plain = {"softmax_scale": 0.5, "causal": True, "softcap": 2.0, "num_splits": 1}
    boxed = {name: np.array([value]) for name, value in plain.items()} | {"window_size": (None, None)}
    assert_same_bits(*(compat.flash_attn_with_kvcache(q, k, k, **options) for options in (boxed, plain)))
