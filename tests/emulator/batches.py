"""Sorts cases into batches that share one compilation, which takes far longer than running them."""

import dataclasses
import functools

from parity._src.cases import edits, field

_PER_CASE = {"name", "kv_lens", "q_lens", "q_offsets", "padded_rows", "spare_pages", "spare_columns"}
_PER_CASE |= {"edits", "seed", "scaled"}
# Their metadata is invalid only for the sizes that they have.
_EXACTLY_SIZED = ("page-id-", "length-", "cu-q-lens-")
_DECODE_ROWS = 8  # The decode kernel takes a call that has no more rows of q a sequence.


@functools.cache
def field_batches():
    """The kernel and the cases, by the name of the first. Long cases have one KV head.

    A case with `cu_q_lens` is padded until it takes prefill. One that is small enough also goes as it is, to
    the decode kernel, and its batch's name then ends in "speculative".
    """
    cases = field.cases("interpreter")
    ragged = [case for case in cases if case.q_lens]
    small = [case for case in ragged if _sizes(case)[1] <= _DECODE_ROWS * len(case.kv_lens)]
    return {
        **{name: ("decode", each) for name, each in _batched(case for case in cases if not case.q_lens)},
        **{name: ("prefill", list(map(for_prefill, each))) for name, each in _batched(ragged)},
        **{f"{name}-speculative": ("decode", each) for name, each in _batched(small)},
    }


def field_case(name):
    """As it is padded for its first batch."""
    return next(
        case for _, cases in field_batches().values() for case in cases if case.name == f"field/{name}"
    )


def for_prefill(case):
    """With enough rows of padding that the prefill kernel takes it."""
    more = max(0, _DECODE_ROWS * len(case.kv_lens) + 1 - _sizes(case)[1])
    case = dataclasses.replace(case, padded_rows=case.padded_rows + more)
    if case.name == "field/cu-q-lens-passes-q":
        return dataclasses.replace(case, edits=(edits.overwrite("cu_q_lens", -1, _sizes(case)[1] + 1),))
    return case


def _batched(cases):
    batches = {}
    for case in cases:
        static = [getattr(case, each.name) for each in dataclasses.fields(case) if each.name not in _PER_CASE]
        exact = case.name.removeprefix("field/").startswith(_EXACTLY_SIZED)
        batches.setdefault((*static, exact), []).append(case)
    return [(alike[0].name.removeprefix("field/"), padded_alike(alike)) for alike in batches.values()]


def padded_alike(cases):
    """With empty sequences, rows, pages and columns, as a server pads."""
    batch, rows, pages, columns = map(max, zip(*map(_sizes, cases), strict=True))

    def padded(case):
        own_batch, own_rows, own_pages, own_columns = _sizes(case)
        empty = (0,) * (batch - own_batch)
        return dataclasses.replace(
            case,
            kv_lens=case.kv_lens + empty,
            q_lens=case.q_lens and case.q_lens + empty,
            padded_rows=case.padded_rows + rows - own_rows if case.q_lens else 0,
            spare_pages=case.spare_pages + pages - own_pages,
            spare_columns=case.spare_columns + columns - own_columns,
        )

    return list(map(padded, cases))


def _sizes(case):
    pages = sum(case.page_counts) + case.spare_pages + 2 * (edits.nan_first_and_last_pages in case.edits)
    rows = sum(case.query_counts) + case.padded_rows
    return len(case.kv_lens), rows, pages, max(case.page_counts) + case.spare_columns
