import base64
import csv
import dataclasses
import html
import json
import re
from pathlib import Path

import pytest

from bench._src import results
from bench._src.report import changes, figures, grids, page, spreadsheet, summary, table
from bench._src.results import Outcome, Spread, Status
from bench._src.shape import Published
from bench._src.suites.suite import uniform
from bench._src.work import Work
from tests.bench import made_up

ROWS = {"pallas": 10, "xla": 1, "a": 20, "b": 40}, {"pallas": 80, "xla": 1, "a": 40, "b": 10}
WRONG = Outcome(Status.WRONG, "off")


def charts(text):
    return [base64.b64decode(data).decode() for data in re.findall(r"svg\+xml;base64,([^\"]+)", text)]


def csv_rows(found, folder):
    spreadsheet.write(found, folder / "results.csv")
    return list(csv.DictReader((folder / "results.csv").read_text("utf-8").splitlines()))


def test_ratios_are_against_each_peer_and_the_fastest_of_each_case():
    found = made_up.results(*ROWS)
    assert "pallas path takes 2.00 times as long" in summary.verdict(found).speed  # sqrt(10/20 * 80/10)
    # case1 moves 8,208,384 bytes: 5.1% of 1,000 GB/s in a cold 160 µs, and 41% in 20 µs.
    assert grids.scoreboard(found).rows == [
        ["suite", "2.00", "1 of 2", "8.00", "13% (21%)", "26% (41%)", "case1"]
    ]
    assert [row[1:5] for row in grids.standings(found).rows] == [
        ["a", "1.00", "1 of 2", "2.00"],
        ["b", "1.41", "1 of 2", "8.00"],
    ]
    assert [row[1:3] for row in grids.worst(found).rows] == [["case1", "b"], ["case0", "a"]]


def test_suites_are_not_pooled():
    found, other = made_up.results(ROWS[0], suite="fast"), made_up.results(ROWS[1], suite="slow")
    found.suites += other.suites
    found.measurements += other.measurements
    assert "from 0.50 (fast) to 8.00 (slow) times" in summary.verdict(found).speed


def test_a_wrong_kernel_does_not_hand_its_ratio_to_xla():
    verdict = summary.verdict(made_up.results(ROWS[0] | {"pallas": WRONG}))
    assert (verdict.good, verdict.speed) == (False, "No case has a time for both pallas and a peer.")


@pytest.mark.parametrize(("work", "share"), [(Work(10**7, 10**8), 0.5), (Work(10**5, 5 * 10**8), 0.25)])
def test_rates_use_the_cold_time_and_the_ceiling_that_binds(work, share):
    rates = figures.rates(work, made_up.outcome(10).timing, made_up.CEILINGS)
    assert dataclasses.astuple(rates) == pytest.approx((work.bytes / 2e4, work.flops / 2e7, share))


def test_a_kernel_that_is_wrong_everywhere_takes_a_few_lines():
    found = made_up.results(*({"pallas": Outcome(Status.WRONG, f"row {i}")} for i in range(50)))
    *first, last = summary.caveats(found)
    assert len(first) == summary.REASONS and "on 47 other cases" in last


def test_the_page_has_its_parts_in_order_and_users_text_stays_text():
    hostile = "<script>$\\x$&"
    case = uniform(4, 1, 100, name=hostile, published=Published(12.5, hostile, "vLLM 1.0"))
    text = page.render(made_up.results(ROWS[0], cases=[case], suite="kvcache-steps"))
    parts = "agree with PyTorch", "as long as", "Latency and", "Heat map", "Roofline", "Worst", "Environment"
    assert sorted(parts, key=text.index) == list(parts)
    assert "<script" not in text and ">12.5<" in text and f"are of vLLM 1.0 on {html.escape(hostile)}" in text
    assert set(re.findall(r'(?:src|href)="(\w*)', text)) == {"data"}
    latency, heat_map, roofline = charts(text)
    assert "Step" in latency and f"published: vLLM 1.0 on {html.escape(hostile)}" in latency
    assert ">0.50<" in heat_map and "ceiling, measured in this run" in roofline


@pytest.mark.parametrize("rows", [[{"pallas": WRONG}], [{}]], ids=["wrong", "nothing"])
def test_a_page_without_a_single_time(rows):
    text = page.render(made_up.results(*rows))
    assert '<header class="bad">' in text and "Heat map" not in text


def test_published_times_from_several_tables_are_labelled_row_by_row():
    cases = [uniform(1, 1, 1, published=Published(12.5, card, "vLLM")) for card in ("A100", "H100")]
    found = made_up.results(*ROWS, cases=cases)
    assert [row[-2:] for row in grids.latencies(found, found.measurements).rows] == [
        ["12.5", "vLLM on A100"],
        ["12.5", "vLLM on H100"],
    ]


