"""Sorts cases into batches that share one compilation, which takes far longer than running them."""

import dataclasses
import functools

from parity._src.cases import edits, field

_PER_CASE = {"name", "kv_lens", "q_lens", "q_offsets", "padded_rows", "spare_pages", "spare_columns"}
_PER_CASE |= {"edits", "seed", "scaled"}
# Their metadata is invalid only for the sizes that they have.
_EXACTLY_SIZED = ("page-id-", "length-", "cu-q-lens-")


@functools.cache
def field_batches():
    """By the name of each batch's first case. Long cases have one KV head."""
    batches = {}
    for case in field.cases("interpreter"):
        static = [getattr(case, each.name) for each in dataclasses.fields(case) if each.name not in _PER_CASE]
        exact = case.name.removeprefix("field/").startswith(_EXACTLY_SIZED)
        batches.setdefault((*static, case.q_lens is None, exact), []).append(case)
    return {cases[0].name.removeprefix("field/"): padded_alike(cases) for cases in batches.values()}


def field_case(name):
    """As it is padded for its batch."""
    (case,) = (case for cases in field_batches().values() for case in cases if case.name == f"field/{name}")
    return case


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
