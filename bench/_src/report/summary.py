"""The sentences that the terminal and the page share."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

from bench._src.report import figures
from bench._src.report.changes import THRESHOLD, Comparison
from bench._src.results import BackendInfo, Coverage, Measurement, Results, Status

REASONS = 3  # For one backend. A broken kernel has another on every case, and would fill the page.
GPU_METHOD = (
    "Latency is the median time for which a call keeps the GPU busy, by CUPTI: all its kernels, copies and "
    "memsets, without the gaps between them. Ratios use a warm L2; GB/s and TFLOP/s a cold one. "
    "Our planning time is a part of our latency, and a peer's is not a part of theirs."
)
CPU_METHOD = "Latency is the median wall-clock time from a call to its result. It says nothing about any GPU."


@dataclasses.dataclass(frozen=True)
class Verdict:
    good: bool
    headline: str
    speed: str


def verdict(results: Results) -> Verdict:
    right, wrong = results.having(Status.OK), results.having(Status.WRONG)
    if wrong:
        names = ", ".join(dict.fromkeys(label(backend) for _, backend, _ in wrong))
        headline = (
            f"Wrong: {len(wrong):,} of {len(right) + len(wrong):,} outputs broke the pass rule ({names})."
        )
    elif results.faults:
        headline = f"Failed: {count(results.faults, 'call')} raised an error, crashed or hung."
    elif right:
        headline = f"All {len(right):,} outputs agree with PyTorch in float64."
    else:
        headline = "Nothing was measured."
    return Verdict(bool(right) and not wrong and not results.faults, headline, _speed(results))


def setting(results: Results) -> str:
    environment = results.environment
    text = f"Measured on {environment.hardware}. {GPU_METHOD if environment.on_gpu else CPU_METHOD}"
    if scaled := sum(bool(each.scaled) for each in results.measurements):
        text += f" Scaled down for the CPU: {scaled:,} of {count(len(results.measurements), 'case')}."
    if clock := fallback_clock(results):
        text += f" {clock}"
    if environment.tuning_hash:
        text += " The kernels read the user's own tuning tables."
    if not results.finished:
        text += " The run was interrupted."
    return text


def fallback_clock(results: Results) -> str:
    timings = list(results.timings())
    if not (reasons := [timing.by_events for timing in timings if timing.by_events]):
        return ""
    return (
        f"CUPTI gave no whole trace for {len(reasons):,} of {count(len(timings), 'time')} ({reasons[0]}). "
        "Those are by CUDA events, which also count the gaps between kernels and their own cost."
    )


def ceilings(results: Results) -> str:
    if not (found := results.ceilings):
        return "The ceilings could not be measured."
    rates = f"{found.gb_per_s:,.0f} GB/s and {found.tflop_per_s:,.4g} TFLOP/s"
    return f"Ceilings in this run: {rates} ({found.method})."


def coverage(results: Results, suite: Coverage) -> str:
    measured = results.of(suite.name)
    parts = [f"Measured {len(measured):,} of {count(suite.cases, 'case')}"]
    if scaled := sum(bool(each.scaled) for each in measured):
        parts[0] += f", {scaled:,} of them scaled down for the CPU"
    if suite.left_out:
        parts.append(f"left out {suite.left_out:,}")
    parts += [f"skipped {number:,} ({reason})" for reason, number in suite.skipped.items()]
    return "; ".join(parts) + "."


def caveats(results: Results) -> list[str]:
    """Who was wrong, who could not run, and whose work differs from ours."""
    faulty = [(each, each.fault) for each in results.measurements if each.fault]
    lines = _by_reason("No result", [pair for pair in faulty if not pair[0].outcomes])
    lines += _by_reason("Only some results", [pair for pair in faulty if pair[0].outcomes])
    for status in (Status.WRONG, Status.ERROR, Status.UNSUPPORTED):
        cases = defaultdict(list)
        for measurement, backend, outcome in results.having(status):
            cases[label(backend)].append((measurement, outcome.reason))
        for name, own in cases.items():
            lines += _by_reason(f"{name}, {status}", own)
    absent = defaultdict(list)
    for backend in results.backends:
        outcomes = [
            each.outcomes[backend.name] for each in results.measurements if backend.name in each.outcomes
        ]
        if backend.obstacle:
            absent[backend.obstacle].append(backend.name)
        elif backend.interpreted:
            done = f"was interpreted on {count(len(outcomes), 'small case')}: checked, and not timed"
            lines.append(f"{backend.name} needs a GPU, and {done if outcomes else 'took no part'}")
        if ran := Counter(each.kernel for each in outcomes if each.kernel not in ("", backend.name)):
            kernels = (f"{kernel} on {count(number, 'case')}" for kernel, number in ran.items())
            lines.append(f"{label(backend)} ran {', '.join(kernels)}")
        if differences := dict.fromkeys(each for outcome in outcomes for each in outcome.differences):
            lines.append(
                f"{backend.name}'s work differs from ours, where it applies: {', '.join(differences)}"
            )
    return lines + [f"{', '.join(names)} could not run: {obstacle}" for obstacle, names in absent.items()]


def changed(results: Results, comparison: Comparison) -> list[str]:
    """A headline, then what it rests on."""
    earlier, changes = comparison.earlier.environment, comparison.changes
    if not changes:
        return [f"No case of this run has the same sizes as one of the run of {earlier.date}."]
    improved = sum(change.improved for change in changes)
    lines = [
        f"{count(len(comparison.regressions), 'regression')} since the run of {earlier.date}.",
        f"Of {count(len(changes), 'result')} that both runs have, {improved:,} improved. "
        f"A time counts as changed if its median moved by over {THRESHOLD - 1:.0%} and the two ranges from "
        "the 10th to the 90th percentile do not overlap.",
    ]
    if drift := ", ".join(f"{name} {ratio:.2f}" for name, ratio in comparison.drift.items()):
        lines.append(f"Latency now over latency then, as a geometric mean: {drift}.")
    if earlier.hardware != results.environment.hardware:
        lines.append(f"The hardware differs: that run was on {earlier.hardware}.")
    return lines


def label(backend: BackendInfo) -> str:
    return f"{backend.name} (interpreted)" if backend.interpreted else backend.name


def title(measurement: Measurement) -> str:
    """A case's name gives its full size, so where it stands alone it must say if it was scaled."""
    return measurement.case.name + (" (scaled)" if measurement.scaled else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _by_reason(subject: str, cases: Sequence[tuple[Measurement, str]]) -> list[str]:
    names = defaultdict(list)
    for measurement, reason in cases:
        names[reason].append(measurement.case.name)
    lines = [
        f"{subject} on {first}{f' and {len(others):,} more' if others else ''}: {reason}"
        for reason, (first, *others) in list(names.items())[:REASONS]
    ]
    if rest := sum(map(len, list(names.values())[REASONS:])):
        lines.append(f"{subject} on {count(rest, 'other case')}; the saved results have the reasons")
    return lines


def _speed(results: Results) -> str:
    """Suites are not pooled, because the one with the most cases would decide."""
    versus = figures.PeerRatios.of(results)
    means = sorted(
        (figures.mean(ratios), suite.name)
        for suite in results.suites
        if (ratios := versus.ratios(results.of(suite.name)))
    )
    if not means:
        return f"No case has a time for both {versus.subject} and a peer."
    (least, best), (most, worst) = means[0], means[-1]
    where = results.environment.device_kind if results.environment.on_gpu else "the CPU"
    span = f"{least:.2f}" if best == worst else f"from {least:.2f} ({best}) to {most:.2f} ({worst})"
    return f"On {where}, jax_attn's {versus.subject} path takes {span} times as long as the fastest peer."
