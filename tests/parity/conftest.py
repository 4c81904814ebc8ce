import json
import runpy
import sys

import pytest

from tests.parity.saving import saved


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `python -m parity` in this process, and returns its status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["attn-parity", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("parity", run_name="__main__")
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def verdict(command, tmp_path):
    def run(named, *flags, name="call.safetensors"):
        status, out, err = command("check", saved(tmp_path / name, named), "--json", *flags)
        assert out, err
        record = json.loads(out, parse_constant=pytest.fail)
        assert status == (not record["passed"])
        return record

    return run
