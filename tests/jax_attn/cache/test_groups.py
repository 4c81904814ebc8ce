import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn.cache import LayerGroups, PageAllocator, PagedKVCache, StepBuilder

SIZES = {"kv_heads": 2, "head_dim": 8}
MIXED = LayerGroups([1, -1, 1])


def page_bytes(**arguments):
    cache = jax.eval_shape(lambda: PagedKVCache.create(**SIZES, num_pages=1, **arguments))
    return 2 * cache.k.size * cache.k.dtype.itemsize


@pytest.mark.parametrize(("layers", "tables", "share"), [(48, 6, 0.193), (62, 6, 0.205)])
def test_five_window_layers_to_a_global_one_take_under_a_quarter_of_the_memory(layers, tables, share):
    groups = LayerGroups([None if layer % 6 == 5 else 1023 for layer in range(layers)])
    allocator, most = PageAllocator(1024, 64, groups), 0
    allocator.add(0)
    for _ in range(32768 // 512):
        allocator.grow(0, 512)
        allocator.mark_written(0)
        most = max(most, allocator.num_pages - allocator.free_pages)
        allocator.release_behind(0)
    page = page_bytes(num_layers=layers, groups=groups) / (512 * page_bytes(num_layers=layers))
    assert len(groups) == tables and most * page < 0.25
    assert (allocator.num_pages - allocator.free_pages) * page == pytest.approx(share, abs=1e-3)


def test_one_budget_serves_all_groups():
    cache = PagedKVCache.create(**SIZES, num_layers=3, memory_bytes=7 * 4096 + 1, groups=MIXED)
    assert (len(MIXED), cache.k.shape[:2], cache.k.nbytes + cache.v.nbytes) == (3, (1, 7), 7 * 4096)


def test_a_prefix_is_reused_while_its_last_window_is_cached():
    allocator, prompt = PageAllocator(8, 2, LayerGroups([2, None])), list(range(9))
    allocator.add("a")
    allocator.grow("a", 8)
    allocator.mark_written("a")
    allocator.publish("a", prompt)
    allocator.release_behind("a")
    allocator.add("other")
    allocator.grow("other", 2)  # It evicts the window layer's second and third pages.
    assert allocator.add("whole", prompt) == 8 and allocator.pages("whole") == [-1, -1, -1, 3]
    assert allocator.add("shorter", prompt[:7]) == 2


def test_each_layer_has_its_own_keys_and_window():
    """With q = 0, attention is the mean of the values that it sees."""
    cache = PagedKVCache.create(**SIZES, num_layers=3, num_pages=3, dtype=jnp.float32, groups=MIXED)
    allocator = PageAllocator(3, 64, MIXED)
    allocator.add(0)
    allocator.grow(0, 4)
    step = StepBuilder(1, (1,), (4,)).build(allocator, {0: [0] * 4})
    v = np.broadcast_to(np.float32([2, 4, 6, 8])[:, None, None], (4, 2, 8))
    for layer in range(3):
        _, cache = cache.attend(0 * v, v, v + 10 * layer, step, layer)
    read = jax.jit(lambda layer: cache.attend(0 * v, None, None, step, layer, return_lse=True)[0][3, 0, 0])
    np.testing.assert_allclose([read(layer) for layer in range(-1, 4)], [np.nan, 7, 15, 27, np.nan])
    with pytest.raises(ValueError, match="from 0 to 2"):
        cache.attend(v, v, v, step, 3)
    with pytest.raises(ValueError, match="give the allocator the cache's groups"):
        cache.attend(v, v, v, step._replace(page_table=step.page_table[0]), 0)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: a.roll_back("a", 2), ValueError, "holds only 1 beyond the window"),
        (lambda a: a.accept("a", 2, [1]), ValueError, "holds only 1"),
        (lambda a: a.release_behind("a", 5), TypeError, "leave it out"),
        (lambda a: a.pages("a", 3), ValueError, "has 3 group"),
        (lambda a: LayerGroups([]), ValueError, "empty"),
        (lambda a: LayerGroups([(5, 0)]), TypeError, "must be an int"),
        (lambda a: PageAllocator(1, 1, [5, None]), TypeError, "LayerGroups"),
        (lambda a: page_bytes(num_layers=2, groups=MIXED), ValueError, "3 windows, and num_layers is 2"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, words):
    allocator = PageAllocator(9, 2, MIXED)
    allocator.add("a")
    allocator.grow("a", 6)
    allocator.mark_written("a")
    allocator.release_behind("a")
    before = pickle.dumps(allocator)
    with pytest.raises(error, match=words):
        call(allocator)
    assert pickle.dumps(allocator) == before
