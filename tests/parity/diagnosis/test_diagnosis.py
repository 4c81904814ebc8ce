"""Planted mistakes get their cause, right outputs pass, and corruption gets no cause."""

import dataclasses
import math
import random

import pytest
import torch

from parity._src.cases import edits
from parity._src.diagnosis import finding, judging
from parity._src.dumps import conventions
from tests.parity import ports

WINDOW = {"window_size": (15, 0)}
FP8 = {"kv_dtype": "float8_e4m3fn", "kv_scales": "heads"}
MISTAKES = [
    ("top-left", "causal_alignment", {}),
    ("not causal", "causal_missing", {}),
    ("no scale", "scale", {}),
    ("scale 3% high", "scale", {}),
    ("scale 1/d", "scale", {"softcap": 5.0}),
    ("heads interleaved", "gqa_order", {"alibi": "heads", "sinks": True}),
    ("window wide", "window", WINDOW),
    ("window narrow", "window", WINDOW),
    ("no window", "window", WINDOW),
    ("short", "length", {}),
    ("long", "length", {}),
    ("whole pages", "length", {}),
    ("pages sorted", "page_table", {}),
    ("row sorted", "page_table", {}),
    ("table ignored", "page_table", {}),
    ("base 2", "lse_base", {}),
    ("16-bit scores", "precision", {"edits": (edits.times_q(12),)}),
    ("causal anyway", "causal_extra", {"causal": False}),
    ("diagonal", "causal_diagonal", {}),
    ("no softcap", "softcap", {"softcap": 2.0}),
    ("no alibi", "alibi", {"alibi": "heads"}),
    ("sink twice", "sinks", {"sinks": True}),
    ("no v_scale", "kv_scale", FP8),
    ("no chunk", "chunk", {"attention_chunk": 20}),
    ("no range", "key_range", {"key_range": "scattered"}),
    ("range inclusive", "key_range", {"key_range": "scattered"}),
    ("no tree", "tree", {"tree_columns": 24}),
    ("node at its index", "tree_position", {"tree_columns": 24} | WINDOW),
    ("node at its index", "tree_position", {"tree_columns": 24, "alibi": "heads"}),
    ("last channels", "latent", {"v_head_dim": 24, "latent": True}),
    ("no scale", "scale", {"v_head_dim": 48}),
    ("tail not masked", "unseen_garbage", {"edits": (edits.fill_unseen_slots(math.nan),)}),
]
HARMLESS_IN_DECODE = ("not causal", "causal anyway", "diagonal", "no tree", "node at its index")
either_shape = pytest.mark.parametrize("shape", [ports.DECODE, ports.PREFILL], ids=lambda case: case.name)


def examine(named, out, lse=None):
    return finding.examine_readings(conventions.readings(named | {"out": out, "lse": lse}))


def random_case(seed):
    rng = random.Random(seed)
    kv_lens = tuple(rng.choice((rng.randint(1, 40), rng.randint(40, 700))) for _ in range(rng.randint(1, 3)))
    kv_heads = rng.choice((1, 2))
    return dataclasses.replace(
        ports.DECODE,
        kv_lens=kv_lens,
        q_lens=rng.choice((None, tuple(rng.randint(1, min(length, 30)) for length in kv_lens))),
        q_heads=kv_heads * rng.choice((1, 2, 5)),
        kv_heads=kv_heads,
        head_dim=rng.choice((32, 64, 128)),
        dtype=("bfloat16", "float16", "float32")[seed % 3],
        causal=rng.random() < 0.8,
        window_size=rng.choice(((-1, -1), (-1, -1), (20, 0))),
        edits=(edits.times_q(rng.choice((0.1, 1, 1, 8))),),
        seed=seed,
    )


