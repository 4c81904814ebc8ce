"""`attn-parity diff`: finds the first call at which two recordings part, and says what differed."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jax_attn._tools import cli
from parity._src.commands import check_result
from parity._src.diagnosis import comparing, finding
from parity._src.diagnosis.comparing import Difference
from parity._src.dumps import files, outputs
from parity._src.dumps.dump import Dump
from parity._src.result import FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class Divergence:
    call: int
    path: Path
    dump: Dump
    difference: Difference


def diff(names: Sequence[str], as_json: bool) -> cli.Exit:
    if len(names) != 2:
        raise cli.BadInput(f"diff needs two recordings, and got {len(names)}")
    a, b = (files.listed(Path(name)) for name in names)
    divergence = _first_divergence(a, b)
    if as_json:
        print(cli.to_json(_record(divergence, len(a))))
    elif divergence is None:
        print(f"The recordings agree to within rounding in all {len(a)} call(s).")
    else:
        title = check_result.titled(divergence.path, divergence.dump.step, divergence.dump.layer)
        print(f"The recordings part at call {divergence.call}, {title}.\n{divergence.difference.explanation}")
        for side, found in divergence.difference.findings.items():
            print(f"{side}: {found}")
    return cli.Exit.SUCCESS if divergence is None else cli.Exit.MISMATCH


def _first_divergence(a: list[Path], b: list[Path]) -> Divergence | None:
    for call, paths in enumerate(zip(a, b, strict=False)):
        if call and call % 100 == 0:
            cli.progress(f"Compared {call} of {min(len(a), len(b))} calls")
        first, second = map(_read, paths)
        try:
            difference = comparing.compare(first, second)
        except cli.BadInput as error:
            raise cli.BadInput(f"{paths[0]} and {paths[1]}: {error}") from error
        if difference:
            return Divergence(call, paths[0], first, difference)
    if len(a) == len(b):
        return None
    call = min(len(a), len(b))
    path = max(a, b, key=len)[call]
    return Divergence(
        call, path, _read(path), Difference("length", f"A has {len(a)} call(s) and B has {len(b)}.")
    )


def _read(path: Path) -> Dump:
    try:
        readings = outputs.readings(files.read(path), {})
        if len(readings) > 1:
            raise cli.BadInput(f"any of {', '.join(readings)} could be the output; keep one")
        (dumps,) = readings.values()
        if dumps[0].out is None:
            raise cli.BadInput("the tensor out is missing")
    except cli.BadInput as error:
        raise cli.BadInput(f"{path}: {error}") from error
    return finding.likeliest_first(dumps)[0]


def _record(divergence: Divergence | None, calls: int) -> dict[str, object]:
    if divergence is None:
        return {"format_version": FORMAT_VERSION, "passed": True, "calls": calls}
    return {
        "format_version": FORMAT_VERSION,
        "passed": False,
        "call": divergence.call,
        "file": str(divergence.path),
        "step": divergence.dump.step,
        "layer": divergence.dump.layer,
        "differs": divergence.difference.kind,
        "explanation": divergence.difference.explanation,
        **{side: found.record() for side, found in divergence.difference.findings.items()},
    }
