import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn import Quantized
from jax_attn.cache import PageAllocator, PagedKVCache, StepBuilder

SIZES = {"num_layers": 2, "kv_heads": 2, "head_dim": 8, "page_size": 4}
BUILDER = StepBuilder(max_pages=3, batch_sizes=(1,), token_counts=(8,))
LATENT = {"kv_heads": 1, "latent": True, "v_head_dim": 4, "scale_groups": 2}


@jax.jit(donate_argnums=0)
def mean_of_the_ids(cache, step, options):
    """With q = 0, attention is the mean of the values. Each is its token's id, far past any 8-bit range."""
    v = jnp.broadcast_to(step.tokens[:, None, None], (8, *cache.k.shape[-2:])).astype(jnp.float32)
    out, cache = cache.attend(jnp.zeros((8, 2, 8)), v, None if cache.v is None else v, step, 1, **options)
    return out[step.last_rows[0]], cache


@pytest.mark.parametrize(
    ("pool", "options", "devices"),
    [
        ({"dtype": jnp.float8_e4m3fn}, {}, 1),
        *(
            pytest.param(*values, marks=pytest.mark.full)
            for values in [
                ({"dtype": jnp.int8}, {}, 2),
                ({"dtype": jnp.float8_e5m2} | LATENT, {}, 2),
                ({"dtype": jnp.float8_e4m3fn}, {"k_scale": 3.0, "v_scale": 0.01}, 1),
            ]
        ),
    ],
)
def test_nothing_clips_and_copies_take_the_scales_along(pool, options, devices):
    mesh = {"mesh": jax.make_mesh((2,), ("x",)), "axis": "x"} if devices > 1 else {}
    cache, allocator = PagedKVCache.create(**SIZES | pool, num_pages=6, **mesh), PageAllocator(6, 4)

    def run(seq, tokens, parents):
        nonlocal cache
        allocator.grow(seq, len(tokens))
        cache = cache.copy(allocator.pending_copies)
        step = BUILDER.build_tree(allocator, {seq: tokens}, {seq: parents})
        mean, cache = mean_of_the_ids(cache, step, options)
        return np.asarray(mean)

    allocator.add("a")
    np.testing.assert_allclose(run("a", [100_000, 200_000], [-1, 0]), 150_000, rtol=1e-5)
    allocator.fork("a", "b")  # Its page is copied.
    np.testing.assert_allclose(run("b", [7, 600_000], [-1, -1]), 300_000, rtol=1e-5)
    allocator.accept("b", 2, [1])  # A slot is copied.
    np.testing.assert_allclose(run("b", [700_000], [-1]), 400_000, rtol=1e-5)
    held = cache.k.scales.addressable_shards[0].data
    assert held.shape[-2:] == (1 if devices > 1 else 2, pool.get("scale_groups", 1))


@pytest.mark.parametrize(
    ("pool", "page_bytes"),
    [
        ({"dtype": jnp.int8}, 384),
        ({"dtype": jnp.int8} | LATENT, 128),
        ({"dtype": jnp.float8_e4m3fn, "fixed_scales": True}, 256),
    ],
)
def test_the_scales_count_towards_the_memory(pool, page_bytes):
    cache = jax.eval_shape(lambda: PagedKVCache.create(**SIZES | pool, memory_bytes=6 * page_bytes - 1))
    assert cache.num_pages == 5 and isinstance(cache.k, Quantized) != ("fixed_scales" in pool)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) == 5 * page_bytes
