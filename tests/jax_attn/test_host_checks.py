"""Metadata on the host is refused exactly where the device would answer NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn

PAGES, PAGE_SIZE, ROWS = 5, 4, 7
POOL = jnp.ones((PAGES, PAGE_SIZE, 1, 2))
VALID = {"page_table": [[0, 1], [2, 3], [4, -1]], "kv_lens": [8, 5, 2], "cu_q_lens": [0, 3, 5, 7]}

check = functools.partial(jax_attn.check_metadata, num_pages=PAGES, page_size=PAGE_SIZE)
attend = functools.partial(jax_attn.paged_attention, jnp.ones((ROWS, 1, 2)), POOL, POOL)
append = functools.partial(jax_attn.append_kv, POOL, POOL, jnp.ones((ROWS, 1, 2)), jnp.ones((ROWS, 1, 2)))


@pytest.mark.parametrize("function", [check, attend, append], ids=["check", "attend", "append"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"page_table": [[0, 1], [2, 5], [4, -1]]}, r"sequence 1: page_table\[1, 1\] is 5.*from 0 to 4"),
        ({"page_table": [[0, 1], [2, 3], [-1, 4]]}, r"sequence 2: page_table\[2, 0\] is -1"),
        ({"page_table": [[0, 1], [2, 2**32 + 3], [4, -1]]}, "sequence 1: .* is 4294967299"),
        ({"kv_lens": [8, 9, 2]}, "sequence 1: kv_lens is 9, above the capacity.* 8 tokens"),
        ({"kv_lens": [8, 5, -2]}, "sequence 2: kv_lens is -2"),
        ({"cu_q_lens": [1, 3, 5, 7]}, "sequence 0: cu_q_lens starts at 1"),
        ({"cu_q_lens": np.array([0, 3, 2, 7], np.uint32)}, "sequence 1: cu_q_lens decreases from 3 to 2"),
    ],
)
def test_names_the_sequence_and_the_cause(function, change, message):
    with pytest.raises(ValueError, match=message):
        function(**VALID | change)


@pytest.mark.parametrize("function", [attend, append], ids=["attend", "append"])
def test_cu_q_lens_must_stay_within_the_rows(function):
    with pytest.raises(ValueError, match="sequence 2: cu_q_lens reaches 8, past the 7 rows"):
        function(**VALID | {"cu_q_lens": [0, 3, 5, 8]})


def test_check_metadata_reads_device_arrays_but_not_tracers():
    on_device = jax.tree.map(jnp.array, VALID | {"kv_lens": [8, 9, 2]}, is_leaf=lambda x: isinstance(x, list))
    with pytest.raises(ValueError, match="sequence 1"):
        check(**on_device)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(check)(**on_device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"page_starts": [0, -1, 4]}, "sequence 1: page_starts is -1; page_table has 5 entries"),
        ({"page_starts": [0, 4, 2]}, "sequence 1: kv_lens is 5, above the capacity.* 4 tokens in 1 pages"),
        ({"page_table": [0, 1, 2, 9, 4]}, r"sequence 1: page_table\[3\] is 9"),
    ],
)
def test_names_the_cause_in_a_flat_table(change, message):
    with pytest.raises(ValueError, match=message):
        check(**VALID | {"page_table": [0, 1, 2, 3, 4], "page_starts": [0, 2, 4]} | change)


def test_an_offset_must_fit():
    with pytest.raises(ValueError, match="sequence 2: q_offsets is -1099511627776"):
        attend(**VALID, q_offsets=[0, 0, -(2**40)])


@pytest.mark.full
@pytest.mark.parametrize("window_size", [(3, -1), (-1, -1), (0, 0)])
@pytest.mark.parametrize("option", [None, "page_starts", "q_offsets"])
def test_the_host_refuses_what_the_device_turns_to_nan(window_size, option):
    rng = np.random.default_rng(0)
    on_host = functools.partial(attend, window_size=window_size)
    on_device = jax.jit(on_host)
    refusals = 0
    for _ in range(300):
        table = rng.choice(np.arange(-1, PAGES + 1), (3, 3), p=[0.1, *[0.16] * PAGES, 0.1])
        metadata = {
            "page_table": table.ravel() if option == "page_starts" else table,
            "kv_lens": rng.integers(-1, 14, 3),
            "cu_q_lens": np.array([0, *sorted(rng.integers(0, ROWS + 1, 3))]),
        }
        if option:
            metadata[option] = rng.integers(*((-1, 9) if option == "page_starts" else (-9, 20)), 3)
        if np.isnan(out := on_device(**metadata)).any():
            refusals += 1
            with pytest.raises(ValueError, match="sequence"):
                on_host(**metadata)
        else:
            np.testing.assert_array_equal(on_host(**metadata), out)
    assert 50 < refusals < 250
