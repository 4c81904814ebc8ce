"""The built-in cases, by suite and by name. A case's name starts with its suite's."""

import dataclasses
from collections.abc import Callable

from parity._src.cases import features, field, options, workloads
from parity._src.cases.case import Case
from parity._src.cases.workloads import Size


def _prefill(size: Size) -> tuple[Case, ...]:
    """The recorded calls only attend. A server appends first, so parity checks that too."""
    cases = tuple(dataclasses.replace(case, append=True) for case in workloads.prefill(size))
    return _padded_to_one_shape(cases) if size == "cpu" else cases


def _padded_to_one_shape(cases: tuple[Case, ...]) -> tuple[Case, ...]:
    """Pads as a server does. On a CPU, compiling a shape takes longer than running and judging it."""
    batch = max(len(case.kv_lens) for case in cases)
    rows = max(sum(case.query_counts) for case in cases)
    pages = max(sum(case.page_counts) for case in cases)
    width = max(max(case.page_counts) for case in cases)
    return tuple(
        dataclasses.replace(
            case,
            q_lens=case.query_counts + (0,) * (batch - len(case.kv_lens)),
            kv_lens=case.kv_lens + (0,) * (batch - len(case.kv_lens)),
            padded_rows=rows - sum(case.query_counts),
            spare_pages=pages - sum(case.page_counts),
            spare_columns=width - max(case.page_counts),
            scaled=f"{case.scaled}; padded",
        )
        for case in cases
    )


SUITES: dict[str, Callable[[Size], tuple[Case, ...]]] = {
    "steps": workloads.decode_steps,
    "grid": workloads.decode_grid,
    "prefill": _prefill,
    "field": field.cases,
    "options": options.cases,
    "topk": features.topk,
    "scaled": features.scaled,
    "training": features.training,
}


def all_cases(size: Size) -> dict[str, Case]:
    return {case.name: case for suite in SUITES.values() for case in suite(size)}
