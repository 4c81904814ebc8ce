"""The files in released/ were written by version 0.1.0 of the tools."""

import json
from pathlib import Path

import pytest
import safetensors.torch

from parity._src import calls, rule
from parity._src.cases import suites
from parity._src.cases.case import Case
from parity._src.dumps import conventions, files

RELEASED = Path(__file__).parent / "released"
DUMPS = sorted(path.name for path in RELEASED.glob("*.safetensors"))


@pytest.mark.parametrize("name", DUMPS)
def test_a_dump_opens_whole_and_passes(command, name):
    (dump,) = conventions.readings(files.read(RELEASED / name))
    read = calls.keywords(dump.call) | {"out": dump.out, "lse": dump.lse}
    for key, stored in safetensors.torch.load_file(RELEASED / name).items():
        assert rule.same_bits(read[key].flatten(), stored.flatten()), key
    assert not dump.unknown and command("check", RELEASED / name)[0] == 0


def assert_holds(new, old):
    """Every key, and every value but those that follow the machine's arithmetic or versions."""
    if isinstance(old, dict | list):
        for key in old if isinstance(old, dict) else range(len(old)):
            if key in ("environment", "out", "lse"):
                assert new[key].keys() >= old[key].keys()
            else:
                assert_holds(new[key], old[key])
    else:
        assert isinstance(new, float) if isinstance(old, float) else new == old


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", DUMPS[0], "--nocausal", "--window_size=1,1"),
        ("diff", *DUMPS),
        ("run", "--suite=grid", "--implementation=xla"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_the_json_keeps_its_keys(command, monkeypatch, arguments):
    small = Case(name="grid/small", kv_lens=(40, 7), q_heads=2, kv_heads=1, append=True, scaled="tiny")
    monkeypatch.setitem(suites.SUITES, "grid", lambda size: (small,))
    monkeypatch.chdir(RELEASED)
    old = json.loads(Path(f"{arguments[0]}.json").read_text())
    assert_holds(json.loads(command(*arguments, "--json")[1]), old)
