"""The `tcgen05` kernels' machine code for a B200, from each supported JAX and each assembler."""

import functools

import pytest

from tests.emulator import host
from tests.gate import program
from tests.gate.call import Call
from tests.gate.environments import ASSEMBLERS, JAX_VERSIONS, needs_linux
from tests.gate.samples import EVERY_TRACED
from tests.gate.sass import count
from tests.gate.soundness import assert_sound, sampled

pytestmark = needs_linux
NEWEST_JAX = JAX_VERSIONS[-1]
on_b200 = functools.partial(Call, gpu="B200")
LATENT = {"head_dim": 576, "v_head_dim": 512, "latent": True, "kv_heads": 1}
E4M3 = {"cache_dtype": "float8_e4m3fn"}


def assert_sound_on_tcgen05(jax, call, assembler):
    kernel = assert_sound(jax, call, assembler)["paged_mla" if call.latent else "paged_prefill"]
    assert kernel.architecture == "sm_100a"
    assert count(kernel.code, "UTCHMMA") and not count(kernel.code, "HMMA")
    if "cta_group::2" in kernel.ptx:
        assert "barrier.cluster.wait" in kernel.ptx.partition("tcgen05.alloc")[0]
    if count(kernel.code, "USETMAXREG"):
        assert kernel.registers == 128  # With any other count, the warpgroups' trade of registers would hang.
    else:
        assert kernel.registers <= 168  # for three warpgroups
    return kernel


@pytest.mark.parametrize("assembler", [sampled(each, quick=each == ASSEMBLERS[-1]) for each in ASSEMBLERS])
def test_the_prefill_loops(assembler):
    """bf16, causal, 20/4 heads, head_dim 128, 64-token pages; a thread's instructions for 128 keys."""
    kernel = assert_sound_on_tcgen05(NEWEST_JAX, on_b200(), assembler)
    (products,), (softmax,) = kernel.matmul_loops, kernel.softmax_loops
    assert count(products, "UTCHMMA") == 2 * (8 + 8)
    assert count(softmax, "MUFU.EX2") == 112 + 1  # The polynomial takes 16. One is for a rescale.
    assert len(softmax) <= 800  # with the mask and the rescale, which most tiles jump over


@pytest.mark.full
def test_a_prompt_is_one_launch():
    executable = program.executable(NEWEST_JAX, on_b200())
    assert executable.launches == ["paged_prefill"] and executable.temporary_bytes < 2**25


SAMPLES = [
    on_b200(total_q=None, q_heads=128, **LATENT),
    on_b200(head_dim=192, v_head_dim=128, page_size=1, max_pages=4096, dtype="float16", return_lse=True),
    on_b200(traced=EVERY_TRACED, softcap=30.0, window_size=(900, 0), layout="NH2D", **E4M3),
    on_b200(
        head_dim=256, page_size=12, softcap=50.0, out_dtype="float32", cache_dtype="int8", scale_groups=2
    ),
    on_b200(head_dim=64, attention_chunk=800, traced=("window_size", "key_range", "tree_mask")),
    on_b200(total_q=64, batch=16, q_heads=64, traced=("sinks", "layer"), **LATENT, **E4M3),
    on_b200(total_q=64, batch=32, q_heads=64, traced=("tree_mask",), return_lse=True, **LATENT),
    on_b200(total_q=None, q_heads=64, packed_latent=True, softcap=30.0, **LATENT),
]


@pytest.mark.parametrize(
    ("jax", "call"),
    [
        sampled(JAX_VERSIONS[-1 - index % len(JAX_VERSIONS)], call, quick=False)
        for index, call in enumerate(SAMPLES)
    ],
)
def test_the_options_and_sizes_on_every_assembler(jax, call):
    for assembler in ASSEMBLERS:
        assert_sound_on_tcgen05(jax, call, assembler)


@pytest.mark.full
def test_the_pairs_of_a_long_prompt_fit_the_grid():
    kernel, _ = program.kernels(NEWEST_JAX, on_b200(total_q=2**17, q_heads=128, **LATENT))
    request = host.evaluate(kernel.host, [0] * 16)
    assert request.cluster == (2, 1, 1) and request.grid[0] >= 2**18  # CUDA's other axes end at 65,535.
