"""The files in `released/` were written by the first release. The record's figures are made up."""

import gzip
import json
import sys
from pathlib import Path

import pytest

from bench._src import results
from bench._src.qualify import hardware
from bench._src.qualify.record import Record
from bench._src.readers import records

RELEASED = Path(__file__).with_name("released")
SAVINGS = {
    "as written": str.encode,
    "by an editor on Windows": lambda text: (
        json.dumps(json.loads(text), indent="\t").replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "with sorted keys and no escapes": lambda text: json.dumps(
        json.loads(text), sort_keys=True, ensure_ascii=False
    ).encode(),
    "with every number a float": lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    "gzipped": lambda text: gzip.compress(text.encode()),
}


def within(new, old):
    """The new value, without the keys that the old one lacks."""
    if isinstance(old, dict):
        return {key: within(new[key], value) for key, value in old.items()}
    return [within(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(("name", "kind"), [("results.json", results.Results), ("record.json", Record)])
def test_a_released_file_opens_whole_however_it_was_saved(tmp_path, name, kind, saving):
    text = (RELEASED / name).read_text("utf-8")
    (tmp_path / name).write_bytes(SAVINGS[saving](text))
    stored = json.loads(text)
    assert within({"format": 1, **records.plain(results.load(tmp_path / name, kind))}, stored) == stored


def test_a_saved_record_is_reloaded_without_pydantic(tmp_path, monkeypatch):
    record = results.load(RELEASED / "record.json", Record)
    results.save(record, tmp_path / "record.json")
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert repr(results.reload(tmp_path / "record.json", Record)) == repr(record)


def test_a_released_record_is_redrawn_and_listed(attn_bench):
    status, out, _ = attn_bench("report", str(RELEASED / "record.json"))
    assert status == 0 and "Measured on Made-up card" in out
    row = hardware.table([results.load(RELEASED / "record.json", Record)]).splitlines()[-1]
    assert row.startswith("| Made-up card | 1 left out | 1 passed |") and "**stale**" in row
