import os
from functools import partial

import pytest

from bench._src.process.finding import Result
from bench._src.process.supervisor import Job, Supervisor
from tests.bench import stand_ins

PATIENT = 600


@pytest.fixture
def supervisor():
    with Supervisor() as one:
        yield one


@pytest.mark.full
def test_a_child_serves_until_a_fault_and_the_next_job_gets_a_new_one(supervisor):
    passes = stand_ins.passes
    runs = passes, passes, stand_ins.raises, passes, stand_ins.aborts, passes
    a, b, raised, c, aborted, d = (supervisor.ask(run, PATIENT) for run in runs)
    assert a == b and len({b.detail, c.detail, d.detail, str(os.getpid())}) == 4
    assert raised.result == aborted.result == Result.CRASHED
    assert raised.detail.startswith("RuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS\n")
    assert "status 134" in aborted.detail and "bad TMA descriptor" in aborted.detail


@pytest.mark.full
def test_a_job_ends_at_its_limit_and_the_next_gets_a_new_child_as_it_does_after_a_dismissal(supervisor):
    first = supervisor.ask(stand_ins.passes, PATIENT)
    assert supervisor.ask(stand_ins.hangs, 0.2).result == Result.HUNG
    second = supervisor.ask(stand_ins.passes, PATIENT)
    supervisor.dismiss()
    found = first, second, supervisor.ask(stand_ins.passes, PATIENT)
    assert len(set(found)) == 3 and {each.result for each in found} == {Result.PASSED}


def test_other_children_go_on_beside_a_hang_and_stopping_ends_all_descendants(supervisor, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    runs = partial(stand_ins.hangs, fifo), stand_ins.passes, stand_ins.passes
    running = supervisor.each([Job(run, PATIENT) for run in runs], children=2)
    assert [next(running)[1].result for _ in range(2)] == [Result.PASSED] * 2
    with fifo.open() as held_by_grandchild:
        assert held_by_grandchild.readline() == "alive\n"
        running.close()
        assert held_by_grandchild.read() == ""


@pytest.mark.parametrize("end", [stand_ins.aborts, stand_ins.raises])
@pytest.mark.full
def test_what_a_job_sent_before_its_fault_is_kept_and_never_passed_to_the_next_job(supervisor, end):
    assert supervisor.ask(partial(stand_ins.sends, "so far", end), PATIENT).value == "so far"
    assert supervisor.ask(partial(stand_ins.sends, "so far", stand_ins.passes), PATIENT).value is None
    assert supervisor.ask(end, PATIENT).value is None


def test_a_child_imports_nothing_from_the_working_folder(supervisor, tmp_path, monkeypatch):
    for name in "bench", "tempfile":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user has a script of this name')")
    monkeypatch.chdir(tmp_path)
    assert supervisor.ask(stand_ins.passes, PATIENT).result == Result.PASSED
