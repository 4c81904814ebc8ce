import dataclasses
import sys
import types

import jax.numpy as jnp
import pytest
import torch

import jax_attn
from bench._src import backends
from bench._src.backends import gather, jitted_step, triton
from bench._src.process import interim
from bench._src.process.finding import Finding, Result
from bench._src.report import grids, summary
from bench._src.results import Measurement, Outcome, Status
from bench._src.shape import Shape
from bench._src.timing import clock, measure, partial
from parity._tools import bridge
from tests.bench import made_up
from torch_ref.peers.sdpa import SDPA

DECODE = Shape(name="decode", q_lens=(1, 1), kv_lens=(70, 3), q_heads=4, kv_heads=2, head_dim=16, append=True)
XLA, TORCH = backends.ours("xla", "xla"), backends.peer(SDPA, "cpu")


def altered(backend, name, *, before=lambda: None, output=lambda out: out, **fields):
    def prepare(problem):
        honest = backend.prepare(problem)
        return dataclasses.replace(
            honest,
            call=lambda: (before(), honest.call())[1],
            output=lambda result: output(honest.output(result)),
            **fields,
        )

    return dataclasses.replace(backend, name=name, prepare=prepare)


def outcomes(*field, case=DECODE):
    return measure.measure(case, field, "cpu")


@pytest.fixture
def delay(monkeypatch):
    """Time passes only by 1 ms for each reading of the clock, and as this function is told."""
    now = 0.0

    def advance(seconds=1e-3):
        nonlocal now
        now += seconds
        return now

    for module in clock, measure:
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=advance))
    return lambda seconds: lambda: advance(seconds)


@pytest.mark.parametrize(("slow", "ratio", "wins"), [("xla", "5.00", "0 of 1"), ("sdpa", "0.20", "1 of 1")])
def test_a_backend_made_slower_is_reported_as_slower(delay, slow, ratio, wins):
    field = (altered(each, slow, before=delay(0.008)) if each.name == slow else each for each in (XLA, TORCH))
    results = made_up.results(outcomes(*field), cases=[DECODE])
    assert f"xla path takes {ratio} times as long" in summary.verdict(results).speed
    assert grids.standings(results).rows == [
        ["suite", "sdpa", ratio, wins, ratio, "decode", "unpaged, no append, one call per sequence"]
    ]


@pytest.mark.parametrize("honest", [XLA, TORCH], ids=["ours", "peer"])
@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_a_backend_made_wrong_is_reported_as_wrong_and_gets_no_time(honest, factor):
    found = outcomes(honest, altered(honest, "liar", output=lambda out: out * factor))
    assert (found["liar"].status, found["liar"].timing) == (Status.WRONG, None)
    assert found[honest.name].timing.latency_us.median > 0
    assert summary.verdict(made_up.results(found)).headline.startswith("Wrong: 1 of 2 outputs")


def test_a_backend_that_is_right_only_at_first_gets_no_time():
    factors = iter([1, 2])
    (found,) = outcomes(altered(TORCH, "stateful", output=lambda out: out * next(factors))).values()
    assert (found.status, found.timing) == (Status.WRONG, None)
    assert "right at first" in found.reason


def test_the_fastest_setting_counts_but_never_hides_a_wrong_one(delay):
    slow = dataclasses.replace(altered(TORCH, "sdpa", before=delay(1)), setting="slow")
    fast = dataclasses.replace(TORCH, setting="fast")
    assert outcomes(slow, fast, dataclasses.replace(slow))["sdpa"].setting == "fast"
    assert outcomes(fast, altered(TORCH, "sdpa", output=torch.neg))["sdpa"].status == Status.WRONG


def test_planning_and_compiling_are_reported_apart_from_the_latency(delay):
    first = iter([delay(3)])
    planner = altered(TORCH, "planner", before=lambda: next(first, delay(0))(), plan=delay(0.5))
    (found,) = outcomes(planner).values()
    assert found.timing.latency_us.median == pytest.approx(2000)
    assert (found.plan_us, found.compile_s) == pytest.approx((500_000, 3), rel=0.01)


def test_an_interpreted_backend_is_checked_and_never_timed():
    (found,) = outcomes(dataclasses.replace(XLA, interpreted=True)).values()
    assert (found.status, found.timing, found.compile_s) == (Status.OK, None, None)
    assert 0 < found.allowance_used <= 1
    assert [each.name for each in backends.on("cpu") if each.interpreted] == ["pallas"]


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "status", "reason"),
    [
        (RuntimeError("the\ncause"), Status.ERROR, "RuntimeError: the cause"),
        (NotImplementedError("the cause"), Status.UNSUPPORTED, "the cause"),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), Status.UNSUPPORTED, "it ran out of memory"),
    ],
)
def test_a_call_that_raises_costs_only_its_backend(error, status, reason):
    found = outcomes(altered(TORCH, "broken", before=raising(error)), TORCH)
    assert (found["broken"].status, found["broken"].reason) == (status, reason)
    assert found["sdpa"].timing


