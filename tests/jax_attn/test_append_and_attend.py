import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.jax_attn.calls import (
    DECODE,
    METADATA,
    arrays,
    assert_same_bits,
    every_route,
    on_both,
)


def step(case):
    return arrays(
        dataclasses.replace(case, append=True), "q", "k_cache", "v_cache", "k_new", "v_new", *METADATA
    )


@every_route
def test_gives_the_bits_of_append_and_then_attention(case, implementation):
    arguments = step(case)
    arguments["k_new"] = arguments["k_new"].astype(jnp.float32) / 3  # Cast to the pool's dtype.
    options = {"window_size": (40, 0), "return_lse": True, "implementation": implementation}
    before = np.array(arguments["k_cache"])
    together = jax_attn.append_and_attend(**arguments, **options)

    assert_same_bits(arguments["k_cache"], before)  # It was not donated.
    q = arguments.pop("q")
    caches = jax_attn.append_kv(**arguments)
    apart = jax_attn.paged_attention(q, *caches, *(arguments.get(name) for name in METADATA), **options)
    for got, want in zip(together, (*apart, *caches), strict=True):
        assert_same_bits(got, want)


@on_both
@pytest.mark.full
def test_padding_sequences_may_share_a_spare_page(implementation):
    arguments = step(dataclasses.replace(DECODE, kv_lens=(1, 20, 1, 1)))
    shared = arguments["page_table"].at[2:].set(arguments["page_table"][0])
    outs = [
        jax_attn.append_and_attend(**arguments | {"page_table": table}, implementation=implementation)[0]
        for table in (arguments["page_table"], shared)
    ]
    assert_same_bits(outs[0][1], outs[1][1])


def test_the_new_tokens_must_match_the_queries():
    arguments = step(DECODE)
    with pytest.raises(ValueError, match="k_new has 2 rows and q has 3"):
        jax.eval_shape(jax_attn.append_and_attend, **arguments | {"k_new": arguments["k_new"][:2]})