@pytest.mark.parametrize("columns", [80, 200])
def test_a_narrow_terminal_loses_columns_and_never_folds_a_figure(monkeypatch, capsys, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    table.show(made_up.results({name: 1000 * us for name, us in ROWS[0].items()}))
    out = capsys.readouterr().out
    (row,) = re.findall(r"^case0 +10,000 \(7\) +1,000 \(7\) +20,000 \(7\) +40,000 \(7\) +0.50.*", out, re.M)
    assert len(row) <= columns and ("0.206" in row) == (columns == 200)  # GB/s


def test_our_regressions_come_before_the_peers():
    before, after = made_up.results(ROWS[0]), made_up.results({"pallas": 20, "xla": 3, "a": WRONG, "b": 400})
    assert [each.backend for each in changes.compare(before, after).regressions] == [
        "xla",
        "pallas",
        "a",
        "b",
    ]


def test_the_csv_file_has_every_figure(tmp_path):
    rows = csv_rows(made_up.results(*ROWS), tmp_path)
    assert [(row["case"], row["contestant"]) for row in rows[3:5]] == [("case0", "b"), ("case1", "pallas")]
    expected = {"latency_us": 80, "latency_p10_us": 79.2, "cold_us": 160, "host_us": 7, "wall_us": 89}
    expected |= {"bytes": 8_208_384, "flops": 32_768_000, "tflop_per_s": 0.2048, "over_fastest_peer": 8}
    assert {column: float(rows[4][column]) for column in expected} == expected


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@x", " =1"])
def test_a_name_never_becomes_a_formula(tmp_path, name):
    (row,) = csv_rows(made_up.results({"pallas": 1}, cases=[uniform(1, 1, 1, name=name)]), tmp_path)
    assert row["case"] == f"'{name}"


def test_results_read_back_as_they_were_saved(tmp_path):
    found = made_up.results(*ROWS, {"pallas": WRONG})
    found.suites = [dataclasses.replace(found.suites[0], skipped={"FP8 is not supported": 2})]
    results.save(found, tmp_path / "results.json")
    assert results.load(tmp_path / "results.json", results.Results) == found


def noisy(us):
    outcome = made_up.outcome(us)
    timing = dataclasses.replace(outcome.timing, latency_us=Spread(us, us / 2, us * 2))
    return dataclasses.replace(outcome, timing=timing)


@pytest.mark.parametrize(
    ("now", "regressed", "improved"),
    [
        (110, True, False),
        (104, False, False),
        (90, False, True),
        (noisy(130), False, False),
        (WRONG, True, False),
    ],
)
def test_a_regression_must_exceed_the_threshold_and_the_noise(now, regressed, improved):
    (change,) = changes.compare(made_up.results({"pallas": 100}), made_up.results({"pallas": now})).changes
    assert (change.regressed, change.improved) == (regressed, improved)


def test_times_by_cuda_events_say_so_and_are_not_compared_with_cuptis(tmp_path):
    outcome = made_up.outcome(200)
    outcome = dataclasses.replace(outcome, timing=dataclasses.replace(outcome.timing, by_events="no trace"))
    before, after = made_up.results({"pallas": 100}), made_up.results({"pallas": outcome})
    assert "(no trace). Those are by CUDA events" in summary.setting(after)
    assert "CUDA events" not in summary.setting(before)
    assert csv_rows(after, tmp_path)[0]["by_events"] == "no trace"
    (change,) = changes.compare(before, after).changes
    assert (change.regressed, change.ratio) == (False, None)


def test_runs_are_compared_by_the_sizes_that_ran():
    def one(length, name):
        return made_up.results({"pallas": 1}, cases=[uniform(1, 1, length, name=name)])

    assert len(changes.compare(one(5, "old"), one(5, "new")).changes) == 1
    assert changes.compare(one(5, "same"), one(6, "same")).changes == []


def test_report_redraws_two_runs_and_shows_the_regression(attn_bench):
    results.save(made_up.results(*ROWS), Path("A.json"))
    results.save(made_up.results(ROWS[0] | {"pallas": 30}, ROWS[1]), Path("B.json"))
    status, out, _ = attn_bench("report", "A.json", "--out", "there", "B.json")
    assert status == 0 and re.search(r"case0 +pallas +10 \(7\) +30 \(7\) +3.00 +1.00\n", out)
    assert "1 regression since" in out and "1 regression since" in Path("there/report.html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda saved: saved.update(format=2), "has format 2"),
        (lambda saved: saved.pop("format"), "has no key 'format'"),
        (lambda saved: saved.pop("suites"), "the key suites is missing"),
        (lambda saved: saved["ceilings"].update(gb_per_s=0), "ceilings must be above 0"),
        (
            lambda saved: saved["measurements"][1]["outcomes"]["a"].update(status=1),
            "measurements.1.outcomes.a.status is 1",
        ),
        (
            lambda saved: saved["measurements"][1]["outcomes"]["a"].update(status="wrong"),
            "cannot have a timing",
        ),
        (lambda saved: saved["contestants"].pop(), "a measurement names 'b'"),
        (lambda saved: saved["environment"].update(platform="GPU"), "the platform is 'GPU'"),
        (lambda saved: saved["environment"].update(platform="cpu"), "by different clocks"),
    ],
)
def test_report_refuses_what_it_cannot_read_or_compare(refusal, edit, cause):
    results.save(made_up.results(*ROWS), Path("A.json"))
    edit(saved := json.loads(Path("A.json").read_text()))
    assert cause in refusal("report", "A.json", "input", content=json.dumps(saved))
    assert not Path("out").exists()
