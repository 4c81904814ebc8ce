"""The backward kernels' PTX in the emulator, against PyTorch's float64 autograd."""

import dataclasses
import math
import random
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_attn
from jax_attn._src import dispatch
from jax_attn._src.kernels import select
from jax_attn._src.xla import attention
from parity._src import runner
from parity._src.cases import edits
from parity._src.cases.case import Case
from parity._src.cases.options import GARBAGE
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.calls import PREFILL, assert_same_bits

pytestmark = needs_linux
ROWS, PAGES, COLUMNS = 420, 700, 400  # the last two in tokens


def batch(seed, *more_edits, page_size=16, packed=False, **fields):
    """Four random sequences, in shapes that do not depend on the seed, so that they share their kernels."""
    rng = random.Random(seed)
    kv_lens = [rng.randint(260, 330), rng.randint(100, 200), rng.randint(1, 60), 0]
    q_lens = [rng.randint(150, 260), rng.randint(1, 100), rng.randint(0, 50), rng.randint(0, 3)]
    order = rng.sample(range(4), 4) if seed else range(4)
    size = 1 if packed else page_size
    pages = [-(-length // size) for length in kv_lens]
    return Case(
        name=f"backward-{seed}",
        kv_lens=tuple(kv_lens[i] for i in order),
        q_lens=tuple(q_lens[i] for i in order),
        padded_rows=ROWS - sum(q_lens),
        spare_pages=PAGES // size + 4 - sum(pages),
        spare_columns=0 if packed else COLUMNS // size + 1 - max(pages),
        page_size=page_size,
        packed=packed,
        edits=(*(() if packed else (shared_pages,)), *GARBAGE, nan_padding, *more_edits),
        seed=seed,
        **{"q_heads": 3, "kv_heads": 1, "head_dim": 64, "gradients": True} | fields,
    )


def shared_pages(case, inputs):
    """Forks of the longest sequence. With an odd seed, runs of pages also turn up at other positions."""
    rng, table, counts = random.Random(case.seed), inputs.page_table, case.page_counts
    longest = counts.index(max(counts))
    for row, count in zip(table, counts, strict=True):
        shared = count - rng.randint(0, min(count, 2))
        row[:shared] = table[longest, :shared]
        for _ in range(2 * (case.seed % 2) * (count > 1)):
            length = rng.randint(1, count // 2)
            source, target = rng.randint(0, max(counts) - length), rng.randint(0, count - length)
            row[target : target + length] = table[longest, source : source + length].clone()
    return inputs


def nan_padding(case, inputs):
    inputs.q[sum(case.q_lens) :] = math.nan
    return inputs


def after_xlas_forward(function, *arguments):
    """The forward kernels have their own tests, and take as long to compile."""
    with mock.patch.object(select, "attend", lambda call, _: (*attention.attend(call), call.cache)):
        try:
            return function(*arguments)
        finally:
            dispatch._attend.clear_cache()


def results(gpu, cases, num_sms=1, **settings):
    def judge():
        return [runner.run_case(case, jax_attn.Pallas(gpu=gpu, num_sms=num_sms)) for case in cases]

    return emulator.call(after_xlas_forward, judge, gpu=gpu, **settings)


def assert_pass(gpu, cases, **settings):
    found, launches = results(gpu, cases, **settings)
    assert not (failed := {i: x.record() for i, x in enumerate(found) if x.status != "passed"}), str(failed)
    assert set("".join(each.name.removeprefix("paged_backward_") for each in launches)) == set("qkv")


def non_finite_tokens(case, inputs):
    """Each is hidden from some queries of its tile."""
    page, slot = inputs.page_table[0, (last := case.kv_lens[0] - 1) // case.page_size], last % case.page_size
    inputs.k_cache[page, slot, 0, 3], inputs.v_cache[page, slot, 0, 5] = math.nan, math.inf
    inputs.q[case.q_lens[0], 1, 7] = math.nan
    return inputs


def huge_scores(_, inputs):
    inputs.q[::7] *= 2.0**40
    return inputs


def test_forks_on_hopper():
    cases = [batch(0), batch(1), batch(0, non_finite_tokens), batch(2, huge_scores)]
    assert_pass("H100", [*cases, batch(0, edits.overwrite("page_table", (1, 0), -1))])


@pytest.mark.full
def test_a_large_scores_rounding_does_not_blow_up_its_weight():
    """Scores near 2^27 make each row one-hot, and are too small for any sum to overflow."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 128, 1, 16)).astype(np.float16)

    def dv():
        options = {"causal": False, "implementation": jax_attn.Pallas(gpu="A100", num_sms=1)}
        _, backward = jax.vjp(
            lambda v: jax_attn.varlen_attention(q * 2**13, k * 2**13, v, [0, 128], **options), v
        )
        return np.asarray(jax.jit(backward)(jnp.ones_like(v))[0], np.float32)

    found, _ = emulator.call(after_xlas_forward, dv, gpu="A100")
    readers = np.bincount((np.float64(q[:, 0]) @ np.float64(k[:, 0]).T).argmax(axis=1), minlength=128)
    assert found.any() and (found[:, 0, 0] <= 2 * readers).all()


EVERY_SCORE = {"softcap": 2.0, "alibi": "batch", "sinks": True, "scale": -0.2, "traced_scale": True}
STORAGE = {"layout": "NH2D", "layers": 2, "layer": 1, "kv_scales": "heads", "kv_heads": 2, "q_heads": 2}
OPTIONS = {
    "H100-packed": {"packed": True, "head_dim": 128, "q_heads": 4, "kv_heads": 2, "gradients": "out"},
    "H100-wide": {"head_dim": 256, "page_size": 200, "causal": False, "window_size": (150, 70), "q_heads": 1},
    "H100-scores": EVERY_SCORE
    | {"head_dim": 80, "dtype": "float16", "key_range": "scattered", "page_size": 1},
    "A100-packed": EVERY_SCORE | {"packed": True, "attention_chunk": 200, "out_dtype": "float32"},
    "A100-storage": STORAGE | {"head_dim": 72, "page_size": 48, "q_offsets": (70, -3, 4, 0)},
    "L40S-unlike": {"head_dim": 192, "v_head_dim": 128, "latent": True, "key_range": "blocks", "q_heads": 2},
}


@pytest.mark.full
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    cases = [batch(seed, **OPTIONS[name]) for seed in range(4)]
    assert_pass(name[:4], cases, num_sms=40 if "packed" in name else 1, seed=len(name))  # 40 makes splits.


FAULTS = {
    "weights": (r"ex2\.approx\.ftz\.f32", "abs.f32", "dq"),
    "delta": (r"sub(\.rn)?\.f32", "add.f32", "dk"),
    "copies-not-awaited": (r"cp\.async\.wait_group 0;", "cp.async.wait_group 1;", "wait"),
    "products-not-awaited": (r"wgmma\.wait_group\.sync\.aligned 1;", "", "wgmma wait"),
    "no-fence": (r"fence\.proxy\.async\.shared::cta;", "", "proxy fence"),
}


@pytest.mark.full
def test_planted_faults_are_caught():
    def caught(pattern, replacement):
        with emulator.lowering.emulated(edit=lambda ptx: re.sub(pattern, replacement, ptx)):
            result = runner.run_case(batch(0), jax_attn.Pallas(gpu="H100", num_sms=1))
        return " ".join(name for name, worst in result.steps[0].gradients.items() if worst.share > 1)

    def each_fault():
        found = {}
        for name, (pattern, replacement, _) in FAULTS.items():
            try:
                found[name] = caught(pattern, replacement)
            except emulator.Fault as fault:
                found[name] = str(fault)
        return found

    found, _ = emulator.call(after_xlas_forward, each_fault)
    assert [(name, found[name]) for name, (*_, sign) in FAULTS.items() if sign not in found[name]] == []


@pytest.mark.full
def test_with_the_forward_kernel_under_shard_map_vmap_and_checkpoint_in_any_order():
    """`check=True` judges each call's gradients, and XLA that they add up."""
    q, k = (np.random.default_rng(n).normal(size=(n, 200, n, 32)).astype(np.float16) for n in (2, 1))

    def step(implementation):
        def attend(q, k):
            options = {"batch_invariant": True, "implementation": implementation}
            return jax_attn.varlen_attention(q, k[0], -k[0], [0, 150, 200], **options)

        @jax.jit
        @jax.shard_map(mesh=jax.sharding.Mesh(jax.devices()[:1], "x"), in_specs=P("x"), out_specs=P("x"))
        def on_each(q, k):
            out, backward = jax.vjp(jax.vmap(jax.checkpoint(attend), (0, None)), q, k)
            return out, *backward(q)

        return on_each

    def runs():
        by_kernels, found = step(jax_attn.Pallas(gpu="A100", check=True)), []
        for seed in 1, 2:
            with emulator.lowering.emulated(gpu="A100", seed=seed, garbage="random") as launches:
                found.append(jax.device_get(by_kernels(q, k)))
        return *found, jax.device_get(step("xla")(q, k)), {each.name for each in launches}

    (first, second, by_xla, names), _ = emulator.call(runs, gpu="A100")
    assert names >= {"paged_prefill", "paged_backward_q", "paged_backward_kv"}
    for x, y, want in zip(first, second, by_xla, strict=True):
        assert_same_bits(x, y)
        assert np.linalg.norm(np.float32(x) - want) < 2**-9 * np.linalg.norm(np.float32(want))


REFUSED = {
    "a pool of 16 bits": {"kv_dtype": "float8_e4m3fn"},
    "a head_dim of at most 256": {"head_dim": 264},
    "without tree_mask": {"tree_columns": 20},
    "or topk_indices": {"topk": 4},
    "without page_starts": {"flat_table": True},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_request_for_the_kernels_is_refused_with_the_reason(reason):
    case = dataclasses.replace(PREFILL, gradients=True, **REFUSED[reason])
    with mock.patch.object(
        select, "attend", lambda call, _: (call.q, jnp.float32(call.q[..., 0]), call.cache)
    ):
        found = runner.run_case(case, jax_attn.Pallas(gpu="H100"))
    dispatch._attend.clear_cache()
    assert re.search(f"need .*{reason}.*, for a gradient", found.reason)
