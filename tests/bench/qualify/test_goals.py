import dataclasses

import pytest

from bench._src.qualify import goals, timed_cases
from bench._src.results import Outcome, Status
from bench._src.sources import ROOT
from bench._src.suites.suite import uniform
from bench._src.work import useful
from tests.bench import made_up

H100 = dataclasses.replace(made_up.GPU, device_kind="NVIDIA H100 80GB HBM3")
SMALL = uniform(1, 1, 64)


def standings(suite, cases, *rows, environment=H100, card="H100"):
    """Those of the suite's goals."""
    found = goals.standings(made_up.results(*rows, cases=cases, environment=environment, suite=suite))
    return [
        each
        for each, goal in zip(found, goals.GOALS, strict=True)
        if (goal.suite, goal.card) == (suite, card)
    ]


@pytest.mark.parametrize(("us", "words"), [(7.5, "met: 7.5 on"), (10, "missed: by 25.0%, with 10 on")])
def test_the_step_is_judged_by_its_warm_time_at_1024_tokens(us, words):
    (found,) = standings("kvcache-steps", [timed_cases.LAST_STEP, SMALL], {"pallas": us}, {"pallas": 99})
    assert words in str(found) and (found.value, found.cases) == (us, [timed_cases.LAST_STEP.name])


@pytest.mark.parametrize(("rate", "words"), [(720, "met: 720 on"), (630, "missed: by 10.0%")])
def test_prefill_is_judged_by_its_cold_rate(rate, words):
    cold_us = useful(timed_cases.LONG_PREFILL).flops / rate / 1e6
    (found,) = standings("prefill-grid", [timed_cases.LONG_PREFILL], {"pallas": cold_us / 2})
    assert words in str(found)


def test_decode_is_judged_against_the_fastest_peer_of_each_case():
    rows = {"pallas": 200, "xla": 1, "a": 400, "b": 500}, {"pallas": 10, "xla": 1, "a": 30, "b": 8}
    rate, large, mean, worst = found = standings("decode-grid", [timed_cases.LARGE_DECODE, SMALL], *rows)
    assert [each.state for each in found] == ["missed", "met", "met", "missed"]
    assert rate.value == pytest.approx(useful(timed_cases.LARGE_DECODE).bytes / 400e3)
    assert (large.value, mean.value, worst.value) == pytest.approx((2, 1.6**0.5, 0.8))
    assert mean.detail.endswith("on 2 cases, against a, b")


def test_each_decode_goal_is_judged_on_its_own_case():
    suite = timed_cases.DECODE_GOALS
    found = standings(suite.name, suite.cases, *({"pallas": us} for us in (350, 198, 700, 7, 30)))
    assert [(each.target, each.value, each.state) for each in found] == [
        (180, 198, "missed"),
        (0.9, 0.5, "missed"),
        (8, 7, "met"),
        (30, 30, "met"),
    ]
    alone = standings(suite.name, suite.cases[2:3], {"pallas": 700})
    assert {each.state for each in alone} == {"unmeasured"} and "pages of 64" in alone[1].detail


def test_each_prefill_goal_is_judged_on_its_own_case():
    suite = timed_cases.PREFILL_GOALS
    found = standings(suite.name, suite.cases, *({"pallas": us, "a": 100} for us in (90, 100, 200, 50)))
    assert [(each.value, each.state) for each in found] == [(0.9, "met"), (0.5, "missed"), (2, "met")]


def test_share_prefixes_is_judged_beside_the_same_case_without_it():
    suite = timed_cases.ROLLOUTS
    found = standings(suite.name, suite.cases, *({"pallas": us} for us in (450, 100, 700, 736)))
    assert [(each.value, each.state) for each in found] == [(4.5, "met"), (700 / 736, "missed")]
    assert [case.forks for case in suite.cases] == [16, 16, 1, 1]


