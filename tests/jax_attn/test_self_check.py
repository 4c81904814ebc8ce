"""`Pallas(check=True)` passes right kernels, and names the place where a wrong one differs."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._src import dispatch, launch, self_check
from jax_attn._src.cotangents import Backward
from jax_attn._src.kernels import select
from jax_attn._src.xla import attention, backward
from jax_attn.sharding import shard_heads
from parity._src import bridge, gradient_rule, rule
from parity._src.cases import field, options
from tests.jax_attn.calls import DECODE, METADATA, PREFILL, arrays, assert_passes, either_kernel

CHECKED = jax_attn.Pallas(interpret=True, check=True)
STEP = ("q", "k_cache", "v_cache", "k_new", "v_new", *METADATA)
step = functools.partial(jax_attn.append_and_attend, return_lse=True, implementation=CHECKED)


@pytest.fixture
def plant(monkeypatch):
    """Puts XLA with a fault in the kernels' place: `before` changes the call, and `after` the results."""

    def planted(before=lambda call: call, after=lambda *results: results):
        def attend(call, target):
            call = call.appended()
            return after(*attention.attend(before(call)), call.cache)

        monkeypatch.setattr(select, "attend", attend)

    dispatch._attend.clear_cache()
    yield planted
    with contextlib.suppress(
        jax.errors.JaxRuntimeError
    ):  # JAX keeps a callback's error for the next barrier.
        jax.effects_barrier()
    dispatch._attend.clear_cache()


def appending(case):
    return arrays(dataclasses.replace(case, append=True), *STEP)


def differs(message):
    return pytest.raises(jax.errors.JaxRuntimeError, match=f"the Pallas kernels and XLA differ: {message}")


@pytest.mark.full
@either_kernel
def test_the_kernels_pass_under_jit_scan_and_donation(case):
    arguments = appending(case)
    caches = arguments.pop("k_cache"), arguments.pop("v_cache")

    def turn(caches, _):
        out, lse, *caches = step(**arguments, k_cache=caches[0], v_cache=caches[1])
        return tuple(caches), (out, lse)

    _, (out, lse) = jax.jit(lambda caches: jax.lax.scan(turn, caches, length=1), donate_argnums=0)(caches)
    assert caches[0].is_deleted()
    assert_passes(dataclasses.replace(case, append=True), out[0], lse[0])


@either_kernel
@pytest.mark.full
def test_undefined_and_invalid_rows_raise_no_alarm(case):
    arguments = appending(dataclasses.replace(case, q_lens=case.q_lens and (40, 20), q_heads=8))
    last = 39 if case.q_lens else 0
    arguments["v_new"] = arguments["v_new"].at[last, 0, 0].set(jnp.inf)
    arguments["page_table"] = arguments["page_table"].at[1, 0].set(99)
    out = np.float32(step(**arguments)[0])
    assert not np.isfinite(out[last, 0]).all() and np.isfinite(out[last, 4:]).all()
    assert np.isnan(out[last + 1]).all()


@pytest.mark.full
def test_sequences_may_share_a_spare_slot():
    arguments = appending(DECODE) | {"page_table": jnp.zeros((3, 1), int), "kv_lens": jnp.ones(3, int)}
    k_cache = step(**arguments)[2]
    assert (k_cache[0, 0] == arguments["k_new"]).all(axis=-1).any(axis=0).all()


@pytest.mark.full
def test_a_length_off_by_one_is_named_under_shard_map(plant):
    def shorter(call):
        entries = dataclasses.replace(call.meta.entries, kv_len=call.meta.entries.kv_len - jnp.int32([0, 1]))
        return dataclasses.replace(call, meta=dataclasses.replace(call.meta, entries=entries))

    plant(before=shorter)
    attend = shard_heads(jax_attn.paged_attention, jax.make_mesh((2,), ("heads",)), "heads")
    arguments = jax.device_get(arrays(dataclasses.replace(DECODE, kv_lens=(5, 1000))))
    with differs(rf"the output is worst at row 1, head \d \(sequence 1\).* H100.*JAX {jax.__version__}"):
        jax.block_until_ready(jax.jit(functools.partial(attend, implementation=CHECKED))(**arguments))


