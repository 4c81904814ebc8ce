import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench._src.readers import moments, table
from bench._src.suites import engine, trace
from bench._src.suites.engine import Request
from jax_attn._tools import BadInput
from tests.bench.suites.spreadsheets import SAVINGS

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.6805900,10,4
2023-11-16 18:15:46.7105900,3000,2
2023-11-16 18:15:50.0000000,7,1
"""
MOONCAKE = """timestamp,input_length,output_length,prefix_hit_tokens
0,10,4,0
30.5,3000,2,0
3320,7,1,0
"""
# The second request arrives during the first step, and its prompt gets what the first leaves of 2,048.
STEPS = [
    ([10], [10]),
    ([1, 2047], [11, 2047]),
    ([1, 953], [12, 3000]),
    ([1, 1], [13, 3001]),
    ([7], [7]),
]
FLAG = "--trace=input"


def lengths(cases):
    return [(case["q_lens"], case["kv_lens"]) for case in cases]


@pytest.mark.parametrize("saving", [None, *SAVINGS])
@pytest.mark.parametrize("content", [AZURE, MOONCAKE], ids=["azure", "mooncake"])
def test_a_trace_gives_the_steps_worked_out_by_hand_however_it_was_saved(listed, content, saving):
    assert lengths(listed(FLAG, content=SAVINGS[saving](content) if saving else content)) == STEPS


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("2023-11-16", date) for date in ("2023/11/16", "16.11.2023", "16/11/2023", "11/16/2023")),
        (" 18:", " 8:"),
        (" 18:15:46.7105900", "T19:15:46.71059+01:00"),
        ("3000", '"3,000"'),
    ],
)
def test_dates_and_numbers_in_other_spellings(listed, old, new):
    assert lengths(listed(FLAG, content=AZURE.replace(old, new))) == STEPS


SPELLINGS = (
    *("%m/%d/%Y %I:%M:%S.%f %p", "%d %b %Y %H:%M:%S.%f", "%Y-%m-%d %H:%M:%S.%f UTC", "%d/%m/%Y %H:%M:%S,%f"),
    *("%a, %d %b %Y %H:%M:%S.%f GMT", "%B %d, %Y at %I:%M:%S.%f%p", "%d/%b/%Y:%H:%M:%S.%f +0000"),
    *("%Y-%m-%dT%H:%M:%S.%fZ", "%d.%m.%y %H:%M:%S.%f", "%m/%d/%y %H:%M:%S.%f", "%d-%b-%y %H:%M:%S.%f"),
    *("%a %b %d %H:%M:%S.%f %Y", "%Y%m%d %H:%M:%S.%f", "%Y/%m/%d %H:%M:%S.%f"),
)


def microseconds(*cells):
    content = "when,what\n" + "".join(f'"{cell}",1\n' for cell in cells)
    return moments.microseconds(list(table.parse(content, Path("input"), ["when"]).rows()), "when")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(SPELLINGS), st.lists(st.datetimes(datetime(2020, 1, 1), datetime(2040, 1, 1)), max_size=4)
)
def test_a_column_of_times_reads_as_it_was_meant_in_any_spelling(spelling, times):
    times = [*times, datetime(2033, 11, 16, 0, 15, 46)]  # It shows the order of the fields.
    meant = [round(time.replace(tzinfo=UTC).timestamp() * 1e6) for time in times]
    assert microseconds(*(time.strftime(spelling) for time in times)) == meant


@pytest.mark.parametrize(
    "cell",
    [
        *("11/16/2023 6:15:46 PM", "16 Nov 2023 18:15:46", "2023-11-16 18:15:46 UTC"),
        *("2023-11-16 19:15:46 UTC+01:00", "2023-11-16 10:15:46-0800", "2023-11-16 18:15:46 CST"),
    ],
)
def test_times_as_logs_write_them(cell):
    assert microseconds(cell) == [1_700_158_546_000_000]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["2023-10-29 02:59:00 CEST", "2023-10-29 02:01:00 CET"], "line 3.*time zone differs"),
        (["01/02/2024 6:15:46 PM"], "either way round"),
        (["23/11/16 18:15:46"], "either way round"),
        (["Nov 16 18:15:46"], "needs a date"),
        (["11/16/2023 6:15 PM"], "and seconds"),
        (["11/16/2023 18:15:46 AM"], "needs a date"),
        (["31/02/2023 18:15:46"], "needs a date"),
    ],
)
def test_a_time_that_is_not_one_moment_is_refused(cells, cause):
    with pytest.raises(BadInput, match=cause):
        microseconds(*cells)


def test_rows_may_come_in_any_order_and_flags_set_the_model(listed):
    header, *rows = AZURE.splitlines(keepends=True)
    cases = listed("--suite=trace", FLAG, "--heads=6/2", content="".join([header, *rows[::-1]]))
    assert lengths(cases) == STEPS
    assert {(case["q_heads"], case["kv_heads"], case["append"]) for case in cases} == {(6, 2, True)}


def test_a_cached_prefix_is_attended_to_and_not_computed(listed):
    rows = [(0, 1100, [1, 2, 3]), (900, 1300, [1, 2, 4]), (1800, 1024, [1, 2]), (2700, 600, [9, 2])]
    records = (
        {"timestamp": at, "input_length": n, "output_length": 1, "hash_ids": ids} for at, n, ids in rows
    )
    expected = [([1100], [1100]), ([276], [1300]), ([1], [1024]), ([600], [600])]
    assert lengths(listed(FLAG, content="\n".join(map(json.dumps, records)))) == expected
    table = MOONCAKE.splitlines()[0] + "\n0,1300,1,1024\n"
    assert lengths(listed(FLAG, content=table)) == expected[1:2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (AZURE.replace("GeneratedTokens", "Other"), "lacks the column GeneratedTokens"),
        (MOONCAKE.replace("input_length", "other"), "lacks the column input_length"),
        (AZURE.replace("3000", "0"), "line 3: column ContextTokens holds '0'"),
        (AZURE.replace("2023-11-16 18:15:50.0000000", "01/02/2024 18:15:50"), "either way round"),
        (AZURE.replace("18:15:50.0000000", "18:15"), "it needs a date and seconds"),
        (AZURE.replace("18:15:50", "28:15:50"), "line 4: column TIMESTAMP"),
        (AZURE.replace(" 18:15:50.0000000", ""), "line 4: column TIMESTAMP"),
        (AZURE.replace(",3000", ";3.000").replace(",", ";"), "'3.000'; that may be thousands or a fraction"),
        (AZURE.replace("3000", "3.000"), "'3.000'; that may be thousands or a fraction"),
        ('{"timestamp": 0, "input_length": 5}', "line 1: the key output_length is missing"),
        ('{"timestamp": 0, "input_length": 0, "output_length": 1}', "input_length is 0"),
        ("[]", "holds no request"),
        (MOONCAKE + "0,1,16000000,0\n" * 2, "the limit"),
    ],
    ids=range(13),
)
def test_a_bad_trace_is_refused_with_the_cause(refusal, content, cause):
    assert cause in refusal("list", FLAG, content=content)


def test_a_trace_of_too_many_steps_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(trace, "MAX_STEPS", 4)
    assert "over 4 engine steps" in refusal("list", FLAG, content=AZURE)


def test_a_full_batch_makes_arrivals_wait():
    steps = engine.steps([Request(0, 1, 2)] * (engine.MAX_RUNNING + 1))
    assert [len(q_lens) for q_lens, _ in steps] == [engine.MAX_RUNNING] * 2 + [1] * 2


REQUESTS = st.builds(Request, *(st.integers(*span) for span in ((0, 10**6), (1, 6000), (0, 20), (0, 7000))))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(REQUESTS, max_size=30))
def test_every_token_is_computed_once_at_its_position_within_the_budget(requests):
    steps = list(engine.steps(requests))
    assert all(1 <= min(q_lens) <= sum(q_lens) <= engine.TOKENS_PER_STEP for q_lens, _ in steps)
    computed = [
        position for step in steps for q, kv in zip(*step, strict=True) for position in range(kv - q, kv)
    ]
    due = [
        position
        for each in requests
        for position in range(min(each.cached, each.prompt - 1), each.prompt + max(each.output, 1) - 1)
    ]
    assert sorted(computed) == sorted(due)
