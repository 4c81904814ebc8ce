"""Tuning tables as a release stored them, and as people edit and save them."""

import dataclasses
import json
import pathlib

import pytest

from jax_attn._src.kernels import tuning

VERSION_1 = (pathlib.Path(__file__).parent / "data/tuning_version_1.json").read_text()
SHIPPED = sorted(tuning.TABLES.glob("*.json"))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "TABLES", tmp_path)

    def saved(text, encoding="utf-8", head_dim=128):
        (tmp_path / "Card.json").write_bytes(text.encode(encoding))
        return tuning.look_up.__wrapped__("Card", head_dim)

    return saved


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_shipped_table_is_sound_and_current(path):
    assert tuning.table(path.stem) == json.loads(path.read_text())


def test_a_version_1_table_opens_whole(read):
    tuned, stored = read(VERSION_1), json.loads(VERSION_1)["head_dim"]["128"]
    names = {"keys": "block_kv", "least_tiles": "min_tiles_per_split", "decode": "plain_decode"}
    for kernel, entry in stored.items():
        values = {names.get(name, name): value for name, value in entry["values"].items()}
        assert values.items() <= dataclasses.asdict(getattr(tuned, names.get(kernel, kernel))).items()
    assert (
        tuning.table("Card")["head_dim"]["128"]["plain_decode"]["basis"] == "reasoned" and tuned.decode.plain
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_reads_as_editors_save_it(read, encoding):
    saved = VERSION_1.replace("\n", "\r\n").replace("  ", "\t").replace('"stages": 2', '"stages": 2.0')
    assert repr(read(saved, encoding)) == repr(read(VERSION_1))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"stages"',
            '"Stage"',
            'head_dim.128.prefill.values has the unknown key "Stage"; did you mean "stages"',
        ),
        ('"decode"', '"foo"', 'head_dim.128 has the unknown key "foo"; the keys are "prefill", "decode"'),
        ('"stages": 2,', "", 'head_dim.128.prefill.values lacks "stages"'),
        ('"values"', '"value"', 'head_dim.128.prefill lacks "values"; it has "basis", "value"'),
        ('"stages": 2', '"stages": 3, "stages": 2', '"stages" is given twice'),
        ('"stages": 2', '"stages": "2"', 'values.stages is "2"; it must be a whole number'),
        ('"stages": 2', '"stages": 2.5', "values.stages is 2.5; it must be a whole number"),
        ('"stages": 2', '"stages": true', "values.stages is true; it must be a whole number"),
        ('"stages": 2', '"stages": 0', "values.stages is 0; it must be at least 1"),
        ('"keys": 128', '"keys": 100', "is 100; it must be a multiple of 16 from 16 to 256"),
        ('"cluster": 8', '"cluster": 32', "decode.values.cluster is 32; it must be from 1 to 16"),
        ('"overlap": true', '"overlap": "false"', 'values.overlap is "false"; it must be true or false'),
        ('"overlap": true', '"overlap": True', "it is not JSON: .* line 11"),
        ('"128"', '"d128"', 'head_dim has the key "d128"'),
        ('"128"', '"64"', 'head_dim lacks "128"'),
        ('"format_version": 1', '"format_version": 99', "format_version is 99; this release reads 1 to"),
        ('"format_version": 1,', "", 'the table lacks "format_version"'),
        (VERSION_1, "[]", r"the table is \[\]; it must be an object"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_edit_is_named(read, old, new, message):
    with pytest.raises(ValueError, match=f"the tuning table .*Card.json: .*{message}"):
        read(VERSION_1.replace(old, new, 1))
