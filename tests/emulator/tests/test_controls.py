"""Outside kernels are proven on hardware, so the emulator must find them right and fault-free."""

import functools
import re
import sys

import jax.numpy as jnp
import numpy as np
import pytest

if sys.platform != "linux":
    pytest.skip("Triton and JAX's CUDA plugin exist only for Linux", allow_module_level=True)

from parity._src.cases.case import Case
from tests.emulator import Fault
from tests.emulator.controls import flash_attn_4, forms, jax_examples, tokamax, triton_examples, vllm
from tests.gate.environments import ROOT

SEEDS = range(4)
F16, BF16, E4M3, E5M2 = np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def jax_matmul(cluster, **settings):
    a, b = (normal(seed, (256, 256), BF16) for seed in range(2))
    out, launches = jax_examples.matmul(a, b, cluster, **settings)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), rtol=2**-8, atol=1e-4)
    assert [launch.cluster for launch in launches] == [(1 + cluster, 1, 1)]
    assert sum(launches[0].bytes_written) == 2 * out.size
    return launches


def jax_blackwell_matmul(**settings):
    a, b = (normal(seed, (256, 256), BF16) for seed in range(2))
    out, launches = jax_examples.blackwell_matmul(a, b, **settings)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), rtol=2**-8, atol=1e-4)
    return launches


def jax_attention(causal, **settings):
    q, k, v = (normal(seed, (1, 256, heads, 128), F16) for seed, heads in enumerate((2, 1, 1)))
    q /= 8
    out, launches = jax_examples.attention(q, k, v, causal, **settings)
    scores = np.einsum("qhd,kd->hqk", q[0].astype(np.float64), k[0, :, 0])
    weights = np.exp(scores) * (np.tri(256) if causal else 1)
    weights /= weights.sum(-1, keepdims=True)
    exact, size = (np.einsum("hqk,kd->qhd", weights, values) for values in (v[0, :, 0], abs(v[0, :, 0])))
    assert (abs(out - exact) <= 2**-10 * size).all()  # The weights and the output are rounded.
    return launches


def triton_matmul(gpu, a_type, b_type, **settings):
    a, b = normal(0, (128, 176), a_type), normal(1, (176, 64), b_type)  # The last step is half masked.
    out, launches = triton_examples.matmul(a, b, gpu, **settings)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), rtol=0, atol=1e-4)
    return launches


def triton_fp8_products(q_type, k_type, **settings):
    q, k, v = (
        np.random.default_rng(seed).integers(-3, 4, (64, 64)).astype(dtype)
        for seed, dtype in enumerate((q_type, k_type, q_type))
    )
    out, launches = triton_examples.fp8_products(q, k, v, **settings)
    scores = (q.astype(np.float32) @ k.astype(np.float32).T).astype(q_type)
    np.testing.assert_array_equal(out, scores.astype(np.float32) @ v.astype(np.float32).T)
    return launches


def triton_widening(gpu, source, target, **settings):
    """Every code but the infinite ones, which Triton's own code for e5m2 turns into numbers."""
    codes = np.arange(256, dtype=np.uint8).view(source)
    codes[~np.isfinite(codes)] = 0
    out, launches = triton_examples.convert(codes, target, gpu, **settings)
    np.testing.assert_array_equal(out.view(np.uint16), codes.astype(target).view(np.uint16))
    return launches


def triton_narrowing(gpu, source, target, **settings):
    """Every finite float16, which includes each tie and values that saturate."""
    x = np.arange(1 << 16, dtype=np.uint16).view(F16)
    x, limit = x[np.isfinite(x)].astype(source), float(jnp.finfo(target).max)
    out, launches = triton_examples.convert(x, target, gpu, **settings)
    np.testing.assert_array_equal(out.view(np.uint8), x.clip(-limit, limit).astype(target).view(np.uint8))
    return launches


def triton_counter(**settings):
    x = normal(0, (8, 256), np.float32)
    out, launches = triton_examples.normalised_sum(x, "A100", **settings)
    np.testing.assert_allclose(out, (x / abs(x).max(1, keepdims=True)).sum(0), rtol=0, atol=1e-6)
    return launches


def triton_arithmetic(**settings):
    a, b = (100 * normal(seed, 256, np.float32) for seed in range(2))
    b[3], at = np.nan, np.arange(256)
    out, launches = triton_examples.arithmetic(a, b, "H100", **settings)
    whole = np.trunc(a)
    rows = np.minimum(a, b), whole, np.fmod(whole, at + 1), whole.clip(0, at)
    rows += a.astype(BF16) * b.astype(BF16), a.astype(F16), at // 7
    np.testing.assert_array_equal(out, [row.astype(np.float32) for row in rows])
    return launches


