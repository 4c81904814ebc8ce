"""Runs the code of docs/porting.md, taken from the page itself."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.jax_attn.compat import stacks
from tests.jax_attn.compat.sequences import Sequences, assert_same, memory, offsets

PAGE = pathlib.Path(__file__).parents[3] / "docs/porting.md"


@pytest.fixture(scope="module")
def guide():
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), names)
    return names


def axlearn(guide, kv_lens, heads, implementation):
    batch = Sequences.random((1,) * len(kv_lens), kv_lens, heads=heads)

    def call(pools, tokens, metadata):
        return guide["axlearn_attention"](*tokens, *pools, *metadata, 0.1, implementation=implementation)

    return batch, stacks.axlearn(batch, 16), call


@pytest.mark.parametrize(
    "use",
    [
        ((33, 16, 1, 0, 0), (4, 2), "xla"),
        pytest.param(((11, 0), (2, 1), "interpret"), marks=pytest.mark.full),
    ],
    ids=["xla", "interpret"],
)
def test_axlearns_call_attends_and_appends(guide, use):
    batch, step, call = axlearn(guide, *use)
    out, *pools = jax.jit(call, donate_argnums=0)(jax.device_put(step.pools), step.tokens, step.metadata)
    assert out.shape == step.tokens[0].shape
    batch.assert_passes(out.reshape(batch.q.shape), scale=0.1)
    for got, want in zip(pools, step.pools_after, strict=True):
        assert_same(got, want)


def test_axlearns_temporaries_do_not_grow_with_the_pool(guide):
    _, step, call = axlearn(guide, (33, 16, 1, 0, 0), (4, 2), "xla")

    def temporaries(pages):
        pool = jax.ShapeDtypeStruct((2, pages, 16, 64), jnp.bfloat16)
        analysis = memory(call, (pool, pool), step.tokens, step.metadata, donate_argnums=0)
        assert analysis.alias_size_in_bytes == 4 * pool.size
        return analysis.temp_size_in_bytes

    assert temporaries(16384) == temporaries(64)


def test_the_flash_attn_example(guide):
    batch = Sequences.random((1, 1), (8, 3))
    caches, after = (
        [pool[batch.table(8)[:, 0]] for pool in batch.pools(8, before_append=b)] for b in (True, False)
    )
    q, k, v = (x[:, None] for x in (batch.q, *batch.newest()))
    no_turn = np.ones((8, 16), np.float32), np.zeros((8, 16), np.float32)
    out, *caches, lengths = guide["decode_step"](
        q, *jax.device_put(caches), k, v, *no_turn, batch.kv_lens - 1
    )
    batch.assert_passes(out[:, 0])
    for got, want in zip((*caches, lengths), (*after, batch.kv_lens), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("qo_indptr", [None, np.arange(3)], ids=["decode", "prefill"])
def test_the_flashinfer_example(guide, qo_indptr):
    batch = Sequences.random((1, 1), (11, 3))
    pages = batch.pages(8)
    lists = (
        offsets(map(len, pages)),
        np.pad(np.concatenate(pages), (0, 5), constant_values=-1),
        np.array([3, 3]),
    )
    batch.assert_passes(guide["flashinfer_step"](batch.q, *batch.pools(8), qo_indptr, *lists)[0])
