import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn import Pallas
from jax_attn.compat import flash_mla_with_kvcache, get_mla_metadata
from tests.gate import devices, program
from tests.gate.environments import JAX_VERSIONS, needs_linux
from tests.jax_attn.compat.sequences import Sequences, jitted, normal

SLOTS, BYTES = np.zeros((3, 1, 8), int), np.zeros((9, 64, 1, 656), np.uint8)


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


def pool_of(seed, pages, size, dtype):
    """The pool as FlashMLA stores it, and the [slots, 576] that it stands for. Odd slots hold NaN."""
    rng = np.random.default_rng(seed)
    values = (20 * normal(seed, pages * size, 4, 128)).astype(jnp.float8_e4m3fn)
    scales, rotary = np.float32(rng.uniform(0.02, 0.1, (pages * size, 4))), normal(9, pages * size, 64)
    real = np.concatenate([(np.float64(values) * scales[..., None]).reshape(-1, 512), np.float64(rotary)], 1)
    if dtype == jnp.bfloat16:
        real = np.float64(stored := real.astype(dtype))
    else:
        stored = np.concatenate([x.reshape(len(x), -1).view(dtype) for x in (values, scales, rotary)], 1)
    stored.view(np.uint8)[1::2] = 255
    return stored.reshape(pages, size, 1, -1), real


def slots_of(seed, q_len, pool):
    """In no order, with repeats, with -1 and with a slot past the pool. Odd ones lie past the lengths."""
    slots = 2 * np.random.default_rng(seed).integers(0, len(pool) // 2, (3, q_len, 12))
    slots[..., 1], slots[..., 2], slots[..., 3] = -1, slots[..., 0], len(pool)
    counts = np.array([12, 7, 0])
    return np.where(np.arange(12) < counts[:, None, None], slots, 1), counts


@pytest.mark.parametrize(
    ("dtype", "q_len", "extra"),
    [
        (np.uint8, 1, False),
        (jnp.float8_e4m3fn, 2, True),
        pytest.param(np.int8, 3, False, marks=pytest.mark.full),
        pytest.param(jnp.bfloat16, 1, True, marks=pytest.mark.full),
    ],
)
def test_sparse_attention_on_physical_slots(dtype, q_len, extra):
    q, (pool, real) = normal(0, 3, q_len, 4, 576), pool_of(1, 5, 8, dtype)
    scopes, sinks = [(real, *slots_of(2, q_len, real))], np.full(4, -np.inf)
    given = {"indices": scopes[0][1], "topk_length": scopes[0][2]}
    if extra:
        (second, real), sinks = pool_of(3, 7, 2, dtype), np.float32([3, -np.inf, np.inf, 0.5])
        scopes.append((real, *slots_of(4, q_len, real)))
        given |= {"extra_k_cache": second, "extra_indices_in_kvcache": scopes[1][1], "attn_sink": sinks}
        given["extra_topk_length"] = scopes[1][2]
    attend = jitted(flash_mla_with_kvcache, head_dim_v=512, is_fp8_kvcache=dtype != jnp.bfloat16)
    out, lse = attend(q, pool, None, None, **given)
    assert (out.shape, out.dtype, lse.shape) == ((3, q_len, 4, 512), q.dtype, (3, 4, q_len))
    assert not np.any(out[2]) and np.all(lse[2] == -np.inf)
    out, lse = np.float64(out), np.asarray(lse)
    for seq, row in np.ndindex(2, q_len):
        keys = np.array(
            [own[at] for own, slots, n in scopes for at in slots[seq, row, : n[seq]] if 0 <= at < len(own)]
        )
        weights = np.exp(np.float64(q[seq, row]) @ keys.T / 24)
        want = weights @ keys[:, :512] / (weights.sum(1) + np.exp(sinks))[:, None]
        np.testing.assert_allclose(out[seq, row], want, atol=2**-7 * abs(want).max())
        np.testing.assert_allclose(lse[seq, :, row], np.log(weights.sum(1)), atol=2**-7)


def sparse_decode(pages, dtype, implementation, sharding=None):
    """DeepSeek-V3.2's shapes."""
    array = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    q, pool = array((2, 1, 128, 576), "bfloat16"), array((pages, 64, 1, 656), dtype)
    options = {"head_dim_v": 512, "is_fp8_kvcache": True, "implementation": implementation}
    attend = jax.jit(functools.partial(flash_mla_with_kvcache, **options))
    return attend.lower(q, pool, None, None, indices=array((2, 1, 2048), "int32"))


@pytest.mark.full
def test_xla_reads_a_packed_pool_in_place():
    """Only the table grows with the pool, whose pages have 41,984 bytes."""
    small, large = (sparse_decode(n, "uint8", "xla").compile().memory_analysis() for n in (2**8, 2**12))
    assert large.temp_size_in_bytes <= small.temp_size_in_bytes + 32 * 2**12


@dataclasses.dataclass(frozen=True)
class SparseDecode:
    pages: int
    dtype: str
    card = "H100"

    def lower(self):
        whole = jax.NamedSharding(jax.sharding.Mesh(devices.described(self.card), "gpu"), jax.P())
        return sparse_decode(self.pages, self.dtype, Pallas(gpu=self.card), whole)


@needs_linux
@pytest.mark.full
def test_an_h100_reads_a_packed_pool_in_place():
    executable = program.executable(JAX_VERSIONS[-1], SparseDecode(2**12, "float8_e4m3fn"))
    assert "paged_mla" in executable.launches and executable.temporary_bytes < 2**12 * 64 * 656 / 10


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": SLOTS, "causal": True}, ValueError, "causal is True and indices is given"),
        ({"indices": SLOTS[:2]}, ValueError, r"indices has shape.*\[batch, q_len, topk\]"),
        ({"indices": SLOTS, "topk_length": [1]}, ValueError, "topk_length has shape"),
        ({"indices": SLOTS, "extra_k_cache": BYTES}, ValueError, "extra_indices_in_kvcache is None"),
        ({"attn_sink": np.zeros(16)}, ValueError, "attn_sink is given and indices is None"),
        ({"block_table": None}, ValueError, "block_table and cache_seqlens must both be given"),
        ({"is_fp8_kvcache": True}, TypeError, "k_cache is bfloat16; with is_fp8_kvcache"),
        ({"k_cache": BYTES}, ValueError, "pass is_fp8_kvcache=True"),
        ({"k_cache": BYTES[..., :584], "is_fp8_kvcache": True}, ValueError, "only DeepSeek-V3.2's"),
        ({"head_dim_v": 600}, ValueError, "head_dim_v is 600; k_cache has only 576"),
        ({"cache_seqlens": [70, 1]}, ValueError, "cache_seqlens has shape.*q sets batch to 3"),
        ({"cache_seqlens": [70, 65, 64]}, ValueError, r"sequence 1: block_table\[1, 1\] is -1"),
    ],
)
def test_a_refusal_names_flashmlas_argument(change, error, message):
    with pytest.raises(error, match=message):
        flash_mla_with_kvcache(**call(1)[1] | {"head_dim_v": 512} | change)
