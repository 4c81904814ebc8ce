"""CSV as people and spreadsheets save it: any usual separator, either decimal mark, a title, empty rows."""

import csv
import dataclasses
import functools
import io
import itertools
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from jax_attn._tools import BadInput

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # Lines.
MAX_ROWS = 200_000

DECIMAL = re.compile(r"\+?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d{1,2})?", re.ASCII | re.IGNORECASE)
GROUPED = re.compile(r"[1-9]\d{0,2}([., '\u00a0\u202f\u2019])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    columns: dict[str, int]  # By `_key` of the heading.
    lines: list[tuple[int, list[str]]]

    def has(self, column: str) -> bool:
        return _key(column) in self.columns

    def rows(self) -> Iterator["Row"]:
        return (Row(self, line, cells) for line, cells in self.lines)

    @functools.cached_property
    def decimal_mark(self) -> str | None:
        """The mark that the file's unambiguous numbers use, if they agree."""
        numbers = (cell for _, cells in self.lines for cell in cells if DECIMAL.fullmatch(cell))
        marks = {mark for cell in numbers if not GROUPED.fullmatch(cell) for mark in ".," if mark in cell}
        return marks.pop() if len(marks) == 1 else None


@dataclasses.dataclass(frozen=True)
class Row:
    table: Table
    line: int
    cells: list[str]

    @property
    def place(self) -> str:
        return f"{self.table.path}, line {self.line}"

    def text(self, column: str) -> str:
        if cell := self._cell(column):
            return cell
        raise BadInput(f"{self.place}: column {column} is empty")

    def number(self, column: str, *, fractional: bool = False) -> float:
        """Between commas, 1.250 is a fraction where those are usual, and "1,250" a count elsewhere."""
        cell = self.text(column)
        plain, grouped = DECIMAL.fullmatch(cell), GROUPED.fullmatch(cell)
        if plain and grouped:  # Such as 1,024.
            usual = self.table.separator == "," and ("." if fractional else ",") in cell
            mark = self.table.decimal_mark or ("." if usual else None)
            if mark is None:
                raise self.bad(column, "that may be thousands or a fraction; write it without separators")
            grouped = None if mark in cell else grouped
        elif not (plain or grouped):
            raise self.bad(column, "it must be a number, 0 or above")
        return float((cell.replace(grouped[1], "") if grouped else cell).replace(",", "."))

    def whole(self, column: str, least: int, most: int) -> int:
        value = self.number(column)
        if not (value.is_integer() and least <= value <= most):
            raise self.bad(column, f"it must be a whole number from {least} to {most:,}")
        return int(value)

    def bad(self, column: str, cause: str) -> BadInput:
        return BadInput(f"{self.place}: column {column} holds {reprlib.repr(self._cell(column))}; {cause}")

    def _cell(self, column: str) -> str:
        return self.cells[self.table.columns[_key(column)]]


def parse(content: str, path: Path, *layouts: Sequence[str]) -> Table:
    """The table under the line that best matches one of the layouts, whose columns it must all have."""
    separator, header_line, layout = _find_header(content, path, layouts)
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    lines = []
    try:
        for cells in reader:
            if reader.line_num >= header_line and any(cells := [cell.strip() for cell in cells]):
                lines.append((reader.line_num, cells))
            if len(lines) > MAX_ROWS + 1:
                raise BadInput(f"{path} has more than {MAX_ROWS:,} rows, the limit; pass a part of it")
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: this is not CSV ({error})") from error

    (_, header), *body = lines
    keys = [_key(heading) for heading in header]
    if missing := [column for column in layout if _key(column) not in keys]:
        raise BadInput(f"{path}, line {header_line}: the header lacks the column {', '.join(missing)}")
    if twice := [heading for i, heading in enumerate(header) if keys[i] and keys[i] in keys[:i]]:
        raise BadInput(f"{path}, line {header_line}: the column {twice[0]!r} appears twice")
    body = [(line, cells) for line, cells in body if cells[1:] != header[1:]]  # Joined files repeat it.
    width = max(i for i, key in enumerate(keys) if key) + 1
    for line, cells in body:
        if len(cells) < width or any(cells[len(header) :]):
            raise BadInput(f"{path}, line {line}: there are {len(cells)} cells under {width} headings")
    if not body:
        raise BadInput(f"{path} has a header and no rows")
    return Table(path, separator, {key: i for i, key in enumerate(keys)}, body)


def _find_header(
    content: str, path: Path, layouts: Sequence[Sequence[str]]
) -> tuple[str, int, Sequence[str]]:
    top = list(itertools.islice(io.StringIO(content, newline=""), HEADER_WITHIN))

    def matches(candidate: tuple[str, int, Sequence[str]]) -> int:
        separator, line, layout = candidate
        return len({_key(cell) for cell in top[line - 1][:10_000].split(separator)} & set(map(_key, layout)))

    best = max(itertools.product(SEPARATORS, range(1, len(top) + 1), layouts), key=matches, default=None)
    if best is None or not matches(best):
        wanted = " or ".join(f"({', '.join(layout)})" for layout in layouts)
        raise BadInput(f"{path} has no CSV header in its first {HEADER_WITHIN} lines; it needs {wanted}")
    return best


@functools.lru_cache(maxsize=1024)
def _key(heading: str) -> str:
    """Batch Size, batch_size and BATCH-SIZE are one heading."""
    return re.sub(r"[\W_]", "", heading.casefold())
