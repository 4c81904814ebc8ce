import dataclasses

import pytest

from bench._src import backends
from bench._src.backends import jitted_step
from bench._src.suites.suite import uniform
from bench._src.timing import inputs
from bench._src.timing.measure import measure
from bench._src.work import useful

FORKS = uniform(4, 1, 40, q_heads=2, kv_heads=1, page_size=16, forks=2, shared_len=39, append=True)


def test_every_case_comes_without_share_prefixes_and_with_it(listed):
    cases = listed("--suite=rollouts", "--heads=8/1")
    assert len(cases) == 14 and (cases[0]["forks"], cases[0]["shared_len"]) == (16, 8192)
    for plain, once in zip(cases[::2], cases[1::2], strict=True):
        assert not plain["share_prefixes"] and plain["kv_heads"] == 1
        assert once == plain | {"name": plain["name"] + "-once", "share_prefixes": True}


@pytest.mark.parametrize("once", [False, True])
def test_forks_share_whole_pages_and_the_option_reaches_the_call(once, monkeypatch):
    problem, _ = inputs.pose(dataclasses.replace(FORKS, share_prefixes=once), "cpu")
    table = problem.page_table.tolist()
    assert [row[:2] for row in table] == [table[0][:2]] * 2 + [table[2][:2]] * 2
    assert len(problem.page_table.unique()) == 8
    monkeypatch.setattr(jitted_step, "step", lambda *_, **options: options)
    assert backends.ours("xla", "xla").prepare(problem).get("share_prefixes", False) == once


@pytest.mark.parametrize(("window", "tokens"), [(-1, 32), (9, 2), (3, 0)])
def test_a_shared_page_counts_once(window, tokens):
    case = dataclasses.replace(FORKS, window_size=(window, 0))
    alone = useful(dataclasses.replace(case, forks=1))
    assert useful(case) == dataclasses.replace(alone, bytes=alone.bytes - 2 * tokens * case.token_bytes)


@pytest.mark.full
def test_a_forked_case_is_checked_and_timed():
    case = dataclasses.replace(FORKS, share_prefixes=True)
    (outcome,) = measure(case, [backends.ours("xla", "xla")], "cpu").values()
    assert outcome.status == "ok" and outcome.timing