def stray_write(out, lse, cache):
    k, v = cache.arrays
    return out, lse, dataclasses.replace(cache, arrays=(k, v.at[7, 15, 1, 63].multiply(-1)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda out, *rest: (out.at[11, 3].multiply(1.03), *rest), "the output is worst at row 11, head 3"),
        (lambda out, *rest: (out.at[2, 1, 0].set(jnp.nan), *rest), "the output is worst at row 2, head 1"),
        (lambda out, *rest: (out.at[29, 0, 0].set(1e-9), *rest), "the output is worst at row 29, head 0"),
        (lambda out, lse, cache: (out, lse.at[9, 2].add(0.005), cache), "the LSE is worst at row 9, head 2"),
        (stray_write, r"after the append, v_cache is wrong in 1 vector\(s\), the first at \[7, 15, 1\]"),
    ],
    ids=["three-percent", "nan", "padding", "lse", "stray-write"],
)
def test_a_fault_in_one_place_is_named(plant, fault, message):
    plant(after=fault)
    with differs(message):
        jax.block_until_ready(step(**appending(dataclasses.replace(PREFILL, padded_rows=1))))


@pytest.mark.full
def test_a_wrong_gradient_is_named(plant, monkeypatch):
    def gradients(given, *_):
        found = backward.gradients(given)
        return found._replace(v=found.v.at[3, 0, 1].multiply(1.05))

    def loss(q, k, v):
        checked = jax_attn.Pallas(gpu="H100", check=True)
        return jax_attn.varlen_attention(q, k, v, [0, 9], implementation=checked).sum()

    plant()
    monkeypatch.setattr(launch, "gradients", gradients)
    inputs = np.random.default_rng(0).normal(size=(3, 9, 2, 8)).astype(np.float16)
    with differs(r"dv is worst at page, slot, head \[3, 0, 1\], [^;]*The kernels"):
        jax.block_until_ready(jax.jit(jax.grad(loss, range(3)))(*inputs))


HARD = [case for case in field.cases("interpreter") if case.steps == 1 and case.q_lens is None][::3]
HARD = [case for case in HARD if "huge" not in case.name]  # There float32's share is all of the allowance.
SCALED = dataclasses.replace(PREFILL, name="scaled-topk", kv_dtype="int8", scale_groups=2, topk=9)
HARD += [SCALED, dataclasses.replace(PREFILL, name="fp8-queries", dtype="float8_e4m3fn", kv_scales="heads")]
HARD += options.cases("interpreter")[-3:]


@pytest.mark.parametrize(
    "case",
    [HARD[-1], *(pytest.param(case, marks=pytest.mark.full) for case in HARD[:-1])],
    ids=lambda c: c.name,
)
def test_the_allowance_is_the_pass_rule(case):
    """Never less than the rule's own, so no right kernel fails; and more only by float32's share."""

    def allowances(call, _):
        return *self_check.allowances.of_results(call, *attention.attend_and_measure(call)), ()

    case = dataclasses.replace(case, append=False)  # The stand-in only attends.
    want = rule.expect(case, case.inputs())
    most = 2.5 if case.topk else 1.5  # There every key counts as often as the most repeated.
    assert_near_above(in_place_of_dispatch(allowances, case), (want.out_allowance, want.lse_allowance), most)


@pytest.mark.full
def test_the_allowance_for_gradients_is_their_pass_rule():
    case = dataclasses.replace(PREFILL, dtype="float16", softcap=3.0, kv_scales="heads", gradients=True)
    cotangents = case.cotangents(inputs := case.inputs())
    d_out, d_lse = map(bridge.to_jax, cotangents)

    def allowances(call, _):
        out, lse, sizes = attention.attend_and_measure(call)
        exact = Backward(attention.widened(call), out, lse, d_out, d_lse)
        dq, *of_pools = self_check.allowances.of_gradients(call, exact, sizes, backward.gradients(exact))
        return dq, jnp.stack(of_pools), ()

    want = gradient_rule.expect(rule.call_of(case, inputs), cotangents).allowances
    dq, of_pools = in_place_of_dispatch(allowances, case)
    assert_near_above((dq, *of_pools), want[:3])


def in_place_of_dispatch(function, case):
    inputs = case.inputs()
    q, metadata, keywords = jax.tree.map(bridge.to_jax, (inputs.q, inputs.metadata, inputs.arrays))
    attend = jax.jit(functools.partial(jax_attn.paged_attention, **case.options, return_lse=True))
    with mock.patch.object(dispatch, "attend", function):
        return attend(q, *map(bridge.pool_to_jax, inputs.pools), *metadata, **keywords)


def assert_near_above(found, wanted, most=1.5):
    for got, want in zip(found, wanted, strict=True):
        assert (0.999 * want.numpy() <= got).all() and (got <= most * want.numpy() + 2.0**-55).all()
