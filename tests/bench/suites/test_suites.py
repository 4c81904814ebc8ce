import json

import pytest

from bench._src import suites

CASE = {"q_lens": [1, 5], "kv_lens": [9, 5], "q_heads": 4, "kv_heads": 2}


def test_kvcache_steps_has_every_length_in_one_pool(listed):
    cases = listed("--suite=kvcache-steps")
    assert [case["kv_lens"] for case in cases] == [[step] * 4 for step in range(1, 1025)]
    shared = {"q_lens": [1] * 4, "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 64}
    shared |= {"dtype": "bfloat16", "append": True, "pool_pages": 64, "table_width": 16}
    assert all(case.items() >= shared.items() for case in cases)


def test_flags_change_the_steps(listed):
    model = "--heads=6/2", "--head_dim=64", "--page_size=16", "--dtype=float16"
    *_, last = cases = listed("--suite=kvcache-steps", "--batch=3", "--length=20", *model)
    assert len(cases) == 20
    assert last.items() >= {"kv_lens": [20] * 3, "q_heads": 6, "kv_heads": 2, "head_dim": 64}.items()
    assert (last["page_size"], last["dtype"], last["table_width"]) == (16, "float16", 2)


@pytest.mark.parametrize("suite", ["--length=9", "--suite=prefill-grid"])
def test_flags_ask_for_a_models_options(listed, suite):
    flags = "--kv_dtype=fp8", "--softcap=50", "--sinks", "--alibi", "--window_size=1023,0"
    wanted = {"kv_dtype": "fp8", "softcap": 50, "sinks": True, "alibi": True, "window_size": [1023, 0]}
    cases = listed(suite, *flags)
    assert all(case.items() >= wanted.items() for case in cases)
    assert listed("--cases=input", content=json.dumps(cases)) == cases


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--backward --batch_invariant", {"packed": True, "backward": True, "batch_invariant": True}),
        ("--topk=16 --topk_block_size=128", {"topk": 16, "topk_block_size": 128}),
        ("--latent --v_head_dim=64 --kv_dtype=int8", {"latent": True, "v_head_dim": 64, "kv_dtype": "int8"}),
        ("--kv_dtype=fp8 --token_scales --tree", {"token_scales": True, "tree": True}),
        (
            "--range_block=4 --attention_chunk=99999",
            {"range_block": 4, "causal": False, "attention_chunk": 99999},
        ),
    ],
)
def test_flags_ask_for_every_kind_of_call(listed, flags, wanted):
    (case,) = listed("--length=9", "--queries=9", *flags.split())
    assert case.items() >= wanted.items()


@pytest.mark.parametrize(
    "suite", ["training", "invariant-decode", "sparse", "eight-bit", "wide-heads", "masks"]
)
def test_a_features_suite_reads_back_and_fits_an_h100(listed, suite):
    cases = listed(f"--suite={suite}")
    assert listed("--cases=input", content=json.dumps(cases)) == cases  # So no two share a name.
    assert suites.choose(suite, {}).coverage(80 * 10**9).skipped == {}


def test_the_decode_grid_reaches_its_corners_within_4_gib(listed):
    points = {(len(c["kv_lens"]), c["kv_lens"][0]) for c in listed("--suite=decode-grid", "--heads=32/8")}
    powers = [2**power for power in range(18)]
    assert points == {(b, n) for b in powers[:12] for n in powers[1:] if b * n * 8 * 128 * 2 * 2 <= 2**32}


def test_the_prefill_grid_has_whole_prompts_and_chunks(listed):
    sizes = {(case["q_lens"][0], case["kv_lens"][0]) for case in listed("--suite=prefill-grid")}
    assert sorted(q for q, kv in sizes if q == kv) == [2**power for power in range(7, 16)]
    assert {q for q, kv in sizes if kv - q >= 8192} == {512, 2048}


def test_each_recorded_prefill_call_comes_as_served_and_as_recorded(listed):
    cases = listed("--suite=flashinfer-prefill")
    assert len(cases) == 38
    for served, recorded in zip(cases[:19], cases[19:], strict=True):
        assert served["kv_lens"] == served["q_lens"] == recorded["q_lens"]
        assert recorded["kv_lens"] == [64 * (n - 1) + 1 for n in recorded["q_lens"]]


@pytest.mark.parametrize(
    ("flags", "q_lens", "kv_lens"),
    [
        (["--length=70", "--batch=2"], [1, 1], [70, 70]),
        (["--length=70,9", "--queries=3"], [3, 3], [70, 9]),
        (["--length=70", "--queries=3, 70"], [3, 70], [70, 70]),
    ],
)
def test_custom_shapes_from_flags(listed, flags, q_lens, kv_lens):
    (case,) = listed("--suite=custom", *flags)
    assert (case["q_lens"], case["kv_lens"]) == (q_lens, kv_lens)


@pytest.mark.parametrize(
    "save",
    [
        lambda cases: "\n".join(map(json.dumps, cases)),
        lambda cases: "".join(f"\ufeff{json.dumps(case)}\r\n\r\n" for case in cases),
        lambda cases: json.dumps(cases, indent=2),
    ],
    ids=["lines", "joined on Windows", "array"],
)
def test_what_list_prints_reads_back_unchanged(listed, save):
    cases = listed("--suite=flashinfer-prefill") + listed("--suite=kvcache-steps", "--length=2")
    assert listed("--cases=input", content=save(cases)) == cases


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head_size": 64}, "the key head_size is unknown"),
        ({"q_heads": "4"}, "q_heads is '4': Input should be a valid integer"),
        ({"q_heads": True}, "q_heads is True"),
        ({"kv_lens": [9, 5.5]}, "kv_lens.1 is 5.5"),
        ({"kv_lens": [9]}, "q_lens has 2 entries and kv_lens 1"),
        ({"kv_lens": [9, 4]}, "sequence 1 has 5 in q_lens and 4 in kv_lens"),
        ({"kv_lens": [9, 2**31]}, "kv_lens holds 2147483648"),
        ({"kv_heads": 0}, "kv_heads holds 0"),
        ({"window_size": 4}, "window_size is 4: Input should be a valid array"),
        ({"softcap": -1}, "softcap is -1.0; it must be a finite number"),
        ({"softcap": float("nan")}, "softcap is nan: Input should be a finite number"),
        ({"name": "\ud800"}, "Invalid JSON"),
        ({"sinks": [0.5]}, "sinks is [0.5]: Input should be a valid boolean"),
        ({"dtype": "int8"}, "dtype 'int8' is unknown"),
        ({"backward": True}, "backward needs packed"),
        ({"name": "\x1b[2J"}, "control character"),
    ],
)
def test_a_bad_case_is_refused_with_its_line_and_key(refusal, changes, cause):
    message = refusal("list", "--cases=input", content=f"{json.dumps(CASE)}\n{json.dumps(CASE | changes)}")
    assert "input, line 2" in message and cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no case"),
        ("q_lens,kv_lens", "not JSON"),
        ('{"q_heads": 1, "q_heads": 2}', "appears twice"),
    ],
)
def test_a_file_that_holds_no_cases_is_refused(refusal, content, cause):
    assert cause in refusal("list", "--cases=input", content=content)
