"""The suites for top-k, 8-bit formats and training."""

import dataclasses

import jax
import pytest
import torch

import jax_attn
from parity._src import runner
from parity._src.cases import suites
from parity._src.commands import run_table

CASES = {case.name: case for name in ("topk", "scaled", "training") for case in suites.SUITES[name]("cpu")}
QUICK = ("topk/deepseek-decode",)
ON_XLA = (
    *("topk/deepseek-decode", "topk/blocks-prefill", "topk/bad-page-prefill"),
    *("scaled/int8-groups-prefill", "scaled/infinite-value-decode", "scaled/fp8-queries-prefill"),
    *("training/forks-decode", "training/steps"),
)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.full] * (x not in QUICK)) for x in ON_XLA]
)
def test_xla_matches_the_reference(name):
    result = runner.run_case(CASES[name], "xla")
    assert result.status == "passed", result.record()
    assert all(bool(step.gradients) == bool(result.case.gradients) for step in result.steps)


@pytest.mark.full
def test_a_wrong_gradient_fails_a_step_whose_output_is_right():
    def without_dv(q, k, v, *metadata, **options):
        return jax_attn.varlen_attention(q, k, jax.lax.stop_gradient(v), *metadata, **options)

    subject = dataclasses.replace(runner.LIBRARY, varlen_attention=without_dv)
    result = runner.run_case(CASES["training/packed-chunks"], "xla", subject)
    failing = [name for name, worst in result.record()["gradients"].items() if worst["share"] > 1]
    assert (result.status, result.steps[0].verdict.passed, failing) == ("mismatch", True, ["dv"])
    assert "MISMATCH" in (row := run_table.row(result)) and row.count("% at [") == 1 and "dsinks" in row


def test_the_indices_are_awkward_and_all_that_they_leave_out_is_garbage():
    case = CASES["topk/by-head-decode"]
    inputs = dataclasses.replace(case, topk=100, append=False).inputs()
    listed = inputs.arrays["topk_indices"][0].long()
    real = [row[(row >= 0) & (row < 300)] for row in listed]
    assert (listed == -1).any() and (listed >= 300).any() and (real[0].diff() < 0).any()
    assert len(real[0].unique()) < len(real[0])
    assert torch.equal((inputs.page_table[0] >= 0).nonzero()[:, 0], torch.cat(real).unique())
    for head, keys in enumerate(real):
        finite = inputs.k_cache[inputs.page_table[0, torch.cat(real).unique()], 0, head, 0].isfinite()
        assert finite.sum() == len(keys.unique())


def test_scales_differ_widely_and_are_nan_in_unused_slots():
    scales = CASES["scaled/int8-decode"].inputs().scales[1]
    used = scales[scales.isfinite()]
    assert len(used) == 337 * 2 < scales.numel() and used.max() > 500 * used.min()
