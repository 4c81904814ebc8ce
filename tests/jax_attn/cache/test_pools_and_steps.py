import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn.cache import PageAllocator, PagedKVCache, StepBuilder

SIZES = {"num_layers": 2, "kv_heads": 2, "head_dim": 8, "page_size": 4, "dtype": jnp.float32}
BUILDER = StepBuilder(max_pages=3, batch_sizes=(1, 4), token_counts=(8, 16))


def grown(**lengths):
    allocator = PageAllocator(6, 4)
    for seq, length in lengths.items():
        allocator.add(seq)
        allocator.grow(seq, length)
        allocator.mark_written(seq)
    return allocator


def listed(step):
    jax_attn.check_metadata(*step[:3], num_pages=6, page_size=4)
    return {name: None if array is None else array.tolist() for name, array in step._asdict().items()}


def test_a_mixed_step():
    assert listed(BUILDER.build(grown(a=6, b=3), {"b": [7, 8, 9], "a": [5]})) == {
        "page_table": [[2, -1, -1], [0, 1, -1], [-1] * 3, [-1] * 3],
        "kv_lens": [3, 6, 0, 0],
        "cu_q_lens": [0, 3, 4, 4, 4],
        "tokens": [7, 8, 9, 5, 0, 0, 0, 0],
        "positions": [0, 1, 2, 5, 0, 0, 0, 0],
        "last_rows": [2, 3, 0, 0],
    }


def test_a_decode_step_has_no_cu_q_lens():
    step = listed(BUILDER.build(grown(a=6, b=3), {"a": [5], "b": [9]}))
    assert (step["cu_q_lens"], step["kv_lens"], step["positions"]) == (None, [6, 3, 0, 0], [5, 2, 0, 0])


