"""Top-k in the decode kernel, in the emulator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from parity._src.cases import edits
from parity._src.cases.case import Case
from tests import emulator
from tests.gate.environments import needs_linux
from tests.jax_attn.kernels.test_decode import FP8, GARBAGE
from tests.jax_attn.kernels.test_scaled_decode import INT8, LATENT, PACKED, scaled
from tests.marks import full

pytestmark = needs_linux
MIXED = {"kv_lens": (700, 0, 90, 33), "q_lens": (3, 0, 40, 1), "padded_rows": 3}


def case(**fields):
    return Case(name="", **{"q_heads": 6, "kv_heads": 2, "page_size": 16, "edits": GARBAGE} | fields)


BLOCKS = {"topk_block_size": 3, "topk_heads": True}
ROW_MASKS = {"tree_columns": 40, "key_range": "blocks", "alibi": "heads", "softcap": 20.0}
PROMPT = {"kv_lens": (300, 40), "q_lens": (18, 2), "append": True}
CASES = {
    "A100-blocks": dict(MIXED, topk=50, **BLOCKS, alibi="batch", head_dim=64, window_size=(400, 0)),
    "H100-fp8": dict(kv_lens=(2000, 0, 5, 300, 64), topk=700, append=True, sinks=True, **FP8),
    "L40S-row-masks": dict(MIXED, topk=70, **ROW_MASKS, head_dim=32),
    "H100-int8": dict(
        MIXED, topk=200, **scaled(INT8, 2), append=True, layout="HND", num_splits=2, head_dim=64
    ),
    "H100-packed": dict(PACKED, kv_lens=(900, 40), q_lens=(2, 2), topk=300, append=True),
    "A100-packed": dict(PACKED, **PROMPT, q_heads=40, topk=9, topk_block_size=8, attention_chunk=250),
    "A100-latent": dict(LATENT, kv_lens=(300, 40), topk=90, flat_table=True, page_size=1),
}


@pytest.mark.parametrize("name", [name if name == "A100-blocks" else full(name) for name in CASES])
def test_against_float64_with_nan_in_all_that_is_not_selected(name):
    gpu, fields = name.partition("-")[0], CASES[name]
    for seed in range(2):
        emulator.check(case(seed=seed, **fields), gpu, kernel="decode", num_sms=3, seed=seed)


def test_a_bad_page_among_many_queries():
    bad = edits.overwrite("page_table", (0, 30), -1), edits.overwrite("page_table", (2, 4), 9999)
    emulator.check(case(**CASES["A100-blocks"], edits=bad), "A100", kernel="decode", num_sms=3)


def inputs(rows, keys, topk, width=32):
    """Of one sequence, whose pages are shuffled. Each query selects distinct keys that all of them see."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((rows, 4, width)).astype(jnp.bfloat16)
    k, v = rng.standard_normal((2, keys // 16, 16, 1, width)).astype(jnp.bfloat16)
    indices = np.int32([rng.permutation(keys - rows)[:topk] for _ in range(rows)])
    return q, k, v, np.int32(rng.permutation(keys // 16))[None], indices


def attend(q, k, v, table, indices, *lengths, num_sms=None, **options):
    implementation = jax_attn.Pallas(gpu="H100", num_sms=num_sms)
    call = jax.jit(functools.partial(jax_attn.paged_attention, implementation=implementation, **options))
    out = call(q, k, v, table, *map(np.int32, lengths), topk_indices=indices)
    return np.asarray(out).astype(np.float32)


def test_512_of_8192_keys_reads_little_more_than_those_and_a_bad_page_counts_only_if_selected():
    q, k, v, table, indices = inputs(1, 8192, 512, width=128)
    clean, (launch,) = emulator.call(attend, q, k, v, table, indices, [8192])
    selected = 512 * 2 * k[0, 0].nbytes
    assert selected < sum(launch.bytes_read) <= 1.5 * selected
    used = np.isin(np.arange(512), indices // 16)
    for columns, expected in (~used, clean), (np.arange(512) == indices[0, -1] // 16, np.nan):
        out, _ = emulator.call(attend, q, k, v, np.where(columns, np.int32(512), table), indices, [8192])
        np.testing.assert_array_equal(out, expected)
    assert np.isfinite(clean).all() and not used.all()


@pytest.mark.full
def test_a_token_has_the_same_bits_in_a_prompt_in_a_chunk_and_alone():
    q, k, v, table, indices = inputs(40, 1024, 600)
    run = functools.partial(attend, batch_invariant=True, out_dtype=jnp.float32)
    whole, _ = emulator.call(run, q, k, v, table, indices, [1024], [0, 40])
    both = np.concatenate([table[:, ::-1], table])
    chunk, _ = emulator.call(run, q[5:20], k, v, both, indices[5:20], [77, 1004], [0, 2, 15])
    alone, _ = emulator.call(run, q[-1:], k, v, table, indices[-1:], [1024])
    np.testing.assert_array_equal(chunk[2:], whole[7:20])
    np.testing.assert_array_equal(alone, whole[-1:])


@pytest.mark.full
@pytest.mark.parametrize("rows_a_sequence", [1, 1024])
def test_the_work_is_linear_in_the_rows(rows_a_sequence):
    def instructions(rows):
        bounds = np.minimum(np.arange(0, rows + rows_a_sequence, rows_a_sequence), rows)
        q, k, v, table, indices = inputs(rows, 2048, 8)
        arrays = q, k, v, table.repeat(len(bounds) - 1, 0), indices, [2048] * (len(bounds) - 1), bounds
        return emulator.call(functools.partial(attend, num_sms=1), *arrays)[1][0].instructions

    assert instructions(1024) / 1024 <= 1.25 * instructions(128) / 128
