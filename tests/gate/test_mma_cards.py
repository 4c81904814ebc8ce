"""The kernels on `cp.async`, compiled for Ampere, Ada and Blackwell, and for Hopper's trees with ALiBi."""

import dataclasses

import pytest

from jax_attn._tools import CARDS
from tests.gate import program, worker
from tests.gate.call import Call
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux
from tests.gate.samples import DECODE, ON_MMA_CARDS
from tests.gate.sass import count
from tests.gate.soundness import assemblers_in_turn, assemblies, assert_sound, sampled

pytestmark = needs_linux
ARCHITECTURES = {
    "A100": "sm_80",
    "A10": "sm_86",
    "L40S": "sm_89",
    "B200": "sm_100a",
    "RTX5090": "sm_120a",
    "H100": "sm_90a",
}


def assert_sound_with_mma(jax, call, assemblers=ASSEMBLERS):
    assert max(program.lowering(jax, call).shared_bytes) <= CARDS[call.gpu].shared_bytes
    for assembler in assemblers:
        for name, kernel in assert_sound(jax, call, assembler).items():
            assert kernel.architecture == ARCHITECTURES[call.card]
            on_wgmma = call.gpu == "H100"
            assert "cp.async.bulk" not in kernel.ptx
            if name not in ("paged_append", "paged_combine"):
                product, other = ("HGMMA", "HMMA") if on_wgmma else ("HMMA.16816.F32", "HGMMA")
                assert not count(kernel.code, (other, "UTMA", "UBLKCP"))
                for loop in kernel.matmul_loops:  # Every warp both loads and multiplies.
                    assert count(loop, product) and count(loop, "LDGSTS.E.BYPASS")


@pytest.mark.parametrize(
    ("jax", "call"),
    [
        sampled(
            JAX_VERSIONS[(j + 2 * k) % len(JAX_VERSIONS)],
            dataclasses.replace(call, gpu=gpu),
            quick=(gpu, k) == ("A10", 1),
        )
        for j, gpu in enumerate(["B200", "A10", "L40S", "RTX5090", "A100"])
        for k, call in enumerate([Call(), DECODE])
        if gpu != "B200" or not call.is_prefill
    ],
)
def test_each_card_on_every_assembler(jax, call):
    assert_sound_with_mma(jax, call)
    executable = program.executable(jax, call)
    assert executable.launches == ["paged_prefill" if call.is_prefill else "paged_decode"]
    assert executable.temporary_bytes < 2**25


@pytest.mark.parametrize("assembler", ASSEMBLERS)
@pytest.mark.parametrize("jax", [JAX_VERSIONS[-1], sampled(JAX_VERSIONS[0], quick=False)])
def test_prefills_inner_loop_is_mostly_products(jax, assembler):
    inner, edge = assert_sound(jax, Call(gpu="A100"), assembler)["paged_prefill"].matmul_loops
    products = count(inner, "HMMA")
    assert products == count(edge, "HMMA") == 2 * 32 * 64 * 128 // (16 * 8 * 16)
    assert count(inner, "LDSM") <= 0.32 * products and len(inner) <= 4 * products
    assert (count(inner, "FSEL"), count(edge, "FSEL")) == (4, 4 + 64)  # a slope for each row, and the mask


@pytest.mark.parametrize("jax", [sampled(JAX_VERSIONS[0], quick=False), JAX_VERSIONS[-1]])
def test_a_second_card_in_one_process_is_refused_with_the_cause(jax):
    """An H100 may take both its own kernels and an A100's."""
    small = Call(total_q=None, head_dim=32, num_splits=1)
    calls = (
        small,
        dataclasses.replace(small, gpu="A100", runs_on="H100"),
        dataclasses.replace(small, gpu="B200"),
    )
    with pytest.raises(
        NotImplementedError, match=r"H100 .*9\.0.* first card's .*B200 .*10\.0.* another process"
    ):
        worker.call(jax, program.compile_in_turn, calls)


on_h100_machines = pytest.mark.parametrize(
    ("jax", "assembler"), [("0.11.2", "13.0.88"), (JAX_VERSIONS[-1], ASSEMBLERS[-1])]
)
SPILLS = pytest.mark.xfail(
    raises=AssertionError,
    strict=True,
    reason="A missed target: for sm_90 it spills row sums. Halving the tile would cost more than they do.",
)


@pytest.mark.full
@on_h100_machines
@pytest.mark.parametrize("call", [pytest.param(Call(), marks=SPILLS), DECODE], ids=["prefill", "decode"])
def test_they_also_assemble_for_an_h100(jax, assembler, call):
    assert_sound_with_mma(jax, dataclasses.replace(call, gpu="A100", runs_on="H100"), [assembler])


@pytest.mark.full
@on_h100_machines
def test_a_spill_is_prefills_only_fault_on_an_h100(jax, assembler):
    kernel = assemblies(jax, Call(gpu="A100", runs_on="H100"), assembler)["paged_prefill"]
    assert (kernel.architecture, kernel.operand_faults, kernel.warnings) == ("sm_90a", [], [])
    inner, _ = kernel.matmul_loops
    assert count(inner, ("LDL", "STL")) <= 14  # as counted; the target is 0


@pytest.mark.parametrize(
    ("jax", "call"),
    [
        sampled(JAX_VERSIONS[(index + index // 2) % len(JAX_VERSIONS)], call, quick=False)
        for index, call in enumerate(ON_MMA_CARDS)
    ],
)
def test_every_option_and_size(jax, call):
    assert_sound_with_mma(jax, call, assemblers_in_turn(ON_MMA_CARDS.index(call) // 2))


@pytest.mark.full
def test_pages_of_one_token_leave_enough_registers():
    """With tiles of 64 keys, ptxas 12.8 spills 256 bytes."""
    assert_sound_with_mma(JAX_VERSIONS[-1], Call(gpu="A100", page_size=1, max_pages=4096))
