import dataclasses
import json
import os
import pickle
import re
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback

import jax_attn
from bench._src import jobs
from bench._src.backends import candidates, command_buffers, jitted_step
from bench._src.process.finding import Finding, Result
from bench._src.qualify import (
    ampere,
    checks,
    command,
    costs,
    goals,
    hardware,
    model_step,
    plan,
    sanitizer,
    timed_cases,
    variants,
)
from bench._src.qualify.record import BesideFa2, Check, Record
from bench._src.qualify.task import Stage, Task
from bench._src.results import Outcome, Status
from bench._src.shape import Published
from bench._src.suites import NAMES, Suite
from bench._src.suites.suite import uniform
from jax_attn._src import cli
from jax_attn._src.kernels.target import Target
from jax_attn._src.scheduler.stream_k import UNSPLIT
from parity._tools import Case, all_cases, runner
from tests.bench import made_up, stand_ins
from tests.jax_attn.kernels import walks

PATIENT = 600
TINY = Case(name="tiny", kv_lens=(9, 3), q_heads=2, kv_heads=1, head_dim=64, window_size=(2, 0), append=True)

# Runs its target as compute-sanitizer does, and finds a race if it is asked to look for one.
SANITIZER = f"""#!{sys.executable}
import subprocess, sys
print("========= COMPUTE-SANITIZER", flush=True)
subprocess.run(sys.argv[sys.argv.index({sys.executable!r}):])
if sys.argv[sys.argv.index("--tool") + 1] == "racecheck":
    print("========= Error: Race reported between Write access at paged_decode+0x1a0")
    print("========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)")
else:
    print("========= ERROR SUMMARY: 0 errors")
"""


def task(run, name=None, limit_s=PATIENT):
    return Task(run, limit_s, name or run.__name__, "paged_decode")


def test_rehearsal_with_every_kind_of_fault(tmp_path, monkeypatch, capsys):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    faulty = runner.Subject(stand_ins.window_off_by_one, jax_attn.append_kv)
    rehearsal = {
        stage.name: stage.tasks for stage in plan.stages(plan.REHEARSAL, timed_cases.suites(), 2**34)
    }
    step, *_, ceilings, custom = rehearsal["timing"]
    stages = [
        Stage(
            "faults",
            [
                task(stand_ins.hangs, limit_s=1),
                dataclasses.replace(task(stand_ins.aborts), blank=step.blank),
                task(partial(stand_ins.reads_record, tmp_path / "rehearsal.json"), "saved"),
            ],
            100,
        ),
        Stage("skipped", [task(stand_ins.passes, "never-started")], 0),
        Stage(
            "sanitizer",
            [
                task(partial(sanitizer.sanitize, tool, pickle.dumps(stand_ins.passes)), tool)
                for tool in sanitizer.TOOLS
            ],
            100,
        ),
        Stage(  # One stage, to start JAX once.
            "kernels",
            [
                task(partial(checks.parity, TINY, "xla", faulty), "wrong"),
                task(partial(checks.parity, TINY, "xla"), "right"),
                *(dataclasses.replace(each, limit_s=PATIENT) for each in (ceilings, custom)),
                *rehearsal["costs"],
            ],
            100,
        ),
    ]
    monkeypatch.setattr(plan, "stages", lambda *_, **__: stages)

    assert command.qualify(tmp_path, time.monotonic(), rehearsal=True) == cli.Exit.MISMATCH

    record = json.loads((tmp_path / "rehearsal.json").read_text())
    by_name = {check["name"]: check for check in record["checks"]}
    assert {name: check["result"] for name, check in by_name.items() if check["result"] != "passed"} == {
        "hangs": "hung",
        "aborts": "crashed",
        "never-started": "left out",
        "racecheck": "failed",
        "wrong": "failed",
    }
    assert by_name["saved"]["detail"].startswith("hung,crashed,left out,")
    assert "Race reported" in by_name["racecheck"]["detail"]
    assert record["ceilings"]["gb_per_s"] > 0 and record["ceilings"]["tflop_per_s"] > 0
    aborted, measurement = record["measurements"]
    assert aborted["fault"].startswith("crashed: the process died")
    assert [each["state"] for each in record["goals"]] == ["unmeasured"] * len(goals.GOALS)
    assert "pallas" not in measurement["outcomes"]
    assert measurement["outcomes"]["sdpa"]["timing"]["latency_us"]["median"] > 0
    assert (record["rehearsal"], record["environment"]["platform"]) == (True, "cpu")
    assert hardware.gpu_records(tmp_path) == []
    assert measurement["case"]["name"] in (tmp_path / "rehearsal.html").read_text()
    printed = capsys.readouterr().out
    assert "skipped: left out by the deadline: never-started" in printed
    assert re.search("flash-attn-4.* could not run", printed)
    assert "rehearsal on the CPU" in printed
    plain, fp8 = (cost["timing"]["latency_us"]["median"] for cost in record["costs"])
    assert f"fp8-e4m3fn: {fp8:,.1f} µs, {fp8 / plain:.2f} times the plain call's" in printed
    assert printed.count("unmeasured: this ran on a CPU") == len(goals.GOALS)


