"""The ways in which a spreadsheet saves a table again."""

import gzip
import re


def _rows(change):
    return lambda text: "".join(change(line.split(",")) + "\n" for line in text.splitlines())


def _semicolons(cells):
    return ";".join(cell.replace(".", ",") if re.fullmatch(r"\d+\.\d+", cell) else cell for cell in cells)


def _header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


SAVINGS = {
    "byte order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "semicolons and decimal commas": _rows(_semicolons),
    "tabs": _rows("\t".join),
    "upper case": _header(str.upper),
    "title case and spaces": _header(lambda line: line.replace("_", " ").title()),
    "reordered columns": _rows(lambda cells: ",".join(cells[::-1])),
    "quoted": _rows(lambda cells: ",".join(f'"{cell}"' for cell in cells)),
    "empty columns": _rows(lambda cells: ",".join(["", *cells, "", ""])),
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "title row": lambda text: "Measurements, March; final,,\n\n" + text,
    "gzipped": lambda text: gzip.compress(text.encode()),
    "all at once": lambda text: (
        "\ufeffTitle;;\r\n;;\r\n"
        + _rows(lambda cells: _semicolons(cells[::-1]) + "\r")(_header(str.upper)(text))
    ),
}
