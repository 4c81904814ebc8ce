import json
import sys
import traceback

import pytest

from bench import __main__ as entry
from bench._src.process import supervisor
from bench._src.process.finding import Finding, Result


@pytest.fixture
def attn_bench(monkeypatch, capsys, tmp_path):
    """Runs the command in this process and in an empty folder. Gives its status, stdout and stderr."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["attn-bench", *arguments])
        with pytest.raises(SystemExit) as stop:
            entry.run()
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return invoke


class InProcess:
    """In place of a child process, whose imports take longer than most jobs."""

    jobs, interim = 0, None

    def __init__(self, env):
        pass

    def start(self, job):
        self._job = job

    def finding(self, wait_s):
        try:
            return self._job()
        except Exception:
            return Finding(Result.CRASHED, traceback.format_exc())

    def close(self):
        pass


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(supervisor, "Child", InProcess)


@pytest.fixture
def listed(attn_bench, tmp_path):
    """The cases that `list` prints. With `content`, a file named `input` holds it."""

    def cases(*arguments, content=None):
        _write(tmp_path, content)
        status, out, err = attn_bench("list", *arguments)
        assert (status, err) == (0, "")
        return [json.loads(line) for line in out.splitlines()]

    return cases


@pytest.fixture
def refusal(attn_bench, tmp_path):
    """The one line with which the command exits 2."""

    def message(*arguments, content=None):
        _write(tmp_path, content)
        status, out, err = attn_bench(*arguments)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        return err

    return message


def _write(folder, content):
    if content is not None:
        (folder / "input").write_bytes(content if isinstance(content, bytes) else content.encode())
