import dataclasses
import itertools
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jax_attn
from bench._src.qualify import (
    ampere,
    checks,
    goals,
    hardware,
    plan,
    sanitizer,
    timed_cases,
)
from bench._src.qualify.record import BesideFa2
from bench._src.shape import Published
from bench._src.suites import NAMES, Suite
from bench._src.suites.suite import uniform
from jax_attn._src.scheduler.stream_k import UNSPLIT
from jax_attn._tools import tuning
from parity._tools import Case, all_cases
from tests.bench import made_up
from tests.jax_attn.kernels import walks


def planned(suites=None, memory=80 * 2**30, card="H100"):
    return plan.batches(plan.GPU, suites or timed_cases.suites(), memory, card)


def tasks_of(batches, *stages):
    return [task for batch in batches for task in batch.tasks if not stages or task.stage in stages]


def timed_early(batches):
    """Before the stage that follows the last goal's time."""
    tasks = itertools.takewhile(lambda task: task.stage != "program", tasks_of(batches))
    return [each.blank for each in tasks if each.blank]


@pytest.fixture(scope="module")
def batches():
    return planned()


def test_the_gpu_plan_can_be_sent_to_children_and_leaves_no_built_in_case_out(batches):
    tasks = tasks_of(batches)
    assert len({(each.stage, each.name) for each in tasks}) == len(tasks)
    assert {each.stage for each in tasks} == {*plan.STAGES, "provenance"}
    pickle.dumps(batches)
    parity = {each.name for each in tasks if getattr(each.run, "func", None) is checks.parity}
    assert parity >= set(all_cases("full")) >= {"field/huge-pool-decode", "field/huge-pool-prefill"}


def test_first_comes_parity_of_each_kernel_then_a_time_for_each_suites_goal_then_the_variants(batches):
    first, features, timed, plain, *_ = batches
    parity = tasks_of([first, features], "smallest", "features")
    assert {each.kernel for each in parity} == set(hardware.KERNELS)
    assert all(len(each.tasks) <= each.children for each in (first, features)) and timed.children == 1
    assert [each.name for each in tasks_of([first], "provenance")] == ["code-hash", "ptxas"]
    assert {each.blank.suite for each in timed.tasks} == {goal.suite for goal in goals.GOALS}
    compared = {each.name.partition("/")[0] for each in tasks_of(batches, "timing") if "=" in each.name}
    assert (
        compared
        == {each.name.partition("/")[0] for each in plain.tasks}
        >= {"overlap=false", "fused_append=false"}
    )
    assert {each.blank.suite for each in tasks_of(batches) if each.blank} >= {*NAMES, "xla-path"}


def test_the_early_times_decide_every_goal(batches):
    blanks, timed = timed_early(batches), dataclasses.replace(made_up.outcome(5), peak_bytes=9)
    found = made_up.results({"pallas": 1, "peer": 1})
    found.measurements = [
        dataclasses.replace(each, outcomes={"pallas": timed, "peer": timed}) for each in blanks
    ]
    assert [each.goal for each in goals.standings(found) if each.value is None] == []


def test_a_b200_times_its_own_goals_first():
    blanks = [each.blank for each in planned(card="B200")[2].tasks[:3]]
    own = [goal for goal in goals.GOALS if goal.card == "B200"]
    assert [goal.covers(each.case) for goal, each in zip(own, blanks, strict=True)] == [True] * 3


@pytest.mark.parametrize(("card", "prefill"), [("H100", "prefill"), ("B200", "tcgen05")])
def test_every_switch_of_a_cards_kernels_has_a_variant(card, prefill):
    tuned = tuning.look_up(card, 128)
    switches = {
        name
        for entry in (getattr(tuned, prefill), tuned.decode)
        for name, x in vars(entry).items()
        if isinstance(x, bool)
    }
    checked = {each.name.partition("=")[0] for each in tasks_of(planned(card=card), "variants")}
    assert switches == checked


def test_an_h100_checks_sanitizes_and_times_the_other_cards_kernels(batches):
    names = {each.name.partition("/")[0] for each in tasks_of(batches, "ampere")}
    assert names == {"A100", "L40S", "repeat", *sanitizer.TOOLS}
    assert [each.run.func for each in tasks_of(batches, "ampere-timing")] == [ampere.compare] * 2
    lines = [str(BesideFa2("case", 1.05, made_up.outcome(10), made_up.outcome(us))) for us in (10.4, 10.6)]
    assert lines == ["case: 1.04 times its speed; 1.05 is missed", "case: 1.06 times its speed; 1.05 is met"]


