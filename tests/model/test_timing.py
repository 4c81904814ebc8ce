"""The model's arithmetic on made-up counts, its calls, and its fit."""

import dataclasses
import types

import numpy as np
import pytest

from bench._src.qualify import goals as qualification
from bench._src.qualify import timed_cases
from bench._src.suites.suite import uniform
from tests.emulator.meter import ROUND, Counts, Reading, Statement, weights
from tests.model import __main__ as command
from tests.model import calls, fit, goals, timing
from tests.model.timing import Constants

SMS = timing.H100.sms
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


@pytest.mark.parametrize(
    ("opcodes", "us"), [(["wgmma.mma_async"], 8), (["tcgen05.mma"], 4), (["tcgen05.mma", "mma.sync"], 6)]
)
def test_tcgen05_doubles_the_tensor_cores_rate(opcodes, us):
    found = launch(SMS, {0: [{"tensor": 8 * A_MICROSECOND["tensor"]}]})
    found.meter.statements.extend(Statement(opcode, "", Counts(tensor=5)) for opcode in opcodes)
    assert timing.of_launch(found, 0, SIMPLE).us - SIMPLE.launch_us == pytest.approx(us)


def test_fp8_wgmma_does_twice_the_flops_in_the_same_time():
    narrow, wide = (
        f"wgmma.mma_async.sync.aligned.m64n128{x}" for x in ("k32.f32.e4m3.e4m3", "k16.f32.f16.f16")
    )
    assert weights(narrow) == weights(wide)


def test_a_b200_has_its_own_sms_l2_and_rates():
    b200, h100 = timing.CARDS["B200"], Constants.fitted()
    assert timing.of_launch(launch(148, {0: [{"special": 500}]}), 0, SIMPLE, b200).us == pytest.approx(3)
    assert timing.dram_bytes(uniform(1, 1, 16384), b200) == 0
    assert Constants.fitted(b200).dram_gb_per_s / 7700 == pytest.approx(h100.dram_gb_per_s / 3350)


def test_a_goal_without_a_kernel_or_a_peer_says_so_and_only_chosen_goals_run(monkeypatch, capsys):
    asked = []

    def ours(shape, *, gpu):
        asked.append((shape.name, gpu))
        if shape.topk:
            raise NotImplementedError("they need no top-k")
        return [launch(SMS, {0: [A_MICROSECOND]})]

    monkeypatch.setattr(calls, "ours", ours)
    for only in "sparse MLA decode", "backward", "B200: decode":
        command.main(["--only", only])
    printed = capsys.readouterr().out
    assert "Sparse MLA decode: 430 TFLOP/s; no kernel serves it: they need no top-k" in printed
    assert "no outside kernel is modelled on it" in printed and printed.count("not fitted on the B200") == 1
    assert [gpu for _, gpu in asked] == ["H100", "H100", "B200"]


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
        (["--only", "dropout"], "no goal's name holds 'dropout'"),
        (["--only", "backward", "--card", "B200"], "no goal's name holds 'backward'"),
        (["explain", "b3"], "there is no case b3; choose from"),
        (["--trace", "missing.csv"], "missing.csv cannot be read"),
        (["fit", "--published", "missing"], "csv.gz cannot be read"),
    ],
)
def test_a_bad_argument_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
