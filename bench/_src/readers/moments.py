"""A column of dates and times, in whatever spelling a spreadsheet or a log gave them."""

import contextlib
import datetime
import functools
import re
from collections.abc import Sequence

from bench._src.readers.table import Row

# Seconds are required: a spreadsheet that drops them has moved every row to a whole minute.
CLOCK = re.compile(r"(?<!\d)(\d\d?):([0-5]\d):([0-5]\d(?:[.,]\d+)?)(?![\d:])", re.ASCII)
NUMERIC_DATE = re.compile(r"(?<![\d./-])(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?!\d)", re.ASCII)
BEFORE_OFFSET = re.compile(r"(UTC|GMT)(?=[+-])")  # dateutil would read UTC+1 as POSIX does, an hour behind.
ORDERS = MONTH_FIRST, DAY_FIRST, YEAR_FIRST = "month first", "day first", "year first"
DEFAULTS = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 2)
NAMED_ZONE = "named "
ADVICE = "write it like 2023-11-16 18:15:46.68"


def microseconds(rows: Sequence[Row], column: str) -> list[int]:
    """Since 1970. The rows that can be read only one way settle the order of day and month for the rest."""
    cells = [_split(row, column) for row in rows]
    orders = set(ORDERS).intersection(*(hours for hours, _ in cells))
    found, zones = [], set()
    for row, (hours, seconds) in zip(rows, cells, strict=True):
        hour, *others = {hours[order] for order in orders or hours}
        if others:
            raise row.bad(column, f"its day and month could be either way round; {ADVICE}")
        zones.add(name if (name := hour.tzname() or "").startswith(NAMED_ZONE) else "")
        if len(zones) > 1:
            raise row.bad(column, "its time zone differs from an earlier row's; give offsets, such as +01:00")
        found.append(round((hour.timestamp() + seconds) * 1e6))
    return found


def _split(row: Row, column: str) -> tuple[dict[str, datetime.datetime], float]:
    """The whole hour and the seconds after it. A trace has few hours, and the parser is slow."""
    text = row.text(column)
    if clock := CLOCK.search(text):
        date, zone = text[: clock.start()].rstrip(":_"), BEFORE_OFFSET.sub(" ", text[clock.end() :])
        if hours := _readings(f"{date} {clock[1]}:00:00{zone}"):
            return hours, 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    raise row.bad(column, f"it needs a date and seconds; {ADVICE}")


@functools.lru_cache(maxsize=4096)
def _readings(text: str) -> dict[str, datetime.datetime]:
    """What it means in each order of day, month and year in which it means anything."""
    if not (date := NUMERIC_DATE.search(text)):
        return dict.fromkeys(ORDERS, moment) if (moment := _parse(text)) else {}
    first, mark, second, last = date.groups()
    year = last if len(last) == 4 else f"20{last}"
    spellings = {DAY_FIRST: (year, second, first)}
    if mark != ".":
        spellings[MONTH_FIRST] = year, first, second
        if len(first) == len(last) == 2:
            spellings[YEAR_FIRST] = f"20{first}", second, last
    return {
        order: moment
        for order, fields in spellings.items()
        if int(fields[1]) <= 12 and (moment := _parse(text.replace(date[0], "-".join(fields))))
    }


def _parse(text: str) -> datetime.datetime | None:
    """None if it is no date, or only a part of one."""
    from dateutil import parser  # It comes with an extra, and the command must start without it.

    with contextlib.suppress(ValueError, ArithmeticError):
        one, other = (parser.parse(text[:200], default=default, tzinfos=_zone) for default in DEFAULTS)
        return one if one == other and len(text) <= 200 else None
    return None


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo:
    """Only the gaps between rows matter, so a zone such as CST, which could be several, needs no offset."""
    if name and offset is None:
        return datetime.timezone(datetime.timedelta(0), NAMED_ZONE + name)
    return datetime.timezone(datetime.timedelta(seconds=offset or 0))