CLEAN = "========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n"
PASSED = Finding(Result.PASSED)


@pytest.mark.parametrize(
    ("output", "finding", "result"),
    [
        (CLEAN, PASSED, Result.PASSED),
        ("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", PASSED, Result.PASSED),
        ("========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", PASSED, Result.FAILED),
        ("========= Invalid __global__ read\n========= ERROR SUMMARY: 10 errors", None, Result.FAILED),
        ("========= ERROR SUMMARY: 1 error\n" + CLEAN, PASSED, Result.FAILED),
        (CLEAN, Finding(Result.FAILED), Result.FAILED),
        (CLEAN, Finding(Result.UNSUPPORTED), Result.UNSUPPORTED),
        (CLEAN, None, Result.CRASHED),
        ("", PASSED, Result.NOT_RUN),
        ("========= Error: Device not supported.\n========= ERROR SUMMARY: 2 errors", None, Result.NOT_RUN),
        ("========= Error: Device not supported.\n" + CLEAN, PASSED, Result.NOT_RUN),
        (
            "========= Error: Target application terminated before first instrumented API call",
            PASSED,
            Result.NOT_RUN,
        ),
    ],
)
def test_only_a_clean_summary_and_a_right_answer_pass_the_sanitizer(output, finding, result):
    assert sanitizer.judge(output, finding).result == result


def test_a_missing_sanitizer_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sanitizer.sanitize("memcheck", pickle.dumps(stand_ins.passes)).result == Result.NOT_RUN


def test_repeat_finds_one_changed_bit(monkeypatch):
    assert checks.repeat(TINY, "xla", 3, "cpu").result == Result.PASSED
    attend, runs = jax_attn.append_and_attend, iter([False, False, True])

    def racy(*args, **options):
        out, lse, *caches = attend(*args, **options)
        slips = io_callback(lambda: next(runs), jax.ShapeDtypeStruct((), bool))
        return out, lse.at[0, 0].set(jnp.where(slips, jnp.nextafter(lse[0, 0], 99), lse[0, 0])), *caches

    monkeypatch.setattr(jax_attn, "append_and_attend", racy)
    assert checks.repeat(TINY, "xla", 3, "cpu") == Finding(Result.FAILED, "run 3 has other bits than run 1")


@pytest.mark.parametrize(("spoilt", "detail"), [(0, "output used"), (3, "the caches differ")])
def test_repeat_fails_an_answer_that_is_always_the_same_and_wrong(monkeypatch, spoilt, detail):
    attend = jax_attn.append_and_attend

    def wrong(*args, **options):
        return [-each if i == spoilt else each for i, each in enumerate(attend(*args, **options))]

    monkeypatch.setattr(jax_attn, "append_and_attend", wrong)
    found = checks.repeat(TINY, "xla", 2, "cpu")
    assert found.result == Result.FAILED and detail in found.detail


@pytest.mark.full
@pytest.mark.parametrize("option", costs.OPTIONS)
def test_every_option_can_be_timed(option):
    assert costs.measure(dataclasses.replace(TINY, append=False), option, "xla").value.us > 0


def test_an_option_that_is_wrong_gets_no_time(monkeypatch):
    attend = jax_attn.paged_attention
    monkeypatch.setattr(jax_attn, "paged_attention", lambda *args, sinks, **rest: attend(*args, **rest))
    found = costs.measure(dataclasses.replace(TINY, append=False), "sinks-window", "xla")
    assert (found.result, found.value) == (Result.FAILED, None)


@pytest.mark.full
def test_a_model_step_is_timed_both_ways_and_only_if_they_agree(monkeypatch):
    found = model_step.measure(model_step.TINY, "xla")
    assert list(found.value.timings) == ["jax_attn", "gather, xla backend"]
    assert str(found.value).count("µs to the result") == 2
    monkeypatch.setattr(
        jax_attn, "append_and_attend", partial(jax_attn.append_and_attend, window_size=(63, 0))
    )
    found = model_step.measure(model_step.TINY, "xla")
    assert (found.result, found.value) == (Result.FAILED, None)


