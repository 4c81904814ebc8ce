"""Runs the walk-through of docs/debugging.md, taken from the page itself."""

import re
import shlex
from pathlib import Path

import pytest

from parity._src.diagnosis import gradient_mistakes
from parity._src.diagnosis.mistakes import MISTAKES
from parity._src.dumps import values

PAGE, REFERENCE = ((Path(__file__).parents[2] / f"docs/{x}.md").read_text() for x in ("debugging", "parity"))
NUMBER = re.compile(r"\d+(?:[,.]\d+)*")


def section(title):
    return REFERENCE.partition(f"## {title}")[2].partition("\n## ")[0]


def numbers(text):
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]


def test_the_code_runs_and_the_commands_print_what_the_page_shows(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"(?s)```(python|console)\n(.*?)```", PAGE), {}
    assert [kind for kind, _ in blocks] == ["python", "console", "python", "console", "python"]
    for kind, text in blocks:
        if kind == "python":
            exec(text, names)
        else:
            line, shown = text.split("\n", 1)
            status, printed, _ = command(*shlex.split(line.removeprefix("$ attn-parity ")))
            assert (status, NUMBER.split(printed)) == (1, NUMBER.split(shown))
            # SDPA rounds differently on each kind of CPU.
            assert numbers(printed) == pytest.approx(numbers(shown), rel=0.01)
    assert command("check", "torch_run")[0] == 0


def test_the_causes_are_listed_in_their_order_of_precedence():
    listed = re.findall(r"(?m)^- `(\w+)`", section("Causes"))
    inferred = "unseen_garbage", "constant", "precision"
    assert listed == ["unknown_name", *MISTAKES, *inferred, *gradient_mistakes.MISTAKES]


def test_every_name_that_is_listed_is_known():
    cells = " ".join(row.split("|")[2] for row in section("Names").splitlines() if row.startswith("| "))
    names = set(re.findall(r"`(\w+)`", cells)) - {"paged_attention", "out"}
    assert len(names) > 50 and all(map(values.is_input, names))
