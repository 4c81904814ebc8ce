"""The rules for scaled pools, FP8 queries and gradients pass a model of a kernel, and fail its faults."""

import dataclasses
import math

import pytest
import torch

from parity._src import gradient_rule, rule
from parity._src.cases import edits, options
from parity._src.cases.case import Case
from tests.parity import flash_model

BASE = Case(name="base", kv_lens=(300, 0, 37), q_lens=(70, 2, 40), q_heads=4, kv_heads=2, page_size=16)
LONG = {"kv_lens": (4096,), "q_lens": (4,)}
INT8, FP8 = {"kv_dtype": "int8", "scale_groups": 1}, {"dtype": "float8_e4m3fn", "kv_scales": "heads"}
FORKS = {"kv_lens": (100, 90, 70), "edits": (edits.shared_prefix(4), *options.GARBAGE)}


def keys_like_queries(_, inputs):
    """Every product of a score has one sign, and the keys have a large mean."""
    return dataclasses.replace(inputs, q=inputs.q.abs(), k_cache=inputs.k_cache.abs() * 3)


def values_with_a_mean(_, inputs):
    return dataclasses.replace(inputs, v_cache=inputs.v_cache + 5)


def one_key_far_ahead(_, inputs):
    """As in a trained model: the first key outweighs each other one 2,000 times, and has no value."""
    first = inputs.page_table[0, 0], 0
    inputs.k_cache.mul_(0.1)[first], inputs.v_cache[first] = 7.6 / 128**0.5, 0
    return dataclasses.replace(inputs, q=torch.ones_like(inputs.q))


def call_of(fields):
    case = dataclasses.replace(BASE, **fields)
    inputs = case.inputs()
    return rule.call_of(case, inputs), case.cotangents(inputs)


def forward_share(fields, fault=None):
    call, _ = call_of(fields)
    return rule.expect_call(call, plain=False).judge(*flash_model.attention(call, fault)).share


def backward_shares(fields, fault=None):
    call, cotangents = call_of(fields)
    verdicts = gradient_rule.expect(call, cotangents).judge(flash_model.gradients(call, cotangents, fault))
    return {name: worst.share for name, worst in verdicts.items()}


HARD = [
    {},
    LONG,
    {"edits": (edits.times_q(0),)},
    {"edits": (edits.times_q(4),)},
    {"edits": (keys_like_queries,)},
    {"edits": (values_with_a_mean,), "sinks": True, "head_dim": 32},
    {"topk": 9, "topk_heads": True, "edits": options.GARBAGE},
]
FORWARD = [
    *(pool | fields for pool in (INT8, FP8) for fields in HARD),
    *(INT8 | {"edits": (edits.times_q(x),)} for x in (100, 1e4, 1e10)),
    FP8 | LONG | {"edits": (one_key_far_ahead,)},
    INT8 | {"dtype": "float16", "scale_groups": 4},
    options.MLA | {"packed_latent": True},
]
BACKWARD = [
    *HARD,
    *({"dtype": dtype} | fields for dtype in ("float16", "float32") for fields in HARD[:4]),
    FORKS,
    INT8,
    {"gradients": "out", "window_size": (0, 0)},
    {"gradients": "out", "edits": (values_with_a_mean, keys_like_queries)},
    {"softcap": 1.5, "edits": (edits.times_q(8),), "q_lens": None},
    {"alibi": "heads", "dtype": "float16", "causal": False, "sinks": True},
    {"out_dtype": "float32", "kv_scales": "heads", "layout": "NH2D", "layers": 2, "padded_rows": 3},
    {"packed": True, "spare_pages": 2, "head_dim": 192, "v_head_dim": 128},
    options.MLA,
]


def a_third_quick(rows):
    return [pytest.param(row, marks=[pytest.mark.full] * bool(n % 3)) for n, row in enumerate(rows)]


@pytest.mark.parametrize("fields", a_third_quick(FORWARD))
def test_an_honest_forward_passes_with_room(fields):
    assert forward_share(fields) < 0.8


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        (INT8, "K and V in FP8"),
        (INT8 | LONG, "a tile dropped forward"),
        (FP8 | LONG, "a tile dropped forward"),
        (FP8 | LONG | {"edits": (one_key_far_ahead,)}, "no gain"),
    ],
)
def test_a_faulty_forward_fails(fields, fault):
    assert forward_share(fields, fault) > 1


@pytest.mark.parametrize("fields", a_third_quick(BACKWARD))
def test_an_honest_backward_passes_with_room(fields):
    assert max(backward_shares(fields).values()) < 0.8


@pytest.mark.parametrize(
    ("fault", "fields", "wrong"),
    [
        ("a tile dropped", {}, "dq dk dv"),
        ("a tile dropped", LONG, "dq dk dv"),
        ("no scale", {}, "dq dk"),
        ("no softcap derivative", {"softcap": 10.0}, "dq dk"),
        ("forks not added", FORKS, "dk dv"),
        ("no LSE term", {"sinks": True}, "dq dk dsinks"),
        ("no row sum", {}, "dq dk"),
        ("one head", {}, "dk dv"),
        ("sinks negated", {"sinks": True}, "dsinks"),
        ("ds in FP8", {}, "dq dk"),
    ],
)
def test_a_faulty_backward_fails_where_the_fault_is(fault, fields, wrong):
    assert [name for name, share in backward_shares(fields, fault).items() if share > 1] == wrong.split()


@pytest.mark.parametrize("value", [2.0**-120, math.nan])
def test_an_unused_slot_and_a_query_without_keys_must_get_exactly_zero(value):
    call, cotangents = call_of({"edits": options.GARBAGE})
    got = flash_model.gradients(call, cotangents)
    unused = int(call.page_table[2, 2]), 15, 1
    got.dv[(*unused, 3)] = got.dq[70, 2, 3] = value
    verdicts = gradient_rule.expect(call, cotangents).judge(got)
    assert (verdicts["dv"].index, verdicts["dq"].index) == (unused, (70, 2))
    assert verdicts["dv"].share == verdicts["dq"].share == math.inf and verdicts["dk"].share < 1
