"""The JSON object of `attn-parity run`, which holds the finished cases however the run ends."""

import contextlib
import fcntl
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping

from jax_attn._tools import BadInput, cli
from parity._src.result import FORMAT_VERSION

type Record = dict[str, object]


def passed(records: list[Record]) -> bool:
    return not any(record["status"] in ("mismatch", "crashed") for record in records)


@contextlib.contextmanager
def collecting(
    header: Mapping[str, object], records: list[Record], *, printed: bool
) -> Iterator[Callable[[Record], None]]:
    """Yields the function that adds a case's record. Raises BadInput at the end if no case could run.

    Nothing can be printed after SIGKILL or a crash in a driver. So if stdout is a file, the object is
    also written there after each case, over the one before.
    """
    start, written, complete = _own_file_offset() if printed else None, 0, False

    def text() -> str:
        verdict = {"passed": complete and passed(records), "complete": complete}
        whole = {"format_version": FORMAT_VERSION, **header, **verdict, "results": records}
        return cli.to_json(whole).ljust(written)

    def any_ran() -> bool:
        return any(record["status"] != "unsupported" for record in records)

    def add(record: Record) -> None:
        nonlocal written
        if record["status"] == "crashed":
            stop_if_asked()  # A case that a signal cut short is no crash.
        records.append(record)
        if start is not None and any_ran():
            written = os.pwrite(sys.stdout.fileno(), text().encode(), start)
        stop_if_asked()

    with cli.stoppable() as stop_if_asked:
        try:
            yield add
            complete = True
        finally:
            if not complete:
                with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
                    cli.progress("attn-parity: stopped early; the results are incomplete")
            if printed and (any_ran() or not complete):
                print(text(), flush=True)
    if not any_ran():
        raise BadInput(f"no case could run: {records[0]['reason']}")


def _own_file_offset() -> int | None:
    """Where stdout stands, if it is a file that is neither appended to nor shared with stderr."""
    with contextlib.suppress(OSError):
        out = sys.stdout.fileno()
        appends = fcntl.fcntl(out, fcntl.F_GETFL) & os.O_APPEND
        if stat.S_ISREG(os.fstat(out).st_mode) and not appends and not os.path.sameopenfile(out, 2):
            return os.lseek(out, 0, os.SEEK_CUR)
    return None