def test_a_broken_device_is_blamed_on_who_broke_it(monkeypatch):
    def breaks():
        monkeypatch.setattr(torch.cpu, "synchronize", raising(RuntimeError("sticky")))
        raise RuntimeError("illegal address")

    with pytest.raises(RuntimeError, match="breaker left the device unusable: illegal address"):
        outcomes(altered(TORCH, "breaker", before=breaks), TORCH)


def test_ours_has_its_time_before_a_peer_can_end_the_process(monkeypatch):
    sent = []
    monkeypatch.setattr(interim, "send", sent.append)
    with pytest.raises(SystemExit):
        measure.measure(DECODE, [XLA, TORCH, altered(TORCH, "fatal", before=sys.exit)], "cpu", guarded=True)
    blank = Measurement("suite", DECODE, {})
    by_us, *_, by_peer = (partial.measurement(blank, Finding(Result.CRASHED, "why", each)) for each in sent)
    assert (by_us.fault, by_us.outcomes) == ("crashed: why", {})
    assert by_peer.latency_us("xla") > 0 and not by_peer.fault
    assert by_peer.outcomes["fatal"] == Outcome(Status.ERROR, "it ended the process: crashed: why")


@pytest.mark.parametrize(
    ("option", "keyword"),
    [
        ({"kv_dtype": "fp8"}, "v_scale"),
        ({"kv_dtype": "float8_e5m2", "q_lens": (9, 3)}, "k_scale"),
        ({"softcap": 1.0}, "softcap"),
        ({"sinks": True}, "sinks"),
        ({"alibi": True}, "alibi_slopes"),
        ({"attention_chunk": 3, "v_head_dim": 16, "latent": True}, "attention_chunk"),
        ({"tree": True, "q_lens": (9, 3), "v_head_dim": 16}, "tree_mask"),
        pytest.param(
            {"range_block": 2, "causal": False, "q_lens": (9, 3)}, "key_range", marks=pytest.mark.full
        ),
    ],
    ids=str,
)
@pytest.mark.full
def test_an_option_reaches_the_timed_call_and_a_peer_without_it_is_not_timed(monkeypatch, option, keyword):
    case, attend = dataclasses.replace(DECODE, **option), jax_attn.append_and_attend
    found = outcomes(XLA, TORCH, backends.peer(gather.SETTINGS[-1], "cpu", in_jax=True), case=case)
    assert {name for name, each in found.items() if each.timing} == {"xla", *["jax-gather"] * case.fp8}
    assert found["sdpa"].status == Status.UNSUPPORTED and "cannot ask for" in found["sdpa"].reason
    monkeypatch.setattr(jitted_step, "jitted", jitted_step.jitted.__wrapped__)
    monkeypatch.setattr(jax_attn, "append_and_attend", lambda *a, **k: attend(*a, **k | {keyword: None}))
    assert outcomes(XLA, case=case)["xla"].status == Status.WRONG


@pytest.mark.parametrize(
    ("option", "mistake"),
    [
        ({"topk": 3, "topk_block_size": 4}, {"topk_indices": None, "topk_block_size": 1}),
        ({"dtype": "fp8"}, {"q_scale": None}),
        ({"kv_dtype": "int8", "q_lens": (9, 3)}, {"causal": False}),
        ({"kv_dtype": "fp8", "token_scales": True, "v_head_dim": 8, "latent": True}, {"scale": 1.0}),
    ],
    ids=["topk", "fp8-queries", "int8", "scaled-latent"],
)
@pytest.mark.full
def test_a_selection_or_a_scale_is_judged_and_no_cpu_peer_takes_it(monkeypatch, option, mistake):
    case, attend = dataclasses.replace(DECODE, **option), jax_attn.append_and_attend
    found = outcomes(XLA, TORCH, backends.peer(gather.SETTINGS[-1], "cpu", in_jax=True), case=case)
    assert [each.status for each in found.values()] == ["ok", "unsupported", "unsupported"]
    monkeypatch.setattr(jitted_step, "jitted", jitted_step.jitted.__wrapped__)
    monkeypatch.setattr(jax_attn, "append_and_attend", lambda *a, **k: attend(*a, **k | mistake))
    assert outcomes(XLA, case=case)["xla"].status == Status.WRONG


PACKED = dataclasses.replace(DECODE, q_lens=(9, 3), append=False, packed=True, batch_invariant=True)


def test_a_backward_pass_is_timed_only_if_every_gradient_is_right():
    def spoilt(place):
        return altered(
            TORCH, str(place), output=lambda xs: [x * (1 + (i == place) / 4) for i, x in enumerate(xs)]
        )

    found = outcomes(XLA, TORCH, *map(spoilt, range(3)), case=dataclasses.replace(PACKED, backward=True))
    assert found["xla"].timing and found["sdpa"].timing and found["xla"].peak_bytes
    assert [(found[place].reason[:2], found[place].timing) for place in "012"] == [
        (f"d{x}", None) for x in "qkv"
    ]


