"""Each way of sharing out the work, each variant and each JAX, as compiled kernels in the emulator."""

import dataclasses

import pytest

from parity._src.cases import edits, options
from parity._src.cases.case import Case
from tests import emulator
from tests.emulator import batches
from tests.gate.environments import JAX_VERSIONS, needs_linux
from tests.marks import full

pytestmark = needs_linux


def case(kv_lens, q_lens=None, **fields):
    defaults = {"q_heads": 5, "kv_heads": 1, "head_dim": 64, "append": True, "edits": options.GARBAGE}
    return Case(name="", kv_lens=kv_lens, q_lens=q_lens, **defaults | fields)


def varied(kernel, **changes):
    return {"num_sms": 3, "tuned": {kernel: changes}}


MIXED = case((400, 130, 0, 290), (30, 1, 2, 12), padded_rows=3)
STRAY = (edits.overwrite("page_table", (0, 9), -1),)
A100 = {"gpu": "A100", "num_sms": 3}
CASES = {
    "few-long": (case((600, 0, 65), q_heads=20, head_dim=128), {"num_sms": 6}),
    "few-long-window": full(case((1500, 300), window_size=(300, 0), page_size=16), {"num_sms": 2}),
    "few-long-stray-page": full(case((700, 65), edits=STRAY), {"num_sms": 4}),
    "stream-k": (case((3, 1100, 0, 70), q_heads=4, kv_heads=2, head_dim=128), {"num_sms": 3}),
    "stream-k-many-splits": full(case((2900,), q_heads=12), {"num_sms": 6}),
    "stream-k-stray-page": full(case((1100, 65), edits=STRAY), {"num_sms": 2}),
    "stream-k-two-slices": full(case((700, 9), q_heads=67), {"num_sms": 2}),
    "stream-k-whole-card": full(case((9000, 1, 20000), q_heads=8, kv_heads=2), {}),
    "decode-steps": full(case((130, 66, 700), steps=4), {"garbage": "previous"}),
    "dealt-then-split": (
        case((130, 1500, 40, 140), (1, 3, 26, 1), padded_rows=2, head_dim=128),
        {"num_sms": 3},
    ),
    "split-wide-tile": full(case((1300,), (50,), window_size=(1200, 0), page_size=16), {"num_sms": 5}),
    "split-stray-page": full(case((1300, 65), (2, 9), padded_rows=6, edits=STRAY), {"num_sms": 3}),
    "narrow-and-wide-in-one-block": full(MIXED, {"num_sms": 1}),
    "a100-stream-k": full(case((3, 600, 0, 70), q_heads=4, kv_heads=2, head_dim=128), A100),
    "a100-narrow-and-wide": (MIXED, A100 | {"num_sms": 1}),
    "a100-split": full(case((130, 1500, 40), (1, 3, 26), head_dim=128), A100),
    "a100-two-slices": full(case((400, 9), q_heads=67), A100),
    "no-overlap": full(MIXED, varied("prefill", overlap=False)),
    "no-ping-pong": full(MIXED, varied("prefill", ping_pong=False)),
    "no-narrow-tiles": full(MIXED, varied("prefill", narrow=False)),
    "other-prefill-tiles": full(MIXED, varied("prefill", block_kv=64, stages=3, min_tiles_per_split=2)),
    "one-stage": full(MIXED, varied("prefill", stages=1)),
    "fp8-rows-of-half-a-chunk": full(
        dataclasses.replace(MIXED, kv_dtype="float8_e4m3fn", head_dim=72, layout="NH2D"), {"num_sms": 3}
    ),
    "odd-tiles-of-fp8": full(
        dataclasses.replace(MIXED, kv_dtype="float8_e5m2"), varied("prefill", block_kv=48)
    ),
    "no-fused-append": full(case((200, 7)), varied("decode", fused_append=False)),
    "other-decode-stages": full(case((900, 7)), varied("decode", stages=3, blocks_per_sm=1)),
    "speculative": full(case((1100, 0, 65), (4, 2, 7)), {"num_sms": 3}),
}


@pytest.mark.parametrize(("case", "settings"), CASES.values(), ids=CASES)
def test_matches_the_reference_in_every_order(case, settings):
    kernel = "prefill" if case.q_lens and batches.for_prefill(case) == case else "decode"
    for seed in range(4):
        emulator.check(case, kernel=kernel, seed=seed, **settings)


@pytest.mark.parametrize("jax", JAX_VERSIONS[:-1])
@pytest.mark.parametrize(
    "name",
    ["append-padding-decode", "append-padding-prefill", "rounded-partials-16-decode"],
)
@pytest.mark.full
def test_an_older_jax(jax, name):
    emulator.check(batches.field_case(name), jax=jax)


# Each array that has a number for each sequence or each row.
EVERY_ARRAY = {"flat_table": True, "alibi": "batch", "page_size": 16, "head_dim": 32, "q_heads": 1}


@pytest.mark.parametrize(
    ("gpu", "kernel", "batch"),
    [
        ("H100", "decode", 131),
        *(full("H100", "decode", batch) for batch in (7, 33, 127, 257, 1031)),
        *(full("A100", "decode", batch) for batch in (33, 131)),
        *(full(gpu, "prefill", 131) for gpu in ("H100", "A100")),
    ],
)
def test_no_read_passes_the_end_of_the_metadata(gpu, kernel, batch):
    """The last sequence is the longest, and fills the table to its last entry."""
    kv_lens = (*(3 * (sequence % 3) for sequence in range(batch - 1)), 16 * 131)
    q_lens = None if kernel == "decode" else tuple(min(length, 2) for length in kv_lens)
    usual = case(kv_lens, q_lens, page_size=16)
    usual = batches.for_prefill(usual) if q_lens else usual
    offsets = tuple(length - 2 for length in kv_lens)
    emulator.check(
        dataclasses.replace(usual, q_offsets=offsets, **EVERY_ARRAY), gpu, kernel=kernel, num_sms=4
    )
    if batch == 131:
        emulator.check(usual, gpu, kernel=kernel, num_sms=4)
