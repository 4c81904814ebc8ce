"""A sliding window over an FP8 cache, which takes half the memory of bfloat16."""

import jax
import jax.numpy as jnp

import jax_attn

q, k, v = (
    jax.random.normal(jax.random.key(seed), (100, heads, 64), jnp.bfloat16)
    for seed, heads in enumerate((8, 2, 2))
)
k_cache, v_cache = jnp.zeros((2, 2, 64, 2, 64), jnp.float8_e4m3fn)

# A stored value is the real one divided by its head's scale. A model takes its scales from calibration.
largest = float(jnp.finfo(k_cache.dtype).max)
k_scale, v_scale = (abs(x).max(axis=(0, 2)).astype(jnp.float32) / largest for x in (k, v))

out, k_cache, v_cache = jax_attn.append_and_attend(
    q,
    k_cache,
    v_cache,
    k,
    v,
    page_table=[[1, 0]],
    kv_lens=[100],
    cu_q_lens=[0, 100],
    window_size=(31, 0),  # A token sees itself and the 31 before it.
    k_scale=k_scale,
    v_scale=v_scale,
)

dense = jax.nn.dot_product_attention(q, k, v, local_window_size=(31, 0)).astype(jnp.float32)
error = jnp.linalg.norm(out - dense) / jnp.linalg.norm(dense)
assert error < 2**-4  # FP8 keeps three bits of the mantissa.
print(f"FP8 moved the output by {error:.1%}")