@either_shape
@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(pytest.param(x, marks=pytest.mark.full) for x in ("float16", "float32"))]
)
@pytest.mark.parametrize(("mistake", "cause", "fields"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_a_planted_mistake_gets_its_cause(mistake, cause, fields, shape, dtype):
    named = ports.arguments(dataclasses.replace(shape, dtype=dtype, **fields))
    out, lse = ports.attend(**named, mistake=mistake)
    found = examine(named, out, lse if mistake == "base 2" or dtype == "float16" else None)
    harmless = shape is ports.DECODE and mistake in HARMLESS_IN_DECODE
    assert (found.passed, found.cause) == ((True, None) if harmless else (False, cause)), str(found)


@pytest.mark.parametrize(
    "algorithm",
    [ports.split(2, ports.bfloat16), ports.online(64, ports.bfloat16), ports.key_by_key_in_bfloat16],
)
@pytest.mark.parametrize("q_lens", [None, (4,)])
def test_sums_in_16_bits_are_called_rounding(algorithm, q_lens):
    cancelling = (edits.times_q(0.1), edits.opposed_halves)
    named = ports.arguments(
        dataclasses.replace(ports.DECODE, kv_lens=(2048,), q_lens=q_lens, edits=cancelling)
    )
    found = examine(named, *ports.attend(**named, algorithm=algorithm))
    assert found.cause == "precision" and "rounding, not a wrong formula" in str(found)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.full)])
def test_no_right_output_is_accused(seeds):
    algorithms = (ports.two_pass, ports.online(16), ports.online(128), ports.split(3), ports.split(16))
    for seed in seeds:
        named = ports.arguments(random_case(seed))
        found = examine(named, *ports.attend(**named, algorithm=algorithms[seed % 5]))
        assert found.passed and found.cause is None, (seed, str(found))


def corrupted(out, seed):
    generator, out = torch.Generator().manual_seed(seed), out.clone()
    noise = torch.randn(out.shape, generator=generator) * out.float().square().mean().sqrt()
    row, head = seed % len(out), seed % out.shape[1]
    where, change = [
        (..., noise),
        (..., noise * 0.3),
        (row, noise[row]),
        ((row, head), noise[row, head] * 0.5),
        ((row, head, 0), 1),
        ((row, head, 0), math.nan),
        (row, -out[row]),
    ][seed % 7]
    out[where] += change
    return out


@pytest.mark.parametrize("seeds", [range(14), pytest.param(range(14, 84), marks=pytest.mark.full)])
def test_random_corruption_gets_no_cause(seeds):
    for seed in seeds:
        named = ports.arguments(random_case(seed))
        found = examine(named, out := corrupted(ports.attend(**named)[0], seed))
        cause = None if out.any() else "constant"  # The only row has been zeroed.
        assert not found.passed and found.cause == cause, (seed, str(found))


@pytest.mark.parametrize("noise", ["even", "proportional"])
@pytest.mark.parametrize(("dtype", "q_factor"), [("bfloat16", 8), ("float16", 1), ("float32", 8)])
def test_noise_as_small_as_rounding_gets_no_cause(dtype, q_factor, noise):
    case = dataclasses.replace(ports.DECODE, kv_lens=(600,), dtype=dtype, edits=(edits.times_q(q_factor),))
    named = ports.arguments(case)
    out = ports.attend(**named)[0].float()
    size = out if noise == "proportional" else out.std()
    out += 0.03 * size * torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    found = examine(named, out.to(named["q"].dtype))
    assert not found.passed and found.cause is None, str(found)


def test_the_scale_is_estimated():
    named = ports.arguments(dataclasses.replace(ports.PREFILL, dtype="float32"))
    assert "scale 0.3217 in place of 0.17678" in str(
        examine(named, *ports.attend(**named | {"scale": 0.3217}))
    )


def test_when_several_fit_the_first_is_the_cause_and_the_rest_are_listed():
    named = ports.arguments(dataclasses.replace(ports.DECODE, kv_dtype="float8_e5m2", kv_scales="scalar"))
    record = examine(named, ports.attend(**named, mistake="no k_scale")[0]).record()
    assert (record["cause"], record["other_causes"]) == ("scale", ["kv_scale"])


@pytest.mark.parametrize(
    ("where", "pattern"),
    [
        ((slice(18, 24),), ["only sequences 0", "only queries that see the last page"]),
        (([0, 1, 24, 25],), ["only the first 2 rows of a sequence"]),
        ((slice(None), [1, 4]), ["only heads 1, 4"]),
        (([26], 3), ["only sequences 1", "only rows 26", "only heads 3"]),
        ((...,), ["everywhere"]),
    ],
)
def test_the_pattern_is_named(where, pattern):
    named = ports.arguments(ports.PREFILL)
    out, _ = ports.attend(**named)
    out[where] += 1
    assert examine(named, out).pattern == pattern