def test_a_smaller_card_gets_a_plan_that_fits_it_and_its_published_table():
    case = uniform(2, 1, 64, published=Published(12.5, "NVIDIA A10", "vLLM"))
    batches = planned(timed_cases.suites(Suite("decode-grid", "", [case])), 22 * 2**30, "L40S")
    assert not tasks_of(batches, "model", "ampere")
    assert [batch.children for batch in batches if tasks_of([batch], "workloads")] == [2]
    assert {each.name.partition("/")[0] for each in tasks_of(batches, "variants")} == {
        "fused_append=false",
    }
    assert case in [each.blank.case for each in batches[2].tasks]


H100 = jax_attn.Pallas(gpu="H100")


@pytest.fixture
def launches(monkeypatch):
    """For a case, each kernel's name, and whether it has partials."""
    found = []

    def kernel(body, *, kernel_name, out_type=(), **_):
        found.append((kernel_name, any(len(x.shape) == 4 for x in jax.tree.leaves(out_type))))
        return lambda *_: jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), out_type)

    def of(case, implementation=H100):
        array, batch, rows = jax.ShapeDtypeStruct, len(case.kv_lens), sum(case.query_counts)
        q, new = (array((rows, heads, case.head_dim), case.dtype) for heads in (case.q_heads, case.kv_heads))
        pool = array((9999, case.page_size, case.kv_heads, case.head_dim), case.kv_dtype or case.dtype)
        shapes = (batch, max(case.page_counts)), (batch,), *[(batch + 1,)] * bool(case.q_lens)
        step = partial(jax_attn.append_and_attend, implementation=implementation, num_splits=case.num_splits)
        found.clear()
        jax.eval_shape(step, q, pool, pool, new, new, *(array(shape, "int32") for shape in shapes))
        return list(found)

    monkeypatch.setattr(plgpu, "kernel", kernel)
    jax.clear_caches()  # A cached trace launches nothing.
    yield of
    jax.clear_caches()  # They would keep what was traced without the kernels.


def test_a_task_is_evidence_for_the_kernel_that_it_launches(launches):
    edges = [
        ((8,), 8, 128),
        ((8,), 9, 128),
        ((4,), 8, 256),
        ((5,), 8, 256),
        ((8,) * 8, 1, 128),
        ((8,) * 9, 1, 128),
        ((4,) * 300, 1, 128),
    ]
    cases = [
        Case(name=str(n), q_lens=n, kv_lens=n, q_heads=heads, kv_heads=1, head_dim=size)
        for n, heads, size in edges
    ]
    for case in *cases, *plan.SMALLEST:
        assert plan.kernel_of(case) in [name for name, *_ in launches(case)], case
    assert list(map(plan.kernel_of, plan.SMALLEST)) == ["paged_prefill", "paged_decode"] * 2


def test_a_servers_calls_are_timed_early_with_cu_q_lens_and_an_append(batches):
    cases = [each.case for each in timed_early(batches) if each.suite == "server-calls"]
    assert all(case.append for case in cases)
    assert {(case.decode, case.empty_rows > 0) for case in cases} == {(a, b) for a in (0, 1) for b in (0, 1)}


@pytest.mark.parametrize("stages", [("smallest", "sanitizer"), ("repeat",)], ids="-".join)
def test_a_stage_reaches_every_way_of_sharing_out_the_work(batches, launches, stages):
    def cases_of(stage):
        runs = (each.run for each in tasks_of(batches, stage))
        return {(pickle.loads(run.args[1]) if stage == "sanitizer" else run).args[0] for run in runs}

    cases = {case.name: case for case in set.intersection(*map(cases_of, stages))}
    assert cases["decode-stream-k"].append and cases["decode-speculative"].append
    assert launches(cases["decode-stream-k"]) == [("paged_decode", True)]
    assert launches(cases["decode-speculative"]) == [("paged_decode", True)]
    assert launches(cases["decode-unsplit"]) == [("paged_decode", False)]

    case = cases["prefill-split-kv"]
    at = walks.Setting(case.kv_heads, case.q_heads // case.kv_heads, capacity=max(case.page_counts) * 64)
    walk = walks.prefill(at, case.q_lens, case.kv_lens, sum(case.q_lens))
    narrow_when_cut = {len(split.rows) * at.group <= 64 for split in walk.splits if split.partial != UNSPLIT}
    assert narrow_when_cut == {True, False}
