"""`attn-parity run --kernel`: judges a user's kernel on the built-in cases, and saves small failures."""

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from jax_attn._tools import cli
from parity._src.cases.case import Case
from parity._src.cases.suites import SUITES
from parity._src.commands import run_json
from parity._src.diagnosis import shrink
from parity._src.diagnosis.finding import Finding, examine
from parity._src.dumps import files, validity
from parity._src.dumps.dump import Dump
from parity._src.user_kernel import Crash, Kernel, calls_of
from torch_ref.reference import Call

DEFAULT_SUITES = ("field", "steps", "grid", "prefill")


def run(kernel: Kernel, suites: Sequence[str], seed: int, as_json: bool, folder: Path) -> cli.Exit:
    def show(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    # The reference runs on the CPU here, so a GPU too gets the cases at a CPU's size.
    cases = [
        dataclasses.replace(case, seed=seed)
        for suite in suites or DEFAULT_SUITES
        for case in SUITES[suite]("cpu")
    ]
    cli.progress(f"Running {len(cases)} case(s) on {kernel.name}, with {kernel.framework} arrays")
    records: list[run_json.Record] = []
    saved: set[str | None] = set()
    with run_json.collecting({"kernel": kernel.name}, records, printed=as_json) as add:
        for case in cases:
            record = {"case": case.name, "seed": seed, "scaled": case.scaled or None}
            try:
                dump, finding = _decisive(kernel, case)
            except (NotImplementedError, Crash) as error:
                status = "crashed" if isinstance(error, Crash) else "unsupported"
                add(record | {"status": status, "reason": str(error)})
                show(f"{case.name:<42} {status}: {error}")
                continue
            add(record | {"status": "passed" if finding.passed else "mismatch", **finding.record()})
            show(f"{case.name:<42} {finding}")
            if not finding.passed and finding.cause not in saved:
                saved.add(finding.cause)
                path, small = _save_shrunk(kernel, case, dump, finding, folder)
                records[-1]["saved"] = str(path)
                show(
                    f"  saved: {path}, with q {list(small.q.shape)} and kv_lens {small.kv_lens.tolist()[:8]}"
                )

    counts = collections.Counter(record["status"] for record in records)
    words = {"passed": "passed", "mismatch": "mismatched", "crashed": "crashed", "unsupported": "unsupported"}
    show("\n" + ", ".join(f"{counts[status]} {word}" for status, word in words.items()))
    return cli.Exit.SUCCESS if run_json.passed(records) else cli.Exit.MISMATCH


def _run(kernel: Kernel, case: Case, call: Call) -> Dump:
    hints = {name: value for name in ("num_splits", "batch_invariant") if (value := getattr(case, name))}
    return kernel(call, case.cotangents(call) if case.gradients else None, **hints)


def _decisive(kernel: Kernel, case: Case) -> tuple[Dump, Finding]:
    """The first step that fails, or else the closest."""
    results = []
    for call in calls_of(case):
        dump = _run(kernel, case, call)
        try:
            results.append((dump, examine(dump)))
        except cli.BadInput as error:  # The case appends an infinity on purpose.
            raise NotImplementedError(str(error)) from error
        if not results[-1][1].passed:
            break
    return max(results, key=lambda result: result[1].share)


def _attempt(kernel: Kernel, case: Case, call: Call) -> tuple[Dump, Finding] | None:
    try:
        validity.check(call)  # A cut can bring a sequence's garbage into view.
        dump = _run(kernel, case, call)
        return dump, examine(dump)
    except (NotImplementedError, Crash, cli.BadInput):
        return None


def _save_shrunk(kernel: Kernel, case: Case, dump: Dump, finding: Finding, folder: Path) -> tuple[Path, Call]:
    dump, _ = shrink.shrink(dump, finding, functools.partial(_attempt, kernel, case))
    stem = case.name.replace("/", "-")
    names = (f"{stem}{f'-{n}' if n else ''}.safetensors" for n in itertools.count())
    (path,) = cli.claim(folder, next(name for name in names if not (folder / name).exists()))
    files.write(path, dump)
    return path, dump.call
