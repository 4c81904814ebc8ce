"""Which implementation serves a call, and what is said when the kernels cannot."""

import dataclasses
import warnings

import jax
import pytest

import jax_attn
from jax_attn import Pallas
from jax_attn._src import dispatch
from tests.jax_attn.calls import DECODE, arrays, assert_passes, either_kernel, pretend_gpu, program


@pytest.mark.parametrize(
    "implementation", ["interpret", Pallas(gpu="H100"), Pallas(gpu="H200", interpret=True)]
)
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": "float32"}, "bfloat16 or float16, and q has dtype float32"),
        ({"head_dim": 59}, "head_dim.* 59"),
        ({"q_heads": 258}, "group of at most 128.* 129"),
        ({"softcap": 1e4}, "softcap of at most 1000.* 10000"),
    ],
)
def test_a_request_for_pallas_never_falls_back(implementation, change, reason):
    case = dataclasses.replace(DECODE, **change)
    with pytest.raises(NotImplementedError, match=reason):
        jax_attn.paged_attention(**arrays(case), **case.options, implementation=implementation)


@pytest.mark.parametrize(
    ("implementation", "reason"),
    [
        ("pallas", "need an NVIDIA GPU and JAX's device is a cpu.*'interpret'"),
        (Pallas(gpu="H100"), "need an NVIDIA GPU and JAX's device is a cpu"),
    ],
)
def test_the_wrong_device_is_named(implementation, reason):
    with pytest.raises(NotImplementedError, match=reason):
        jax_attn.paged_attention(**arrays(DECODE), implementation=implementation)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"gpu": "V100"}, ValueError, "gpu is 'V100'.*H100"),
        ({"num_sms": 0}, ValueError, "num_sms is 0"),
        ({"interpret": "yes"}, TypeError, "interpret is 'yes'"),
    ],
)
def test_pallas_checks_its_fields(fields, error, message):
    with pytest.raises(error, match=message):
        Pallas(**fields)


@pytest.mark.full
def test_pallas_can_be_a_static_argument():
    attend = jax.jit(jax_attn.paged_attention, static_argnames="implementation")
    assert_passes(DECODE, attend(**arrays(DECODE), implementation=Pallas(interpret=True, num_sms=1)))


@either_kernel
@pytest.mark.filterwarnings("error")
def test_the_default_is_the_kernel_on_a_hopper_gpu_and_xla_on_its_host(case, monkeypatch):
    pretend_gpu(monkeypatch, "NVIDIA H100 PCIe", "9.0")
    assert f"paged_{case.name}" in program(case, "cuda")
    assert_passes(case, jax_attn.paged_attention(**arrays(case)))


@pytest.mark.parametrize(
    ("name", "capability", "shared_kib", "table"),
    [
        ("NVIDIA A30", "8.0", 163, "A100"),
        ("RTX A6000", "8.6", 99, "L40S"),
        ("NVIDIA L4", "8.9", 99, "L40S"),
        ("NVIDIA B300", "10.3", 227, "B200"),
        ("NVIDIA Thor", "11.0", 227, "B200"),
        ("NVIDIA GB10", "12.1", 99, "RTX5090"),
    ],
)
def test_an_unnamed_card_is_served_by_what_it_has(name, capability, shared_kib, table, monkeypatch):
    pretend_gpu(monkeypatch, name, capability, shared_kib)
    target = dispatch._target(Pallas())
    assert (target.table, target.num_sms, target.is_known) == (table, 114, True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("card", [("NVIDIA GeForce RTX 4090", "8.9", 99), ("NVIDIA B200", "10.0", 227)])
def test_the_default_is_the_kernel_on_ada_and_blackwell(card, monkeypatch):
    pretend_gpu(monkeypatch, *card)
    assert "paged_decode" in program(DECODE, "cuda")


@pytest.mark.parametrize(
    ("name", "capability"), [("Tesla T4", "7.5"), ("A later card", "13.0"), ("MI300", "gfx942")]
)
def test_another_gpu_takes_xla_and_warns_once(name, capability, monkeypatch):
    pretend_gpu(monkeypatch, name, capability)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outs = [jax_attn.paged_attention(**arrays(DECODE)) for _ in range(2)]
        assert "mosaic_gpu" not in program(DECODE, "cuda")
    (warning,) = caught
    assert "using XLA" in str(warning.message) and f"{name} has {capability}" in str(warning.message)
    assert warning.filename == __file__
    assert_passes(DECODE, outs[1])


@pytest.mark.filterwarnings("error")
def test_a_cpu_takes_xla_in_silence():
    assert "callback" not in program(DECODE, "cpu")
    assert "callback" in program(DECODE, "cpu", implementation="interpret")
