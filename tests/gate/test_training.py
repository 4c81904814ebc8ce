"""The backward kernels' machine code, from each supported JAX and each assembler."""

import dataclasses

import pytest

from tests.gate import program
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux
from tests.gate.sass import count
from tests.gate.soundness import assemblies, assert_sound
from tests.gate.training import Training

pytestmark = [needs_linux, pytest.mark.full]
OLDEST, MIDDLE, NEWEST = JAX_VERSIONS
ENDS = ASSEMBLERS[0], ASSEMBLERS[-1]
PAGED = Training(page_size=64, batch=8)


@pytest.mark.parametrize("assembler", ASSEMBLERS)
def test_the_loops_on_hopper(assembler):
    """Causal, head_dim 128. A step of dq has 128 x 128 scores, and one of dk and dv half as many."""
    kernels = assert_sound(NEWEST, Training(), assembler)
    of_q, of_kv = (kernels[f"paged_backward_{name}"].matmul_loops[0] for name in ("q", "kv"))
    assert [(count(loop, "MUFU.EX2"), count(loop, "HGMMA")) for loop in (of_q, of_kv)] == [(64, 24), (32, 24)]
    assert len(of_q) / 2 + len(of_kv) <= 600


@pytest.mark.parametrize(
    ("jax", "training"),
    [
        (NEWEST, PAGED),
        (OLDEST, Training(head_dim=192, v_head_dim=128, dtype="float16", window_size=(4095, 0), x64=True)),
        (
            MIDDLE,
            Training(head_dim=256, softcap=30.0, traced=("scale", "v_scale", "alibi_slopes", "key_range")),
        ),
        (OLDEST, Training(card="L40S", head_dim=64, page_size=12, batch=8)),
    ],
    ids=str,
)
def test_other_cards_options_and_versions(jax, training):
    for assembler in ENDS:
        assert_sound(jax, training, assembler)


@pytest.mark.parametrize(
    "training", [Training(card="A100"), dataclasses.replace(PAGED, card="B200")], ids=str
)
def test_mma_at_head_dim_128_spills_only_a_few_words_between_its_loops(training):
    for kernel in assemblies(NEWEST, training, ASSEMBLERS[-1]).values():
        assert kernel.operand_faults == [] and kernel.spilled_bytes <= 64
        assert [count(loop, ("LDL", "STL")) for loop in kernel.matmul_loops] == [0, 0]
        assert len(kernel.matmul_loops[0]) <= 650


def test_ten_times_the_tokens_take_at_most_eleven_times_the_memory():
    small, large = (
        program.executable(NEWEST, dataclasses.replace(PAGED, tokens=n * PAGED.tokens)).temporary_bytes
        for n in (1, 10)
    )
    assert 0 < large <= 11 * small and large < 10 * PAGED.tokens * 32 * 128 * 2  # That is q.
