"""Small inputs of the kinds that have broken production attention kernels. docs/parity.md lists them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from parity._src.cases import edits
from parity._src.cases.case import Case
from parity._src.cases.workloads import Size

LONG = 512  # Beyond this many keys, the interpreter gets one KV head.


def cases(size: Size) -> tuple[Case, ...]:
    """The cases with a pool of 8 GiB exist only at full size."""
    small = (*_garbage(), *_padding(), *_invalid_metadata(), *_odd_shapes(), *_masks(), *_precision())
    if size == "full":
        return (*small, *_huge_pool())
    if size == "cpu":
        return small
    return tuple(
        dataclasses.replace(case, q_heads=5, kv_heads=1, scaled="5/1 heads for 20/4")
        if max(case.kv_lens) > LONG
        else case
        for case in small
    )


def _garbage() -> Iterator[Case]:
    for label, value in (("nan", math.nan), ("inf", math.inf)):
        garbage = (edits.fill_unseen_slots(value),)
        yield from _both(f"{label}-in-tail", (65,), (20,), edits=garbage)
        yield from _both(f"{label}-behind-window", (250,), (20,), window_size=(70, 0), edits=garbage)
    for label, page in (("0", 0), ("minus-1", -1), ("int-max", 2**31 - 1)):
        padding = (edits.nan_first_and_last_pages, edits.fill_unseen_table_entries(page))
        yield from _both(
            f"table-padded-with-{label}",
            (250, 40),
            (20, 3),
            window_size=(70, 0),
            spare_columns=2,
            edits=padding,
        )
    yield _case("masked-nan-value", (100,), (100,), edits=(edits.last_value_nan,))
    yield _case("masked-nan-draft", (100, 70), (4, 3), edits=(edits.last_value_nan,))


def _padding() -> Iterator[Case]:
    # The last page holds NaN and belongs to no sequence, so any write that wraps to it changes its bits.
    unowned = (edits.nan_first_and_last_pages, edits.fill_unseen_table_entries(-1))
    yield from _both("append-padding", (70, 0, 2), (9, 1, 4), append=True, edits=unowned)
    yield _case("drafts-as-rows", (130, 129, 128, 127), None, append=True, edits=(edits.one_table_row,))
    yield from _both("padding-sequences", (70, 0, 0, 0), (9, 1, 0, 3))
    yield _case("padding-rows", (70, 5), (9, 5), padded_rows=30, append=True, edits=unowned)
    ignored = (*unowned, edits.overwrite("kv_lens", 1, 10**6))
    yield _case("no-queries", (70, 0, 2), (10, 0, 4), append=True, edits=ignored)


def _invalid_metadata() -> Iterator[Case]:
    """The pool has 5 pages and the table is 2 wide. Only the middle sequence, or cu_q_lens, is broken."""
    kv_lens, q_lens = (70, 100, 5), (9, 3, 5)
    for name, edit in {
        "page-id-is-pool-size": edits.overwrite("page_table", (1, 1), 5),
        "page-id-negative": edits.overwrite("page_table", (1, 1), -1),
        "length-beyond-table": edits.overwrite("kv_lens", 1, 200),
        "length-negative": edits.overwrite("kv_lens", 1, -1),
    }.items():
        yield from _both(name, kv_lens, q_lens, append=True, edits=(edit,))
    for name, edit in {
        "cu-q-lens-starts-late": edits.overwrite("cu_q_lens", 0, 1),
        "cu-q-lens-decreases": edits.overwrite("cu_q_lens", 2, 4),
        "cu-q-lens-passes-q": edits.overwrite("cu_q_lens", 3, 18),
    }.items():
        yield _case(name, kv_lens, q_lens, append=True, edits=(edit,))


def _odd_shapes() -> Iterator[Case]:
    for q_heads in (20, 28):
        yield from _both(f"gqa-{q_heads}x4", (100, 37), (27, 10), q_heads=q_heads)
    for head_dim in (80, 96):
        yield from _both(f"head-dim-{head_dim}", (100, 37), (27, 10), head_dim=head_dim)
    yield from _both("partial-last-tile", (130,), (130,))


def _masks() -> Iterator[Case]:
    ramp = (edits.ramp,)
    yield _case("more-queries-than-keys", (2,), (4,))
    yield _case("more-queries-than-keys-noncausal", (2,), (4,), causal=False)
    yield _case("tiles-of-queries-with-no-key", (3,), (70,))
    yield _case("causal-alignment", (5,), (2,), edits=ramp)
    yield from _both("window-left-edge", (5,), (2,), window_size=(2, 0), edits=ramp)
    yield _case("window-right-edge", (5,), (4,), causal=False, window_size=(0, 1), edits=ramp)
    yield from _both("masked-first-tile", (256,), (128,), window_size=(7, 0))
    yield _case("masked-splits", (256,), None, window_size=(7, 0), num_splits=4)
    yield from _both("lse-base", (8,), (1,), edits=(edits.times_q(0),))


def _precision() -> Iterator[Case]:
    """Gaussian inputs keep these faults within rounding error."""
    cancelling = (edits.times_q(0.1), edits.opposed_halves)
    for splits in (1, 2, 16):
        yield from _both(f"rounded-partials-{splits}", (2048,), (4,), num_splits=splits, edits=cancelling)
    yield from _both("large-scores", (256,), (20,), edits=(edits.times_q(8),))
    yield from _both("huge-scores", (200, 70), (70, 3), edits=(edits.times_q(1e10),))
    yield from _both("loud-last-key", (16384,), (2,), edits=(edits.loud_last_value,))


def _huge_pool() -> Iterator[Case]:
    """The last of 65,537 pages starts at element 2^31."""
    yield from _both("huge-pool", (60,), (20,), append=True, edits=(edits.move_to_end_of_pool(65537),))


def _both(name: str, kv_lens: tuple[int, ...], q_lens: tuple[int, ...], **fields: Any) -> Iterator[Case]:
    """The same input for each kernel."""
    yield _case(f"{name}-decode", kv_lens, None, **fields)
    yield _case(f"{name}-prefill", kv_lens, q_lens, **fields)


def _case(name: str, kv_lens: tuple[int, ...], q_lens: tuple[int, ...] | None, **fields: Any) -> Case:
    return Case(name=f"field/{name}", kv_lens=kv_lens, q_lens=q_lens, **fields)
