from hypothesis import given, settings
from hypothesis import strategies as st

from bench._src.shape import Published, Shape
from bench._src.suites import sampling, sizing
from bench._src.suites.suite import Suite, uniform


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 200), st.integers(2, 200))
def test_any_beginning_of_the_order_spans_the_suite(count, taken):
    cases = [uniform(1, 1, length) for length in range(1, count + 1)]
    order = sampling.spanning(cases)
    assert order == sampling.spanning(cases)
    assert sorted(order, key=lambda case: case.kv_lens) == cases
    sample = [case.kv_lens[0] for case in order[:taken]]
    even_gap = -(-count // (taken - 1))
    assert all(min(abs(n - each) for each in sample) <= even_gap for n in range(1, count + 1))


def test_what_cannot_run_is_skipped_with_its_reason_and_landmarks_go_first():
    fits = [uniform(1, 1, length) for length in (1, 2, 3)]
    others = [
        uniform(1, 1, 4, kv_dtype="float16"),
        uniform(1, 1, 5, dtype="fp8", kv_dtype="float8_e5m2"),
        uniform(64, 1, 2**14),
    ]
    suite = Suite("suite", "", [*fits, *others], landmarks=(fits[1].name,))
    assert suite.in_order(2**32) == [fits[1], fits[0], fits[2]]
    coverage = suite.coverage(2**32)
    assert (coverage.cases, coverage.left_out) == (6, 3)
    assert {reason[:9]: n for reason, n in coverage.skipped.items()} == {
        "a pool mu": 1,
        "FP8 queri": 1,
        "too large": 1,
    }
    assert others[-1] in suite.in_order(80 * 2**30)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 10**5)), min_size=1, max_size=40),
    st.integers(1, 16),
    st.integers(1, 12),
)
def test_a_scaled_case_keeps_its_kind_and_loses_its_published_time(lengths, group, kv_heads):
    case = Shape(
        q_lens=tuple(q_len for q_len, _ in lengths),
        kv_lens=tuple(map(sum, lengths)),
        q_heads=group * kv_heads,
        kv_heads=kv_heads,
        published=Published(1, "card", "source"),
    )
    small, how = sizing.scaled(case, 1)
    assert small.q_heads == group * small.kv_heads
    assert small.kv_bytes <= sizing.CPU_BYTES_PER_S
    assert (small == case) == (how == "") == (small.published is not None)
