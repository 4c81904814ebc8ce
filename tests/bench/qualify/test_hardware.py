import dataclasses

import jax
import pytest

from bench._src import results
from bench._src.process import python
from bench._src.process.finding import Result
from bench._src.qualify import code_hash, hardware
from bench._src.qualify.assembler import Assembler
from bench._src.qualify.record import Check, Record
from bench._src.sources import ROOT, kernel_hash
from tests.bench import made_up

README = "before\n<!-- hardware:start -->\nold\n<!-- hardware:end -->\nafter\n"
CHECKS = [
    Check("field", "a", "paged_prefill", Result.PASSED),
    Check("field", "b", "paged_prefill", Result.HUNG),
    Check("field", "c", "paged_decode"),
    Check("sanitizer", "d", "paged_decode", Result.NOT_RUN),
    Check("ampere", "e", None, Result.FAILED),
    Check("timing", "ceilings", None, Result.PASSED),
]


def readme_after(folder, rehearsal=False, code=None, **changes):
    environment = dataclasses.replace(made_up.GPU, **{"kernel_hash": kernel_hash()} | changes)
    record = Record(environment, [], None, [], [], True, rehearsal, CHECKS, code_hash=code)
    record.keep([Assembler("/bin/ptxas", "13.0.88")])
    results.save(record, folder / "card.json")
    return hardware.updated(README, folder)


def test_the_readme_is_current():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert readme == hardware.updated(readme), "run: python -m bench._src.qualify.hardware README.md"


def test_a_record_becomes_a_row_that_hides_no_fault(tmp_path):
    row = "| Made-up card | **1 hung**, 1 passed | 1 left out | not run | not run | 1 not run "
    row += "| **1 failed** | 2030-01-02, JAX 1.2, ptxas 13.0.88 |"
    readme = readme_after(tmp_path)
    assert readme.startswith("before\n<!-- hardware:start -->\n| GPU |")
    assert readme.endswith(f"{row}\n<!-- hardware:end -->\nafter\n")


def test_a_record_of_other_sources_is_stale(tmp_path):
    assert "**stale**" in readme_after(tmp_path, kernel_hash="other")


@pytest.mark.parametrize(("now", "stale"), [("same", False), ("other", True)])
def test_an_edit_makes_a_record_stale_only_if_the_generated_code_changed(tmp_path, monkeypatch, now, stale):
    then = code_hash.CodeHash("H100", ("decode",), "same")
    monkeypatch.setattr(python, "output", lambda *_: f"code hash: {now}")
    readme = readme_after(tmp_path, code=then, kernel_hash="edited", versions={"jax": jax.__version__})
    assert ("stale" in readme) == stale
    assert "only JAX 1.2 can tell" in readme_after(tmp_path, code=then, kernel_hash="edited")


@pytest.mark.parametrize("changes", [{"rehearsal": True}, {"platform": "cpu"}])
def test_only_a_qualification_on_a_gpu_counts(tmp_path, changes):
    assert "No kernel has run on any GPU" in readme_after(tmp_path, **changes)


def test_a_readme_without_markers_is_an_error():
    with pytest.raises(ValueError, match="hardware:start"):
        hardware.updated("no table")


def test_the_hash_follows_the_python_sources_and_nothing_else(tmp_path):
    (tmp_path / "kernels").mkdir()
    source = tmp_path / "kernels" / "decode.py"
    source.write_bytes(b"a = 1\n")
    original = kernel_hash(tmp_path)
    source.with_suffix(".pyc").write_bytes(b"compiled")
    source.write_bytes(b"a = 1\r\n")
    assert kernel_hash(tmp_path) == original
    source.write_bytes(b"a = 2\n")
    assert kernel_hash(tmp_path) != original
