"""What came of one file."""

import dataclasses
from pathlib import Path

from parity._src.diagnosis.finding import Finding
from parity._src.result import FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class Checked:
    path: Path
    step: int | None
    layer: int | None
    findings: dict[str, Finding]  # By the output's name, or by the implementation's. Never empty.
    # Why the other implementations did not run. None if the file has outputs.
    skipped: dict[str, str] | None = None
    kernels: dict[str, str] = dataclasses.field(default_factory=dict)  # What ran for each of ours.

    @property
    def decisive(self) -> Finding:
        return max(self.findings.values(), key=lambda finding: finding.share)

    @property
    def title(self) -> str:
        return titled(self.path, self.step, self.layer)

    @property
    def titled_findings(self) -> list[tuple[str, Finding]]:
        if self.skipped is None and len(self.findings) == 1:
            return [(self.title, self.decisive)]
        word = "," if self.skipped is None else " on"
        ran = {name: f" ({kernel})" for name, kernel in self.kernels.items() if kernel != name}
        return [
            (f"{self.title}{word} {name}{ran.get(name, '')}", finding)
            for name, finding in self.findings.items()
        ]

    def __str__(self) -> str:
        lines = [f"{title}: {finding}" for title, finding in self.titled_findings]
        lines += [f"{self.title} on {name}: not run: {why}" for name, why in (self.skipped or {}).items()]
        return "\n".join(lines)

    def record(self) -> dict[str, object]:
        record: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            "file": str(self.path),
            "step": self.step,
            "layer": self.layer,
        }
        record |= self.decisive.record()
        each = {name: finding.record() for name, finding in self.findings.items()}
        if self.skipped is not None:
            record |= {"implementations": each, "kernels": self.kernels, "skipped": self.skipped}
        elif len(each) > 1:
            record["outputs"] = each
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
