import dataclasses
import math

import numpy as np
import pytest
import torch

from parity._src import rule
from parity._src.cases import edits
from parity._src.cases.case import Case

# Rows 0-2 belong to sequence 0, rows 3-6 to sequence 2 (3 and 4 see no key), and row 7 is padding.
RAGGED = Case(
    name="ragged", q_lens=(3, 0, 4), kv_lens=(40, 9, 2), q_heads=6, kv_heads=2, head_dim=16, padded_rows=1
)


def expectation(case=RAGGED):
    return rule.expect(case, case.inputs())


def allowances_by_the_formula(q, k, v, scale, eps, tiny):
    """For one (query, head), given its visible keys and values."""
    norm = np.linalg.norm
    scores = scale * k @ q
    lse = np.logaddexp.reduce(scores)
    p = np.exp(scores - lse)
    eta = 2**-24 * len(k) + 2**-20 * (1 + abs(lse) + scale * norm(q) * norm(k, axis=1).max())
    v_norm = norm(v, axis=1)
    size = max(math.sqrt(norm(p @ v) ** 2 + (p**2 * v_norm**2).sum()), (p * v_norm).sum() / 64)
    return (eps + eta) * size + tiny * (math.sqrt(len(q)) + p.max() * v_norm.sum()), eps / 2 + eta


@pytest.mark.parametrize(
    ("dtype", "eps", "tiny"),
    [("bfloat16", 2**-7, 2**-126), ("float16", 2**-10, 2**-24), ("float32", 2**-23, 2**-126)],
)
@pytest.mark.parametrize(("left", "scale"), [(5, 0.4), (19000, 0.01)], ids=["peaked", "flat"])
def test_allowances_follow_the_formula(dtype, eps, tiny, left, scale):
    keys = 20000
    case = dataclasses.replace(
        RAGGED, q_lens=(3,), kv_lens=(keys,), page_size=keys, dtype=dtype, scale=scale, window_size=(left, 0)
    )
    inputs = case.inputs()
    expected = rule.expect(case, inputs)
    q, k, v = (x.double().numpy() for x in (inputs.q, inputs.k_cache[0], inputs.v_cache[0]))
    for row, head in np.ndindex(3, 6):
        position = keys - 3 + row
        seen = slice(position - left, position + 1), head // 3
        want = allowances_by_the_formula(q[row, head], k[seen], v[seen], scale, eps, tiny)
        got = expected.out_allowance[row, head].item(), expected.lse_allowance[row, head].item()
        assert got == pytest.approx(want, rel=1e-10, abs=0)


@pytest.mark.parametrize(("share", "passed"), [(0.99, True), (1.01, False)])
def test_the_output_is_judged_by_its_norm_and_the_place_is_reported(share, passed):
    expected = expectation()
    out = expected.out.clone()
    out[6, 4] += share * expected.out_allowance[6, 4] / 4  # 16 elements.
    verdict = expected.judge(out, expected.lse)
    assert verdict.out == rule.Worst(pytest.approx(share), row=6, sequence=2, head=4)
    assert verdict.passed == passed


@pytest.mark.parametrize(("share", "passed"), [(0.99, True), (1.01, False)])
def test_the_lse_alone_can_fail(share, passed):
    expected = expectation()
    lse = expected.lse.clone()
    lse[2, 1] -= share * expected.lse_allowance[2, 1]
    verdict = expected.judge(expected.out, lse)
    assert verdict.lse == rule.Worst(pytest.approx(share), row=2, sequence=0, head=1)
    assert verdict.passed == passed


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_never_pass(value):
    expected = expectation()
    out, lse = expected.out.clone(), expected.lse.clone()
    out[1, 2, 3] = lse[1, 2] = value
    assert not expected.judge(out).passed
    assert not expected.judge(expected.out, lse).passed


@pytest.mark.parametrize(("row", "sequence"), [(3, 2), (7, None)])
def test_a_query_that_sees_no_key_must_be_exact(row, sequence):
    expected = expectation()
    out, lse = expected.out.clone(), expected.lse.clone()
    out[row, 0, 0], lse[row, 0] = 1e-40, -3e38
    assert expected.judge(out).out == rule.Worst(math.inf, row, sequence, 0)
    assert not expected.judge(expected.out, lse).passed


def test_invalid_metadata_must_give_nan():
    expected = expectation(dataclasses.replace(RAGGED, edits=(edits.overwrite("kv_lens", 0, -1),)))
    assert expected.judge(expected.out, expected.lse).passed
    assert not expected.judge(expected.out.nan_to_num(0)).passed


def test_the_ratio_is_to_plain_pytorch():
    expected = expectation()
    verdict = expected.judge(expected.out + 3 * (expected.plain_out - expected.out))
    assert (verdict.max_error_ratio, verdict.mean_error_ratio) == pytest.approx((3, 3))


def test_a_misshapen_result_is_not_broadcast():
    expected = expectation()
    with pytest.raises(ValueError, match="shape"):
        expected.judge(expected.out[:1])


def test_same_bits():
    x = torch.tensor([math.nan, 0.0], dtype=torch.bfloat16)
    assert rule.same_bits(x, x.clone())
    assert not rule.same_bits(x[1:], -x[1:])
    assert not rule.same_bits(x[1:], x[1:].half())
