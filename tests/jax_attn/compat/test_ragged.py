"""The TPU kernels' calls, against JAX's own reference and against the pass rule."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as tpu

from jax_attn import Pallas, compat
from jax_attn._src.compat.stacks import _tunix_attend
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.compat import stacks
from tests.jax_attn.compat.sequences import Sequences, assert_same, jitted, memory, offsets

MIXED = {"q_lens": (1, 6, 9), "kv_lens": (33, 22, 9), "padding": 4}
OPTIONS = {"sm_scale": 0.2, "sliding_window": 7, "soft_cap": 5.0, "k_scale": 0.5, "v_scale": 2.0}


def random_step(seed, dtype, total_q, slots=5):
    """Junk lies past the live sequences. Fewer than `slots` rows make a decode step."""
    rng = np.random.default_rng(seed)
    live = rng.integers(1, slots)
    q_lens = rng.integers(1, max(total_q // live, 1) + 1, live) if total_q > slots else np.ones(live, int)
    kv_lens, cu_q_lens, table = (
        rng.integers(-(2**31), 2**31, shape, np.int32) for shape in (slots, slots + 1, (slots, 6))
    )
    kv_lens[:live], cu_q_lens[: live + 1] = rng.integers(q_lens, 97), offsets(q_lens)
    table[:live] = rng.permutation(24).reshape(-1, 6)[:live]
    q, pool = (rng.standard_normal(shape).astype(dtype) for shape in [(total_q, 4, 64), (24, 16, 4, 64)])
    return q, pool, kv_lens, table, cu_q_lens, np.array([live], np.int32)


def assert_agrees_with_jax(out, step, options):
    """bfloat16 rounds the weights and the output, each by at most 2^-8 of the largest value."""
    q, pool, *metadata = step
    # Its loop needs the metadata on the host. One program compiles sooner than each operation would.
    want = jax.jit(lambda *x: tpu.ref_ragged_paged_attention(*x, *metadata, **options))(
        np.float32(q), np.float32(pool)
    )
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    bound = (
        2e-5 if q.dtype == np.float32 else 2**-8 * options.get("v_scale", 1) * np.abs(np.float32(pool)).max()
    )
    np.testing.assert_allclose(np.float32(out[: len(want)]), want, rtol=0, atol=bound)
    assert not np.float32(out[len(want) :]).any()


@pytest.mark.full
@pytest.mark.parametrize(("total_q", "options"), [(48, OPTIONS), (5, {})], ids=["mixed", "decode"])
def test_it_agrees_with_jaxs_reference(total_q, options):
    attend = jitted(compat.ragged_paged_attention, **options)
    for seed in range(2):
        step = random_step(seed, np.float32, total_q)
        assert_agrees_with_jax(attend(*step), step, options)


@needs_linux
@pytest.mark.full
@pytest.mark.parametrize(("total_q", "kernel"), [(48, "paged_prefill"), (5, "paged_decode")])
def test_it_agrees_with_jaxs_reference_in_the_emulator(total_q, kernel):
    steps = [random_step(seed, jnp.bfloat16, total_q) for seed in range(3)]

    def run():
        hopper = Pallas(gpu="H100", num_sms=3)
        attend = jax.jit(functools.partial(compat.ragged_paged_attention, **OPTIONS, implementation=hopper))
        return [np.asarray(attend(*step)) for step in steps]

    outs, launches = emulator.call(run, gpu="H100")
    assert kernel in {launch.name for launch in launches}
    for out, step in zip(outs, steps, strict=True):
        assert_agrees_with_jax(out, step, OPTIONS)


def test_it_takes_jaxs_arguments_in_order():
    ours, theirs = (list(inspect.signature(m.ragged_paged_attention).parameters) for m in (compat, tpu))
    assert ours == [*theirs, "implementation"]


def test_a_row_for_each_of_many_sequences_takes_the_decode_kernel():
    floats = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1024, 4, 64), (24, 16, 4, 64)])
    lists = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(1024,), (1024, 6), (1025,), (1,)])
    attend = jitted(compat.ragged_paged_attention, implementation=Pallas(gpu="H100"))
    program = str(attend.trace(*floats, *lists).jaxpr)
    assert "paged_decode" in program and "paged_prefill" not in program


def test_a_count_of_sequences_out_of_range():
    *step, _ = random_step(0, np.float32, 5)
    attend = jax.jit(compat.ragged_paged_attention)
    for count in -1, 6:
        assert np.isnan(attend(*step, np.array([count]))).all()
        with pytest.raises(ValueError, match=f"num_seqs counts {count} sequences"):
            compat.ragged_paged_attention(*step, [count])
    assert not attend(*step, np.array([0])).any()


SGLANG = compat.sglang_jax_ragged_paged_attention, stacks.sglang_jax
TPU_INFERENCE = compat.tpu_inference_ragged_paged_attention, stacks.tpu_inference
HD64 = compat.tpu_inference_ragged_paged_attention_hd64, stacks.tpu_inference
SINKS = np.arange(6, dtype=np.float32)


@pytest.mark.parametrize(
    ("stack", "page_size", "sizes", "options", "meaning"),
    [
        (SGLANG, 1, {"head_dim": 80}, {"sliding_window": 5}, {"window_size": (4, 0)}),
        (SGLANG, 8, {}, {"causal": 0, "attention_sink": 2.0}, {"causal": False, "sinks": SINKS[[2] * 4]}),
        (
            TPU_INFERENCE,
            16,
            {"head_dim": 128},
            {"soft_cap": 3.0, "d_block_sizes": (1,) * 4},
            {"softcap": 3.0},
        ),
        (HD64, 16, {"heads": (6, 3)}, {"attention_sink": SINKS}, {"sinks": SINKS}),
    ],
)
def test_version_3_appends_in_place_and_attends(stack, page_size, sizes, options, meaning):
    batch, (function, lay_out) = Sequences.random(**MIXED, **sizes), stack
    step, call = lay_out(batch, page_size), jitted(function, sm_scale=0.1, **options)
    out, pool = call(*step.tokens, *step.pools, *step.metadata)
    batch.assert_passes(out, scale=0.1, **meaning)
    assert_same(pool, *step.pools_after)

    large = jax.ShapeDtypeStruct((2**16, *pool.shape[1:]), pool.dtype)
    analysis = memory(call, *step.tokens, large, *step.metadata, donate_argnums=3)
    assert analysis.alias_size_in_bytes == 2 * large.size > 20 * analysis.temp_size_in_bytes


@pytest.mark.parametrize("stack", [SGLANG, TPU_INFERENCE], ids=["sglang-jax", "tpu-inference"])
def test_the_output_has_out_dtype(stack):
    function, lay_out = stack
    step = lay_out(Sequences.random(**MIXED, head_dim=128), 8)
    call = functools.partial(function, out_dtype=jnp.float32)
    out, pool = jax.eval_shape(call, *step.tokens, *step.pools, *step.metadata)
    assert (out.dtype, pool.dtype) == (jnp.float32, jnp.bfloat16)


def test_a_sequences_pages_start_at_cu_kv_lens_rounded_up():
    batch = Sequences.random(**MIXED)
    step = stacks.sglang_jax(batch, 8)
    step.metadata[3][1:] -= 3
    out, _ = jitted(SGLANG[0], sm_scale=0.1)(*step.tokens, *step.pools, *step.metadata)
    batch.assert_passes(out, scale=0.1)


def test_shared_kv_reads_the_pool_and_leaves_it():
    batch = Sequences.random(**MIXED, head_dim=128)
    step = stacks.tpu_inference(batch, 16)
    call = jitted(compat.tpu_inference_ragged_paged_attention, update_kv_cache=False, sm_scale=0.1)
    out, pool = call(batch.q, *(x * np.nan for x in step.tokens[1:]), *step.pools_after, *step.metadata)
    batch.assert_passes(out, scale=0.1)
    assert_same(pool, *step.pools_after)


@pytest.mark.full
def test_tunixs_decode_step_has_more_rows_than_sequences():
    batch = Sequences.random((1, 1), (9, 20), padding=7, head_dim=128)
    step = stacks.tpu_inference(batch, 16)
    options = dict.fromkeys(inspect.getfullargspec(_tunix_attend).kwonlyargs) | {"sm_scale": 0.1}
    options |= dict.fromkeys(("decode_only", "use_causal_mask", "update_kv_cache"), True)
    out, pool = jitted(_tunix_attend, **options)(*step.tokens, *step.pools, *step.metadata)
    batch.assert_passes(out, scale=0.1)
    assert_same(pool, *step.pools_after)
    with pytest.raises(NotImplementedError, match=r"k_scale is 2\.0"):
        _tunix_attend(*step.tokens, *step.pools, *step.metadata, **options | {"k_scale": 2.0})


def test_quantised_tokens_are_stored_as_they_come():
    batch = Sequences.random(**MIXED, head_dim=128, heads=(2, 1), dtype=jnp.float8_e4m3fn)
    batch.q = batch.q.astype(jnp.bfloat16)
    step, scales = stacks.tpu_inference(batch, 16), {"k_scale": 0.25, "v_scale": 3.0}
    k, v = (x.astype(jnp.float8_e4m3fn) for x in step.tokens[1:])
    call = jitted(compat.tpu_inference_ragged_paged_attention, sm_scale=0.1, **scales)
    out, pool = call(batch.q, k, v, *step.pools, *step.metadata)
    batch.assert_passes(out, scale=0.1, **{name: np.array(x, np.float32) for name, x in scales.items()})
    assert_same(pool, *step.pools_after)
    with pytest.raises(TypeError, match="values has dtype bfloat16; with k_scale"):
        call(batch.q, k, v.astype(jnp.bfloat16), *step.pools, *step.metadata)


def tree(rng, nodes, kv_len):
    mask = np.ones((nodes, kv_len), np.int32)
    mask[:, kv_len - nodes :] = np.eye(nodes)
    for node in range(1, nodes):
        mask[node] |= mask[rng.integers(node)]
    return mask


def dense(q, k, v, mask, window):
    if window:
        mask = mask & (np.arange(len(k) - len(q), len(k))[:, None] < np.arange(len(k)) + window)
    weights = np.exp(np.einsum("qhd,kd->hqk", np.float64(q), k[:, 0]) * 0.1) * mask
    return np.einsum("hqk,kd->qhd", weights / weights.sum(-1, keepdims=True), v[:, 0])


@pytest.mark.parametrize(("aligned", "window"), [(True, None), (False, 7)])
def test_a_custom_mask_is_served_if_it_is_a_tree_and_is_nan_if_not(aligned, window):
    batch = Sequences.random((5, 6, 1), (21, 6, 12), padding=2, heads=(2, 1), dtype=np.float32)
    step, rows = stacks.sglang_jax(batch, 8), offsets(batch.q_lens)
    options = {"causal": 0, "sm_scale": 0.1, "sliding_window": window, "mask_aligned_to_cu_kv": aligned}
    call = jitted(compat.sglang_jax_ragged_paged_attention, **options)

    def attend(masks):
        padded = [np.pad(mask, ((0, 0), (0, -mask.shape[1] % 8 * aligned))).ravel() for mask in masks]
        out, _ = call(*step.tokens, *step.pools, *step.metadata[:-1], np.concatenate([*padded, [1, 0]]))
        return np.split(np.asarray(out), rows[1:])

    for seed in range(20):
        rng = np.random.default_rng(seed)
        masks = [tree(rng, *sizes) for sizes in zip(batch.q_lens, batch.kv_lens, strict=True)]
        want = list(map(dense, np.split(batch.q, rows[1:]), batch.keys, batch.values, masks, [window] * 3))
        np.testing.assert_allclose(np.concatenate(attend(masks)[:3]), np.concatenate(want), atol=1e-5)
        # A key of the prefix is hidden, a later node is shown, a node hides itself, or the root is skipped.
        if seed % 4 == 3:
            masks[0][2, 16:19] = 0, 1, 1
        else:
            masks[0][[(3, 15), (1, 20), (4, 20)][seed % 4]] ^= 1
        first, *others, padding = attend(masks)
        assert np.isnan(first).all() and not padding.any()
        np.testing.assert_allclose(np.concatenate(others), np.concatenate(want[1:]), atol=1e-5)


@pytest.mark.parametrize(
    ("stack", "options", "error"),
    [
        *((stack, {"q_scale": 0.5}, NotImplementedError) for stack in (SGLANG, TPU_INFERENCE, HD64)),
        (SGLANG, {"xai_temperature_len": 1024}, NotImplementedError),
        (SGLANG, {"softmax_dtype": jnp.bfloat16}, NotImplementedError),
        (SGLANG, {"attention_sink": np.ones(3)}, ValueError),
        (TPU_INFERENCE, {"mask_value": -10.0}, NotImplementedError),
        (TPU_INFERENCE, {"debug_mode": True}, NotImplementedError),
        (HD64, {"sliding_window": 0}, ValueError),
        (HD64, {"soft_cap": -1.0}, ValueError),
    ],
)
def test_an_argument_is_refused_by_name(stack, options, error):
    function, lay_out = stack
    step = lay_out(Sequences.random(**MIXED), 8)
    with pytest.raises(error, match=f"^{next(iter(options))} "):
        jax.eval_shape(functools.partial(function, **options), *step.tokens, *step.pools, *step.metadata)