@pytest.mark.parametrize(
    ("lengths", "new", "words"),
    [
        ({"a": 2}, {"a": 3}, "must `grow` it"),
        ({"a": 2}, {"a": 0}, "at least one"),
        ({"a": 13}, {"a": 1}, "4 pages, and max_pages is 3"),
        ({"a": 9, "b": 9}, {"a": 9, "b": 9}, "18 tokens, and the largest of token_counts is 16"),
        (dict.fromkeys("abcde", 1), dict.fromkeys("abcde", 1), "5 sequences"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(lengths, new, words):
    with pytest.raises(ValueError, match=words):
        BUILDER.build(grown(**lengths), {seq: [0] * count for seq, count in new.items()})


def test_a_memory_budget_is_filled_and_not_passed():
    cache = PagedKVCache.create(**SIZES, memory_bytes=5 * 1024 + 1023)
    assert (cache.num_pages, cache.k.nbytes + cache.v.nbytes) == (5, 5 * 1024)
    mesh = jax.make_mesh((2,), ("x",))
    assert PagedKVCache.create(**SIZES, memory_bytes=5 * 1024, mesh=mesh, axis="x").num_pages == 10
    latent = SIZES | {"kv_heads": 1, "v_head_dim": 4, "latent": True}
    cache = PagedKVCache.create(**latent, memory_bytes=1024, mesh=mesh, axis="x").copy_pages([(0, 1)])
    assert (cache.k.nbytes, cache.v) == (1024, None) and cache.k.is_fully_replicated
    assert PagedKVCache.create(**SIZES, v_head_dim=4, memory_bytes=768).v.shape == (2, 1, 4, 2, 4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "give one of"),
        ({"num_pages": 1, "memory_bytes": 9999}, "give one of"),
        ({"memory_bytes": 1000}, "one page takes 1,024"),
        ({"num_pages": 1, "latent": True}, "v_head_dim is None; a latent pool needs"),
        ({"num_pages": 0}, "num_pages is 0"),
        ({"num_pages": 1, "axis": "x"}, "give a mesh"),
        ({"num_pages": 1, "scale_groups": 2}, "dtype is float32, so the pool has no scales"),
        ({"num_pages": 1, "dtype": "int8", "scale_groups": 3}, "must divide a head's 8 channels"),
        ({"num_pages": 1, "dtype": "int8", "fixed_scales": True}, "only an FP8 pool"),
    ],
)
def test_a_cache_that_cannot_be_made_is_refused(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        PagedKVCache.create(**SIZES | arguments)


@jax.jit(donate_argnums=0)
def mean_of_the_window(cache, step):
    """With q = 0 and V = the token's id, attention is the mean of the ids that it sees."""
    v = jnp.broadcast_to(step.tokens[:, None, None], (len(step.tokens), 2, 8)).astype(jnp.float32)
    out, cache = cache.attend(0 * v, v, v, step, 1, window_size=(3, 0))
    return out[step.last_rows, 0, 0], cache


def test_forks_rollbacks_and_windows_in_place():
    allocator, cache = grown(a=0), PagedKVCache.create(**SIZES, num_pages=6)
    address = cache.v.unsafe_buffer_pointer()

    def run(**tokens):
        nonlocal cache
        for seq, own in tokens.items():
            cache = cache.copy_pages(allocator.grow(seq, len(own)))
        means, cache = mean_of_the_window(cache, BUILDER.build(allocator, tokens))
        return means.tolist()[: len(tokens)]

    assert run(a=[4, 8, 12, 16, 20, 24]) == [18]
    allocator.fork("a", "b")
    assert run(a=[40], b=[400]) == [25, 115]
    allocator.roll_back("b", 2)
    assert run(a=[4], b=[0]) == [22, 12]
    allocator.release_behind("a", 3)
    assert allocator.pages("a")[0] == -1 and run(a=[12]) == [20]
    assert cache.v.unsafe_buffer_pointer() == address and not np.any(cache.v[0])


def test_a_copy_outside_the_pool_is_refused_and_the_cache_is_kept():
    cache = PagedKVCache.create(**SIZES, num_pages=2)
    with pytest.raises(ValueError, match="page 2"):
        cache.copy_pages([(0, 1), (1, 2)])
    assert not cache.k.is_deleted()


def test_a_tree_beside_a_chain():
    step = BUILDER.build_tree(grown(a=6, b=3), {"a": [5, 6, 7, 8], "b": [1, 2]}, {"a": [-1, 0, 0, 1]})
    assert step.positions.tolist() == [2, 3, 3, 4, 1, 2, 0, 0]
    seen = [np.flatnonzero(row).tolist() for row in step.tree_mask]
    assert seen == [[0], [0, 1], [0, 2], [0, 1, 3], [0], [0, 1], [], []]


@pytest.mark.parametrize(
    ("parents", "words"),
    [
        ({"a": [-1]}, "1 parent"),
        ({"a": [-1, 1]}, "earlier node"),
        ({"a": [-2, 0]}, "is -2"),
        ({"b": []}, "'b'"),
    ],
)
def test_parents_that_are_no_tree_are_refused(parents, words):
    with pytest.raises(ValueError, match=words):
        BUILDER.build_tree(grown(a=6), {"a": [5, 6]}, parents)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("method", ["copy_pages", "copy_slots"])
def test_any_number_of_copies_runs_in_one_program_and_in_place(method, sharded):
    keys = np.arange(2 * 64 * 4 * 2 * 8, dtype=np.float32).reshape(2, 64, 4, 2, 8)
    mesh = jax.make_mesh((2,), ("x",))
    place = jax.NamedSharding(mesh, jax.P(None, None, None, "x")) if sharded else None
    cache = PagedKVCache(jax.device_put(keys.copy(), place), jax.device_put(-keys, place))
    step = jax.jit(getattr(PagedKVCache, method), donate_argnums=0).lower(cache, np.zeros((3, 2), np.int32))
    step, units = step.compile(), keys.reshape(2, -1, 2, 8) if method == "copy_slots" else keys
    assert step.memory_analysis().temp_size_in_bytes < keys.nbytes / 8
    for copies in [(-1, -1)] * 3, [(1, 2), (-1, -1), (3, 1)], [(5, 256), (-1, 4), (9, 63)]:
        cache = step(cache, np.int32(copies))
        for source, target in copies:
            if source >= 0 and target < 256:
                units[:, target] = units[:, source]
        np.testing.assert_array_equal([cache.k, cache.v], [keys, -keys])


@pytest.mark.parametrize(("copies", "words"), [([(0, 8)], "slot 8"), ([0, 1], "pairs"), ([(0.0, 1)], "ints")])
def test_slots_that_cannot_be_copied_are_refused(copies, words):
    with pytest.raises(ValueError, match=words):
        PagedKVCache.create(**SIZES, num_pages=2).copy_slots(copies)