def test_mla_is_judged_by_its_bytes_with_few_heads_and_by_its_products_with_many():
    suite = timed_cases.MLA_GOALS
    many, few = standings(suite.name, suite.cases, {"pallas": 200}, {"pallas": 250})
    pool, scores = 128 * 8192 * 576 * 2, 128 * 8192 * 128
    assert (few.state, few.value) == ("missed", pytest.approx(pool / 400e3, rel=0.01))
    assert (many.state, many.value) == ("missed", pytest.approx(2 * scores * (576 + 512) / 500e6))


@pytest.mark.parametrize(
    ("suite", "times", "values"),
    [
        (timed_cases.INVARIANT, (90, 100, 80, 100, 95, 100), [0.8]),
        (timed_cases.MASKS, (96, 100, 45, 50), [0.96, 0.9]),
        (timed_cases.EIGHT_BIT, (360, 180, 200, 3000, 4000, 1000), [1099.579, 1.8, 0.75]),
        (timed_cases.SPARSE, (100, 1000), [365.072, 584.116]),
        (timed_cases.WIDE_HEADS, (50, 200), [2, 0.5]),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_each_feature_is_judged_on_its_own_cases(suite, times, values):
    found = standings(suite.name, suite.cases[: len(times)], *({"pallas": us, "a": 100} for us in times))
    assert [each.value for each in found] == pytest.approx(values, rel=1e-5)


@pytest.mark.parametrize(("peak", "state"), [(1000, "met"), (1200, "missed"), (None, "unmeasured")])
def test_training_is_judged_beside_the_peers_and_by_the_growth_of_its_memory(peak, state):
    sizes = (80, None), (200, peak), (100, None), (1, None), (1, 100)
    ours = (dataclasses.replace(made_up.outcome(us), peak_bytes=size) for us, size in sizes)
    suite = timed_cases.TRAINING
    backward, forward, memory = standings(
        suite.name, suite.cases[:5], *({"pallas": x, "a": 100} for x in ours)
    )
    assert (backward.value, forward.value, memory.state) == (0.5, 1, state)


def test_a_goal_counts_only_on_its_own_card():
    b200, suite = dataclasses.replace(H100, device_kind="NVIDIA B200"), timed_cases.DECODE_GOALS
    states = {
        (card, device.device_kind[7:11]): found[0].state
        for card in ("H100", "B200")
        for device in (H100, b200)
        if (
            found := standings(
                suite.name, suite.cases[:2], *[{"pallas": 160}] * 2, environment=device, card=card
            )
        )
    }
    assert states == dict.fromkeys(states, "unmeasured") | {
        ("H100", "H100"): "met",
        ("B200", "B200"): "missed",
    }


def test_the_docs_state_every_goal():
    page = (ROOT / "docs/qualification.md").read_text("utf-8")
    assert [
        goal for goal in goals.GOALS if f"| {goal.name} | {goal.unit.of(goal.target)} |" not in page
    ] == []


@pytest.mark.parametrize(
    ("rows", "changes", "why"),
    [
        ([{"pallas": 1, "a": 2}], {"platform": "cpu"}, "this ran on a CPU"),
        ([{"pallas": 1, "a": 2}], {"device_kind": "NVIDIA H200"}, "it is for the H100; this card gave 2 on"),
        ([{"pallas": 1, "a": Outcome(Status.ERROR)}], {}, "no peer has a time"),
        ([{"pallas": 1, "a": 2}, {"pallas": Outcome(Status.WRONG, "off"), "a": 2}], {}, "(wrong: off)"),
        ([{"pallas": Outcome(Status.UNSUPPORTED), "xla": 1, "a": 2}], {}, "the kernels have no time"),
    ],
)
def test_what_does_not_show_a_goal_leaves_it_unmeasured(rows, changes, why):
    (found,) = standings("trace", None, *rows, environment=dataclasses.replace(H100, **changes))
    assert found.state == "unmeasured" and why in found.detail
