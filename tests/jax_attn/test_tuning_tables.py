"""The defaults, and users' tables as releases stored them and as people edit and save them."""

import dataclasses
import json
import pathlib
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_attn._src.kernels import tuning

RELEASED = pathlib.Path(__file__).parent / "data/tuning"  # By format version.
VERSION_1, VERSION_2 = ((RELEASED / version / "H100.json").read_text() for version in "12")


@pytest.fixture
def saved(tuning_folder):
    def save(text, encoding="utf-8"):
        (tuning_folder / "H100.json").write_bytes(text.encode(encoding))
        return tuning_folder / "H100.json"

    return save


@pytest.mark.parametrize("card", tuning.CARDS)
def test_the_defaults_are_the_released_tables_and_need_no_pydantic(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    own = json.loads((RELEASED / "2" / f"{card.replace('H200', 'H100')}.json").read_text())["head_dim"]
    for head_dim in range(8, 600, 8):
        key = str(next((size for size in sorted(map(int, own)) if size >= head_dim), 256))
        stored = json.loads(VERSION_2)["head_dim"][key] | own[key]
        found = dataclasses.asdict(tuning.look_up(card, head_dim))
        for name in "prefill", "decode", "mma_prefill":  # the entries that it had
            assert found[name] == {
                field: x for field, x in stored[name]["values"].items() if field != "plain"
            }


def test_a_table_changes_only_what_it_names(saved):
    usual = {size: tuning.look_up("H200", size) for size in (64, 104, 120, 128)}
    entries = {"128": {"decode": {"values": {"stages": 5}}}, "104": {"decode": {"values": {"stages": 7}}}}
    saved(json.dumps({"format_version": 3, "head_dim": entries}))
    for size, stages in {64: 2, 104: 7, 120: 5, 128: 5}.items():
        assert tuning.look_up("H100", size) == usual[size].changed("decode", {"stages": stages})


def test_the_folder_is_the_users(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("XDG_CONFIG_HOME", "/settings")
    monkeypatch.setenv("JAX_ATTN_TUNING_DIR", "~/tables")
    assert str(tuning.path_of("A100")) == "/home/user/tables/A100.json"
    monkeypatch.delenv("JAX_ATTN_TUNING_DIR")
    assert str(tuning.path_of("A100")) == "/settings/jax-attn/tuning/A100.json"
    monkeypatch.delenv("XDG_CONFIG_HOME")
    assert str(tuning.path_of("A100")) == "/home/user/.config/jax-attn/tuning/A100.json"


def test_a_version_1_table_opens_whole(saved):
    edited = VERSION_1.replace('"least_tiles": 4', '"least_tiles": 9')
    renamed = edited.replace('"keys"', '"block_kv"').replace("least_tiles", "min_tiles_per_split")
    expected = json.loads(renamed.replace('"decode"', '"plain_decode"')) | {"format_version": 3}
    assert tuning.read(saved(edited)) == expected
    tuned = tuning.look_up("H100", 128)
    assert (tuned.prefill.min_tiles_per_split, tuned.decode) == (9, tuning.Decode())


@pytest.mark.parametrize("card", ["H100", "A100"])
def test_a_version_2_table_opens_whole_and_again_once_saved(saved, card):
    text = (RELEASED / "2" / f"{card}.json").read_text().replace('"plain": false', '"plain": true')
    text = text.replace('"blocks_per_sm": 2', '"blocks_per_sm": 1')
    expected = json.loads(text) | {"format_version": 3}
    for entries in expected["head_dim"].values():
        del entries["decode"]["values"]["plain"]
        entries["plain_decode"] = entries.get("plain_decode", {}) | {"chosen": True}
    assert tuning.read(saved(text)) == expected
    assert tuning.look_up("H100", 128).decode.blocks_per_sm == 1
    assert tuning.read(saved(json.dumps(expected))) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_reads_as_editors_save_it(saved, encoding):
    text = VERSION_2.replace("\n", "\r\n").replace("  ", "\t").replace('"stages": 2', '"stages": 2.0')
    assert repr(tuning.read(saved(text, encoding))) == repr(tuning.read(saved(VERSION_2)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"stages"', '"Stage"', "head_dim.32.prefill.values: the key Stage is unknown"),
        ('"decode"', '"foo"', "the key head_dim.32.foo is unknown; choose from: prefill, decode"),
        ('"values"', '"value"', "head_dim.32.prefill.values: the key is missing"),
        ('"stages": 2', '"stages": 3, "stages": 2', "'stages' appears twice"),
        ('"stages": 2', '"stages": "2"', "stages is '2': .* valid integer"),
        ('"stages": 2', '"stages": 2.5', "stages is 2.5: .* valid integer"),
        ('"stages": 2', '"stages": true', "stages is True: .* valid integer"),
        ('"stages": 2', '"stages": 0', "stages is 0; it must be at least 1"),
        ('"block_kv": 128', '"block_kv": 100', "is 100; it must be a multiple of 16 up to 256"),
        ('"block_q": 128', '"block_q": 96', "block_q is 96: .* 64 or 128"),
        ('"overlap": true', '"overlap": "false"', "overlap is 'false': .* valid boolean"),
        ('"overlap": true', '"overlap": True', "not JSON .*line 11"),
        ('"128"', '"d128"', "head_dim has the key 'd128'"),
        ('"format_version": 2', '"format_version": 99', "format_version is 99: .* 1, 2 or 3"),
        ('"format_version": 2,', "", "the key format_version is missing"),
        (VERSION_2, "[]", r"it is \[\]: .* an object"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_edit_is_named(saved, old, new, message):
    saved(VERSION_2.replace(old, new, 1))
    with pytest.raises(ValueError, match=f"the tuning table .*H100.json cannot be used: .*{message}"):
        tuning.look_up("H100", 128)


def test_any_value_anywhere_gives_a_usable_table_or_a_message(saved):
    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(
        st.sampled_from([VERSION_1, VERSION_2]),
        st.sampled_from(["prefill", "decode"]),
        st.integers(1, 5),
        st.sampled_from([None, True, 0, 3, 1.5, "x", [], [1], {}, {"values": []}, {"plain": 1}]),
    )
    def check(text, name, depth, value):
        *parents, key = ("head_dim", "128", name, "values", "stages")[:depth]
        place = table = json.loads(text)
        for parent in parents:
            place = place[parent]
        place[key] = value
        try:
            found = tuning.read(saved(json.dumps(table)))
        except tuning.BadTable:
            return
        tuned = tuning.overridden(tuning.Tuning(), found, 128)
        assert {type(tuned.prefill.stages), type(tuned.decode.stages)} == {int}

    check()
