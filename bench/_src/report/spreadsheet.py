"""results.csv: one row for each backend on each case."""

import csv
import dataclasses
from pathlib import Path

from bench._src.report import figures
from bench._src.results import Measurement, Outcome, Results, Status

TIMES = ("latency", "cold", "host", "wall")
SIZES = ("batch", "q_heads", "kv_heads", "head_dim", "page_size", "dtype", "causal", "append")
OPTIONS = (
    "kv_dtype",
    "softcap",
    "sinks",
    "alibi",
    "v_head_dim",
    "latent",
    "attention_chunk",
    "range_block",
    "tree",
)
FEATURES = ("token_scales", "topk", "topk_block_size", "batch_invariant", "packed", "backward")
PUBLISHED = ("published_us", "published_device", "published_source")
COLUMNS = (
    *("suite", "case", "scaled", "hardware", *SIZES, "total_q", "total_kv", "max_q_len", "max_kv_len"),
    *("window_left", "window_right", "bytes", "flops"),
    *("contestant", "status", "reason", "setting", "differences"),
    *(f"{time}{part}_us" for time in TIMES for part in ("", "_p10", "_p90")),
    *("plan_us", "compile_s", "peak_bytes", "gb_per_s", "tflop_per_s", "of_ceiling", "over_fastest_peer"),
    *("allowance_used", "max_error", "max_error_ratio"),
    *PUBLISHED,
    *OPTIONS,
    "by_events",
    "kernel",
    *FEATURES,
)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write(results: Results, path: Path) -> None:
    versus = figures.PeerRatios.of(results)
    with path.open("w", encoding="utf-8", newline="") as file:
        # Quoted, so that a spreadsheet which splits at semicolons cannot find a formula inside a name.
        writer = csv.DictWriter(file, COLUMNS, quoting=csv.QUOTE_STRINGS)
        writer.writeheader()
        for measurement in results.measurements:
            case = _case(measurement) | {"hardware": results.environment.hardware}
            outcomes = dict(measurement.outcomes)
            if measurement.fault or not outcomes:
                outcomes[""] = Outcome(Status.ERROR, measurement.fault)
            for name, outcome in outcomes.items():
                row = dict.fromkeys(COLUMNS) | case | {"contestant": name} | _outcome(outcome)
                if outcome.timing:
                    row |= dataclasses.asdict(
                        figures.rates(measurement.work, outcome.timing, results.ceilings)
                    )
                if ratio := dataclasses.replace(versus, subject=name).ratio(measurement):
                    row["over_fastest_peer"] = ratio.value
                writer.writerow({column: _inert(value) for column, value in row.items()})


def _case(measurement: Measurement) -> dict[str, object]:
    case, published = measurement.case, measurement.case.published
    row: dict[str, object] = {size: getattr(case, size) for size in (*SIZES, *OPTIONS, *FEATURES)}
    row |= {"suite": measurement.suite, "case": case.name, "scaled": measurement.scaled}
    row |= {"total_q": sum(case.q_lens), "total_kv": sum(case.kv_lens)}
    row |= {"max_q_len": max(case.q_lens), "max_kv_len": max(case.kv_lens)}
    row |= dict(zip(("window_left", "window_right"), case.window_size, strict=True))
    if published:
        row |= dict(zip(PUBLISHED, dataclasses.astuple(published), strict=True))
    return row | dataclasses.asdict(measurement.work)


def _outcome(outcome: Outcome) -> dict[str, object]:
    row = {key: value for key, value in vars(outcome).items() if key in COLUMNS}
    row["differences"] = ", ".join(outcome.differences)
    row["by_events"] = outcome.timing and outcome.timing.by_events
    for time in TIMES:
        if outcome.timing and (us := getattr(outcome.timing, f"{time}_us")):
            row |= {f"{time}_us": us.median, f"{time}_p10_us": us.p10, f"{time}_p90_us": us.p90}
    return row


def _inert(value: object) -> object:
    """Text that a spreadsheet would take for a formula gets the apostrophe that marks it as text."""
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS) else value
