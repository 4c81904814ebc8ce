import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench._src import row_arrays
from bench._src.shape import Shape
from bench._src.work import Work, useful


def shape(q_lens, kv_lens, **fields):
    return Shape(q_lens=q_lens, kv_lens=kv_lens, q_heads=4, kv_heads=2, head_dim=8, **fields)


# A query reads 4 * 8 * 2 bytes and writes as many: 128. A key and its value take 2 * 2 * 8 * 2 = 64 bytes.
# A (query, key) pair takes 2 products of 8 multiplications and additions for each of 4 heads: 128 operations.
@pytest.mark.parametrize(
    ("case", "bytes_", "pairs"),
    [
        (shape((1,), (10,)), 128 + 10 * 64, 10),
        (shape((1,), (10,), append=True), 128 + 11 * 64, 10),
        (shape((1,), (10,), dtype="float32"), 256 + 10 * 128, 10),
        (shape((1,), (10,), pool_pages=99, table_width=99), 128 + 10 * 64, 10),
        (shape((1,), (10,), window_size=(3, -1)), 128 + 4 * 64, 4),
        (shape((4,), (4,)), 4 * 128 + 4 * 64, 1 + 2 + 3 + 4),
        (shape((4,), (4,), causal=False), 4 * 128 + 4 * 64, 4 * 4),
        (shape((4,), (4,), window_size=(1, 2)), 4 * 128 + 4 * 64, 1 + 2 + 2 + 2),
        (shape((4,), (4,), window_size=(1, 2), causal=False), 4 * 128 + 4 * 64, 3 + 4 + 3 + 2),
        (shape((3,), (10,)), 3 * 128 + 10 * 64, 8 + 9 + 10),
        (shape((3,), (10,), window_size=(2, 0)), 3 * 128 + 5 * 64, 3 + 3 + 3),
        (shape((3,), (10,), attention_chunk=4), 3 * 128 + 6 * 64, 4 + 1 + 2),
        (shape((3,), (10,), range_block=4, causal=False), 3 * 128 + 10 * 64, 8 + 10 + 10),
        (shape((4,), (10,), tree=True), 4 * 128 + 10 * 64, 7 + 8 + 8 + 9),
        (shape((1,), (10,), v_head_dim=8, latent=True), 128 + 10 * 32, 10),
        (shape((1,), (10,), v_head_dim=24), 256 + 10 * 128, 2 * 10),
        (shape((1,), (10,), kv_dtype="int8", append=True), 128 + 11 * (32 + 16), 10),
        (shape((1,), (10,), kv_dtype="fp8", token_scales=True, v_head_dim=8, latent=True), 128 + 10 * 24, 10),
        (shape((1,), (10,), dtype="fp8"), 32 + 64 + 10 * 32, 10),
        (shape((1,), (10,), topk=3), 128 + 3 * 64, 3),
        (shape((1,), (10,), topk=2, topk_block_size=4), 128 + 6 * 64, 4 + 2),
        (shape((4,), (4,), topk=2), 4 * 128 + 4 * 64, 1 + 2 + 2 + 2),
        (shape((4,), (4,), packed=True, backward=True), 2 * (4 * 128 + 4 * 64), 2.5 * 10),
        (shape((1, 2), (7, 2)), 3 * 128 + 9 * 64, 7 + 1 + 2),
    ],
)
def test_counts_worked_out_by_hand(case, bytes_, pairs):
    assert useful(case) == Work(bytes_, 128 * pairs)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 12), st.integers(0, 12), st.integers(-1, 25), st.integers(-1, 25), st.booleans())
def test_counts_agree_with_the_mask_itself(q_len, prefix, left, right, causal):
    kv_len = prefix + q_len
    visible = [
        key
        for query in range(prefix, kv_len)
        for key in range(kv_len)
        if (left < 0 or query - key <= left) and (right < 0 or key - query <= right)
        if key <= query or not causal
    ]
    case = shape((q_len,), (kv_len,), causal=causal, window_size=(left, right))
    assert useful(case) == Work(128 * q_len + 64 * len(set(visible)), 128 * len(visible))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 40), st.integers(0, 3000), st.integers(1, 300), st.integers(1, 5))
def test_a_selection_is_distinct_and_visible_and_its_counts_are_its_own(q_len, prefix, topk, size):
    case = shape((q_len,), (prefix + q_len,), topk=topk, topk_block_size=size)
    seen = []
    for position, blocks in enumerate(row_arrays.of(case)["topk_indices"], prefix):
        count = min(topk, position // size + 1)
        assert len(set(blocks[:count])) == count and (blocks[count:] == -1).all()
        assert blocks[:count].min() >= 0 and blocks.max() == position // size
        keys = (blocks[:count, None] * size + np.arange(size)).ravel()
        seen += keys[keys <= position].tolist()
    found, exact = useful(case), q_len == 1 or prefix == 0
    assert found.flops == 128 * len(seen)
    assert (found.bytes - 128 * q_len) / 64 == pytest.approx(len(set(seen)), rel=0 if exact else 0.15)
