"""Decode's launches and loops."""

import dataclasses
import re

import pytest

from tests.gate import program
from tests.gate.call import Call
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux
from tests.gate.samples import DECODE, STEPS
from tests.gate.sass import count
from tests.gate.soundness import assemblers_in_turn, assert_sound, sampled

pytestmark = needs_linux
NEWEST_JAX = JAX_VERSIONS[-1]

WIDE_TABLE = dataclasses.replace(STEPS, max_pages=2048)
FP8 = dataclasses.replace(DECODE, batch=64, cache_dtype="float8_e4m3fn")
OTHER_STEPS = [
    {},
    {"max_pages": 2},
    {"num_splits": 1},
    {"batch": 1, "q_heads": 128, "kv_heads": 1},
    {"batch": 2048, "window_size": (4095, 0)},
]


def assert_launches(jax, call, launches):
    assemblers = ASSEMBLERS if call in (WIDE_TABLE, FP8) else assemblers_in_turn(0)
    for assembler in assemblers if jax == NEWEST_JAX else ["13.0.88"]:
        assert_sound(jax, call, assembler)
    executable = program.executable(jax, call)
    assert executable.launches == launches
    pool_bytes = call.pages * call.page_size * call.kv_heads * call.head_dim * (1 if call.cache_dtype else 2)
    scale_bytes = call.pages * call.page_size * call.kv_heads * 4 * (call.scale_groups or 0)
    assert executable.aliased_bytes == 2 * (pool_bytes + scale_bytes)
    # The partials, which follow the SMs. A launch that can take prompts has those of prefill too.
    assert executable.temporary_bytes < 2**25 * (1 + ((call.total_q or 0) > 64))


@pytest.mark.parametrize(
    ("jax", "call"),
    [
        *(sampled(jax, WIDE_TABLE, quick=jax != JAX_VERSIONS[1]) for jax in JAX_VERSIONS),
        *(sampled(jax, FP8, quick=False) for jax in JAX_VERSIONS),
        *(sampled(NEWEST_JAX, dataclasses.replace(DECODE, **change), quick=False) for change in OTHER_STEPS),
    ],
)
def test_a_step_is_one_launch_and_copies_no_pool(jax, call):
    assert_launches(jax, call, ["paged_decode"])


@pytest.mark.parametrize(
    ("jax", "call"),
    [
        sampled(NEWEST_JAX, dataclasses.replace(DECODE, batch=64, total_q=64), quick=False),
        sampled(NEWEST_JAX, dataclasses.replace(FP8, total_q=4 * 64), quick=False),
        sampled(JAX_VERSIONS[0], dataclasses.replace(DECODE, batch=256, total_q=256), quick=False),
        sampled(JAX_VERSIONS[0], dataclasses.replace(FP8, total_q=256, scale_groups=1), quick=False),
        sampled(JAX_VERSIONS[1], dataclasses.replace(DECODE, batch=64, total_q=64, topk=512), quick=False),
        sampled(JAX_VERSIONS[1], dataclasses.replace(DECODE, batch=256, total_q=4 * 256), quick=False),
        sampled(
            NEWEST_JAX,
            dataclasses.replace(STEPS, total_q=16, traced=("key_range", "q_offsets")),
            quick=False,
        ),
    ],
)
def test_so_is_a_step_as_servers_call_it(jax, call):
    assert_launches(jax, call, ["paged_decode"])


@pytest.mark.full
def test_a_tree_adds_only_its_encoding_which_the_layers_share():
    call = dataclasses.replace(STEPS, total_q=16, traced=("tree_mask",))
    assert_launches(NEWEST_JAX, call, ["fusion", "paged_decode"])
    launches = program.executable(NEWEST_JAX, dataclasses.replace(call, append=False, layers=3)).launches
    assert launches == ["fusion", *["paged_decode"] * 3]


@pytest.mark.parametrize(
    ("pool", "keys", "limit"),
    [
        ({}, 16, 230),
        ({"cache_dtype": "float8_e4m3fn"}, 32, 560),
        ({"page_size": 1, "max_pages": 4096}, 16, 230),
    ],
    ids=["bfloat16", "fp8", "pages-of-1"],
)
def test_the_loop(pool, keys, limit):
    """One warp's turn of `keys` keys, with 4/1 heads and head_dim 128."""
    for assembler in ASSEMBLERS:
        kernels = assert_sound(NEWEST_JAX, Call(total_q=None, q_heads=4, kv_heads=1, **pool), assembler)
        (loop,) = kernels["paged_decode"].matmul_loops
        assert len(loop) <= limit, assembler
        assert count(loop, "HMMA.16816.F32") == keys and count(loop, "LDGSTS.E.BYPASS.128") == 16
        assert not count(loop, ("BAR", "STS"))


@pytest.mark.full
@pytest.mark.parametrize(
    ("plain", "change", "limit"),
    [({"cache_dtype": "float8_e4m3fn"}, {"scale_groups": 1}, 1.25), ({}, {"topk": 512}, 1.15)],
    ids=["scales", "top-k"],
)
def test_what_the_loop_gains(plain, change, limit):
    call = Call(total_q=None, q_heads=4, kv_heads=1, **plain)
    for assembler in ASSEMBLERS:
        (before,), (after,) = (
            assert_sound(NEWEST_JAX, each, assembler)["paged_decode"].matmul_loops
            for each in (call, dataclasses.replace(call, **change))
        )
        assert count(after, "HMMA") == count(before, "HMMA") and len(after) <= limit * len(before), assembler


def test_nothing_touches_global_memory_before_the_previous_kernel_has_ended():
    (kernel,) = program.kernels(NEWEST_JAX, WIDE_TABLE)
    before, wait, _ = kernel.ptx.partition("griddepcontrol.wait;")
    assert wait and not re.search(r"\b(ld|st|atom|cp)\.\S*global|\bbra\b", before)
    assert "ld.global.nc" not in kernel.ptx  # ptxas may move such a load anywhere.