def attention(module, gpu, fields, **settings):
    outcome = module.attend(Case(name="", **{"q_heads": 8, "kv_heads": 2} | fields), gpu, **settings)
    assert outcome.verdict.passed, outcome.verdict
    return outcome.launches


def tokamax_backward(gpu, **settings):
    verdicts, launches = tokamax.differentiate(Case(name="", head_dim=64, **DENSE), gpu, **settings)
    assert len(verdicts) == 3 and all(worst.share <= 1 for worst in verdicts.values()), verdicts
    return launches


DECODE = {"kv_lens": (300, 171), "page_size": 16}
PREFILL = DECODE | {"q_lens": (70, 3)}
DENSE = {"kv_lens": (256,), "q_lens": (256,), "page_size": 256, "q_heads": 2, "kv_heads": 1}
OPTIONS = {"dtype": "float16", "softcap": 1.5, "window_size": (200, 0)}
LATENT = {"q_heads": 64, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True, "scale": 0.05}
ONE_BLOCK = {"block_q": 128, "block_kv": 128, "collective": False}
TWO_BLOCKS = {"block_q": 256, "block_kv": 128, "collective": True}
control = functools.partial
QUICK = {
    "jax-matmul-cluster": control(jax_matmul, True),
    "jax-attention-causal": control(jax_attention, True),
    "flash-attn-4-tma": control(attention, flash_attn_4, "H100", PREFILL | {"page_size": 128}),
    "vllm-sm80-decode": control(attention, vllm, "A100", DECODE | {"append": True}),
    "triton-sm80-bf16": control(triton_matmul, "A100", BF16, BF16),
    "triton-sm80-f16-e5m2": control(triton_matmul, "A100", F16, E5M2),
    "triton-sm89-bf16-e4m3": control(triton_matmul, "L40S", BF16, E4M3),
    "triton-sm89-from-e4m3": control(triton_widening, "L40S", E4M3, F16),
    "triton-sm89-to-e4m3": control(triton_narrowing, "L40S", F16, E4M3),
    "triton-sm90-to-e4m3": control(triton_narrowing, "H100", np.float32, E4M3),
    "triton-sm90-e4m3": control(triton_fp8_products, E4M3, E4M3),
    "tokamax-sm100": control(attention, tokamax, "B200", DENSE, config=ONE_BLOCK),
}
CONTROLS = QUICK | {
    "jax-matmul": control(jax_matmul, False),
    "jax-attention": control(jax_attention, False),
    "flash-attn-4-cp-async": control(
        attention, flash_attn_4, "H100", DECODE | OPTIONS | {"sinks": True}, return_lse=True
    ),
    "jax-blackwell-matmul": jax_blackwell_matmul,
    "flash-attn-4-sm100": control(
        attention, flash_attn_4, "B200", {"kv_lens": (500, 171), "q_lens": (150, 3), "page_size": 128}
    ),
    "flash-attn-4-sm100-latent": control(attention, flash_attn_4, "B200", LATENT | {"kv_lens": (300, 171)}),
    "flash-attn-4-sm100-pair": control(
        attention, flash_attn_4, "B200", LATENT | DECODE | {"q_heads": 128}, blocks=2
    ),
    "tokamax-sm100-pair": control(attention, tokamax, "B200", DENSE, config=TWO_BLOCKS),
    "tokamax-sm80": control(attention, tokamax, "A100", DENSE, config={"block_q": 128}),
    "tokamax-sm90": control(attention, tokamax, "H100", DENSE, config={"block_kv": 128}),
    "tokamax-sm90-persistent": control(
        attention, tokamax, "H100", DENSE | {"causal": False, "dtype": "float16"}, config={"persistent": True}
    ),
    "tokamax-sm80-backward": control(tokamax_backward, "A100"),
    "tokamax-sm90-backward": control(tokamax_backward, "H100"),
    "vllm-sm80-prefill": control(attention, vllm, "A100", PREFILL | OPTIONS),
    "vllm-sm89-e4m3": control(attention, vllm, "L40S", PREFILL | {"kv_dtype": "float8_e4m3fn"}),
    "vllm-sm90-decode": control(attention, vllm, "H100", DECODE),
    "triton-sm80-bf16-e5m2": control(triton_matmul, "A100", BF16, E5M2),
    "triton-sm89-f16-e4m3": control(triton_matmul, "L40S", F16, E4M3),
    "triton-sm80-from-e5m2": control(triton_widening, "A100", E5M2, BF16),
    "triton-sm90-from-e4m3": control(triton_widening, "H100", E4M3, BF16),
    "triton-sm90-to-e5m2": control(triton_narrowing, "H100", np.float32, E5M2),
    "triton-sm90-e5m2-e4m3": control(triton_fp8_products, E5M2, E4M3),
    "triton-counter": triton_counter,
    "triton-arithmetic": triton_arithmetic,
}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in CONTROLS]
)
def test_a_control_is_right_in_every_order(name):
    for seed in SEEDS:
        assert CONTROLS[name](seed=seed)


