import numpy as np
import pytest

from jax_attn.compat import flash_mla_with_kvcache, get_mla_metadata
from tests.jax_attn.compat.sequences import Sequences, jitted


def call(q_len):
    batch = Sequences.random((q_len,) * 3, (70, 1, 64), heads=(16, 1), head_dim=576)
    pool, _ = batch.pools(64)
    given = {"q": batch.q.reshape(3, q_len, 16, 576), "k_cache": pool, "block_table": batch.table(64)}
    return batch, given | {"cache_seqlens": batch.kv_lens}


@pytest.mark.parametrize(
    ("q_len", "causal"), [(1, False), (2, True), pytest.param(2, False, marks=pytest.mark.full)]
)
def test_it_attends_to_the_latent_pool(q_len, causal):
    batch, given = call(q_len)
    plan, splits = get_mla_metadata(batch.kv_lens, q_len * 16, 1)
    attend = jitted(flash_mla_with_kvcache, head_dim_v=512, causal=causal)
    out, lse = attend(**given, tile_scheduler_metadata=plan, num_splits=splits, softmax_scale=0.07)
    assert (out.shape, lse.shape) == ((3, q_len, 16, 512), (3, 16, q_len))
    out, lse = out.reshape(-1, 16, 512), lse.swapaxes(1, 2).reshape(-1, 16)
    batch.assert_passes(out, lse, scale=0.07, causal=causal, v_head_dim=512)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": np.zeros((3, 1, 8), int)}, NotImplementedError, "indices belongs to .* sparse"),
        ({"is_fp8_kvcache": True}, NotImplementedError, "is_fp8_kvcache belongs to"),
        ({"head_dim_v": 600}, ValueError, "head_dim_v is 600; k_cache has only 576"),
        ({"cache_seqlens": [70, 1]}, ValueError, "cache_seqlens has shape.*q sets batch to 3"),
        ({"cache_seqlens": [70, 65, 64]}, ValueError, r"sequence 1: block_table\[1, 1\] is -1"),
    ],
)
def test_a_refusal_names_flashmlas_argument(change, error, message):
    with pytest.raises(error, match=message):
        flash_mla_with_kvcache(**call(1)[1] | {"head_dim_v": 512} | change)
