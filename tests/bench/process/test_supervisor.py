import os
import time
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


def test_a_child_serves_until_a_fault_and_the_next_job_gets_a_new_one(supervisor):
    passes = stand_ins.passes
    runs = passes, passes, stand_ins.raises, passes, stand_ins.aborts, passes
    a, b, raised, c, aborted, d = (supervisor.ask(run, PATIENT) for run in runs)
    assert a == b and len({b.detail, c.detail, d.detail, str(os.getpid())}) == 4
    assert raised.result == aborted.result == Result.CRASHED
    assert raised.detail.startswith("RuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS\n")
    assert "status 134" in aborted.detail and "bad TMA descriptor" in aborted.detail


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


def test_the_deadline_ends_a_running_job_and_starts_no_other(supervisor):
    jobs = [Job(stand_ins.hangs, PATIENT), Job(stand_ins.passes, PATIENT)]
    assert [found.result for _, found, _ in supervisor.each(jobs, 1, time.monotonic() + 0.5)] == [
        Result.LEFT_OUT
    ]