def test_the_worst_place_is_named():
    named = ports.arguments(ports.PREFILL)
    out, _ = ports.attend(**named)
    out[26, 3] += 1
    assert str(examine(named, out).worst) == "sequence 1, token 2 (position 26), head 3"


def test_working_in_chunks_changes_nothing(monkeypatch):
    named = ports.arguments(dataclasses.replace(ports.PREFILL, alibi="heads", sinks=True, **FP8))
    out, lse = ports.attend(**named, mistake="heads interleaved")
    whole = examine(named, out, lse)
    monkeypatch.setattr(judging, "CHUNK", 3000)
    monkeypatch.setattr(judging, "CHUNK_OF_KEYS", 1)
    in_chunks = examine(named, out, lse)
    torch.testing.assert_close(in_chunks.shares, whole.shares)
    assert in_chunks.cause == "gqa_order"


def test_a_sample_is_declared_and_includes_a_row_of_nan(monkeypatch):
    monkeypatch.setattr(judging, "SAMPLE_ABOVE", 1000)
    named = ports.arguments(ports.PREFILL)
    out, _ = ports.attend(**named)
    found = examine(named, out)
    assert found.passed and f"sample of {len(found.rows)} of 33 rows" in found.headline
    assert found.max_error_ratio is None
    unsampled = next(row for row in range(33) if row not in found.rows)
    out[unsampled, 0, 0] = math.nan
    assert examine(named, out).worst.row == unsampled


@either_shape
@pytest.mark.parametrize(
    ("fill", "said"),
    [
        *((value, "all zeros") for value in (0.0, -0.0)),
        *((value, f"constant, {value:.5g} everywhere") for value in (1.0, -0.5, math.nan, math.inf)),
        (torch.arange(32.0), "constant from row to row"),
    ],
)
def test_a_constant_output_is_called_that(shape, fill, said):
    named = ports.arguments(dataclasses.replace(shape, kv_lens=shape.q_lens or (1, 1, 1)))
    found = examine(named, torch.zeros_like(named["q"]).copy_(torch.as_tensor(fill)))
    assert [cause.name for cause in found.causes] == ["constant"] and said in str(found)


def test_rows_left_at_zero_are_pointed_out():
    named = ports.arguments(ports.PREFILL)
    out, _ = ports.attend(**named)
    out[24:] = 0
    assert examine(named, out).pattern == [
        "the output is zero there, as if never written",
        "only sequences 1",
    ]


@pytest.mark.parametrize(
    ("fields", "option", "value"),
    [
        (WINDOW, "window_size", 16),
        (WINDOW, "window_size", "[15, 0]"),
        ({"scale": 0.3}, "scale", 0.3),
        ({"scale": 1 / 12}, "scale", 144),
        ({"softcap": 2.0}, "softcap", 2.0),
        ({"sinks": True}, "sinks", None),
        ({"alibi": "heads"}, "alibi_slopes", None),
    ],
)
def test_an_unknown_name_that_explains_the_mismatch_comes_first(fields, option, value):
    named = ports.arguments(dataclasses.replace(ports.PREFILL, **fields))
    out, _ = ports.attend(**named)
    named |= {"seed": 1, "knob": value or named[option], option: None}
    found = examine(named, out)
    assert found.cause == "unknown_name" and f"knob read as {option}" in found.causes[0].explanation
    assert "an unknown name could explain (seed, knob)" in found.headline


def test_an_idle_name_is_mentioned_and_leaves_the_cause():
    named = ports.arguments(ports.PREFILL)
    idle = {"training": False, "batch": 1, "model": "mine"}
    for mistake, cause in (("not causal", "causal_missing"), ("no scale", "scale")):
        found = examine(named | idle, ports.attend(**named, mistake=mistake)[0])
        assert found.cause == cause and "training, batch, model" in found.headline
