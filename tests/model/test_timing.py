"""The model's arithmetic on made-up counts, its calls, and its fit."""

import dataclasses
import types

import numpy as np
import pytest

from bench._src.qualify import goals as qualification
from bench._src.qualify import timed_cases
from bench._src.suites.suite import uniform
from tests.emulator.meter import ROUND, Reading
from tests.model import __main__ as command
from tests.model import calls, fit, goals, timing
from tests.model.timing import SMS, Constants

SIMPLE = Constants(
    launch_us=2, trip_us=0.5, dram_gb_per_s=1000, clock_ghz=1, cycles_an_instruction=4, overlap=40
)
A_MICROSECOND = {"tensor": 4096_000, "special": 500, "issue": 4000, "wavefronts": 1000, "serial": 250}


def launch(blocks, sampled, blocks_an_sm=1, array="bfloat16[8]"):
    """`sampled` has the rounds of each block that ran."""
    rows = [{"block": block} | each for block, rounds in sampled.items() for each in rounds]
    rounds = np.array([tuple(row.get(name, 0) for name in ROUND.names) for row in rows], ROUND)
    traffic = {"arguments": [array], "bytes_read": [1], "bytes_written": [0]}
    return types.SimpleNamespace(
        name="", grid=(blocks, 1, 1), meter=Reading([], rounds, blocks_an_sm), **traffic
    )


def after_the_launch(*arguments, dram_bytes=0):
    return timing.of_launch(launch(*arguments), dram_bytes, SIMPLE).us - SIMPLE.launch_us


@pytest.mark.parametrize(
    ("count", "limit"),
    {"tensor": "tensor", "issue": "issue", "wavefronts": "shared memory", "serial": "one warp"}.items(),
)
def test_the_busiest_pipe_sets_the_time_and_is_named(count, limit):
    only = A_MICROSECOND | {count: 8 * A_MICROSECOND[count]}
    call = timing.CallTime([timing.of_launch(launch(SMS, {0: [only]}), 0, SIMPLE)])
    assert (call.us, call.bottleneck) == (pytest.approx(10), f"{limit} 80%")


def test_blocks_come_in_waves_and_those_on_one_sm_share_its_pipes():
    work, waiting = {0: [{"special": 500}]}, {0: [{"loaded": 32}, {"loaded": 32}, {}]}
    assert [after_the_launch(n, work) for n in (1, SMS, SMS + 1)] == pytest.approx([1, 1, 2])
    assert after_the_launch(2 * SMS, work, 2) == pytest.approx(2)
    assert after_the_launch(2 * SMS, waiting, 2) == pytest.approx(1)


def test_a_block_that_did_not_run_is_like_its_nearest():
    sampled = {0: [{"issue": 12000}], 4 * SMS - 1: [{"issue": 4000}]}
    assert after_the_launch(4 * SMS, sampled) == pytest.approx(3 + 3 + 1 + 1)


def test_dram_is_shared_and_l2_serves_what_is_read_again():
    block = {0: [{"loaded": 64_000}, {}]}
    times = [after_the_launch(100, block, dram_bytes=size) for size in (10**9, 3_200_000, 0)]
    assert times == pytest.approx([6.4, 3.2, 1])
    assert after_the_launch(100, block, 1, "int32[8]", dram_bytes=10**9) == pytest.approx(1)
    assert timing.dram_bytes(uniform(1, 1, 8192)) == 0 < 2**26 < timing.dram_bytes(uniform(1, 1, 16384))


def test_only_the_rounds_between_the_first_product_and_the_last_overlap():
    load, product = {"loaded": 64_000}, {"tensor": 2 * 4096_000}
    assert after_the_launch(1, {0: [load, product, load, product, load]}) == pytest.approx(1 + 4 + 1)
    assert after_the_launch(2, {0: [product, load], 1: [load, product]}) == pytest.approx(3)


def test_the_fit_finds_the_constants_that_made_the_times():
    truth = Constants(2.2, 0.8, 2500, 1.4, 2, 6)
    kinds = [[{name: count * n}] for name, count in A_MICROSECOND.items() for n in (1, 30)]
    kinds += [[A_MICROSECOND], [{"loaded": 32}] * 9, [{"loaded": 10**6}, {}]]
    case, launches = uniform(64, 1, 16384), [[launch(SMS, {0: rounds})] for rounds in kinds]
    observed = [(case, each, timing.of_outside_call(case, each, truth).us) for each in launches]
    assert dataclasses.astuple(fit.solve(observed)) == pytest.approx(dataclasses.astuple(truth), rel=0.01)


def test_no_row_that_judges_the_fit_is_in_it():
    fitted, left_out = fit.rows()
    assert fitted and left_out and not set(fitted) & set(left_out)


def test_every_goal_has_a_case_and_every_published_time_too():
    suites = goals.suites()
    assert all(any(goal.covers(each.case) for each in suites[goal.suite]) for goal in qualification.GOALS)
    assert goals.PUBLISHED_US.keys() <= {each.case.name for suite in suites.values() for each in suite}


def test_only_forks_share_a_prefix_and_no_one_shares_a_page_that_is_written():
    table, _, _, pages = calls.metadata(timed_cases.FORKS)
    groups = table[:, :128].reshape(4, 16, 128)
    assert (groups == groups[:, :1]).all() and len(set(groups[:, 0, 0])) == 4
    assert all((table == page).sum() == 1 for page in table[:, -1]) and table.max() == pages - 1
    assert np.diff(calls.metadata(timed_cases.LONERS)[0][:, 0]).all()


@pytest.mark.parametrize(
    ("case", "rows", "batch"), [(uniform(33, 1, 900), 64, 64), (uniform(3, 100, 900), 512, 256)]
)
def test_a_served_step_is_padded(case, rows, batch):
    padded, padded_rows = calls.as_served(case)
    table, kv_lens, cu_q_lens, _ = calls.metadata(padded)
    assert (padded_rows, table.shape) == (rows, (batch, 2048))
    assert (np.count_nonzero(kv_lens), cu_q_lens[-1]) == (case.batch, sum(case.q_lens))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "backward"], "no goal's name holds 'backward'"),
        (["explain", "b3"], "there is no case b3; choose from"),
        (["--trace", "missing.csv"], "missing.csv cannot be read"),
        (["fit", "--published", "missing"], "csv.gz cannot be read"),
    ],
)
def test_a_bad_argument_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
