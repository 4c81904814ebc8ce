"""Blackwell's `tcgen05` kernels, compiled and in the emulator."""

import dataclasses
import functools
import re

import numpy as np
import pytest
import torch

from jax_attn._src.kernels.ops import pairs
from parity._src.cases import edits, options
from parity._src.cases.case import Case
from tests import emulator
from tests.gate.environments import JAX_VERSIONS, needs_linux
from tests.jax_attn.kernels.test_decode import arrivals, padded
from tests.marks import full

pytestmark = needs_linux


def check(case, kernel="prefill", **settings):
    """Gives the launch that attends."""
    launches = emulator.check(case, "B200", kernel=kernel, **{"num_sms": 16} | settings)
    (launch,) = (each for each in launches if each.name == f"paged_{kernel}")
    assert any(opcode.startswith("tcgen05.mma") for opcode in launch.by_opcode)
    return launch


def seed_prefill(kv_lens, q_lens, **fields):
    """20/4 heads of 128 and pages of 64. All share a compiled kernel."""
    fields |= {"q_heads": 20, "kv_heads": 4, "padded_rows": 160 - sum(q_lens)}
    return padded(kv_lens, 1536, q_lens=q_lens, **fields)


def rising(bits):
    """Makes every row's largest weight grow by about so many bits in every 128 keys."""

    def edit(case, inputs):
        slope = bits / 128 * np.log(2) / (case.scale or case.head_dim**-0.5)
        inputs.q.mul_(0.25)[..., -1] = 1
        for table, length in zip(inputs.page_table, case.kv_lens, strict=True):
            key = torch.arange(length)
            ramp = (slope * key[:, None]).to(inputs.k_cache.dtype)
            inputs.k_cache[table[key // case.page_size].long(), key % case.page_size, :, -1] = ramp
        return inputs

    return edit


RISES = 0.6, 3.9, 7.9, 8.5, 40, -20  # A rise of up to 8 leaves the output as it is.


def test_the_seed_prefill_in_every_order():
    assert not arrivals(check(seed_prefill((155, 0, 3), (155, 0, 3))))
    assert arrivals(check(seed_prefill((1500, 129, 40), (20, 53, 1)), seed=1, garbage="random"))
    check(seed_prefill((5, 700, 256), (30, 1, 102)), seed=2)
    check(seed_prefill((1500, 9, 9), (9, 9, 9), edits=(edits.overwrite("page_table", (0, 20), -1),)), seed=3)


def test_a_maximum_that_keeps_rising_stays_within_the_rule():
    def loads_of_tensor_memory(bits):
        launch = check(seed_prefill((1100, 0, 0), (20, 0, 0), edits=(rising(bits),)), seed=RISES.index(bits))
        return sum(count for opcode, count in launch.by_opcode.items() if opcode.startswith("tcgen05.ld"))

    never, seldom, *_, always, falling = map(loads_of_tensor_memory, RISES)
    assert never == falling <= seldom < always


def test_the_polynomial_is_as_exact_as_the_special_function_unit():
    x, power = np.linspace(0, 1, 2**16 + 1), 0
    for coefficient in *pairs._COEFFICIENTS[::-1], 1:
        power = np.float32(power * x + np.float32(coefficient))
    assert abs(power / 2**x - 1).max() < 2**-22


def dropped(pattern):
    return functools.partial(re.sub, rf"(@\w+ )?{pattern}[^;]*;", "")


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [
        (r"tcgen05\.dealloc", "tensor memory"),
        (r"tcgen05\.commit", "deadlock"),
        full(r"tcgen05\.wait::st", "wait"),
        full(r"tcgen05\.fence::before", "tcgen05 fence"),
        full(r"tcgen05\.fence::after", "tcgen05 fence"),
        full(r"fence\.proxy", "proxy fence"),
    ],
)
def test_a_dropped_instruction_is_a_fault(pattern, kind):
    with pytest.raises(emulator.Fault, match=f"^{kind}:"):
        check(seed_prefill((300, 0, 0), (20, 0, 0)), edit=dropped(pattern))


BASE = Case(name="", kv_lens=(700, 0, 150), q_lens=(60, 2, 9), q_heads=5, kv_heads=1, edits=options.GARBAGE)
SCORES = {"softcap": 1.5, "sinks": True, "scale": -0.1, "traced_scale": True}
E4M3 = {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads"}
INT8 = {"kv_dtype": "int8", "scale_groups": 2}
# tests/parity gives the B200 its turn at the other options and sizes.
PREFILL = {
    "64-every-row-mask": {"head_dim": 64, "page_size": 1, "tree_columns": 60, "key_range": "scattered"},
    "256-window": {"head_dim": 256, "page_size": 12, "window_size": (300, 0), "alibi": "batch"} | SCORES,
    "192-128-packed": {"head_dim": 192, "v_head_dim": 128, "packed": True, "edits": (), "spare_pages": 9},
    "scaled-chunks": INT8 | {"attention_chunk": 330, "dtype": "float16", "append": True},
    "72-40-fp8": E4M3 | {"head_dim": 72, "v_head_dim": 40, "causal": False, "q_heads": 127},
}


@pytest.mark.full
@pytest.mark.parametrize(("number", "name"), list(enumerate(PREFILL)))
def test_prefill_with_each_option(number, name):
    case = dataclasses.replace(BASE, **PREFILL[name])
    for seed in range(2):
        check(case, seed=seed, jax=JAX_VERSIONS[-1 - number % len(JAX_VERSIONS)])


@pytest.mark.full
@pytest.mark.parametrize(
    ("fields", "tuned"),
    [({"head_dim": 256}, {}), ({"head_dim": 64}, {"polynomial": False, "lazy_rescale": False})],
    ids=["one-query-tile", "plain-variants"],
)
def test_a_rising_maximum_with_weights_in_float16(fields, tuned):
    for seed, bits in enumerate(RISES):
        case = dataclasses.replace(BASE, dtype="float16", edits=(rising(bits),), num_splits=1, **fields)
        check(case, seed=seed, tuned={"tcgen05": tuned})


MLA = dataclasses.replace(BASE, **options.MLA | {"q_lens": None, "q_heads": 128})
DRAFTS = dataclasses.replace(MLA, q_lens=(9, 0, 4), q_heads=21)
# Each with the blocks that share a product.
LATENT = {
    "128-heads": (2, MLA, {"append": True}),
    "64-heads": (1, MLA, {"q_heads": 64, "page_size": 12, "num_splits": 3}),
    "drafts-from-the-packed-pool": (2, DRAFTS, {"packed_latent": True, "dtype": "float16"} | SCORES),
    "few-drafts-from-the-packed-pool": (1, DRAFTS, {"q_heads": 12, "packed_latent": True}),
    "no-rotary-channels": (2, DRAFTS, INT8 | {"head_dim": 512, "page_size": 1, "key_range": "scattered"}),
    "few-rotary-channels": (
        2,
        MLA,
        {"head_dim": 536, "q_heads": 65, "window_size": (400, 0), "alibi": "heads"},
    ),
}


@pytest.mark.full
@pytest.mark.parametrize(("number", "name"), list(enumerate(LATENT)))
def test_mla(number, name):
    blocks, case, fields = LATENT[name]
    case, jax = dataclasses.replace(case, **fields), JAX_VERSIONS[-1 - number % len(JAX_VERSIONS)]
    launch = check(case, "mla", jax=jax)
    partials = (
        n for name, n in zip(launch.arguments, launch.bytes_written, strict=True) if "float32" in name
    )
    assert max(partials) > 2**14 and launch.cluster == (blocks, 1, 1)  # The keys were split.
    for seed, bits in enumerate(RISES[2:5], 1):
        check(dataclasses.replace(case, edits=(rising(bits), *options.GARBAGE)), "mla", seed=seed, jax=jax)


STEPS = {
    "pairs": ({"q_heads": 128}, 0),
    "drafts-in-pairs": ({"q_heads": 32, "append": True} | E4M3, 4),
    "drafts-alone": ({"q_heads": 20, "window_size": (200, 0)}, 3),
}


@pytest.mark.parametrize("name", [name if name == "pairs" else full(name) for name in STEPS])
def test_a_block_takes_a_range_of_a_steps_work_tiles(name):
    """Random lengths on few SMs. Some drafts fill several query tiles, and a NaN needs further passes."""
    (fields, mean), batch = STEPS[name], 7
    for seed in range(4):
        rng = np.random.default_rng(seed)
        kv_lens = (int(rng.integers(65, 500)), *rng.choice([0, 1, 64, 130, 500], batch - 1).tolist())
        q_lens = (3, *rng.multinomial(batch * mean - 3 - 4 * seed, [1 / 6] * 6).tolist()) if mean else None
        rows = {"q_lens": q_lens, "padded_rows": 4 * seed} if mean else {}
        case = padded(kv_lens, 512, **options.MLA | fields | rows)
        if mean and not case.append:
            case = dataclasses.replace(case, edits=a_hidden_nan(slice(0)).edits)
        assert check(case, "mla", seed=seed, num_sms=6, garbage="random").grid == (6, 1, 1)


@pytest.mark.full
def test_empty_slots_are_shared_out_as_the_work_that_they_are():
    """A block stores 64 KiB for each of at most 8, and a partial. By KV tiles alone, one would get 14."""
    launch = check(padded((2048, *[0] * 23), 2048, **options.MLA, q_heads=128), "mla", num_sms=8, meter=True)
    assert max(rounds["stored"].sum() for rounds in launch.meter.blocks) < (8 + 2) * 2**16 + 2**13


def a_hidden_nan(heads):
    """In the first sequence's last key. A block whose queries are NaN sees no reason to start again."""

    def edit(case, inputs):
        page, slot = divmod(case.kv_lens[0] - 1, case.page_size)
        inputs.k_cache[inputs.page_table[0, page], slot] = inputs.q[:, heads] = torch.nan
        return inputs

    return dataclasses.replace(DRAFTS, edits=(edit,))


def test_both_blocks_of_a_pair_start_again_if_one_meets_a_hidden_nan():
    for seed, heads in enumerate((slice(0), slice(11), slice(11, None))):
        assert check(a_hidden_nan(heads), "mla", seed=seed).cluster == (2, 1, 1)
    without_the_vote = functools.partial(re.sub, r"(st\.shared::cluster[^,]*), [^;]*", r"\1, 0")
    with pytest.raises(emulator.Fault):
        check(a_hidden_nan(slice(11)), "mla", edit=without_the_vote)


@pytest.mark.parametrize(
    ("pattern", "replacement", "kind"),
    [
        (r"fence\.proxy[^;]*;", "", "proxy fence"),
        (r"mov\.b16 both, 3", "mov.b16 both, 1", "deadlock"),
        (r"barrier\.cluster\.arrive; barrier\.cluster\.wait;", "barrier.sync 0;", "race|mbarrier|bounds"),
    ],
    ids=["no-fence", "a-commit-to-one-block", "no-barrier-of-the-pair"],
)
def test_a_pair_needs_its_synchronisation(pattern, replacement, kind):
    with pytest.raises(emulator.Fault, match=f"^({kind}):"):
        check(DRAFTS, "mla", edit=functools.partial(re.sub, pattern, replacement))
