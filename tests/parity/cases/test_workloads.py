import dataclasses

import pytest

from parity._src import runner
from parity._src.cases import suites, workloads

pytestmark = pytest.mark.optimised


def test_prefill_replays_each_recorded_call_both_ways():
    cases = workloads.prefill("full")
    assert len(cases) == 2 * 19
    for call, served, recorded in zip(workloads.PREFILL_CALLS, cases[:19], cases[19:], strict=True):
        for case in (served, recorded):
            assert (sum(case.q_lens), len(case.q_lens), sum(case.page_counts) + case.spare_pages) == call
            assert case.spare_pages >= 0 and min(case.q_lens) > 0
        assert served.kv_lens == served.q_lens == recorded.q_lens == recorded.page_counts
        assert {length % 64 for length in recorded.kv_lens} == {1}


def test_decode_steps_start_from_an_empty_cache():
    (case,) = workloads.decode_steps("cpu")
    assert [step.kv_lens.tolist() for step in case.each_step()] == [[n] * 4 for n in range(1, 1025)]


def test_the_grid_sample_reaches_four_gib_and_no_further():
    sizes = [sum(case.kv_lens) * case.kv_heads * 128 * 2 * 2 for case in workloads.decode_grid("full")]
    assert max(sizes) == 4 * 2**30


@pytest.mark.parametrize("size", ["full", "cpu", "interpreter"])
def test_names_are_unique_and_a_case_says_so_if_scaled(size):
    full, cases = suites.all_cases("full"), suites.all_cases(size)
    assert len(cases) == sum(len(suite(size)) for suite in suites.SUITES.values())
    for name, case in cases.items():
        unchanged = dataclasses.replace(case, edits=()) == dataclasses.replace(full[name], edits=())
        assert unchanged == (case.scaled == ""), name


def every(implementation, size, sample):
    """The suites that have no file of their own. Of the many alike prefills, every second."""
    for number, (name, case) in enumerate(suites.all_cases(size).items()):
        if name in sample or name.startswith(("steps/", "grid/", *["prefill/"] * (number % 2))):
            marks = () if name in sample else pytest.mark.full
            yield pytest.param(case, implementation, id=f"{implementation}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("case", "implementation"),
    [
        *every("xla", "cpu", {"grid/b4-kv1024-h32x8"}),
        *every("interpret", "interpreter", {"prefill/served-07-q874-b3"}),
    ],
)
def test_workload(case, implementation):
    result = runner.run_case(case, implementation)
    assert result.status == "passed", result.record()
    assert [step.cache_matches for step in result.steps] == [True] * case.steps
