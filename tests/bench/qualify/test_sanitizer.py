import pickle
import sys

import pytest

from bench._src.process import python
from bench._src.process.finding import Finding, Result
from bench._src.qualify import (
    sanitizer,
)
from tests.bench import stand_ins

CLEAN = "========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n"
PASSED = Finding(Result.PASSED)


@pytest.mark.parametrize(
    ("output", "finding", "result"),
    [
        (CLEAN, PASSED, Result.PASSED),
        ("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", PASSED, Result.PASSED),
        ("========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", PASSED, Result.FAILED),
        ("========= Invalid __global__ read\n========= ERROR SUMMARY: 10 errors", None, Result.FAILED),
        ("========= ERROR SUMMARY: 1 error\n" + CLEAN, PASSED, Result.FAILED),
        (CLEAN, Finding(Result.FAILED), Result.FAILED),
        (CLEAN, Finding(Result.UNSUPPORTED), Result.UNSUPPORTED),
        (CLEAN, None, Result.CRASHED),
        ("", PASSED, Result.NOT_RUN),
        ("========= Error: Device not supported.\n========= ERROR SUMMARY: 2 errors", None, Result.NOT_RUN),
        ("========= Error: Device not supported.\n" + CLEAN, PASSED, Result.NOT_RUN),
        (
            "========= Error: Target application terminated before first instrumented API call",
            PASSED,
            Result.NOT_RUN,
        ),
    ],
)
def test_only_a_clean_summary_and_a_right_answer_pass_the_sanitizer(output, finding, result):
    assert sanitizer.judge(output, finding).result == result


def test_a_missing_sanitizer_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sanitizer.sanitize("memcheck", pickle.dumps(stand_ins.passes)).result == Result.NOT_RUN


def test_memcheck_pads_every_allocation_and_pools_none(monkeypatch):
    calls = []
    monkeypatch.setattr(sanitizer.shutil, "which", lambda name: name)
    monkeypatch.setattr(python, "output", lambda *call: calls.append(call) or "")
    sanitizer.sanitize("memcheck", b"")
    ((words, env),) = calls
    assert (
        words.index("--padding") < words.index(sys.executable)
        and int(words[words.index("--padding") + 1]) > 0
    )
    assert env == {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