def test_the_timed_model_has_the_size_of_qwen3_14b():
    decoder = jax.eval_shape(partial(model_step._decoder, model_step.QWEN3_14B))
    assert round(sum(weight.size for weight in jax.tree.leaves(decoder)) / 1e9, 1) == 14.8


@pytest.fixture(scope="module")
def gpu_stages():
    return {stage.name: stage for stage in plan.stages(plan.GPU, timed_cases.suites(), 80 * 2**30)}


def test_the_gpu_plan_can_be_sent_to_children_and_leaves_no_built_in_case_out(gpu_stages):
    for stage in gpu_stages.values():
        assert len({each.name for each in stage.tasks}) == len(stage.tasks) > 0
        pickle.dumps(stage)
    parity = {
        each.name
        for stage in gpu_stages.values()
        for each in stage.tasks
        if getattr(each.run, "func", None) is checks.parity
    }
    assert parity >= set(all_cases("full")) >= {"field/huge-pool-decode", "field/huge-pool-prefill"}


def test_an_h100_checks_sanitizes_and_times_the_other_cards_kernels(gpu_stages):
    names = {each.name.partition("/")[0] for each in gpu_stages["ampere"].tasks}
    assert names == {"A100", "L40S", "repeat", *sanitizer.TOOLS}
    assert [each.run.func for each in gpu_stages["ampere-timing"].tasks] == [ampere.compare] * 2
    lines = [str(BesideFa2("case", 1.05, made_up.outcome(10), made_up.outcome(us))) for us in (10.4, 10.6)]
    assert lines == ["case: 1.04 times its speed; 1.05 is missed", "case: 1.06 times its speed; 1.05 is met"]


def test_the_comparison_with_fa2_says_why_it_has_no_time():
    found = ampere.compare(uniform(1, 1, 9), 1.05, on_hopper=False)
    assert found.result == Result.UNSUPPORTED and "need an NVIDIA GPU" in found.detail
    assert "unmeasured" in str(found.value)


def test_a_smaller_card_gets_a_plan_that_fits_it_and_its_published_table():
    case = uniform(2, 1, 64, published=Published(12.5, "NVIDIA A10", "vLLM"))
    suites = timed_cases.suites(Suite("decode-grid", "", [case]))
    stages = {stage.name: stage for stage in plan.stages(plan.GPU, suites, 22 * 2**30, hopper=False)}
    assert not stages.keys() & {"model", "ampere"} and stages["workloads"].children == 2
    assert [each.name for each in stages["variants"].tasks] == ["fused_append=false", "narrow=false"]
    assert case in [each.blank.case for each in stages["timing"].tasks[:5]]


def test_the_first_cases_timed_serve_every_goal_and_the_variants_come_soon_after(gpu_stages):
    tasks = gpu_stages["timing"].tasks
    first = [each.blank for each in tasks[:5]]
    for goal in goals.GOALS:
        assert any(each.suite == goal.suite and goal.covers(each.case) for each in first), goal
    assert [each.name for each in tasks[6:11]] == [each.name for each in gpu_stages["variants"].tasks]
    assert {each.blank.suite for each in tasks if each.blank} == set(NAMES)


