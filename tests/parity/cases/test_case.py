import dataclasses
import math

import numpy as np
import pytest
import torch

from parity._src import bridge, rule
from parity._src.cases import edits
from parity._src.cases.case import Case

CASE = Case(name="small", q_lens=(2, 1), kv_lens=(100, 70), page_size=16, append=True, spare_pages=3)


def test_the_seed_alone_decides_the_inputs():
    first, again, other = (dataclasses.replace(CASE, seed=seed).inputs() for seed in (1, 1, 2))
    for name in ("q", "k_cache", "v_cache", "k_new", "v_new", "page_table"):
        assert torch.equal(getattr(first, name), getattr(again, name))
        assert not torch.equal(getattr(first, name), getattr(other, name))


def test_pages_are_distinct_and_shuffled():
    inputs = CASE.inputs()
    owned = inputs.page_table[0, :7].tolist() + inputs.page_table[1, :5].tolist()
    assert len(set(owned)) == 12 and len(inputs.k_cache) == 15
    assert owned != sorted(owned)


def test_steps_grow_one_pool_with_fresh_tokens():
    steps = list(dataclasses.replace(CASE, steps=3).each_step())
    assert [step.kv_lens.tolist() for step in steps] == [[96, 68], [98, 69], [100, 70]]
    assert all(step.k_cache is steps[0].k_cache for step in steps)
    assert len({step.k_new.sum().item() for step in steps}) == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_bit_pattern_crosses_the_bridge(dtype):
    bits = torch.arange(-(2**15), 2**15).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    array = bridge.to_jax(bits.view(dtype))
    np.testing.assert_array_equal(np.asarray(array).view(bits.numpy().dtype), bits.numpy())
    assert rule.same_bits(bridge.to_torch(array), bits.view(dtype))


def test_jax_does_not_see_later_writes():
    tensor = torch.zeros(1024)
    array = bridge.to_jax(tensor)
    tensor += 1
    assert array.sum() == 0


def test_garbage_fills_all_but_what_queries_see():
    garbage = (edits.fill_unseen_slots(math.nan), edits.fill_unseen_table_entries(-1))
    clean = dataclasses.replace(CASE, window_size=(10, 0), append=False)
    dirty = dataclasses.replace(clean, edits=garbage)
    inputs = dirty.inputs()
    for cache in (inputs.k_cache, inputs.v_cache):
        assert cache[:, :, 0, 0].isfinite().sum() == 12 + 11
    assert (inputs.page_table >= 0).nonzero().tolist() == [[0, 5], [0, 6], [1, 3], [1, 4]]
    assert torch.equal(rule.expect(dirty, inputs).out, rule.expect(clean, clean.inputs()).out)
