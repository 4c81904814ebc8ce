"""One query attends to two halves of a sequence, as two devices would, and the results are merged."""

import jax
import jax.numpy as jnp

import jax_attn

q = jax.random.normal(jax.random.key(0), (1, 8, 64))
k_cache, v_cache = jax.random.normal(jax.random.key(1), (2, 4, 16, 2, 64))  # four pages of 16 tokens

parts = [
    jax_attn.paged_attention(q, k_cache, v_cache, [pages], [32], return_lse=True)
    for pages in ([0, 1], [2, 3])
]
out, _ = jax_attn.merge_states(*zip(*parts, strict=True))

whole = jax_attn.paged_attention(q, k_cache, v_cache, [[0, 1, 2, 3]], [64])
error = jnp.abs(out - whole).max()
assert error < 1e-5
print(f"The parts and the whole differ by {error:.1e}")
