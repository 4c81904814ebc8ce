"""`attn-parity diff`: finds the first call at which two recordings part, and says what differed."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jax_attn._tools import cli
from parity._src.commands import check_result
from parity._src.diagnosis import comparing
from parity._src.diagnosis.comparing import Difference
from parity._src.dumps import conventions, files
from parity._src.dumps.dump import Dump
from parity._src.result import FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class Parting:
    call: int
    path: Path
    dump: Dump
    difference: Difference


def diff(names: Sequence[str], as_json: bool) -> cli.Exit:
    if len(names) != 2:
        raise cli.BadInput(f"diff needs two recordings, and got {len(names)}")
    a, b = (files.listed(Path(name)) for name in names)
    parting = _first_parting(a, b)
    if as_json:
        print(cli.to_json(_record(parting, len(a))))
    elif parting is None:
        print(f"The recordings agree to within rounding in all {len(a)} call(s).")
    else:
        title = check_result.titled(parting.path, parting.dump.step, parting.dump.layer)
        print(f"The recordings part at call {parting.call}, {title}.\n{parting.difference.explanation}")
        for side, finding in parting.difference.findings.items():
            print(f"{side}: {finding}")
    return cli.Exit.SUCCESS if parting is None else cli.Exit.MISMATCH


def _first_parting(a: list[Path], b: list[Path]) -> Parting | None:
    for call, paths in enumerate(zip(a, b, strict=False)):
        if call and call % 100 == 0:
            cli.progress(f"Compared {call} of {min(len(a), len(b))} calls")
        first, second = map(_read, paths)
        try:
            difference = comparing.compare(first, second)
        except cli.BadInput as error:
            raise cli.BadInput(f"{paths[0]} and {paths[1]}: {error}") from error
        if difference:
            return Parting(call, paths[0], first, difference)
    if len(a) == len(b):
        return None
    call = min(len(a), len(b))
    path = max(a, b, key=len)[call]
    return Parting(
        call, path, _read(path), Difference("length", f"A has {len(a)} call(s) and B has {len(b)}.")
    )


def _read(path: Path) -> Dump:
    try:
        dump = conventions.readings(files.read(path))[0]
        if dump.out is None:
            raise cli.BadInput("the tensor out is missing")
    except cli.BadInput as error:
        raise cli.BadInput(f"{path}: {error}") from error
    return dump


def _record(parting: Parting | None, calls: int) -> dict[str, object]:
    if parting is None:
        return {"format_version": FORMAT_VERSION, "passed": True, "calls": calls}
    return {
        "format_version": FORMAT_VERSION,
        "passed": False,
        "call": parting.call,
        "file": str(parting.path),
        "step": parting.dump.step,
        "layer": parting.dump.layer,
        "differs": parting.difference.kind,
        "explanation": parting.difference.explanation,
        **{side: finding.record() for side, finding in parting.difference.findings.items()},
    }
