import gzip

import pytest

from bench._src.readers import table, text
from tests.bench.suites.spreadsheets import SAVINGS

HEADER = (
    "framework,version,device,op_name,batch_size,isl,num_heads,num_key_value_heads,head_dim,"
    "beam_width,attn_dtype,kv_cache_dtype,step,window_size,latency\n"
)
DECODE = "VLLM,0.24.0,Card,generation_attention,2,1,8,2,128,1,bfloat16,bfloat16,63,0,0.0125\n"
PREFILL = "TRTLLM,1.3.0rc20,Card,context_attention,3,16,4,4,64,1,bfloat16,fp8,0,5,1.250\n"
TABLE = HEADER + DECODE + DECODE.replace("63,0,0.0125", "1023,0,1.500")
FLAG = "--published=input"


@pytest.mark.parametrize(
    ("collector", "kv_len", "dtype"),
    [
        ("VLLM,0.12.0", 63, "float16"),
        ("vllm,0.12.0", 63, "float16"),
        ("VLLM,0.24.0", 64, "float16"),
        ("Mine,1.0.0+cu130", 64, "float16"),
        ("SGLang,0.12.0", 64, "float16"),
        ("SGLang,0.5.5.post3", 64, "bfloat16"),
    ],
)
def test_each_collector_has_its_own_rule(listed, collector, kv_len, dtype):
    row = DECODE.replace("VLLM,0.24.0", collector).replace("bfloat16", "float16")
    (case,) = listed("--suite=decode-grid", FLAG, content=HEADER + row)
    assert (case["q_lens"], case["kv_lens"], case["dtype"]) == ([1, 1], [kv_len] * 2, dtype)
    assert (case["q_heads"], case["kv_heads"], case["append"]) == (8, 2, True)
    assert case["published"] == {"latency_us": 12.5, "device": "Card", "source": collector.replace(",", " ")}


def test_a_prefill_row(listed):
    (case,) = listed("--suite=prefill-grid", FLAG, content=HEADER + PREFILL.replace("1.250", "1.25"))
    assert case["q_lens"] == case["kv_lens"] == [16] * 3
    assert (case["head_dim"], case["kv_dtype"], case["window_size"]) == (64, "fp8", [4, 0])


def test_a_latency_with_three_decimals_is_not_taken_for_thousands(listed):
    (case,) = listed(FLAG, content=HEADER + PREFILL)
    assert case["published"]["latency_us"] == 1250


def test_repeated_rows_stay_and_get_names_of_their_own(listed):
    assert len({case["name"] for case in listed(FLAG, content=HEADER + DECODE * 3)}) == 3


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_table_saved_by_a_spreadsheet_gives_the_same_cases(listed, saving):
    clean = listed(FLAG, content=TABLE)
    assert [case["published"]["latency_us"] for case in clean] == [12.5, 1500]
    assert listed(FLAG, content=SAVINGS[saving](TABLE)) == clean


@pytest.mark.parametrize(
    ("saving", "cell"), [("quoted", "1,023"), ("semicolons and decimal commas", "1.023")]
)
def test_thousands_are_told_from_decimals_by_the_other_numbers(listed, saving, cell):
    assert listed(FLAG, content=SAVINGS[saving](TABLE).replace("1023", cell)) == listed(FLAG, content=TABLE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",step,", ",stop,", "line 1: the header lacks the column step"),
        (",beam_width,", ",Step,", "appears twice"),
        (",63,", ",many,", "line 2: column step holds 'many'"),
        (",63,", ",,", "line 2: column step is empty"),
        (",63,", ",6.5,", "column step holds '6.5'; it must be a whole number"),
        (",63,", ",-1,", "column step holds '-1'"),
        ("0.0125", "nan", "column latency holds 'nan'"),
        ("0.0125", "0", "line 2: the latency must be above 0"),
        ("0.0125", "0,0125", "line 2: there are 16 cells under 15 headings"),
        (",8,2,", ",8,3,", "8 query heads are not a multiple of 3"),
        ("0.24.0", "0.24", "column version holds '0.24'"),
        ("VLLM,0.24.0", "VLLM.,0.12.0", "column framework holds 'VLLM.'"),
        ("0.24.0", "0.12.0.", "column version holds '0.12.0.'"),
        ("Card", "\x1b[2J", "line 2: device '\\x1b[2J' holds a control character"),
        ("bfloat16,63", "int4,63", "column kv_cache_dtype holds 'int4'"),
        ("128,1,", "128,4,", "column beam_width"),
        ("generation", "context", "line 3: column op_name"),
        ("Card", '"Card', "this is not CSV"),
    ],
)
def test_a_bad_column_or_cell_is_named(refusal, old, new, cause):
    assert cause in refusal("list", FLAG, content=TABLE.replace(old, new, 1))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "input cannot be read: No such file"),
        ("", "has no CSV header"),
        (HEADER, "a header and no rows"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE.replace("Card", "Cärd").encode("cp1252"), "line 2: this is not UTF-8"),
        (gzip.compress(TABLE.encode())[:-20], "cannot be read"),
        (gzip.compress(bytes(text.MAX_BYTES + 1), 1), "more than 32 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "file",
)
def test_a_file_that_is_no_table_is_refused(refusal, content, cause):
    assert cause in refusal("list", FLAG, content=content)


def test_a_table_with_too_many_rows_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 1)
    assert "more than 1 rows" in refusal("list", FLAG, content=TABLE)


def test_a_table_for_the_other_suite_is_refused(refusal):
    assert "--suite=decode-grid" in refusal("list", "--suite=prefill-grid", FLAG, content=TABLE)