@pytest.mark.full
def test_sdpas_backward_is_right_on_a_cpu_for_a_large_group():
    sizes = {"q_lens": (128,), "kv_lens": (128,), "q_heads": 64, "kv_heads": 1}
    (found,) = outcomes(TORCH, case=dataclasses.replace(PACKED, backward=True, **sizes)).values()
    assert (found.status, found.differences) == (Status.OK, ("backward in float32",))


@pytest.mark.parametrize(("case", "function"), [(PACKED, "varlen_attention"), (DECODE, "append_and_attend")])
@pytest.mark.full
def test_batch_invariant_reaches_the_timed_call(monkeypatch, case, function):
    attend, asked = getattr(jax_attn, function), []
    monkeypatch.setattr(jitted_step, "jitted", jitted_step.jitted.__wrapped__)
    monkeypatch.setattr(
        jax_attn, function, lambda *a, **k: asked.append(k["batch_invariant"]) or attend(*a, **k)
    )
    assert outcomes(XLA, case=dataclasses.replace(case, batch_invariant=True))["xla"].timing
    assert set(asked) == {True}


def test_our_output_is_right_only_if_the_timed_call_appends(monkeypatch):
    def only_attends(q, k_cache, v_cache, k_new, v_new, *metadata, **options):
        return jax_attn.paged_attention(q, k_cache, v_cache, *metadata, **options), k_cache, v_cache

    monkeypatch.setattr(jax_attn, "append_and_attend", only_attends)
    monkeypatch.setattr(jitted_step, "jitted", jitted_step.jitted.__wrapped__)
    found = outcomes(XLA, TORCH)
    assert (found["xla"].status, found["sdpa"].status) == (Status.WRONG, Status.OK)


def test_the_timed_call_donates_both_caches(monkeypatch):
    arrays, to_jax = [], bridge.to_jax
    monkeypatch.setattr(bridge, "to_jax", lambda tensor: arrays.append(to_jax(tensor)) or arrays[-1])
    outcomes(XLA)
    assert [array.ndim for array in arrays if array.is_deleted()] == [4, 4]


def test_empty_rows_pad_our_batch(monkeypatch):
    arrays, to_jax = [], bridge.to_jax
    monkeypatch.setattr(bridge, "to_jax", lambda tensor: arrays.append(to_jax(tensor)) or arrays[-1])
    (found,) = outcomes(XLA, case=dataclasses.replace(DECODE, empty_rows=5)).values()
    rows = DECODE.batch + 5
    assert found.status == "ok"
    assert [len(array) for array in arrays if array.dtype == "int32"] == [rows, rows, rows + 1]


def test_peak_memory_shows_what_gathering_a_wide_table_costs():
    case = dataclasses.replace(DECODE, table_width=64, append=False)
    (found,) = outcomes(backends.peer(gather.SETTINGS[-1], "cpu", in_jax=True), case=case).values()
    assert found.peak_bytes >= 2 * 64 * 64 * case.token_bytes / 2


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"window_size": (4, -1)},
        {"q_lens": (70, 3)},
        {"q_lens": (2, 2)},
        {"q_lens": (9, 1), "causal": False},
        {"q_lens": (9, 3), "causal": False, "window_size": (-1, 1)},
    ],
    ids=str,
)
def test_gather_poses_the_same_problem(changes):
    backend = backends.peer(gather.SETTINGS[-1], "cpu", in_jax=True)
    (found,) = outcomes(backend, case=dataclasses.replace(DECODE, **changes)).values()
    assert found.status == Status.OK, found.reason


def former_kernel(q, k_pages, v_pages, block_tables, lengths, *, pages_per_compute_block, k_splits):
    assert block_tables.shape[1] % k_splits == 0
    assert block_tables.shape[1] // k_splits % min(pages_per_compute_block, block_tables.shape[1]) == 0
    caches = (jnp.moveaxis(pages, 0, 2) for pages in (k_pages, v_pages))
    return jax_attn.paged_attention(q, *caches, block_tables, lengths, scale=1.0)


@pytest.mark.parametrize("setting", triton.SETTINGS, ids=lambda each: each.setting)
def test_the_triton_adapter_poses_the_same_problem(monkeypatch, setting):
    monkeypatch.setitem(sys.modules, triton.MODULE, types.SimpleNamespace(paged_attention=former_kernel))
    monkeypatch.setattr(triton, "_kernel", triton._kernel.__wrapped__)
    backend = backends.peer(setting, "cpu", in_jax=True)
    (found,) = outcomes(backend, case=dataclasses.replace(DECODE, kv_lens=(330, 3))).values()
    assert found.status == Status.OK, found.reason
    assert "no append" in found.differences
