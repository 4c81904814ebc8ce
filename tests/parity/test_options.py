"""Each option alone, and in combinations, on XLA and on the compiled kernels."""

import dataclasses

import pytest

from parity._src import rule, runner
from parity._src.cases import options
from tests import emulator
from tests.emulator import covering
from tests.gate.environments import needs_linux


def sampled(number, step, *values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.full if number % step else ())


# An option alone has a case of decode and then one of prefill. They share XLA's code, and take turns.
ON_XLA = [
    case for n, case in enumerate(options.cases("cpu")) if n % 4 in (0, 3) or n >= 2 * len(options.ALONE)
]


@pytest.mark.parametrize("case", [sampled(n, 10, case, name=case.name) for n, case in enumerate(ON_XLA)])
def test_xla_matches_the_reference(case):
    result = runner.run_case(case, "xla")
    assert result.status == "passed", result.record()


@needs_linux
@pytest.mark.parametrize(
    ("gpu", "kernel", "case"),
    [sampled(n, 17, *row, name=f"{row[0]}-{row[2].name}") for n, row in enumerate(covering.cases())],
)
def test_the_compiled_kernels_match_the_reference(gpu, kernel, case):
    emulator.check(case, covering.in_turn(gpu, case.seed), kernel=kernel, seed=case.seed)


def test_those_cases_put_every_value_on_every_group_of_cards_and_kernel():
    factors = covering.SIZES | covering.OPTIONS
    every = {
        (gpu, kernel, name, value)
        for gpu in covering.GPUS
        for kernel in covering.KERNELS
        for name, values in factors.items()
        for value in values
    }
    had = {
        (gpu, kernel, name, getattr(case, name)) for gpu, kernel, case in covering.cases() for name in factors
    }
    assert every == had
    reached = {(covering.in_turn(gpu, case.seed), kernel) for gpu, kernel, case in covering.cases()}
    assert len(reached) == sum(map(len, covering.GPUS.values())) * len(covering.KERNELS)


# What no combination has: invalid or extreme values. And `batch_invariant`, which changes the kernel.
EDGES = {
    "sinks": "H100",
    "fp8-saturating": "L40S",
    "layer-out-of-range": "A100",
    "page-start-negative pages-past-flat-table": "H100",
    "q-offsets-outside q-offset-too-far": "H100",
    "batch-invariant": "H100 A100 L40S",
}


@needs_linux
@pytest.mark.full
@pytest.mark.parametrize("kernel", covering.KERNELS)
@pytest.mark.parametrize(
    ("names", "gpu"), [(names, gpu) for names, gpus in EDGES.items() for gpu in gpus.split()]
)
def test_the_compiled_kernels_at_the_edges(names, gpu, kernel):
    cases = {case.name: case for case in options.cases("interpreter")}
    for name in names.split():
        emulator.check(cases[f"options/{name}-{kernel}"], gpu)


# On an H100. Combination 1 is speculative decode, and 2 is decode.
# `test_hopper_routes.py` has the wide heads.
MASKS_AND_WIDTHS = """
    tree-window-alibi-prefill latent-16-heads-decode masks-05 masks-03
    traced-window-decode traced-window-prefill traced-window-negative-prefill chunk-decode chunk-prefill
    key-range-scattered-decode key-range-scattered-prefill tree-too-narrow-prefill
    narrow-v-decode latent-fp8-decode latent-16-heads-prefill
    head-dim-8-prefill head-dim-72-decode head-dim-112-prefill head-dim-160-decode head-dim-512-decode
    masks-00 masks-01 masks-02 masks-07
""".split()  # noqa: SIM905


@needs_linux
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.full if n > 2 else ()) for n, name in enumerate(MASKS_AND_WIDTHS)],
)
def test_the_compiled_kernels_with_each_mask_and_width(name):
    (case,) = (case for case in options.cases("cpu") if case.name == f"options/{name}")
    for seed in range(1 if case.head_dim > 256 else 3):  # Other trees and ranges, for one compilation.
        emulator.check(dataclasses.replace(case, seed=case.seed + seed), seed=seed)


def test_only_the_invalid_cases_expect_nan():
    expected = {case.name: rule.expect(case, case.inputs()) for case in options.cases("interpreter")}
    assert {name[8:].rpartition("-")[0] for name, answer in expected.items() if answer.out.isnan().any()} == {
        "fp8-saturating",  # It appends an Inf.
        "layer-out-of-range",
        "page-start-negative",
        "pages-past-flat-table",
        "q-offset-too-far",
        "traced-window-negative",
        "tree-too-narrow",
    }


@pytest.mark.parametrize("kernel", ["decode", "prefill"])
@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("softcap", "softcap"),
        ("alibi", "alibi_slopes"),
        ("sinks", "sinks"),
        ("fp8-e4m3fn", "k_scale"),
        ("fp8-e5m2", "v_scale"),
        ("q-offsets", "q_offsets"),
        ("traced-scale", "scale"),
        ("chunk", "attention_chunk"),
        ("key-range-scattered", "key_range"),
    ],
)
def test_ignoring_the_option_fails_its_case(name, option, kernel):
    (case,) = (case for case in options.cases("interpreter") if case.name == f"options/{name}-{kernel}")
    call = rule.call_of(case, case.inputs())
    ignoring = rule.expect_call(dataclasses.replace(call, **{option: None}))
    assert not rule.expect_call(call).judge(ignoring.out).passed
