"""The calls that servers make: `cu_q_lens` always, padded batches, and rows that see one another's tokens."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jax_attn
from parity._src import bridge
from parity._src.cases import edits
from parity._src.cases.case import Case
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.kernels.test_decode import FP8, padded
from tests.marks import full

pytestmark = needs_linux


def names(launches):
    return [launch.name for launch in launches]


@pytest.mark.parametrize(("batch", "queries"), [(64, 1), full(64, 4), full(256, 1), full(256, 4)])
def test_decode_with_cu_q_lens_appends_in_its_one_launch(batch, queries):
    live = batch - 9
    kv_lens = [*np.random.default_rng(batch).integers(queries, 129, live).tolist(), *[0] * 9]
    case = padded(
        kv_lens, 128, q_lens=(queries,) * live + (0,) * 9, padded_rows=9 * queries, append=True, head_dim=32
    )
    assert names(emulator.check(case, num_sms=8, seed=queries)) == ["paged_decode"]


@pytest.mark.parametrize(
    "fields",
    [
        full({"key_range": "blocks"}),
        full({"q_lens": (4, 1, 3), "tree_columns": 4}),
        full({"q_offsets": (70, 4, -3)}),
        {"q_lens": (4, 1, 3), "tree_columns": 4, "key_range": "blocks", "q_offsets": (70, 4, -3)},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_so_does_decode_with_masks_or_offsets_of_its_own(fields):
    """No query need read the token that it appends."""
    case = padded([300, 9, 70], 512, head_dim=32, append=True, **fields)
    assert names(emulator.check(case)) == ["paged_decode"]


def together_and_apart(inputs, gpu):
    q, caches, new, metadata, scales = inputs
    options = {"implementation": jax_attn.Pallas(gpu=gpu, num_sms=6), "return_lse": True, **scales}
    together = jax.jit(functools.partial(jax_attn.append_and_attend, **options))(q, *caches, *new, *metadata)
    caches = jax_attn.append_kv(*caches, *new, *metadata, **scales, implementation="xla")
    apart = *jax.jit(functools.partial(jax_attn.paged_attention, **options))(q, *caches, *metadata), *caches
    return [[np.asarray(x).tobytes() for x in each] for each in (together, apart)]


def rotated_tables(_, inputs):
    """Every sequence has the same pages in another order, and so sees the others' tokens in its past."""
    for seq in range(len(inputs.page_table)):
        inputs.page_table[seq] = inputs.page_table[0].roll(seq)
    return inputs


DRAFTS = {"kv_lens": (130, 129, 128, 127), "edits": (edits.one_table_row,)}
CROSSED = {"kv_lens": tuple(range(400, 386, -2)), "edits": (rotated_tables,)}
# No two tokens have the same slot of a page.
PROMPTS = CROSSED | {"kv_lens": tuple(range(2000, 1800, -10)), "q_lens": (4, 2, 0, 10) * 5, "page_size": 256}


@pytest.mark.parametrize(
    ("gpu", "fields"),
    [
        ("H100", DRAFTS),
        ("H100", CROSSED),
        full("H100", CROSSED | FP8 | {"q_lens": (2,) * 7}),
        full("A100", DRAFTS | {"q_lens": (1,) * 4}),
        full("H100", PROMPTS),
    ],
    ids=["drafts", "crossed", "crossed-chains", "a100-drafts", "crossed-prompts"],
)
def test_rows_that_see_each_others_tokens_get_the_bits_of_two_calls(gpu, fields):
    """Also when the blocks that append have no place on the card yet, and when a graph is replayed."""
    inputs = Case(name="", q_heads=4, kv_heads=2, head_dim=32, append=True, **fields).inputs()
    arrays = inputs.q, inputs.caches, (inputs.k_new, inputs.v_new), inputs.metadata, inputs.arrays
    arrays = jax.tree.map(lambda x: np.asarray(bridge.to_jax(x)), arrays)
    replay = {"garbage": "previous", "grid_id": 7}
    for seed, settings in enumerate(
        [{"grid_id": 7}, replay, replay | {"resident_blocks": 1}, {"garbage": 0}]
    ):
        (together, apart), launches = emulator.call(
            together_and_apart, arrays, gpu, gpu=gpu, seed=seed, **settings
        )
        assert together == apart and names(launches) == ["paged_decode"] * 2


def costs(case, gpu, num_sms):
    launches = emulator.check(case, gpu, num_sms=num_sms)
    moved = sum(sum(each.bytes_read) + sum(each.bytes_written) for each in launches)
    return np.array([moved, sum(each.instructions for each in launches)])


@pytest.mark.full
@pytest.mark.parametrize(
    ("gpu", "slots", "num_sms"), [("H100", 32, None), ("A100", 32, None), ("H100", 64, 4), ("H100", 256, 4)]
)
def test_a_prompt_among_empty_slots_costs_about_what_it_costs_alone(gpu, slots, num_sms):
    """But for the first, these take decode's launch. It would split a prompt that leaves an H100 idle."""
    empty = (0,) * (slots - 1)
    alone, among = (padded((1024, *rest), 1024, q_lens=(256, *rest)) for rest in ((), empty))
    assert max(costs(among, gpu, num_sms) / costs(alone, gpu, num_sms)) <= 1.3


@pytest.mark.parametrize("gpu", ["H100", full("L40S")])
def test_random_mixes_of_prompts_and_decode_rows_in_one_launch(gpu):
    rng = np.random.default_rng(0)
    fields = {"q_heads": 6, "kv_heads": 2, "head_dim": 32, "page_size": 16, "append": True, "sinks": True}
    for seed, rows in enumerate([0, 150, 40, 160, 100]):
        q_lens = rng.multinomial(rows, rng.dirichlet([0.02 + seed * seed / 30] * 40)).tolist()
        kv_lens = (rng.integers(0, 2049, 40) >> rng.integers(0, 9, 40)).tolist()
        case = padded(kv_lens, 2048, q_lens=tuple(q_lens), padded_rows=160 - rows, **fields)
        assert names(emulator.check(case, gpu, num_sms=5, seed=seed)) == ["paged_decode"]
    for edit in (
        edits.overwrite("page_table", (int(np.argmax(q_lens)), 0), -1),
        edits.overwrite("cu_q_lens", 0, 1),
    ):
        emulator.check(dataclasses.replace(case, edits=(edit,)), gpu, num_sms=5)


@pytest.mark.parametrize("pool", [{}, FP8, full({"head_dim": 256} | FP8), full({"head_dim": 192})], ids=str)
def test_hoppers_prefill_meets_no_bank_conflicts(pool):
    case = padded([2000], 2048, q_lens=(32,), num_splits=1, **pool)
    launch = emulator.check(case, kernel="prefill", num_sms=1, meter=True)[-1]
    shared = {name: each for name, each in launch.meter.by("opcode").items() if each.ideal_wavefronts}
    assert any(name.startswith("ldmatrix") for name in shared) or case.head_dim == 256  # There Q is gathered.
    assert [name for name, each in shared.items() if each.wavefronts > 1.05 * each.ideal_wavefronts] == []
