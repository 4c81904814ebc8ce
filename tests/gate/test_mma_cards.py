"""The same kernels on `cp.async` and `mma`, compiled for compute capability 8.0, 8.6 and 8.9."""

import dataclasses

import pytest

from jax_attn._tools import CARDS
from tests.gate import program
from tests.gate.call import Call
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux
from tests.gate.samples import DECODE, ON_MMA_CARDS
from tests.gate.sass import count
from tests.gate.soundness import assert_sound, sampled

pytestmark = needs_linux
ARCHITECTURES = {"A100": "sm_80", "A10": "sm_86", "L40S": "sm_89", "H100": "sm_90a"}
VERSIONS = [jax for jax in JAX_VERSIONS if not jax.startswith("0.10.")]  # which has no `mma`


def assert_sound_with_mma(jax, call, assemblers=ASSEMBLERS):
    assert max(program.lowering(jax, call).shared_bytes) <= CARDS[call.gpu].shared_bytes
    for assembler in assemblers:
        for name, kernel in assert_sound(jax, call, assembler).items():
            assert kernel.architecture == ARCHITECTURES[call.card]
            assert "wgmma" not in kernel.ptx and "cp.async.bulk" not in kernel.ptx
            if name.startswith(("paged_combine", "paged_append")):
                continue
            assert not count(kernel.code, ("HGMMA", "UTMA", "UBLKCP"))
            assert all(count(loop, "HMMA.16816.F32") for loop in kernel.matmul_loops)
            if call.is_prefill:  # Its loads are in the loop of a warpgroup of their own.
                assert count(kernel.code, "LDGSTS.E.BYPASS") and kernel.registers <= 168
            else:
                assert all(count(loop, "LDGSTS.E.BYPASS") for loop in kernel.matmul_loops)


@pytest.mark.parametrize(
    ("jax", "call"),
    [
        sampled(jax, dataclasses.replace(call, gpu=gpu), quick=(i + j + k) % 3 == 0)
        for i, jax in enumerate(VERSIONS)
        for j, gpu in enumerate(["A100", "A10", "L40S"])
        for k, call in enumerate([Call(), DECODE])
    ],
)
def test_each_card(jax, call):
    assert_sound_with_mma(jax, call)
    if call.append:
        executable = program.executable(jax, call)
        assert executable.launches == ["paged_decode"] and executable.temporary_bytes < 2**25


@pytest.mark.full
@pytest.mark.parametrize(("jax", "assembler"), list(zip(VERSIONS, ["13.0.88", ASSEMBLERS[-1]], strict=True)))
@pytest.mark.parametrize("call", [Call(), DECODE], ids=["prefill", "decode"])
def test_they_also_assemble_for_an_h100(jax, assembler, call):
    assert_sound_with_mma(jax, dataclasses.replace(call, gpu="A100", runs_on="H100"), [assembler])


@pytest.mark.parametrize(
    ("jax", "call"),
    [
        sampled(VERSIONS[(index + index // 2) % len(VERSIONS)], call, quick=False)
        for index, call in enumerate(ON_MMA_CARDS)
    ],
)
def test_every_option_and_size(jax, call):
    assert_sound_with_mma(jax, call)
