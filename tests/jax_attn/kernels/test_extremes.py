"""Huge scores and non-finite values, on every implementation. The pass rule is too lenient to judge them."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
import torch

import jax_attn
from jax_attn._src.xla import blocking
from parity._src import bridge, rule, runner
from parity._src.cases.case import Case
from tests import emulator
from tests.gate.environments import needs_linux

pytestmark = pytest.mark.optimised
PROMPTS = Case(name="", kv_lens=(1300, 70), q_lens=(40, 3), q_heads=4, kv_heads=1, head_dim=64)
DRAFTS = dataclasses.replace(PROMPTS, q_lens=(4, 3))
AMONG_EMPTY_SLOTS = {"kv_lens": (1300, 70) + (0,) * 18, "q_lens": (70, 3) + (0,) * 18}
TREE, E5M2 = {"tree_columns": 40, "window_size": (1200, 0)}, {"kv_dtype": "float8_e5m2"}


def setting(name, where, case=PROMPTS, *, quick=False, **fields):
    marks = [pytest.mark.full] * (not quick) + [needs_linux] * where[0].isupper()
    return pytest.param(where, dataclasses.replace(case, **fields), marks=marks, id=f"{where}-{name}")


def attend(where, case, inputs):
    """For each of `inputs`, the output and the LSE."""
    arguments = [
        jax.tree.map(
            lambda x: np.asarray(bridge.to_jax(x)), (each.q, *each.caches, each.metadata, each.arrays)
        )
        for each in inputs
    ]
    options = runner.static_options(case) | {"return_lse": True}

    def run(implementation):
        call = jax.jit(functools.partial(jax_attn.paged_attention, implementation=implementation, **options))
        results = (
            call(q, *(*caches, None)[:2], *metadata, **arrays) for q, *caches, metadata, arrays in arguments
        )
        return [[np.asarray(x).astype(np.float32) for x in each] for each in results]

    if where.islower():
        return run(where)
    return emulator.call(run, jax_attn.Pallas(gpu=where, num_sms=3), gpu=where, seed=len(inputs))[0]


def exact(case, inputs):
    expected = rule.expect_call(rule.call_of(case, inputs), plain=False)
    return expected.out.numpy(), expected.lse.numpy()


@pytest.mark.parametrize(
    ("where", "case"),
    [
        setting("prompts", "xla", quick=True),
        setting("prompts", "H100", quick=True),
        setting("drafts", "H100", DRAFTS, quick=True),
        *(setting("prompts", where) for where in ("A100", "B200")),
        setting("prompts", "interpret", kv_lens=(150,), q_lens=(9,)),
        *(setting("alibi", where, scale=1.0, alibi="heads", sinks=True) for where in ("xla", "H100")),
        *(setting("traced", where, scale=-3.0, traced_scale=True) for where in ("xla", "H100", "A100")),
        setting("traced-drafts", "H100", DRAFTS, scale=-3.0, traced_scale=True, sinks=True),
    ],
)
def test_a_huge_score_gives_the_value_of_the_largest_key(where, case):
    """From 10^7 up to float32's largest, and again with every score far below 0."""
    inputs = []
    for largest in 1e7, 1e8, 1e9, 1e10, 1e20, 1e30, 3e38:
        for sign in None, -math.copysign(1, case.scale or 1):
            each = case.inputs()
            q, k = (each.q, each.k_cache) if sign is None else (sign * each.q.abs(), each.k_cache.abs())
            # The product must be finite before the scale too.
            top = float((q.flatten(0, 1).double() @ k.flatten(0, 2).double().T).abs().max())
            factor = math.sqrt(largest / top / max(abs(case.scale or 1), 1))
            inputs.append(dataclasses.replace(each, q=q * factor, k_cache=k * factor))
    for each, (out, lse) in zip(inputs, attend(where, case, inputs), strict=True):
        want_out, want_lse = exact(case, each)
        np.testing.assert_allclose(out, want_out, rtol=2**-7, atol=2**-7)
        np.testing.assert_allclose(lse, want_lse, rtol=1e-5)


