import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback
from jax.lax import stop_gradient

import jax_attn
from bench._src import backends
from bench._src.backends import candidates, command_buffers, jitted_step
from bench._src.backends.backend import named_kernel
from bench._src.process.finding import Finding, Result
from bench._src.qualify import (
    ampere,
    checks,
    costs,
    feature_cases,
    invariance,
    model_step,
    plan,
    schedule,
    timed_cases,
    variants,
)
from bench._src.results import Outcome, Status
from bench._src.suites.suite import uniform
from bench._src.timing.measure import measure
from jax_attn._src import launch
from jax_attn._src.first_use import trial
from parity._tools import Case, runner
from tests.bench import made_up, stand_ins

TINY = Case(name="tiny", kv_lens=(9, 3), q_heads=2, kv_heads=1, head_dim=64, window_size=(2, 0), append=True)


@pytest.mark.parametrize(
    ("attend", "result"), [(jax_attn.paged_attention, "passed"), (stand_ins.window_off_by_one, "failed")]
)
def test_parity_fails_a_wrong_output(attend, result):
    assert checks.parity(TINY, "xla", runner.Subject(attend, jax_attn.append_kv)).result == result


def test_the_fp8_path_can_be_repeated_and_has_a_pool_that_dwarfs_the_rest():
    case = next(case for case in plan.PROGRAMS if case.kv_dtype)
    assert case.spare_pages > 20 * sum(case.page_counts)
    small = dataclasses.replace(case, kv_lens=(3, 9, 2), spare_pages=0)
    assert checks.repeat(small, "xla", 2, "cpu").result == Result.PASSED


def test_repeat_finds_one_changed_bit(monkeypatch):
    assert checks.repeat(TINY, "xla", 3, "cpu").result == Result.PASSED
    attend, runs = jax_attn.append_and_attend, iter([False, False, True])

    def racy(*args, **options):
        out, lse, *caches = attend(*args, **options)
        slips = io_callback(lambda: next(runs), jax.ShapeDtypeStruct((), bool))
        return out, lse.at[0, 0].set(jnp.where(slips, jnp.nextafter(lse[0, 0], 99), lse[0, 0])), *caches

    monkeypatch.setattr(jax_attn, "append_and_attend", racy)
    assert checks.repeat(TINY, "xla", 3, "cpu") == Finding(
        Result.FAILED, "run 3 has other bits than run 1", kernel="xla"
    )


@pytest.mark.parametrize(("spoilt", "detail"), [(0, "output used"), (3, "the caches differ")])
def test_repeat_fails_an_answer_that_is_always_the_same_and_wrong(monkeypatch, spoilt, detail):
    attend = jax_attn.append_and_attend

    def wrong(*args, **options):
        return [-each if i == spoilt else each for i, each in enumerate(attend(*args, **options))]

    monkeypatch.setattr(jax_attn, "append_and_attend", wrong)
    found = checks.repeat(TINY, "xla", 2, "cpu")
    assert found.result == Result.FAILED and detail in found.detail


@pytest.mark.full
@pytest.mark.parametrize("case", feature_cases.BUSY, ids=lambda case: case.name)
def test_each_feature_can_be_repeated(case):
    lengths = {"kv_lens": (40, 3), "q_lens": case.q_lens and (9, 3)}
    small = dataclasses.replace(case, q_heads=2, kv_heads=1, topk=case.topk and 7, **lengths)
    found = checks.repeat(small, "xla", 2, "cpu")
    assert found.result == Result.PASSED and ("dk used" in found.detail) == bool(case.gradients)


@pytest.mark.full
def test_repeat_fails_a_wrong_gradient(monkeypatch):
    attend = jax_attn.paged_attention
    monkeypatch.setattr(
        jax_attn, "paged_attention", lambda q, k, *a, **o: attend(q, stop_gradient(k), *a, **o)
    )
    found = checks.repeat(dataclasses.replace(TINY, append=False, gradients=True), "xla", 1, "cpu")
    assert found.result == Result.FAILED and "dk used" in found.detail


@pytest.mark.full
def test_invariance_names_the_call_that_has_other_bits(monkeypatch):
    case = dataclasses.replace(feature_cases.INVARIANT, q_lens=(50, 3), kv_lens=(50, 3), head_dim=16)
    assert invariance.check(case, "xla").result == Result.PASSED
    attend = jax_attn.varlen_attention
    monkeypatch.setattr(
        jax_attn, "varlen_attention", lambda *a, **o: attend(*a, **o).at[7, 1, 2].multiply(1.01)
    )
    assert invariance.check(case, "xla") == Finding(
        Result.FAILED, "varlen_attention has other bits than prefill"
    )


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
    right, wrong = jax_attn.append_and_attend, {"window_size": (63, 0)}
    monkeypatch.setattr(jax_attn, "append_and_attend", lambda *args, **kw: right(*args, **kw | wrong))
    found = model_step.measure(model_step.TINY, "xla")
    assert (found.result, found.value) == (Result.FAILED, None)


def test_the_timed_model_has_the_size_of_qwen3_14b():
    decoder = jax.eval_shape(partial(model_step._decoder, model_step.QWEN3_14B))
    assert round(sum(weight.size for weight in jax.tree.leaves(decoder)) / 1e9, 1) == 14.8


def test_the_comparison_with_fa2_says_why_it_has_no_time():
    found = ampere.compare(uniform(1, 1, 9), 1.05, on_hopper=False)
    assert found.result == Result.UNSUPPORTED and "need an NVIDIA GPU" in found.detail
    assert "unmeasured" in str(found.value)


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
    found = variants.compare(variants.Variant("prefill", "overlap"), timed_cases.LONG_PREFILL)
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


@pytest.mark.full
def test_an_h100s_kernels_take_every_features_case_as_the_plan_foresees():
    for case in feature_cases.PATHS + feature_cases.VARIETIES:
        forward = runner.kernel_of(case, case.inputs(), jax_attn.Pallas(gpu="H100"))
        kernel = named_kernel(forward, backward=bool(case.gradients))
        assert schedule._kind(kernel) == plan.kernel_of(case), case.name
    assert named_kernel("xla", backward=True) == "xla"


def test_a_kernel_that_would_fail_its_first_use_is_reported_as_wrong_and_not_as_unsupported(monkeypatch):
    def zeros(call, target):
        return jnp.zeros_like(call.q), jnp.zeros(call.q.shape[:2]), call.appended().cache

    def refuse(*_):
        raise NotImplementedError("it failed the check of its first use")

    monkeypatch.setattr(launch, "attend", zeros)
    monkeypatch.setattr(trial, "device_for", lambda _: jax.devices()[0])
    monkeypatch.setattr(trial, "require_passed", refuse)
    card = jax_attn.Pallas(gpu="H100", num_sms=7)  # No other test may reuse these traces.
    findings = (
        checks.parity(TINY, card),
        checks.repeat(TINY, card, 1, "cpu"),
        costs.measure(dataclasses.replace(TINY, append=False), "plain", card),
    )
    assert {(each.result, each.kernel) for each in findings} == {(Result.FAILED, "decode_sm80")}
    case = uniform(1, 1, 3, q_heads=1, kv_heads=1, head_dim=64)
    assert measure(case, [backends.ours("pallas", card)], "cpu")["pallas"].status == Status.WRONG
