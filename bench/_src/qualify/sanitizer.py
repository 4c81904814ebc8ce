"""Runs a check under compute-sanitizer. Only a sanitizer that finishes and counts no errors gives a pass."""

import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

from bench._src.process import python
from bench._src.process.finding import Finding, Result

TOOLS = ("memcheck", "racecheck", "synccheck")
PADDING_BYTES = 4096  # After each allocation. Without it, an overrun can land in the next one, unseen.

SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) ", re.MULTILINE)
REFUSAL = re.compile(
    r"^=+ .*(device not supported|failed to initialize|before first instrumented|internal sanitizer error).*",
    re.MULTILINE | re.IGNORECASE,
)
EXCERPT = 2000


def sanitize(tool: str, pickled_check: bytes) -> Finding:
    """The check stays pickled here, so that only the sanitized process pays for its imports."""
    program = shutil.which("compute-sanitizer")
    if program is None:
        return Finding(Result.NOT_RUN, "compute-sanitizer is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        check, answer = Path(folder, "check"), Path(folder, "answer")
        check.write_bytes(pickled_check)
        # JAX probes the driver with calls that are meant to fail.
        options = ["--tool", tool, "--report-api-errors", "no"]
        if tool == "memcheck":
            options += ["--padding", str(PADDING_BYTES)]
        output = python.output(
            [program, *options, *python.command(__name__, str(check), str(answer))],
            # An access just outside an array would stay inside a pooled allocation, unseen.
            {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
        )
        return judge(output, pickle.loads(answer.read_bytes()) if answer.exists() else None)


def judge(output: str, finding: Finding | None) -> Finding:
    """Combines what the sanitizer printed with what the check found, if it got that far."""
    errors = [int(count) for count in SUMMARY.findall(output)]
    if finding and finding.result == Result.FAILED:
        return finding
    if refusal := REFUSAL.search(output):
        return Finding(Result.NOT_RUN, f"compute-sanitizer refused: {refusal[0].lstrip('= ')}")
    if any(errors):
        report = "\n".join(line for line in output.splitlines() if line.startswith("==="))
        detail = f"compute-sanitizer counted {sum(errors)} errors\n{report[:EXCERPT]}"
        return Finding(Result.FAILED, detail, kernel=finding.kernel if finding else "")
    if not errors:
        return Finding(Result.NOT_RUN, f"compute-sanitizer printed no summary\n{output[-EXCERPT:]}")
    return finding or Finding(Result.CRASHED, f"the sanitized process died\n{output[-EXCERPT:]}")


if __name__ == "__main__":
    check, answer = map(Path, sys.argv[1:])
    answer.write_bytes(pickle.dumps(pickle.loads(check.read_bytes())()))