@pytest.mark.parametrize("stages", [("smallest", "sanitizer"), ("repeat",)], ids="-".join)
def test_a_stage_reaches_every_way_of_sharing_out_the_work(gpu_stages, monkeypatch, request, stages):
    def cases_of(stage):
        runs = (each.run for each in gpu_stages[stage].tasks)
        return {(pickle.loads(run.args[1]) if stage == "sanitizer" else run).args[0] for run in runs}

    cases = {case.name: case for case in set.intersection(*map(cases_of, stages))}
    launches = []

    def kernel(target, body, *, name, cluster=1, out_type=(), **_):
        launches.append((name, cluster > 1))
        return lambda *_: jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), out_type)

    monkeypatch.setattr(Target, "kernel", kernel)
    request.addfinalizer(jax.clear_caches)  # They would keep what was traced without the kernels.
    for case in cases["decode-cluster"], cases["decode-stream-k"]:
        assert case.append
        batch, width = len(case.kv_lens), max(case.page_counts)
        q, new, pool = (
            jax.ShapeDtypeStruct((*shape, case.head_dim), case.dtype)
            for shape in [(batch, case.q_heads), (batch, case.kv_heads), (999, case.page_size, case.kv_heads)]
        )
        step = partial(jax_attn.append_and_attend, implementation=jax_attn.Pallas(gpu="H100"))
        jax.eval_shape(step, q, pool, pool, new, new, jnp.zeros((batch, width), int), jnp.zeros(batch, int))
    assert launches == [("paged_decode", True), ("paged_decode", False), ("paged_combine", False)]

    case = cases["prefill-split-kv"]
    at = walks.Setting(case.kv_heads, case.q_heads // case.kv_heads, capacity=max(case.page_counts) * 64)
    walk = walks.prefill(at, case.q_lens, case.kv_lens, sum(case.q_lens))
    narrow_when_cut = {len(split.rows) * at.group <= 64 for split in walk.splits if split.partial != UNSPLIT}
    assert narrow_when_cut == {True, False}


@pytest.mark.parametrize(
    ("plain", "result", "words"),
    [
        (8, Result.PASSED, "8.0 µs for the default's 10.0: faster"),
        (10.1, Result.PASSED, "a tie"),
        (12, Result.PASSED, "slower"),
        (Outcome(Status.WRONG), Result.FAILED, "wrong; the default: ok"),
    ],
)
def test_a_variant_is_timed_beside_the_default(monkeypatch, plain, result, words):
    def compare(case, kernel, *entries):
        return [made_up.outcome(plain if changes == {"overlap": False} else 10) for changes in entries]

    monkeypatch.setattr(candidates, "compare", compare)
    found = variants.compare(variants.VARIANTS[0])
    assert found.result == result and words in str(found.value)


# As XLA lists them when it compiles for an H100.
LOOSE = "001: kCustomCall [source | sink] kCustomCall\n"
CAPTURED = f"000: kCommandBuffer [source | sink] \n    {LOOSE}"


@pytest.mark.parametrize(
    ("thunks", "donate", "result", "detail"),
    [
        (CAPTURED, (1, 2), Result.PASSED, "hold 1 of 1"),
        (CAPTURED + LOOSE, (1, 2), Result.FAILED, "hold 1 of 2"),
        (CAPTURED, (1,), Result.FAILED, "other memory"),
        (None, (1, 2), Result.NOT_RUN, "lists no kernel"),
    ],
)
def test_the_timed_program_must_be_in_place_and_captured(monkeypatch, thunks, donate, result, detail):
    def in_place(q, k_cache, v_cache, *_):
        return q, -k_cache, -v_cache

    monkeypatch.setattr(
        jitted_step, "jitted", lambda *_, **__: (None, jax.jit(in_place, donate_argnums=donate))
    )
    if thunks:
        monkeypatch.setattr(command_buffers, "dumped_thunks", lambda _: thunks)
    found = checks.program(TINY, "xla")
    assert found.result == result and detail in found.detail


def test_without_a_gpu_only_a_rehearsal_runs(refusal, monkeypatch, tmp_path):
    cpu = dataclasses.replace(made_up.GPU, platform="cpu")
    monkeypatch.setattr(jobs, "identify", lambda _: (cpu, []))
    assert "needs a GPU" in refusal("qualify")
    assert list(tmp_path.iterdir()) == []


def test_chosen_stages_get_all_the_time_and_a_record_of_their_own(refusal, monkeypatch, tmp_path):
    cpu = dataclasses.replace(made_up.GPU, platform="cpu")
    monkeypatch.setattr(jobs, "identify", lambda _: (cpu, []))
    monkeypatch.setattr(
        plan, "stages", lambda *_, **__: [Stage(name, [task(stand_ins.passes)], 1) for name in "ab"]
    )
    assert "choose from: a, b" in refusal("qualify", "--rehearse", "--stages=c")
    assert command.qualify(tmp_path, time.monotonic(), rehearsal=True, only=["b"]) == cli.Exit.SUCCESS
    assert [
        check["stage"] for check in json.loads((tmp_path / "rehearsal-b.json").read_text())["checks"]
    ] == ["b"]


@pytest.mark.parametrize(
    ("results", "status"),
    [
        ([Result.PASSED, Result.NOT_RUN, Result.UNSUPPORTED, Result.LEFT_OUT], cli.Exit.SUCCESS),
        ([Result.PASSED, Result.HUNG], cli.Exit.OUR_FAULT),
        ([Result.PASSED, Result.CRASHED], cli.Exit.OUR_FAULT),
        ([Result.FAILED, Result.CRASHED], cli.Exit.MISMATCH),
    ],
)
def test_exit_status(results, status):
    assert command.exit_status(record_of(results)) == status


def test_a_card_on_which_no_kernel_ran_has_not_qualified():
    with pytest.raises(cli.BadInput, match="no kernel ran"):
        command.exit_status(record_of([Result.UNSUPPORTED, Result.LEFT_OUT]))


def record_of(results):
    found = [Check("stage", "name", "paged_decode", result) for result in results]
    return Record(made_up.GPU, [], None, [], [], True, False, found)
