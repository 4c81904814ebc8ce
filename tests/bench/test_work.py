import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
