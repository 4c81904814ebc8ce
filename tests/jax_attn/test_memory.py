"""What XLA allocates follows a tile and the new tokens, never the pool or the table."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_attn
from jax_attn._src.core.pool import LAYOUTS

dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])


def shapes(dtype, pages, max_pages, rows=None):
    """q, the caches, the new tokens and the metadata of 4 sequences. No `rows` is decode."""
    array = jax.ShapeDtypeStruct
    pool, new = array((pages, 64, 4, 128), dtype), array((rows or 4, 4, 128), dtype)
    metadata = array((4, max_pages), "int32"), array((4,), "int32"), array((5,), "int32") if rows else None
    return array((rows or 4, 20, 128), dtype), (pool, pool), (new, new), metadata


def memory(function, *arguments, **options):
    return jax.jit(function, **options).lower(*arguments).compile().memory_analysis()


@dtypes
@pytest.mark.parametrize("rows", [None, 100])
def test_a_donated_append_is_in_place(dtype, rows):
    def analysis(pages):
        _, caches, new, metadata = shapes(dtype, pages, 8, rows)
        return memory(jax_attn.append_kv, *caches, *new, *metadata, donate_argnums=(0, 1))

    small, large = analysis(64), analysis(4096)
    assert large.alias_size_in_bytes == 2 * 4096 * 64 * 4 * 128 * jnp.dtype(dtype).itemsize
    assert large.temp_size_in_bytes == small.temp_size_in_bytes


def test_a_donated_append_returns_the_buffers_it_was_given():
    caches, new = [jnp.zeros((3, 16, 1, 8), jnp.bfloat16) + fill for fill in (0, 1)], jnp.full((1, 1, 8), 0.1)
    addresses = [cache.unsafe_buffer_pointer() for cache in caches]
    caches = jax.jit(jax_attn.append_kv, donate_argnums=(0, 1))(*caches, new, new, [[2]], [5])
    assert [cache.unsafe_buffer_pointer() for cache in caches] == addresses
    assert (caches[0][2, 4] == jnp.bfloat16(0.1)).all() and jnp.count_nonzero(caches[0]) == 8


@pytest.mark.full
@dtypes
@pytest.mark.parametrize("rows", [None, 1000])
def test_a_step_allocates_neither_by_the_pool_nor_by_the_table(dtype, rows):
    def step(q, caches, new, metadata):
        return jax_attn.append_and_attend(q, *caches, *new, *metadata)

    def temporaries(pages, max_pages):
        return memory(step, *shapes(dtype, pages, max_pages, rows), donate_argnums=1).temp_size_in_bytes

    wide_table_bytes = 4 * 2048 * 4
    assert temporaries(8192, 2048) <= temporaries(64, 16) + wide_table_bytes


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    "layers", [pytest.param((), marks=pytest.mark.full), (3,)], ids=["one-layer", "stacked"]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_is_sliced_transposed_or_widened(layout, layers, dtype):
    def step(q, caches, new, metadata, layer):
        return jax_attn.append_and_attend(
            q, *caches, *new, *metadata, layer=layer, layout=layout, k_scale=0.5
        )

    def temporaries(pages):
        q, _, new, metadata = shapes("bfloat16", pages, 16)
        sizes = {"pages": pages, "page_size": 64, "kv_heads": 4, "head_dim": 128}
        pool = jax.ShapeDtypeStruct((*layers, *(sizes.get(axis, 2) for axis in LAYOUTS[layout])), dtype)
        caches = pool, None if layout == "NH2D" else pool
        return memory(
            step, q, caches, new, metadata, 1 if layers else None, donate_argnums=1
        ).temp_size_in_bytes

    assert temporaries(2048) == temporaries(64)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_an_fp8_append_converts_no_pool(dtype):
    _, _, new, metadata = shapes("bfloat16", 777, 8)
    _, caches, _, _ = shapes(dtype, 777, 8)
    program = jax.jit(jax_attn.append_kv).lower(*caches, *new, *metadata).compile().as_text()
    assert set(re.findall(r"(\w+)\[777,64,4,128\]", program)) & {"u8", "f16", "bf16", "f32"} == {"u8"}
