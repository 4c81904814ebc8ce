"""`attn-parity check`: judges saved calls and reports."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax_attn._tools import cli
from parity._src.commands import check_backends, check_result
from parity._src.commands.check_result import Checked
from parity._src.diagnosis import finding
from parity._src.diagnosis.judging import Progress
from parity._src.dumps import files, outputs, values
from parity._src.dumps.dump import Dump

QUIET_SECONDS = 2


def check(
    names: Sequence[str],
    options: Mapping[str, object],
    implementations: Sequence[str],
    *,
    sample: bool,
    as_json: bool,
    folder: Path | None,
) -> cli.Exit:
    """A bad file is reported and the rest are still judged."""
    if not names:
        raise cli.BadInput("check needs a file or a folder")
    values.typed(options)
    paths = [path for name in names for path in files.listed(Path(name))]
    if folder:
        from parity._src.commands import check_report  # Needs an extra that the rest does not.

        (page,) = cli.claim(folder, "report.html")

    results, bad = [], False
    with cli.stoppable() as stop_if_asked:
        try:
            for path in paths:
                try:
                    results.append(_check(path, options, implementations, sample))
                except cli.BadInput as error:
                    bad = True
                    cli.progress(" ".join(f"attn-parity: {path}: {error}".split()))
                else:
                    print(cli.to_json(results[-1].record()) if as_json else results[-1], flush=True)
                stop_if_asked()
        finally:
            if len(results) > 1:
                (cli.progress if as_json else print)(f"\n{check_result.summary(results)}")
            if folder and results:
                cli.save(page, check_report.render(results).encode(errors="replace").decode())
                cli.progress(f"Wrote {page}")
    if bad:
        return cli.Exit.BAD_INPUT
    return cli.Exit.SUCCESS if all(result.decisive.passed for result in results) else cli.Exit.MISMATCH


def _check(
    path: Path, options: Mapping[str, object], implementations: Sequence[str], sample: bool
) -> Checked:
    readings = outputs.readings(files.read(path), options)
    dump = next(iter(readings.values()))[0]
    if dump.out is None:
        return _check_implementations(path, dump, implementations, sample)
    findings = {
        name: finding.examine_readings(dumps, sample=sample, progress=_progress(str(path)))
        for name, dumps in readings.items()
    }
    return Checked(path, dump.step, dump.layer, findings)


def _check_implementations(path: Path, dump: Dump, implementations: Sequence[str], sample: bool) -> Checked:
    if not len(dump.call.q):
        raise cli.BadInput("it has no out and q has no rows, so there is nothing to judge")
    findings, skipped, kernels = {}, {}, {}
    for name, run in check_backends.available(dump, implementations):
        cli.progress(f"{path}: running {name}")
        try:
            result, kernel = run()
        except NotImplementedError as refusal:
            skipped[name] = str(refusal)
        else:
            if kernel:
                kernels[name] = kernel
            result = dataclasses.replace(result, unknown={})
            findings[name] = finding.examine(result, sample=sample, progress=_progress(f"{path} on {name}"))
    if not findings:
        raise cli.BadInput(f"it has no out, and nothing here can run it: {next(iter(skipped.values()))}")
    return Checked(path, dump.step, dump.layer, findings, skipped, kernels)


def _progress(label: str) -> Progress:
    """Speaks now and then, and when a pass of several chunks ends."""
    last, chunks = time.monotonic(), 0

    def show(done: float) -> None:
        nonlocal last, chunks
        chunks += 1
        if time.monotonic() - last > QUIET_SECONDS or (done == 1 and chunks > 8):
            cli.progress(f"{label}: comparing, {done:.0%}")
            last = time.monotonic()
        chunks *= done < 1

    return show