@pytest.mark.parametrize(
    ("where", "case"), [setting("prompts", each, quick=each != "B200") for each in ("xla", "H100", "B200")]
)
def test_equal_huge_scores_share_their_weight_evenly_over_unequal_splits(where, case):
    each = case.inputs()
    each = dataclasses.replace(
        each, q=torch.full_like(each.q, 3e5), k_cache=torch.full_like(each.k_cache, 7e4)
    )
    ((out, _),) = attend(where, case, [each])
    np.testing.assert_allclose(out, exact(case, each)[0], rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize(
    ("where", "case"),
    [
        *(setting("prompts", where, scale=1.0) for where in ("xla", "H100", "A100", "B200")),
        setting("drafts", "H100", DRAFTS, scale=1.0),
    ],
)
def test_large_scores_that_are_exact_keep_their_ratios_between_tiles_and_splits(where, case):
    inputs = []
    for base in 2.0**14, 2.0**20, 2.0**23:
        each = case.inputs()
        q, k = torch.zeros_like(each.q), torch.zeros_like(each.k_cache)
        q[..., :2], k[..., 0], k[..., 1] = 1, base, torch.arange(len(k))[:, None, None] % 7
        inputs.append(dataclasses.replace(each, q=q, k_cache=k))
    for each, (out, _) in zip(inputs, attend(where, case, inputs), strict=True):
        np.testing.assert_allclose(out, exact(case, each)[0], rtol=2**-7, atol=2e-3)


@pytest.mark.parametrize(
    ("where", "case"), [setting("fp8", "H100", head_dim=128, scale=-0.1, kv_dtype="float8_e4m3fn")]
)
def test_queries_of_any_magnitude_survive_float16(where, case):
    """Neighbouring rows lie up to 10^75 apart. One is 0, and one has a NaN."""
    each = case.inputs()
    sizes = torch.logspace(-40, 35, len(each.q) * case.q_heads, dtype=torch.float64)
    sizes = sizes[torch.randperm(len(sizes), generator=torch.Generator().manual_seed(0))].reshape(
        len(each.q), -1, 1
    )
    q = (each.q * sizes).to(each.q.dtype)
    q[3, 1], q[4, 2, 7] = 0, math.nan
    each = dataclasses.replace(each, q=q)
    ((out, lse),), (want_out, want_lse) = attend(where, case, [each]), exact(case, each)
    np.testing.assert_allclose(out, want_out, rtol=2**-7, atol=2**-7)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=1e-5)


def assert_only_those_who_see_it_change(where, case):
    clean = case.inputs()
    inputs, lengths = [clean], case.kv_lens
    for value, places in [
        (math.inf, [(0, lengths[0] - 1)]),
        (math.nan, [(0, lengths[0] - 2), (1, lengths[1] - 1)]),
        (
            -math.inf,
            [(0, max(lengths[0] - case.q_lens[0] - 1199, 0)), (1, lengths[1] - 2)],
        ),  # a window's edge
    ]:
        each = case.inputs()
        for seq, key in places:
            page, slot = each.page_table[seq, key // case.page_size], key % case.page_size
            each.caches[-1][page, slot, 0, 5] = value
        inputs.append(each)
    (before, lse_before), *results = attend(where, case, inputs)
    for each, (out, lse) in zip(inputs[1:], results, strict=True):
        want_out, want_lse = exact(case, each)
        untouched = np.isfinite(want_out)
        assert 0 < (~untouched).any(axis=(1, 2)).sum() < len(out) or case.tree_columns or case.key_range
        if case.latent:  # The value is a key too, whose score may be -inf.
            rows = (want_lse == exact(case, clean)[1]).all(axis=1)
            out, untouched, before_here = out[rows], untouched[rows], before[rows]
        else:
            np.testing.assert_array_equal(lse, lse_before)
            before_here = before
        np.testing.assert_array_equal(np.isfinite(out), untouched)
        np.testing.assert_array_equal(out[untouched], before_here[untouched])


@pytest.mark.parametrize(
    ("where", "case"),
    [
        setting("prompts", "xla", quick=True),
        setting("tree", "xla", quick=True, **TREE),
        setting("prompts", "H100", quick=True),
        setting("drafts", "H100", DRAFTS, quick=True),
        *(setting("prompts", where) for where in ("A100", "B200")),
        setting("fp8-tree", "B200", head_dim=256, **TREE, **E5M2),
        setting("latent", "B200", DRAFTS, q_heads=16, head_dim=576, v_head_dim=512, latent=True),
        setting("prompts", "interpret", kv_lens=(9, 7), q_lens=(3, 3)),
        setting("one-wave", "H100", kv_lens=(200, 70), q_lens=(17, 3), head_dim=128),
        setting("window-and-gathers", "H100", head_dim=80, page_size=1, window_size=(1200, 0)),
        setting("fp8", "H100", window_size=(1200, 0), **E5M2),
        setting("fp8-drafts", "A100", DRAFTS, window_size=(1200, 0), **E5M2),
        setting("tree", "H100", **TREE),
        setting("tree-drafts", "H100", DRAFTS, **TREE),
        setting("ranges-in-two-passes", "A100", head_dim=320, key_range="blocks"),
        setting("latent-drafts", "H100", DRAFTS, head_dim=72, v_head_dim=64, latent=True),
        setting("among-empty-slots", "H100", **AMONG_EMPTY_SLOTS),
    ],
)
def test_a_non_finite_value_changes_no_bit_of_a_query_that_cannot_see_it(where, case):
    assert_only_those_who_see_it_change(where, case)


def test_nor_does_it_on_the_xla_path_of_an_accelerator(monkeypatch):
    monkeypatch.setattr(blocking, "CPU", blocking.ACCELERATOR)
    assert_only_those_who_see_it_change("xla", dataclasses.replace(PROMPTS, q_lens=(39, 3)))
