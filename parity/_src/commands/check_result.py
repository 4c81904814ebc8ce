"""What came of one file."""

import dataclasses
from pathlib import Path

from parity._src.diagnosis.finding import Finding
from parity._src.result import FORMAT_VERSION

SAVED = "out"  # Stands for the file's own output, beside the names of implementations.


@dataclasses.dataclass(frozen=True)
class Checked:
    path: Path
    step: int | None
    layer: int | None
    findings: dict[str, Finding]  # By whose output it is. Never empty.
    skipped: dict[str, str]  # Why each of the others could not run.

    @property
    def decisive(self) -> Finding:
        return max(self.findings.values(), key=lambda finding: finding.share)

    @property
    def title(self) -> str:
        return titled(self.path, self.step, self.layer)

    def __str__(self) -> str:
        lines = [
            f"{self.title}{'' if name == SAVED else f' on {name}'}: {x}" for name, x in self.findings.items()
        ]
        return "\n".join(
            [*lines, *(f"{self.title} on {name}: not run: {why}" for name, why in self.skipped.items())]
        )

    def record(self) -> dict[str, object]:
        record = {
            "format_version": FORMAT_VERSION,
            "file": str(self.path),
            "step": self.step,
            "layer": self.layer,
        }
        record |= self.decisive.record()
        if SAVED not in self.findings:
            record["implementations"] = {name: finding.record() for name, finding in self.findings.items()}
            record["skipped"] = self.skipped
        return record


def titled(path: Path, step: int | None, layer: int | None) -> str:
    place = ", ".join(f"{name} {n}" for name, n in (("step", step), ("layer", layer)) if n is not None)
    return f"{path} ({place})" if place else str(path)


def summary(results: list[Checked]) -> str:
    failed = [result for result in results if not result.decisive.passed]
    count = f"{len(results) - len(failed)} passed, {len(failed)} mismatched"
    if not failed:
        return count
    return f"{count}. The first mismatch is {failed[0].title}; cause: {failed[0].decisive.cause or 'unknown'}"
