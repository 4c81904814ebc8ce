"""Each option alone, and in combinations, on both implementations."""

import dataclasses

import pytest

from parity._src import rule, runner
from parity._src.cases import options


def every_case():
    for number, case in enumerate(options.cases("cpu")):
        yield pytest.param(case, "xla", id=f"xla-{case.name}", marks=pytest.mark.full if number % 13 else ())
    for case in options.cases("interpreter"):
        yield pytest.param(case, "interpret", id=f"interpret-{case.name}", marks=pytest.mark.full)


@pytest.mark.parametrize(("case", "implementation"), list(every_case()))
def test_matches_the_reference(case, implementation):
    result = runner.run_case(case, implementation)
    assert result.status == "passed", result.record()


def test_only_the_invalid_cases_expect_nan():
    expected = {case.name: rule.expect(case, case.inputs()) for case in options.cases("interpreter")}
    assert {name[8:].rpartition("-")[0] for name, answer in expected.items() if answer.out.isnan().any()} == {
        "layer-out-of-range",
        "page-start-negative",
        "pages-past-flat-table",
        "q-offset-too-far",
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
    ],
)
def test_ignoring_the_option_fails_its_case(name, option, kernel):
    (case,) = (case for case in options.cases("interpreter") if case.name == f"options/{name}-{kernel}")
    call = rule.call_of(case, case.inputs())
    ignoring = rule.expect_call(dataclasses.replace(call, **{option: None}))
    assert not rule.expect_call(call).judge(ignoring.out).passed
