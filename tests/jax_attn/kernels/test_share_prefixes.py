"""`share_prefixes`: the groups that it finds, the bytes that it saves, and that it changes no meaning."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._src.core.mask import Mask
from jax_attn._src.core.metadata import Entry, Metadata
from jax_attn._src.core.pool import Cache
from jax_attn._src.scheduler.shared_prefixes import Groups
from parity._src import runner
from parity._src.cases import edits
from parity._src.cases.case import Case
from tests import emulator
from tests.gate.environments import needs_linux

SHARING = runner.Subject(
    functools.partial(jax_attn.paged_attention, share_prefixes=True),
    jax_attn.append_kv,
    functools.partial(jax_attn.append_and_attend, share_prefixes=True),
)


def forks(*groups):
    """Each group is its sequences and the number of pages that they share."""

    def edit(_, inputs):
        table = inputs.page_table.clone()
        for sequences, pages in groups:
            table[list(sequences), :pages] = table[sequences[0], :pages].clone()
        return dataclasses.replace(inputs, page_table=table)

    return edit


def pool_bytes(case, subject=SHARING, gpu="H100"):
    """Asserts that the case passes the rule."""
    result, launches = emulator.call(runner.run_case, case, jax_attn.Pallas(gpu=gpu), subject, gpu=gpu)
    assert result.status == "passed", result.record()
    pool = str(list(next(case.each_step("cpu")).k_cache.shape))
    reads = (zip(launch.arguments, launch.bytes_read, strict=True) for launch in launches)
    return sum(count for each in reads for name, count in each if pool in name)


@needs_linux
def test_eight_forks_read_their_prefix_once():
    case = Case(
        name="", kv_lens=(1044,) * 8, q_heads=4, kv_heads=1, head_dim=64, edits=(forks((range(8), 16)),)
    )
    vector = 2 * 64 * 2
    assert pool_bytes(case, runner.LIBRARY) == 8 * 1044 * vector
    assert pool_bytes(case) == (1024 + 8 * 20) * vector  # 0.14 of that

    # A bad page ends the prefix. It spoils those who have it, and not the rest of their group.
    bad = [edits.overwrite("page_table", (sequence, 9), -1) for sequence in (2, 3)]
    pool_bytes(dataclasses.replace(case, edits=(*case.edits, *bad)))


# A system prompt of 4 pages, two groups, loners, and a sequence without keys.
MIXED = Case(
    name="",
    kv_lens=(400, 400, 330, 90, 0, 700, 700, 650, 120),
    q_heads=6,
    kv_heads=2,
    head_dim=64,
    page_size=16,
    append=True,
    edits=(edits.fill_unseen_table_entries(-1), forks(((0, 1, 2, 3), 4), ((0, 1, 2), 20), ((5, 6, 7), 39))),
)
FORKED = MIXED.edits[1:]
SPECULATIVE = {"q_lens": (3, 1, 4, 2, 0, 5, 5, 1, 0), "padded_rows": 3}


@needs_linux
@pytest.mark.parametrize(
    ("gpu", "options"),
    [
        (
            "H100",
            {"alibi": "heads", "sinks": True, "softcap": 20.0, "window_size": (200, 0), "edits": FORKED},
        ),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                (
                    "A100",
                    {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads", "flat_table": True, "layers": 2},
                ),
                (
                    "H100",
                    {
                        **SPECULATIVE,
                        "tree_columns": 5,
                        "alibi": "heads",
                        "attention_chunk": 512,
                        "edits": FORKED,
                    },
                ),
                (
                    "H100",
                    {
                        **SPECULATIVE,
                        "key_range": "scattered",
                        "causal": False,
                        "sinks": True,
                        "edits": FORKED,
                    },
                ),
                (
                    "L40S",
                    {"q_offsets": (399, 100, 900, 3, 0, 600, -4, 640, 5), "alibi": "batch", "edits": FORKED},
                ),
            ]
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(each),
)
def test_groups_and_loners_with_every_option(gpu, options):
    assert pool_bytes(dataclasses.replace(MIXED, **options), gpu=gpu) > 0


def only_the_shorter_sees_the_nan():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(x).astype(jnp.bfloat16) for x in [(2, 4, 64), *[(6, 64, 1, 64)] * 2])
    v[2, 12] = np.nan  # Key 140. The windows start at 128 and at 171.
    options = {"window_size": (128, 0), "share_prefixes": True, "implementation": jax_attn.Pallas(gpu="H100")}
    attend = jax.jit(functools.partial(jax_attn.paged_attention, **options))
    out = attend(q, k, v, np.int32([[0, 1, 2, 3, 4], [0, 1, 2, 3, 5]]), np.int32([257, 300]))
    return np.isnan(np.asarray(out, np.float32)).any(axis=(1, 2)).tolist()


@needs_linux
@pytest.mark.full
def test_a_nan_stays_with_the_sequence_that_sees_it():
    assert emulator.call(only_the_shorter_sees_the_nan)[0] == [True, False]


def find(table, kv_lens, mask=Mask(None, 0)):  # noqa: B008
    meta = Metadata(jnp.int32(table), Entry(jnp.int32(kv_lens)), None)
    cache = Cache((jnp.zeros((100, 64, 1, 8)),))
    seqlens = meta.seqlen_info(meta.entries, 1, mask, cache)
    return Groups.find(meta, cache, seqlens, jnp.ones(len(table) - 1, bool))


def test_a_short_common_prompt_does_not_bind_two_groups():
    table = [[0, 1, 2, 3, 9], [0, 1, 2, 3, 8], [0, 4, 5, 6, 7], [0, 4, 5, 6, 10], [0, 11, 12, 13, 14]]
    groups = find(table, [300] * 5)
    assert groups.tokens.tolist() == [256, 256, 256, 256, 0] and groups.first.tolist() == [0, 0, 2, 2, 4]


def test_pages_that_were_released_behind_the_window_do_not_end_the_prefix():
    table = [[-1, -1, 2, 3, 9], [-1, -1, 2, 3, 8]]
    assert find(table, [300] * 2, Mask(170, 0)).tokens.tolist() == [256] * 2
    assert find(table, [300] * 2, Mask(200, 0)).tokens.tolist() == [64] * 2


def test_a_prefix_is_common_valid_and_before_every_query():
    rng = np.random.default_rng(0)
    for _ in range(60):
        table, kv_lens = rng.integers(-1, 100, (9, 12)), rng.integers(-10, 800, 9)
        for seq in range(1, 9):
            pages = rng.integers(0, 13)
            table[seq, :pages] = table[seq - 1, :pages]
        groups = find(table, kv_lens)
        for seq, (first, end, tokens) in enumerate(zip(*dataclasses.astuple(groups), strict=True)):
            prefix = table[first:end, : math.ceil(tokens / 64)]
            assert first <= seq < end and (groups.tokens[first:end] == tokens).all()
            assert (prefix == prefix[0]).all() and (prefix >= 0).all()
            assert tokens == 0 or tokens < kv_lens[seq] <= 768