# Each edit makes the emulator do what it would if it misread an instruction in that way. It has the control,
# a pattern, its replacement, and the kind of fault. With no fault, the result must be wrong.
MISREADINGS = {
    "the order of A's fragments": (
        "triton-sm80-bf16",
        r"(mma[^}]*\}, \{[^,]*)(,[^,]*)(,[^,]*)",
        r"\1\3\2",
        None,
    ),
    "the order of C's fragments": ("triton-sm80-bf16", r"(mma[^,]*)(,[^,]*)(,[^,]*)", r"\1\3\2", None),
    "ldmatrix does not transpose": ("triton-sm80-bf16", r"(ldmatrix\S*)\.trans", r"\1", None),
    "cp.async reads what is masked": (
        "triton-sm80-bf16",
        r"(cp\.async\.cg[^;]*0x10), %r\d+",
        r"\1",
        "bounds",
    ),
    "a wait leaves a group too many": ("triton-sm80-bf16", r"(cp\.async\.wait_group\s+)2", r"\g<1>4", "wait"),
    "e4m3 is e5m2": ("triton-sm89-bf16-e4m3", r"f16x2\.e4m3x2", "f16x2.e5m2x2", None),
    "the order of an FP8 pair": (
        "triton-sm90-to-e4m3",
        r"(e4m3x2\.f32[^,]*)(,[^,]*)(,[^;]*)",
        r"\1\3\2",
        None,
    ),
    "the order of A's FP8 fragments": (
        "triton-sm90-e4m3",
        r"(wgmma\.mma[^}]*\}, \{[^,]*)(,[^,]*)(,[^,]*)",
        r"\1\3\2",
        None,
    ),
    "wgmma does not transpose": ("flash-attn-4-tma", r"(wgmma\.mma[^;]*)1;", r"\g<1>0;", None),
    "the order of stmatrix's registers": (
        "flash-attn-4-tma",
        r"(stmatrix[^{]*\{[^,]*)(,[^,]*)(,[^,]*)",
        r"\1\3\2",
        None,
    ),
    "the order of tcgen05.st's registers": (
        "tokamax-sm100",
        r"(tcgen05\.st[^{]*\{[^,]*)(,[^,]*)(,[^,]*)",
        r"\1\3\2",
        None,
    ),
    "the order of a 16x256b load's registers": (
        "tokamax-sm100",
        r"(16x256b[^{]*\{[^,]*)(,[^,]*)(,[^,]*)",
        r"\1\3\2",
        None,
    ),
    "the order of the TMA's axes": (
        "flash-attn-4-tma",
        r"(tensor\.3d[^{]*\{[^,]*)(,[^,]*)(,[^}]*)",
        r"\1\3\2",
        None,
    ),
}


@pytest.mark.parametrize(("name", "pattern", "replacement", "kind"), MISREADINGS.values(), ids=MISREADINGS)
def test_a_misreading_is_caught(name, pattern, replacement, kind):
    with pytest.raises(Fault if kind else AssertionError, match=kind and f"^{kind}:"):
        CONTROLS[name](edit=functools.partial(re.sub, pattern, replacement))


@pytest.mark.full
def test_the_page_lists_each_instruction_of_ours_that_no_control_executes():
    section = (ROOT / "docs/emulator.md").read_text().partition("### What no control uses")[2]
    table = "".join(re.findall(r"(?m)^\|.*", section.partition("\n#")[0]))
    controlled = forms.executed(launch for each in CONTROLS.values() for launch in each())
    assert set(re.findall(r"`(.*?)`", table)) == forms.ours() - controlled
