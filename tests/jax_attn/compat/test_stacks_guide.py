"""docs/stacks.md, as far as it needs no stack. `make test-stacks` runs the rest."""

import importlib.metadata
import pathlib
import re
import sys
import types

import jax
import numpy as np
import pytest

from jax_attn import compat
from tests.jax_attn.compat.sequences import Sequences, assert_same, memory

PAGE = pathlib.Path(__file__).parents[3] / "docs/stacks.md"


def attend(q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs, sm_scale=1.0, soft_cap=None): ...


@jax.jit
def append(kv_pages, t_pages, t_slots, new_k, new_v, K): ...


@pytest.fixture
def levanter(monkeypatch):
    modules = {
        "levanter.layers.attention": types.SimpleNamespace(ragged_paged_attention=attend),
        "levanter.layers.kv_cache": types.SimpleNamespace(kv_update_unified_prefix=append),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(importlib.metadata, "version", {"marin-levanter": "9.9"}.get)
    return modules.values()


def test_an_unknown_version_is_patched_with_a_warning(levanter):
    with pytest.warns(UserWarning, match=r"tested with marin-levanter 0\.2.* not know the installed 9\.9"):
        compat.patch("levanter")
        compat.patch("levanter", implementation="xla")
    assert not {attend, append} & {value for module in levanter for value in vars(module).values()}


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (lambda kv_pages, t_slots, t_pages, new_k, new_v, K: 0, "the order of its parameters"),
        (lambda kv_pages, t_pages, t_slots, new_k, new_v, K=1: 0, "K=1 in place of K"),
        (lambda kv_pages, t_pages, t_slots, new_k, new_v, K, *, scale=1: 0, "scale=1 in place of nothing"),
        (lambda kv_pages, t_pages, t_slots, new_k, new_v: 0, "nothing in place of K"),
    ],
)
def test_a_function_with_another_signature_is_not_replaced(levanter, changed, words):
    attention, kv_cache = levanter
    kv_cache.kv_update_unified_prefix = changed
    with pytest.raises(ImportError, match=f"kv_update_unified_prefix: its signature has changed: {words}"):
        compat.patch("levanter")
    assert (attention.ragged_paged_attention, kv_cache.kv_update_unified_prefix) == (attend, changed)


def test_a_stack_that_has_changed_is_left_alone(levanter):
    attention, kv_cache = levanter
    del kv_cache.kv_update_unified_prefix
    with pytest.raises(ImportError, match=r"installed 9\.9; cannot replace .*kv_update_unified_prefix"):
        compat.patch("levanter")
    assert attention.ragged_paged_attention is attend


def test_a_stack_that_is_absent_or_unknown():
    with pytest.raises(ImportError, match="sglang-jax"):
        compat.patch("sglang-jax")
    with pytest.raises(ValueError, match="must be 'sglang-jax' or 'levanter'"):
        compat.patch("vllm")


@pytest.mark.full
@pytest.mark.parametrize("new", [1, 6], ids=["decode", "prefill"])
def test_the_left_padded_recipe(new):
    names = {}
    exec(
        re.search(r"```python\n([^`]*def left_padded_attention.*?)```", PAGE.read_text(), re.DOTALL)[1], names
    )
    batch, padding = Sequences.random((new, new), (9, 4)), np.array([0, 5], np.int32)
    after = np.full((2, 2, 16, 2, 64), np.nan, batch.q.dtype)
    for row, first in enumerate(padding):
        after[:, row, first:9] = batch.keys[row], batch.values[row]
    before = after.copy()
    before[:, :, 9 - new :] = np.nan
    tokens = batch.q.reshape(2, new, 4, 64), *after[:, :, 9 - new : 9]
    call = jax.jit(names["left_padded_attention"], donate_argnums=(3, 4))
    out, *caches = call(*tokens, *map(jax.device_put, before), 9 - new, padding)
    batch.assert_passes(out.reshape(batch.q.shape))
    assert_same(np.stack(caches), after)

    large = jax.ShapeDtypeStruct((2, 2**16, 2, 64), batch.q.dtype)
    analysis = memory(call, *tokens, large, large, 3, padding, donate_argnums=(3, 4))
    assert analysis.alias_size_in_bytes == 4 * large.size > 20 * analysis.temp_size_in_bytes
