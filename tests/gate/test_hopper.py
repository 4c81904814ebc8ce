"""The kernels' machine code for an H100, from each supported JAX and each assembler."""

import itertools

import pytest

from jax_attn._src.kernels.tuning import HEAD_DIMS
from tests.gate import program
from tests.gate.call import Call
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux
from tests.gate.samples import ON_HOPPER, PACKED_192_128
from tests.gate.sass import count, overlapped_exponentials
from tests.gate.soundness import assemblers_in_turn, assemblies, assert_sound, sampled

pytestmark = needs_linux
NEWEST_JAX, NEWEST_PTXAS = JAX_VERSIONS[-1], ASSEMBLERS[-1]


def in_turn(index):
    return JAX_VERSIONS[-1 - index % len(JAX_VERSIONS)]


def assert_sound_on_hopper(jax, call, assembler):
    kernels = assert_sound(jax, call, assembler)
    (name,) = kernels.keys() & {"paged_prefill", "paged_mla", "paged_decode"}
    if name == "paged_decode":
        assert not call.is_prefill and kernels[name].registers <= 255
        return kernels
    # With any other count, the warpgroups' trade of registers would hang.
    assert kernels[name].registers == 168
    assert not count(kernels[name].code, ("HMMA", "QMMA"))
    return kernels


@pytest.mark.parametrize(
    ("jax", "assembler"),
    [
        sampled(jax, assembler, quick=jax == NEWEST_JAX)
        for jax, assembler in itertools.product(JAX_VERSIONS, ASSEMBLERS)
    ],
)
def test_the_prefill_loop(jax, assembler):
    """bf16, causal, 20/4 heads, head_dim 128, 64-token pages; instructions per 64 x 128 tile of scores."""
    unmasked, masked = assert_sound_on_hopper(jax, Call(), assembler)["paged_prefill"].matmul_loops
    assert program.lowering(jax, Call()).transfers  # or else their phases went unchecked
    assert len(unmasked) <= 473  # These are the lengths of FlashAttention-4's loops.
    assert len(masked) <= 568
    for loop in unmasked, masked:
        assert count(loop, "HGMMA.64x128x16") == 16
        assert overlapped_exponentials(loop) >= 64


@pytest.mark.full
@pytest.mark.parametrize(
    ("call", "limits"),
    [
        (Call(packed=True), (473, 568)),
        (Call(**PACKED_192_128), (507, 586)),
        (
            Call(head_dim=256),
            (407, 458),
        ),  # As counted. The target is 1.05 times their 376 and 415 for 64 keys.
    ],
    ids=["packed", "192-128", "256"],
)
def test_other_loops_against_flash_attention_4s(call, limits):
    loops = assert_sound_on_hopper(NEWEST_JAX, call, NEWEST_PTXAS)["paged_prefill"].matmul_loops
    assert all(len(loop) <= limit for loop, limit in zip(loops, limits, strict=True)), list(map(len, loops))


@pytest.mark.full
def test_the_gate_sees_a_lost_overlap():
    prefill = assemblies(NEWEST_JAX, Call(tuning=(("overlap", False),)), NEWEST_PTXAS)["paged_prefill"]
    assert [overlapped_exponentials(loop) for loop in prefill.matmul_loops] == [0, 0]


@pytest.mark.parametrize(
    ("jax", "call"),
    [sampled(in_turn(index // 2), call, quick=index in (1, 11)) for index, call in enumerate(ON_HOPPER)],
)
def test_every_option_and_size(jax, call):
    """Lowering is the dearest stage, so the versions of JAX take turns."""
    for assembler in assemblers_in_turn(ON_HOPPER.index(call) // 2):
        assert_sound_on_hopper(jax, call, assembler)


POOLS = [
    {},
    {"page_size": 12},
    {"cache_dtype": "float8_e4m3fn"},
    {"page_size": 1, "cache_dtype": "float8_e5m2"},
]


@pytest.mark.full
@pytest.mark.parametrize("total_q", [1000, None])
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_every_head_dim_lowers_with_some_classes_of_pool(head_dim, total_q):
    """Each takes another route through shared memory. The versions of JAX share the pools between them.

    So do the head sizes: each gets two pools in prefill, and one in decode, which has one route.
    """
    turn = HEAD_DIMS.index(head_dim)
    for index in range(turn, turn + 4, 2 if total_q else 4):
        pool = POOLS[index % len(POOLS)]
        sizes = {"head_dim": head_dim, "max_pages": 8192 // pool.get("page_size", 64), "batch": 2}
        call = Call(total_q=total_q, append=True, **sizes, **pool)
        assert program.lowering(in_turn(index), call).transfers_out_of_phase == [], call
