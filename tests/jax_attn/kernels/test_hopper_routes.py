"""Every shape on Hopper's `wgmma`, in the emulator: each route's results, and what its counts promise."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from parity._src.cases import edits, options
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.kernels.test_decode import FP8, padded
from tests.jax_attn.kernels.test_prefill import instructions

pytestmark = needs_linux

E4M3 = "float8_e4m3fn"
MLA = {"head_dim": 576, "v_head_dim": 512, "latent": True, "q_heads": 128}
CHUNKS = {"q_lens": (40, 2, 9), "padded_rows": 2}
DRAFTS = {"q_lens": (3, 1, 2), "padded_rows": 1}
ROUTES = {
    "192-128": (
        "prefill",
        CHUNKS | {"head_dim": 192, "v_head_dim": 128, "key_range": "blocks", "sinks": True},
    ),
    "72-40": ("prefill", CHUNKS | {"head_dim": 72, "v_head_dim": 40, "out_dtype": "float32", "kv_heads": 2}),
    "tree": ("prefill", CHUNKS | {"tree_columns": 40, "window_size": (1000, 0), "softcap": 3.0}),
    "fp8-pool": ("prefill", CHUNKS | FP8 | {"layout": "NH2D", "layers": 2, "layer": 1}),
    "scaled-pool": ("prefill", CHUNKS | {"kv_dtype": "int8", "scale_groups": 4, "append": True}),
    "fp8-queries": ("prefill", CHUNKS | FP8 | {"dtype": E4M3, "scale": -0.1}),
    "512": ("mla", CHUNKS | {"head_dim": 512, "alibi": "batch", "scale": -0.05}),
    "320-264": ("mla", CHUNKS | {"head_dim": 320, "v_head_dim": 264, "tree_columns": 40}),
    "mla-decode": ("mla", MLA | {"append": True}),
    "mla-drafts-fp8": ("mla", MLA | DRAFTS | FP8 | {"q_heads": 24}),
    "mla-chunks-scaled": ("mla", MLA | CHUNKS | {"q_heads": 5, "kv_dtype": "int8", "scale_groups": 1}),
    "mla-topk": ("mla", MLA | DRAFTS | {"q_heads": 127, "topk": 150, "sinks": True}),
    "mla-topk-packed": (
        "mla",
        MLA | {"q_heads": 64, "topk": 40, "topk_block_size": 3, "packed_latent": True},
    ),
}
# These take the same loads from pages of any size, so each gets one.
GATHERED = dict.fromkeys(("72-40", "scaled-pool", "mla-drafts-fp8", "mla-topk"), 1)
GATHERED |= dict.fromkeys(("fp8-pool", "mla-chunks-scaled", "mla-topk-packed"), 64)
QUICK = {("fp8-queries", 64), ("mla-topk", 1)}


@pytest.mark.parametrize(
    ("name", "page_size"),
    [
        pytest.param(name, size, marks=() if (name, size) in QUICK else pytest.mark.full)
        for name in ROUTES
        for size in ([GATHERED[name]] if name in GATHERED else [1, 64])
    ],
)
def test_a_route_is_right_and_takes_no_mma(name, page_size):
    kernel, fields = ROUTES[name]
    case = padded((1100, 0, 70), 1152, page_size=page_size, **fields)
    for seed in range(2):
        launches = emulator.check(case, kernel=kernel, num_sms=4, seed=seed)
    (opcodes,) = (each.by_opcode for each in launches if each.name == f"paged_{kernel}")
    products = {name for name in opcodes if name.startswith(("mma", "wgmma.mma"))}
    assert {each.partition(".")[0] for each in products} == {"wgmma"}
    assert {"e4m3" in each for each in products} == {(name, page_size) == ("fp8-queries", 64)}


@pytest.mark.full
def test_mla_with_128_heads_reads_each_key_twice():
    launches = emulator.check(padded((640,), 640, **MLA), kernel="mla")
    reads = (zip(each.arguments, each.bytes_read, strict=True) for each in launches)
    assert sum(n for each in reads for name, n in each if "64, 1, 576]" in name) == 2 * 640 * 576 * 2


@pytest.mark.full
def test_a_selected_page_outside_the_pool_spoils_only_those_who_select_it():
    case = padded((300, 70), 320, page_size=16, **MLA | {"q_heads": 40, "q_lens": (5, 2), "topk": 9})
    stray = (*options.GARBAGE, edits.overwrite("page_table", (0, slice(0, 3)), -1))
    emulator.check(dataclasses.replace(case, edits=stray), kernel="mla", num_sms=3)


def compiled(*arrays, **options):
    attend = functools.partial(jax_attn.paged_attention, implementation=jax_attn.Pallas(gpu="H100"))
    return np.asarray(jax.jit(attend)(*arrays, **options), np.float32)


@pytest.mark.full
def test_the_plan_reads_no_range_of_a_row_that_bad_bounds_name():
    q, pool = np.ones((80, 1, 64), jnp.bfloat16), np.ones((2, 64, 1, 64), jnp.bfloat16)
    metadata = map(np.int32, ([[0, -1] + [0] * 30], [100], [0, 5000]))
    attend = functools.partial(compiled, key_range=np.int32([[0, 10]] * 80))
    out, launches = emulator.call(attend, q, pool, pool, *metadata)
    assert launches[0].name == "paged_plan" and np.isnan(out).all()


@pytest.mark.full
def test_fp8_weights_do_not_saturate_however_large_the_scores():
    """One key, whose scores lie between 2^21 and 2^27. Its weight is rounded to e4m3 once."""
    q = np.random.default_rng(0).uniform(0.8, 1, (80, 1, 64)) * np.geomspace(7, 448, 80)[:, None, None]
    q, k, v = (np.asarray(x, E4M3) for x in (q, np.full((1, 64, 1, 64), 448), np.ones((1, 64, 1, 64))))
    attend = functools.partial(compiled, scale=np.float32(10), q_offsets=np.int32([0]))
    out, _ = emulator.call(attend, q, k, v, *map(np.int32, ([[0]], [1], [0, 80])))
    np.testing.assert_allclose(out, 1, rtol=2**-4)


@functools.cache
def more_keys(**fields):
    return instructions((32,), (2048,), **fields) - instructions((32,), (1024,), **fields)


@pytest.mark.full
@pytest.mark.parametrize(("fields", "limit"), [(FP8, 1.4), ({"tree_columns": 32}, 1.02)], ids=["fp8", "tree"])
def test_the_instructions_for_more_keys_against_plain_causal(fields, limit):
    """A tile that all its rows see whole runs the unmasked loop, which is a sixth shorter."""
    assert 0 < more_keys(**fields) <= limit * more_keys()
